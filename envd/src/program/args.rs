//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};

use super::flags::Flags;

pub(super) const TOKEN_OVERLAP_SECONDS: u32 = 300;

/// A daemon for EIP, the Environment Interaction Protocol.
///
/// It lets a host read files and run commands here. With no subcommand it speaks EIP on stdin and
/// stdout, or on the carrier that A13N_ENVD_TRANSPORT names, and runs commands only if its
/// configuration says so.
#[derive(Debug, clap::Parser)]
#[command(name = "envd")]
pub(super) struct Args {
    #[command(subcommand)]
    pub(super) mode: Option<Mode>,
    /// Print the version
    #[arg(short = 'V', long)]
    pub(super) version: bool,
    /// A JSON file of settings
    #[arg(long, global = true, value_name = "FILE", value_parser = path())]
    pub(super) config: Option<PathBuf>,
    /// Settings as JSON text, over those of the file
    #[arg(long, global = true, value_name = "JSON")]
    pub(super) config_json: Option<String>,
    #[command(flatten)]
    pub(super) settings: Flags,
    /// How much to log: off, error, warn, info, debug or trace [default: the variable RUST_LOG, or info]
    #[arg(long, global = true, value_name = "LEVEL")]
    pub(super) log_level: Option<eip_log::Level>,
    /// The form of the log [default: text on a terminal, and json elsewhere]
    #[arg(long, global = true, value_name = "FORMAT")]
    pub(super) log_format: Option<eip_log::Format>,
}

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub(super) enum Mode {
    /// Listen for hosts over HTTP or HTTPS, and offer them full control
    Serve(ServeArgs),
    /// Connect to a host over WebSocket, and offer it full control
    Dial(DialArgs),
    /// Pair with a host, so that no token has to be copied here, and then dial it; it gets only files unless you say so
    Connect(ConnectArgs),
    /// Speak on stdin and stdout, and offer full control
    Stdio,
    /// Like stdio, through a daemon that stays behind with its commands; start it if there is none
    Attach(AttachArgs),
    /// Check the settings, and the files that serve or dial would read, without starting
    Check {
        #[command(subcommand)]
        carrier: Option<Checked>,
    },
    /// Ask a daemon's /healthz, and exit with 0 if it is well
    Health {
        /// Where it listens, with or without TLS
        #[arg(value_name = "ADDR", default_value = "127.0.0.1:7447")]
        address: String,
    },
    /// Check the sandbox
    #[command(subcommand)]
    Isolation(Isolation),
    /// The daemon that `attach` starts
    #[command(hide = true)]
    Resident {
        /// Where it listens; the first also holds its commands' output
        #[arg(required = true)]
        folders: Vec<PathBuf>,
        /// Where the Device's id is kept
        #[arg(long)]
        identity_in: Option<PathBuf>,
    },
    /// Do nothing but reap orphans, as a container's first process
    #[command(hide = true)]
    Idle(IdleArgs),
    /// Remove the unused copies of other releases beside this program
    #[command(hide = true)]
    Tidy,
    /// Hold a folder for `idle`, until stdin ends
    #[command(hide = true)]
    Hold { folder: PathBuf },
    /// Start the programs that stdin names, one at a time
    #[command(hide = true)]
    StandBy,
}

#[derive(Debug, clap::Args)]
pub(super) struct IdleArgs {
    /// The folder that hosts hold
    #[arg(long)]
    pub(super) while_held: Option<PathBuf>,
    /// Exit after this many seconds with no host
    #[arg(long, requires = "while_held")]
    pub(super) grace: Option<u64>,
    /// Exit after this many seconds with no host and no command
    #[arg(long, requires = "while_held")]
    pub(super) idle_limit: Option<u64>,
    /// Exit after this many seconds
    #[arg(long)]
    pub(super) ttl: Option<u64>,
}

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub(super) enum Checked {
    /// With the flags that serve would get
    Serve(ServeArgs),
    /// With the URL and the flags that dial would get
    Dial(DialArgs),
}

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub(super) enum Isolation {
    /// Make a sandbox, to learn whether this machine can
    Probe {
        /// Answer in JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Debug, clap::Args)]
pub(super) struct AttachArgs {
    /// Where this user's private folder for that daemon goes [default: the temporary folder]
    #[arg(long, value_name = "DIR", value_parser = path())]
    pub(super) dir: Option<PathBuf>,
    /// Exit when the host has sent nothing for this long, as where stdin never ends
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) silence: Option<u16>,
    /// Use the daemon that this --config-json started, for as long as that runs
    #[arg(long, hide = true)]
    pub(super) in_place_of: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct ServeArgs {
    /// The IP address and port; port 0 takes any free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7447")]
    pub(super) listen: SocketAddr,
    /// The token that hosts must present, which may change meanwhile [default: the variable EIP_TOKEN, or else one that is made and kept]
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub(super) token_file: Option<PathBuf>,
    /// How long a token is still taken after it has been replaced in that file
    #[arg(long, value_name = "SECONDS", default_value_t = TOKEN_OVERLAP_SECONDS)]
    pub(super) token_overlap: u32,
    /// Take the token that has this SHA-256, so that it need not be on this machine
    #[arg(long, value_name = "HEX", conflicts_with = "token_file")]
    pub(super) token_sha256: Option<String>,
    /// Take each token whose SHA-256 has a line in this file, which may change meanwhile
    #[arg(long, value_name = "FILE", conflicts_with_all = ["token_file", "token_sha256"], value_parser = path())]
    pub(super) token_sha256_file: Option<PathBuf>,
    /// Take the named tokens in this JSON file, which may change meanwhile
    #[arg(long, value_name = "FILE", conflicts_with_all = ["token_file", "token_sha256", "token_sha256_file"], value_parser = path())]
    pub(super) tokens: Option<PathBuf>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key", value_parser = path())]
    pub(super) tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_parser = path())]
    pub(super) tls_key: Option<PathBuf>,
    /// Beside the token, require a client certificate that an authority in this PEM file has signed
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_parser = path())]
    pub(super) tls_client_ca: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback, where others on the network can read the token
    #[arg(long, conflicts_with = "tls_cert")]
    pub(super) allow_plaintext: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct DialArgs {
    /// The host's ws:// or wss:// URL
    pub(super) url: String,
    /// The token to present, read anew for each attempt [default: the variable EIP_TOKEN]
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub(super) token_file: Option<PathBuf>,
    /// PEM certificates to trust, beside the system's
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub(super) ca_file: Option<PathBuf>,
    /// Answer /healthz, and nothing else, on this IP address and port
    #[arg(long, value_name = "ADDR")]
    pub(super) health_listen: Option<SocketAddr>,
}

#[derive(Debug, clap::Args)]
pub(super) struct ConnectArgs {
    /// The host's https:// URL, or the name that it was saved under
    #[arg(value_name = "URL_OR_NAME")]
    pub(super) target: String,
    /// The name to save it under [default: host- and a hash of the URL]
    #[arg(long, value_name = "NAME")]
    pub(super) host: Option<String>,
    /// Which of this user's Devices to be; each has an id of its own
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub(super) instance: String,
    /// Where ids and credentials are kept [default: the variable A13N_ENVD_STATE_DIR, or ~/.a13n-envd]
    #[arg(long, value_name = "DIR", value_parser = path())]
    pub(super) state_dir: Option<PathBuf>,
    /// PEM certificates to trust, beside the system's; the path is saved
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub(super) ca_file: Option<PathBuf>,
    /// Let the host run any command too
    #[arg(long)]
    pub(super) full_control: bool,
    /// Once paired, answer /healthz, and nothing else, on this IP address and port
    #[arg(long, value_name = "ADDR")]
    pub(super) health_listen: Option<SocketAddr>,
}

fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(eip_settings::expand_home)
}

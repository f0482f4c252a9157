//! The command line of `eip hub`.

use std::net::SocketAddr;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueHint;

use super::{duration, host_path, label, variable};

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub(crate) enum Hub {
    /// Take the daemons that dial in, and let operators reach them
    Serve(Serve),
    /// Print a new token for one Device, in place of any that it has
    Token {
        /// The Device's, which its daemon takes as --device-id
        name: String,
        /// Make one for an operator instead, who may use and manage every Device
        #[arg(long, conflicts_with = "labels")]
        operator: bool,
        /// Write this on the Device, to choose it by
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
        labels: Vec<(String, Option<String>)>,
    },
    /// Admit the daemon whose `envd connect` shows this code, and print its name
    Approve {
        /// Such as 7F3A-09C2
        code: String,
        /// What to call it [default: its own --name, or else its id]
        #[arg(long)]
        name: Option<String>,
        /// Write this on the Device, to choose it by
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
        labels: Vec<(String, Option<String>)>,
    },
    /// Replace all of a Device's labels
    Label {
        /// The Device
        name: String,
        /// None takes all away
        #[arg(value_name = "KEY=VALUE", value_parser = label)]
        labels: Vec<(String, Option<String>)>,
    },
    /// Cut a Device off at once, and forget it
    Revoke {
        /// As `list` shows it
        name: String,
        /// An operator instead
        #[arg(long)]
        operator: bool,
    },
    /// List the Devices
    List {
        /// Only those that have this label; several must all hold
        #[arg(long = "label", value_name = "KEY[=VALUE]", value_parser = label)]
        labels: Vec<(String, Option<String>)>,
        /// The names of the operators' tokens instead
        #[arg(long, conflicts_with = "labels")]
        operators: bool,
    },
    /// Run a program on many Devices, with a result for each
    Run(RunOnMany),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Serve {
    /// The IP address and port; port 0 takes any free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7448")]
    pub(crate) listen: SocketAddr,
    /// Serve TLS with this PEM certificate chain, which may change meanwhile
    #[arg(long, value_name = "FILE", requires = "tls_key", value_parser = host_path())]
    pub(crate) tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_parser = host_path())]
    pub(crate) tls_key: Option<PathBuf>,
    /// A file that gets a JSON line for each command, change, arrival, token and refusal
    #[arg(long, value_name = "FILE", value_parser = host_path())]
    pub(crate) audit_log: Option<PathBuf>,
    /// What becomes of a command or a change while that file cannot be written
    #[arg(long, value_name = "WHAT", default_value = "refuse", requires = "audit_log")]
    pub(crate) audit_failure: AuditFailure,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum AuditFailure {
    Refuse,
    Continue,
}

#[derive(Debug, clap::Args)]
pub(crate) struct RunOnMany {
    /// Only on those that have this label; several must all hold
    #[arg(long = "label", value_name = "KEY[=VALUE]", value_parser = label)]
    pub(crate) labels: Vec<(String, Option<String>)>,
    /// On how many at once
    #[arg(short, long, value_name = "N", default_value = "64")]
    pub(crate) jobs: NonZero<usize>,
    /// Take PROGRAM as a script for each one's shell
    #[arg(short = 'c', long)]
    pub(crate) shell: bool,
    /// The working directory
    #[arg(long, value_name = "DIR")]
    pub(crate) cwd: Option<String>,
    /// Set a variable; NAME alone passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub(crate) env: Vec<(String, String)>,
    /// Kill it after this long on each, such as 30, 1.5s or 5m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) timeout: Option<Duration>,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = ValueHint::CommandWithArguments)]
    pub(crate) command: Vec<String>,
}

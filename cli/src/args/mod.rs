//! The command line.

pub(crate) mod checkpoint;
pub(crate) mod hub;

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueHint;
use clap::builder::{PathBufValueParser, TypedValueParser};
use envd_client::tools::Tool;

/// Run commands and move files in any EIP environment.
#[derive(Debug, clap::Parser)]
#[command(name = "eip", version)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(crate) connection: Connection,
    /// Print listings as JSON, one object on each line
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Log each step and each call on stderr, with all that a module logs
    #[arg(short, long, global = true, help_heading = "Log")]
    pub(crate) verbose: bool,
    /// The form of that log [default: text]
    #[arg(long, global = true, value_name = "FORMAT", help_heading = "Log")]
    pub(crate) log_format: Option<eip_log::Format>,
    #[command(subcommand)]
    pub(crate) subcommand: Subcommand,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// Where to work: local, a name, docker:IMAGE, container:NAME, pod:NAME, ssh://HOST, hub:NAME, an http(s):// URL, "stdio:PROGRAM ARGS" or listen:ADDR
    #[arg(
        long,
        global = true,
        value_name = "TARGET",
        env = "EIP_TARGET",
        hide_env_values = true,
        default_value = "local"
    )]
    pub(crate) on: String,
    /// For hub:NAME and `eip hub`: the hub's URL [default: the variable EIP_HUB, or else your hub on this machine]
    #[arg(long, global = true, value_name = "URL")]
    pub(crate) hub: Option<String>,
    /// The token for a URL, a hub or listen: [default: the variable EIP_TOKEN]
    #[arg(long, global = true, value_name = "FILE", value_parser = host_path())]
    pub(crate) token_file: Option<PathBuf>,
    /// PEM certificates to trust beside the system's: for https://, or for the servers that a sandbox reaches
    #[arg(long, global = true, value_name = "FILE", value_parser = host_path())]
    pub(crate) ca_file: Option<PathBuf>,
    /// A PEM certificate chain to present to an https:// URL
    #[arg(long, global = true, value_name = "FILE", requires = "client_key", value_parser = host_path())]
    pub(crate) client_cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, global = true, value_name = "FILE", requires = "client_cert", value_parser = host_path())]
    pub(crate) client_key: Option<PathBuf>,
    /// Add a header to each request to a URL; @FILE has one on each line, and keeps a secret out of the command line
    #[arg(long = "header", global = true, value_name = "NAME: VALUE")]
    pub(crate) headers: Vec<String>,
    /// Let listen: or a hub go beyond loopback without TLS, where others on the network can read the token
    #[arg(long, global = true)]
    pub(crate) allow_plaintext: bool,
    /// For docker:IMAGE: mount this folder, at its own path unless you give another; work starts in the first
    #[arg(long = "mount", global = true, value_name = "PATH[:TARGET][:ro]")]
    pub(crate) mounts: Vec<String>,
    /// For docker:IMAGE: give commands the variables that the image's ENTRYPOINT prepares
    #[arg(long, global = true)]
    pub(crate) entrypoint: bool,
    /// Turn the desktop on for local or docker:IMAGE, and give a model the computer tool
    #[arg(long, global = true)]
    pub(crate) desktop: bool,
    /// For local: confine to the current folder, with the system's programs and public addresses
    #[arg(long, global = true)]
    pub(crate) sandbox: bool,
    /// Let the sandbox read this folder too
    #[arg(long, global = true, value_name = "DIR", requires = "sandbox", value_parser = host_path())]
    pub(crate) allow_read: Vec<PathBuf>,
    /// Let the sandbox write this folder too, or lift the guard of a sandbox or a mount on a path such as .git/hooks
    #[arg(long, global = true, value_name = "PATH", value_parser = host_path())]
    pub(crate) allow_write: Vec<PathBuf>,
    /// Hide what matches this glob from the sandbox, such as .env or 'secrets/**'
    #[arg(long, global = true, value_name = "GLOB", requires = "sandbox")]
    pub(crate) hide: Vec<String>,
    /// For local: no network but a loopback of its own
    #[arg(long, global = true)]
    pub(crate) no_network: bool,
    /// Let a sandbox or docker:IMAGE reach only such hosts: a name, *.NAME, an address, a range, localhost, or * for all public ones
    #[arg(long, global = true, value_name = "HOST[:PORT]")]
    pub(crate) allow_host: Vec<String>,
    /// Give commands a stand-in for the variable NAME, which becomes its value in HTTPS to HOST
    #[arg(long = "secret", global = true, value_name = "NAME@HOST")]
    pub(crate) secrets: Vec<String>,
    /// Pin a name, and allow that address for it, even a private one
    #[arg(long, global = true, value_name = "HOST=ADDRESS")]
    pub(crate) resolve: Vec<String>,
    /// Append a line of JSON to this file for each connection that is allowed or blocked
    #[arg(long, global = true, value_name = "FILE", value_parser = host_path())]
    pub(crate) egress_log: Option<PathBuf>,
    /// Let through the public hosts that --allow-host would block, and report them
    #[arg(long, global = true)]
    pub(crate) egress_record_only: bool,
    /// For a name: use this image instead; for openenv: run in it; for init: the image to write
    #[arg(long, global = true, conflicts_with = "url")]
    pub(crate) image: Option<String>,
    /// For a name: use the daemon at this URL instead
    #[arg(long, global = true)]
    pub(crate) url: Option<String>,
    /// Set a variable for every command; NAME alone passes on its value here
    #[arg(long = "var", global = true, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub(crate) variables: Vec<(String, String)>,
    /// Give up if the environment is not ready within this long
    #[arg(long, global = true, value_name = "TIME", value_parser = duration)]
    pub(crate) start_timeout: Option<Duration>,
    /// Use an environment that came from elsewhere, without asking [or set EIP_TRUST=1]
    #[arg(long, global = true)]
    pub(crate) trust: bool,
}

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub(crate) enum Subcommand {
    #[command(flatten)]
    Action(Action),
    /// Manage named environments
    #[command(subcommand)]
    Env(Env),
    /// Serve and manage a fleet of daemons that dial out
    #[command(subcommand)]
    Hub(hub::Hub),
    /// Run an OpenEnv environment: on this machine, in a container of --image, or wherever --on says
    #[command(subcommand, name = "openenv")]
    OpenEnv(OpenEnv),
    /// Write a manifest for this project, and print the lines for MCP clients
    Init {
        /// The environment's name
        #[arg(default_value = "dev")]
        name: String,
    },
    /// Check this machine and the target, and say how to mend what fails
    Doctor,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Keep a stream into a container, for the calls that follow
    #[command(hide = true)]
    StandBy { orders: String },
}

// These are not deferred, because `grep` could then not replace a global flag.
#[derive(Debug, clap::Subcommand)]
pub(crate) enum Action {
    /// Run a program, with its input, output and exit code passed through
    Run(Run),
    /// Execute code in a runtime, such as python or node
    Exec(Exec),
    /// Open a terminal: a shell, or the program that you name
    Shell {
        #[arg(trailing_var_arg = true, value_name = "PROGRAM", value_hint = ValueHint::CommandWithArguments)]
        command: Vec<String>,
    },
    /// Let a port here lead to one on the environment's loopback
    Forward {
        /// PORT for the same on both sides; a local 0 takes any free one
        #[arg(required = true, value_name = "LOCAL:REMOTE", value_parser = ports)]
        ports: Vec<(u16, u16)>,
        /// Let the port there lead to the one here
        #[arg(long)]
        reverse: bool,
    },
    /// Print each change below a folder
    Watch(Watch),
    /// Copy a file or a folder to, from or within the environment
    Cp(Cp),
    /// Make one folder like another, and send only what differs
    Sync(checkpoint::Sync),
    /// Save a folder as it is, and go back to that later
    Checkpoint(checkpoint::Checkpoint),
    /// Show what has changed since a checkpoint, as a patch that `git apply` takes
    Diff(checkpoint::Diff),
    /// Print files
    Cat {
        #[arg(required = true)]
        paths: Vec<String>,
    },
    /// List a folder
    Ls(Ls),
    /// Find files and folders by a glob
    Find(Find),
    /// Search files for a regular expression
    Grep(Grep),
    /// List the commands that were left running, and those that have ended since
    Ps,
    /// Print the output of such a command
    Logs {
        /// As `ps` shows it
        #[arg(required_unless_present = "daemon")]
        id: Option<String>,
        /// Go on until the command ends
        #[arg(short, long)]
        follow: bool,
        /// Print the log of the daemon that stays in a container or on a machine instead
        #[arg(long, conflicts_with_all = ["id", "follow"])]
        daemon: bool,
    },
    /// End such a command, with all that it started
    Kill {
        /// As `ps` shows them
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// List every host's Sessions on the daemon, with the commands that run in them
    Sessions {
        /// Close this one instead, and kill its commands; the start of its id is enough
        #[arg(long, value_name = "ID")]
        end: Option<String>,
    },
    /// Save a picture of the desktop
    Screenshot(Screenshot),
    /// Serve the tools of an agent to an MCP client, on stdin and stdout
    Mcp(Tools),
    /// Serve the environment as an EIP daemon, on stdin and stdout
    Stdio,
    /// Describe the environment
    Info,
    /// Call any EIP method
    Call(Call),
}

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub(crate) enum Env {
    /// List them, without reaching any; with --all, what we have created on the backends
    List {
        /// Ask the backends, whether or not there is a name or a state here
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        search: Search,
    },
    /// Make one from --image, with no manifest to write
    Create(Create),
    /// Remove every container or sandbox that `list --all` shows, running or not
    Prune {
        #[command(flatten)]
        search: Search,
        /// Only show what would go
        #[arg(long)]
        dry_run: bool,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
    /// Show one, and whether it is running
    Info { name: String },
    /// Create or resume one
    Up {
        name: String,
        /// For a connect-only provider: the Device to expect, from now on
        #[arg(long, value_name = "ID")]
        device: Option<String>,
        /// Destroy its target first, with all its files except those on mounts
        #[arg(long)]
        replace: bool,
    },
    /// Stop one, and keep its files
    Stop { name: String },
    /// Remove one's container or sandbox, and all that is in it
    Destroy {
        name: String,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
    /// Describe one for a model, in Markdown
    Docs {
        name: String,
        #[command(flatten)]
        tools: Tools,
    },
    /// Install those of a git repository, as they are at one commit, or an OpenEnv environment
    Add {
        /// A git URL, a path, or a Hub id such as owner/name
        source: String,
        /// A branch, a tag or a whole commit id [default: the newest commit]
        #[arg(long)]
        rev: Option<String>,
    },
    /// Uninstall one, with all that was added beside it
    Remove { name: String },
}

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub(crate) enum OpenEnv {
    /// Play one episode: each line of stdin is a message, and each reply is printed as a line
    Play { name: String },
    /// Print a local URL for OpenEnv's own client, and serve it until interrupted
    Serve {
        name: String,
        /// The port on this machine [default: any free one]
        #[arg(long, default_value_t = 0, hide_default_value = true)]
        port: u16,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Tools {
    /// Only these tools [default: read,find,grep,edit,patch,write,bash]
    #[arg(long, value_name = "TOOLS", value_delimiter = ',')]
    pub(crate) include: Vec<Tool>,
    /// Not these tools; patch or write takes edit along, and bash or shell takes execute
    #[arg(long, value_name = "TOOLS", value_delimiter = ',')]
    pub(crate) exclude: Vec<Tool>,
    /// Also a lasting shell, background jobs and their screens, and runtimes
    #[arg(long, conflicts_with = "include")]
    pub(crate) all_tools: bool,
    /// Save a checkpoint before each call that can write, say what it changed, and serve diff and undo
    #[arg(long)]
    pub(crate) checkpoints: bool,
    /// Leave what matches this glob out of those checkpoints, such as target or node_modules
    #[arg(long, value_name = "GLOB", requires = "checkpoints")]
    pub(crate) checkpoint_exclude: Vec<String>,
    /// Allow checkpoints of / or the home folder
    #[arg(long, requires = "checkpoints")]
    pub(crate) any_folder: bool,
    /// Where relative paths and commands start
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub(crate) cwd: String,
    /// Let a command that still runs after this long go on as a job, and serve the tools for jobs
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) yield_after: Option<Duration>,
    /// The most that one result holds, beside its notes
    #[arg(long, value_name = "BYTES", default_value_t = 51_200, value_parser = clap::value_parser!(u32).range(1000..=1 << 20))]
    pub(crate) max_result_bytes: u32,
    #[arg(from_global, id = "desktop")]
    pub(crate) has_desktop: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Screenshot {
    /// A JPEG file here, or - for stdout
    #[arg(value_parser = host_path())]
    pub(crate) file: PathBuf,
    /// A target_id that `eip call computer.describe` lists [default: the primary screen]
    #[arg(long, value_name = "ID")]
    pub(crate) screen: Option<String>,
    /// Shrink it until its longer side has at most this many pixels
    #[arg(long, value_name = "PIXELS", default_value_t = 2048, value_parser = clap::value_parser!(u32).range(256..=2048))]
    pub(crate) size: u32,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Run {
    /// Leave it running, and print its id for `logs` and `kill`
    #[arg(short, long)]
    pub(crate) detach: bool,
    /// Take PROGRAM as a script for the environment's shell
    #[arg(short = 'c', long)]
    pub(crate) shell: bool,
    /// Send its stderr to its stdout, in the order written
    #[arg(long)]
    pub(crate) merge: bool,
    /// The working directory
    #[arg(long, value_name = "DIR")]
    pub(crate) cwd: Option<String>,
    /// Set a variable; NAME alone passes on its value here, which keeps a secret out of the command line
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub(crate) env: Vec<(String, String)>,
    /// Kill it after this long, such as 30, 1.5s or 5m, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) timeout: Option<Duration>,
    /// Give it no input, and leave ours unread
    #[arg(short, long)]
    pub(crate) no_stdin: bool,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = ValueHint::CommandWithArguments)]
    pub(crate) command: Vec<String>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Exec {
    /// python, node, or one that the environment declares
    pub(crate) runtime: String,
    /// The code [default: stdin]
    pub(crate) code: Option<String>,
    /// The working directory
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub(crate) cwd: String,
    /// Interrupt it after this long, and exit with 124 [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) timeout: Option<Duration>,
    /// A JSON object for the runtime
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = object)]
    pub(crate) settings: serde_json::Map<String, serde_json::Value>,
    /// Save its figures in this folder of this machine, as figure-1.png and so on
    #[arg(long, value_name = "DIR")]
    pub(crate) pictures: Option<PathBuf>,
}

fn object(text: &str) -> Result<serde_json::Map<String, serde_json::Value>, &'static str> {
    serde_json::from_str(text).map_err(|_| "expected a JSON object")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a positive time, such as 30, 1.5s or 5m")
}

fn host_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(eip_settings::expand_home)
}

fn variable(text: &str) -> Result<(String, String), std::env::VarError> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Ok((text.into(), std::env::var(text)?)),
    }
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    (local.parse().ok().zip(remote.parse().ok().filter(|&remote| remote > 0)))
        .ok_or("expected ports, such as 8080:80")
}

#[derive(Debug, clap::Args)]
pub(crate) struct Watch {
    #[arg(default_value = ".")]
    pub(crate) path: String,
    /// Only what matches this glob
    #[arg(short, long)]
    pub(crate) glob: Vec<String>,
    /// Nothing that matches this glob, or is in a folder that does
    #[arg(short = 'x', long, value_name = "GLOB")]
    pub(crate) exclude: Vec<String>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Cp {
    /// Copy a folder and all that is in it
    #[arg(short, long, short_alias = 'R')]
    pub(crate) recursive: bool,
    /// Leave out what matches this glob
    #[arg(short = 'x', long, value_name = "GLOB", requires = "recursive")]
    pub(crate) exclude: Vec<String>,
    /// Leave out .git, and all that Git would ignore
    #[arg(long, requires = "recursive")]
    pub(crate) gitignore: bool,
    /// Files here, :FILE in the environment, or - for stdin
    #[arg(required = true, value_name = "SOURCE")]
    pub(crate) sources: Vec<PathBuf>,
    /// A file or folder here, :PATH in the environment, or - for stdout
    pub(crate) destination: PathBuf,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Ls {
    #[arg(default_value = ".")]
    pub(crate) path: String,
    /// Include names that start with a dot
    #[arg(short, long)]
    pub(crate) all: bool,
    /// Show kind, size and time
    #[arg(short, long)]
    pub(crate) long: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Find {
    /// Without a slash it matches names, with one whole paths: '*.rs', 'src/**/test_*'
    #[arg(default_value = "*")]
    pub(crate) glob: String,
    #[arg(default_value = ".")]
    pub(crate) path: String,
    /// Only entries of this kind
    #[arg(short = 't', long = "type", value_name = "KIND")]
    pub(crate) kinds: Vec<Kind>,
    #[command(flatten)]
    pub(crate) walk: Walk,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Kind {
    #[value(alias = "f")]
    File,
    #[value(alias = "d")]
    Directory,
    #[value(alias = "l")]
    Symlink,
    Other,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Grep {
    // It takes the place of the global flag, whose `-v` a user of grep would mean as "invert".
    #[arg(id = "verbose", long = "verbose", hide = true)]
    _verbose: bool,
    pub(crate) pattern: String,
    /// A file or a folder
    #[arg(default_value = ".")]
    pub(crate) path: String,
    /// Ignore case
    #[arg(short, long)]
    pub(crate) ignore_case: bool,
    /// Take the pattern as plain text
    #[arg(short = 'F', long)]
    pub(crate) fixed_strings: bool,
    /// Show this many lines around each match
    #[arg(short = 'C', long, value_name = "LINES", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=20))]
    pub(crate) context: u32,
    /// Search only the files that match this glob
    #[arg(short, long)]
    pub(crate) glob: Option<String>,
    /// Cut lines to this many characters
    #[arg(short = 'M', long, value_name = "CHARS", default_value_t = 2000, value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) max_columns: u64,
    #[command(flatten)]
    pub(crate) walk: Walk,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Walk {
    /// Include names that start with a dot
    #[arg(long)]
    pub(crate) hidden: bool,
    /// Include what .gitignore files exclude
    #[arg(long)]
    pub(crate) no_ignore: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Call {
    /// Such as file.stat
    pub(crate) method: String,
    /// A JSON object, or - to read one from stdin; `context` is added for you
    #[arg(default_value = "{}")]
    pub(crate) params: String,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Create {
    pub(crate) name: String,
    /// docker, kubernetes or e2b
    #[arg(long, default_value = "docker")]
    pub(crate) provider: String,
    /// Write this on it, to find it by
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub(crate) labels: Vec<(String, Option<String>)>,
    /// Stop it this long after each start, whatever runs in it
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) ttl: Option<Duration>,
    /// Stop it when it has had no host and no command for this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) idle_limit: Option<Duration>,
}

#[derive(Debug, Default, PartialEq, clap::Args)]
pub(crate) struct Search {
    /// Only those that have this label; several must all hold
    #[arg(long = "label", value_name = "KEY[=VALUE]", value_parser = label)]
    pub(crate) labels: Vec<(String, Option<String>)>,
    /// Only those that were created longer ago than this
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) older_than: Option<Duration>,
    /// Also those of other users and machines
    #[arg(long)]
    pub(crate) any_owner: bool,
    /// Ask only this provider's backends [default: Docker, and those that your manifests name]
    #[arg(long = "provider")]
    pub(crate) providers: Vec<String>,
}

fn label(text: &str) -> Result<(String, Option<String>), &'static str> {
    match text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value))) {
        ("", _) => Err("a label needs a key"),
        (key, value) => Ok((key.into(), value.map(Into::into))),
    }
}

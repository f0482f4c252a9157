//! `command`: whatever a program on the host can reach, as `ssh` does a VM.

mod sharing;

use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use eip_spec::DevicePath;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::guest::scripted::{Scripted, Starter, USUAL_HOME, command_line};
use crate::guest::{self, Pipes};
use crate::settings::{self, require};
use crate::{Connection, Error, Options, Place, Provider, Result, Spec, piped, remote, ssh};

/// A kept connection that is silent for this long may have died with a change of network.
const SHARED_PATIENCE: Duration = Duration::from_secs(5);
const START_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct CommandProvider;

/// Give one of `argv`, `shell` and `ssh`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Config {
    /// A program whose stdio speaks EIP, such as one that ends in `envd attach`.
    argv: Option<Vec<String>>,
    /// A program that runs its last argument as a script, there. The daemon is copied through it.
    shell: Option<Vec<String>>,
    /// `ssh://[USER@]HOST[:PORT][/FOLDER]`. The daemon is copied there.
    ssh: Option<String>,
    /// Where Sessions start; `~` is the home folder there. The default is where the program does.
    working_directory: Option<String>,
}

enum Way {
    Daemon(Vec<String>),
    Shell(Vec<String>),
    Ssh(Vec<String>),
}

/// A folder there.
struct Folder {
    /// Whether `path` starts at the home folder, and not at the root.
    is_in_home: bool,
    path: DevicePath,
}

impl Folder {
    fn read(text: &str, way: &Way) -> Result<Self> {
        let refuse = |why: &dyn std::fmt::Display| {
            Error::spec(format_args!("`configuration`: the folder {text:.200?} {why}"))
        };
        let path = match (text.strip_prefix('~'), way) {
            (None, _) => text,
            (Some(_), Way::Daemon(_)) => return Err(refuse(&"must be absolute with `argv`")),
            (Some(""), _) => "/",
            (Some(rest), _) if rest.starts_with('/') => rest,
            (Some(_), _) => return Err(refuse(&"may start with `~/`, but not with `~NAME`")),
        };
        let path = path.parse().map_err(|why| refuse(&format_args!("cannot be used: {why}")))?;
        Ok(Self { is_in_home: text.starts_with('~'), path })
    }

    fn resolve(&self, home: &str) -> Result<DevicePath> {
        if !self.is_in_home {
            return Ok(self.path.clone());
        }
        let unknown = || Error::failure("`~` needs the variable HOME there");
        let whole: PathBuf = Path::new(&[home, self.path.as_str()].concat()).components().collect();
        whole.to_string_lossy().parse().ok().filter(|_| home.starts_with('/')).ok_or_else(unknown)
    }
}

struct Route {
    way: Way,
    directory: Option<Folder>,
}

struct Trip {
    route: Route,
    options: Options,
}

impl Route {
    fn read(spec: &Spec) -> Result<Self> {
        let Config { argv, shell, ssh, mut working_directory } = settings::configuration(spec)?;
        let checked = |field, words: Vec<String>| {
            let is_valid = !words.is_empty() && !words.iter().any(|word| word.contains('\0'));
            require(is_valid, field, "must name a program, and hold no NUL").map(|()| words)
        };
        let way = match (argv, shell, ssh) {
            (Some(argv), None, None) => Way::Daemon(checked("argv", argv)?),
            (None, Some(shell), None) => Way::Shell(checked("shell", shell)?),
            (None, None, Some(url)) => {
                let (words, path) =
                    ssh::words(&url).map_err(|it| it.within("`configuration.ssh`"))?;
                let folder = path.map(|path| match path.trim_matches('/') {
                    in_home if in_home.starts_with('~') => in_home.into(),
                    from_root => format!("/{from_root}"),
                });
                working_directory = working_directory.or(folder);
                Way::Ssh(words)
            }
            _ => return Err(Error::spec("`configuration`: give one of `argv`, `shell` and `ssh`")),
        };
        let directory = working_directory.map(|text| Folder::read(&text, &way)).transpose()?;
        Ok(Self { way, directory })
    }
}

impl Provider for CommandProvider {
    fn keys(&self) -> Vec<&str> {
        vec!["command"]
    }

    fn schema(&self) -> Value {
        settings::schema::<Config>()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        Route::read(spec).map(drop)
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        options.refuse_state()?;
        Ok(Box::new(Trip { route: Route::read(spec)?, options }))
    }
}

#[async_trait]
impl Place for Trip {
    async fn connect(&self) -> Result<Connection> {
        let (Route { way, directory }, options) = (&self.route, self.options.clone());
        let connecting = async {
            let mut home = String::new();
            let device = match way {
                Way::Daemon(argv) => {
                    let argv = argv.clone();
                    guest::reach(move || std::future::ready(start(&argv, &options))).await?
                }
                Way::Shell(prefix) | Way::Ssh(prefix) => {
                    options.check_trust()?;
                    let sharing = match way {
                        Way::Ssh(_) => sharing::of(prefix).await,
                        _ => None,
                    };
                    let shell = Shell { prefix: prefix.clone(), sharing, options };
                    let guest = Scripted::survey(shell, USUAL_HOME).await?;
                    home.clone_from(&guest.users_home);
                    guest.resident(json!({})).await?
                }
            };
            let directory = directory.as_ref().map(|folder| folder.resolve(&home)).transpose()?;
            let opening = device.open_session_with(|open| open.working_directory = directory);
            Ok(Connection::new(opening.await?).keeping_commands())
        };
        let patience = self.options.start_timeout.unwrap_or(START_TIMEOUT);
        remote::within(patience, "no daemon answered", connecting).await
    }
}

/// A program that runs its last argument as a script.
struct Shell {
    prefix: Vec<String>,
    /// The same, over a connection that entries share. What has broken is not mended over that, since it
    /// may be dead and not know it yet.
    sharing: Option<sharing::Sharing>,
    options: Options,
}

impl Shell {
    fn start_with(&self, prefix: &[String], argv: &[String]) -> Result<Pipes> {
        // No more than words, since the user's shell there may not be a POSIX one.
        let marker = crate::random_name();
        let script = format!("echo {marker}; exec {}", command_line(argv));
        Ok(start(&[prefix, &[script]].concat(), &self.options)?.after(marker))
    }
}

#[async_trait]
impl Starter for Shell {
    async fn start(&self, argv: &[String]) -> Result<Pipes> {
        self.start_with(&self.prefix, argv)
    }

    async fn start_for_survey(&self, argv: &[String]) -> Result<Pipes> {
        self.start_with(self.sharing.as_ref().map_or(&self.prefix, |it| &it.words), argv)
    }

    fn survey_patience(&self) -> Option<Duration> {
        self.sharing.as_ref().filter(|it| it.is_open).map(|_| SHARED_PATIENCE)
    }

    fn keeps_surveyor(&self) -> bool {
        true
    }
}

fn start(argv: &[String], options: &Options) -> Result<Pipes> {
    options.check_trust()?;
    piped::start(argv)
}

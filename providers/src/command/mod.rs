//! `command`: whatever a program on the host can reach, as `ssh` does a VM.

mod ssh;

use std::time::Duration;

use async_trait::async_trait;
use eip_spec::{DevicePath, shell_quoted};
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio_util::io::ReaderStream;

use crate::guest::scripted::{self, Starter, USUAL_HOME};
use crate::guest::{self, Pipes, Printed};
use crate::settings::{self, require};
use crate::{Connection, Error, Options, Place, Provider, Result, Spec, piped, remote};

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
    /// Where Sessions start. The default is where the program does.
    working_directory: Option<DevicePath>,
}

enum Way {
    Daemon(Vec<String>),
    Shell(Vec<String>),
}

struct Route {
    way: Way,
    directory: Option<DevicePath>,
    patience: Duration,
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
                let (words, folder) = ssh::words(&url)?;
                working_directory = working_directory.or(folder);
                Way::Shell(words)
            }
            _ => return Err(Error::spec("`configuration`: give one of `argv`, `shell` and `ssh`")),
        };
        Ok(Self { way, directory: working_directory, patience: START_TIMEOUT })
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
        let patience = options.start_timeout.unwrap_or(START_TIMEOUT);
        Ok(Box::new(Route { patience, ..Route::read(spec)? }))
    }
}

#[async_trait]
impl Place for Route {
    async fn connect(&self) -> Result<Connection> {
        let connecting = async {
            let device = match &self.way {
                Way::Daemon(argv) => {
                    let argv = argv.clone();
                    guest::reach(move || std::future::ready(start(&argv))).await?
                }
                Way::Shell(prefix) => {
                    scripted::resident(Shell(prefix.clone()), USUAL_HOME, json!({})).await?
                }
            };
            let opening =
                device.open_session_with(|open| open.working_directory.clone_from(&self.directory));
            Ok(Connection::new(opening.await?).keeping_commands())
        };
        remote::within(self.patience, "no daemon answered", connecting).await
    }
}

/// A program that runs its last argument as a script.
struct Shell(Vec<String>);

#[async_trait]
impl Starter for Shell {
    async fn start(&self, argv: &[String]) -> Result<Pipes> {
        // No more than words, since the user's shell there may not be a POSIX one.
        let words: Vec<_> = argv.iter().map(|word| shell_quoted(word)).collect();
        start(&[&self.0[..], &[format!("exec {}", words.join(" "))]].concat())
    }
}

fn start(argv: &[String]) -> Result<Pipes> {
    let (process, stdin, stdout, stderr) = piped::spawn(Command::new(&argv[0]).args(&argv[1..]))?;
    let (stdout, keeper) = process.kept_while_read(stdout);
    tokio::spawn(keeper);
    let (complain, mut complaints) = tokio::sync::mpsc::channel(16);
    let stderr = ReaderStream::new(stderr).map_ok(Printed::Err);
    tokio::spawn(stderr.for_each(move |piece| {
        _ = complain.try_send(piece);
        std::future::ready(())
    }));
    // Something that the program has left running, such as a tunnel, may hold its stderr open.
    let soon = async { tokio::time::sleep(Duration::from_millis(500)).await };
    Ok(Pipes::new(
        stdout.chain(stream::poll_fn(move |cx| complaints.poll_recv(cx)).take_until(soon)),
        stdin,
    ))
}

//! One step is one process: a request on its stdin, and replies on its stdout.

use std::fmt;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout, Command};

use super::log::Log;
use super::place::Use;
use crate::guest::{Pipes, Printed};
use crate::piped::{self, Process};
use crate::{Arrival, Category, Certainty, Error, Recovery, Result, State, Status};

const MAX_REPLY_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Step {
    Setup,
    Connect,
    Teardown,
    Status,
    Stop,
    Destroy,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Reply {
    State { state: Option<Value> },
    Done(Done),
    Failed { category: Option<Category>, message: String },
}

#[derive(Deserialize)]
pub(super) struct Done {
    pub(super) arrival: Option<Arrival>,
    pub(super) status: Option<Status>,
}

struct Running {
    process: Process,
    stdin: ChildStdin,
    stdout: BufReader<ChildStdout>,
    log: Log,
}

impl Use {
    pub(super) async fn run(&self, step: Step) -> Result<Done> {
        let (done, Running { process, stdin, stdout: _stdout, log }) = self.begin(step).await?;
        drop(stdin);
        process.let_exit().await;
        log.last_words().await;
        Ok(done)
    }

    /// The `connect` step, after which the program's stdio speaks EIP.
    pub(super) async fn carry(self) -> Result<Pipes> {
        let (_, Running { process, stdin, stdout, log }) = self.begin(Step::Connect).await?;
        let (output, keeper) = process.kept_while_read(stdout);
        self.carriers.spawn(keeper);
        let ending = async {
            Ok(Printed::Err(
                format!("the module closed its stdout{}", log.last_words().await).into(),
            ))
        };
        Ok(Pipes::new(output.chain(stream::once(ending)), stdin))
    }

    async fn begin(&self, step: Step) -> Result<(Done, Running)> {
        let request_id = crate::random_name();
        let (process, stdin, stdout, stderr) = piped::spawn(&mut self.command()?)?;
        let log = Log::follow(self.clone(), step, request_id.clone(), stderr);
        let mut running = Running { process, stdin, stdout: BufReader::new(stdout), log };
        let conversation =
            tokio::time::timeout(self.patience, self.converse(step, &request_id, &mut running))
                .await;
        let Running { process, stdin, stdout, log } = running;
        let error = match conversation {
            Ok(Ok(Some(done))) => return Ok((done, Running { process, stdin, stdout, log })),
            Ok(Ok(None)) => {
                drop(stdin);
                let ending = process
                    .let_exit()
                    .await
                    .map_or("closed its stdout".into(), |status| format!("ended ({status})"));
                let why = format!("it {ending} without a reply{}", log.last_words().await);
                in_doubt(Error::new(Category::ProviderFailure, "provider_module_crashed", why))
            }
            Ok(Err(error)) => {
                drop(process);
                log.last_words().await;
                error
            }
            Err(_) => {
                drop(process);
                let said = log.last_words().await;
                in_doubt(Error::timeout(format_args!(
                    "it did not reply within {:?}, and was killed{said}",
                    self.patience
                )))
            }
        };
        Err(error.within(format_args!("module {}, step {step}", self.module.0.manifest.key)))
    }

    fn command(&self) -> Result<Command> {
        self.options.check_trust()?;
        let (folder, words) = (self.module.folder(), self.module.command());
        let mut command = Command::new(if words[0].contains('/') {
            folder.join(crate::settings::host_path(&words[0])?)
        } else {
            words[0].as_str().into()
        });
        // A cache in its folder would change what was trusted.
        command.args(&words[1..]).current_dir(folder).env("PYTHONDONTWRITEBYTECODE", "1");
        // What the module starts would inherit the variables that the secrets came from.
        for (name, value) in std::env::vars_os() {
            if self.secret_texts().any(|secret| value == secret) {
                command.env_remove(name);
            }
        }
        Ok(command)
    }

    /// `None` if the program's stdout ends first.
    async fn converse(
        &self,
        step: Step,
        request_id: &str,
        running: &mut Running,
    ) -> Result<Option<Done>> {
        let request = json!({
            "protocol": 1,
            "step": step,
            "request_id": request_id,
            "environment_id": self.options.environment_id,
            "is_external": self.options.is_external,
            "configuration": *self.configuration,
            "secrets": super::secrets(&self.options),
            "state": self.options.state.get().as_ref().map(State::data),
        });
        // A program that has gone is reported when its stdout ends.
        _ = running.stdin.write_all(format!("{request}\n").as_bytes()).await;
        let broken = |why: String| {
            in_doubt(Error::new(
                Category::ProviderFailure,
                "provider_module_protocol",
                self.scrub(&why),
            ))
        };
        loop {
            let mut line = Vec::new();
            if !matches!(
                (&mut running.stdout).take(MAX_REPLY_BYTES).read_until(b'\n', &mut line).await,
                Ok(1..)
            ) {
                return Ok(None);
            }
            let reply = serde_json::from_slice(&line).map_err(|why| {
                broken(format!(
                    "its stdout is for replies of at most 1 MiB, and this is none: {why}"
                ))
            })?;
            match reply {
                Reply::State { state: Some(state) } if self.holds_secret(&state) => {
                    return Err(broken("its state holds a secret, and was not saved".into()));
                }
                Reply::State { state } => {
                    let state = state.map(|state| State::new(&self.module.0.manifest.key, state));
                    self.options.state.set(state.transpose()?)?;
                    if let Some(memory) =
                        self.options.memory.as_ref().filter(|_| self.options.state.get().is_some())
                    {
                        memory.confirm(None);
                    }
                }
                Reply::Done(done) => return Ok(Some(done)),
                Reply::Failed { category, message } => {
                    let category = category.unwrap_or(Category::ProviderFailure);
                    return Err(Error::new(
                        category,
                        "provider_module_failed",
                        format_args!("{:.2000}", self.scrub(&message)),
                    ));
                }
            }
        }
    }
}

fn in_doubt(error: Error) -> Error {
    error.with_certainty(Certainty::Unknown).with_recovery(Recovery::Reconcile)
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

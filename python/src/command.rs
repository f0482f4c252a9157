//! Commands: run to their end, started, or in a lasting shell.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use envd_client::spec::Method;
use envd_client::spec::types::{Overflow, RequestedSignal, TerminationReason};
use envd_client::{Child, ChildStdin, Command, Error, ExitStatus, OutputStream, Session};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::call::Call;
use crate::failure::{Failure, Result};
use crate::place::{Place, Then};
use crate::request::seconds;
use crate::runtime::{Owned, Runtime};

#[derive(Clone, Deserialize)]
#[serde(untagged)]
enum Line {
    Script(String),
    Words(Vec<String>),
}

#[derive(Clone, Deserialize)]
pub(crate) struct Plan {
    line: Line,
    cwd: String,
    env: BTreeMap<String, Option<String>>,
    timeout: Option<f64>,
    merge_stderr: bool,
    keep_descendants: bool,
    keep_last: Option<u64>,
    #[serde(default)]
    stdin: bool,
    terminal: Option<(u16, u16)>,
}

impl Plan {
    async fn command(
        self,
        session: &Session,
        timeout: Option<Duration>,
        overflow: Overflow,
    ) -> envd_client::Result<Command> {
        let mut command = match self.line {
            Line::Script(script) => session.shell(script),
            Line::Words(words) => {
                let empty = || Error::Invalid("the command is an empty list".into());
                let (program, arguments) = words.split_first().ok_or_else(empty)?;
                let mut command = session.command(program);
                command.args(arguments);
                command
            }
        };
        command.current_dir(self.cwd);
        for (name, value) in self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        timeout.map(|timeout| command.timeout(timeout));
        // A daemon that is not `envd` has only the standard ways, which name no cause of a failure.
        if session.device().offers(Method::XProcessStart).await? {
            command.overflow(overflow);
            self.keep_descendants.then(|| command.keep_descendants());
        }
        self.keep_last.map(|bytes| command.keep_last(bytes));
        self.terminal.map(|(columns, rows)| command.terminal(columns, rows).answer_queries());
        self.merge_stderr.then(|| command.merge_stderr());
        self.stdin.then(|| command.pipe_stdin());
        Ok(command)
    }
}

/// How a command ended, as `eip._results.Ending` reads it.
#[derive(IntoPyObject)]
struct Ending(Option<i32>, Option<i32>, bool, bool, bool, String);

impl From<ExitStatus> for Ending {
    fn from(status: ExitStatus) -> Self {
        let is_cut_short = matches!(
            status.details().termination_reason,
            Some(TerminationReason::OutputLimit | TerminationReason::BackendLost)
        );
        let ran_out = status.out_of_memory().is_some();
        Self(
            status.code(),
            status.signal(),
            status.timed_out(),
            ran_out,
            is_cut_short,
            status.to_string(),
        )
    }
}

pub(crate) fn run(place: &Place, plan: Plan, input: Option<&[u8]>) -> Result<Call> {
    let (timeout, input) =
        (plan.timeout.map(seconds).transpose()?, input.map(Bytes::copy_from_slice));
    place.call_with_notices(move |session| async move {
        let mut command = plan.command(&session, timeout, Overflow::Kill).await?;
        input.map(|input| command.input(input));
        let output = command.output().await?;
        Ok((
            Ending::from(output.status),
            output.stdout,
            output.stderr,
            output.dropped_bytes,
            output.is_still_open,
        ))
    })
}

pub(crate) fn start(place: &Place, plan: Plan) -> Result<Call> {
    let timeout = plan.timeout.map(seconds).transpose()?;
    let starting = place.perform(Then::Keep, move |session| async move {
        plan.command(&session, timeout, Overflow::KeepNewest).await?.spawn().await
    })?;
    Ok(Call::new(async {
        let mut child = starting.await?;
        let stdin = tokio::sync::Mutex::new(child.stdin.take());
        Ok(Process(Owned::new(Started { child, stdin })?))
    }))
}

pub(crate) fn run_in_shell(
    place: &Place,
    name: String,
    cwd: String,
    script: String,
    timeout: Option<f64>,
) -> Result<Call> {
    let timeout = timeout.map(seconds).transpose()?;
    place.call_with_notices(move |session| async move {
        let longest = Duration::from_millis(session.descriptor().limits.max_operation_duration_ms);
        let ran = session
            .lasting_shell(name)
            .starting_in(cwd)
            .run(script, timeout.unwrap_or(longest))
            .await?;
        let ending = (
            ran.exit_code,
            ran.timed_out,
            ran.state_lost,
            ran.working_directory,
            session.id().to_owned(),
        );
        Ok((ending, ran.stdout, ran.stderr, ran.dropped_bytes))
    })
}

#[pyclass(frozen, module = "eip._native")]
pub(crate) struct Process(Owned<Started>);

struct Started {
    child: Child,
    stdin: tokio::sync::Mutex<Option<ChildStdin>>,
}

impl Process {
    fn call<T, F>(&self, work: impl FnOnce(Arc<Started>) -> F) -> Result<Call>
    where
        F: Future<Output = Result<T>> + Send + 'static,
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Ok(Call::new(work(self.0.share()?)))
    }
}

#[pymethods]
impl Process {
    fn stdout(&self) -> Result<Stream> {
        Stream::new(self.0.share()?.child.stdout())
    }

    fn stderr(&self) -> Result<Stream> {
        Stream::new(self.0.share()?.child.stderr())
    }

    /// Gives nothing if it still runs after `timeout`.
    fn wait(&self, timeout: Option<f64>) -> Result<Call> {
        let timeout = timeout.map(seconds).transpose()?.unwrap_or(Duration::MAX);
        self.call(|it| async move {
            let status = match tokio::time::timeout(timeout, it.child.exited()).await {
                Ok(status) => Some(status?),
                Err(_) => it.child.try_exited().await?,
            };
            Ok(status.map(Ending::from))
        })
    }

    fn kill(&self) -> Result<Call> {
        self.call(|it| async move { Ok(Ending::from(it.child.kill().await?)) })
    }

    /// Kills it, even if the caller is being cancelled. It may have gone with its Session already.
    fn end(&self) -> Result<Call> {
        let it = self.0.share()?;
        let killing = Runtime::get()?.handle.spawn(async move { it.child.kill().await });
        Ok(Call::new(async {
            match killing.await.map_err(Failure::other)? {
                Err(error) if !error.is_session_over() => Err(error.into()),
                _ => Ok(()),
            }
        }))
    }

    fn signal(&self, is_interrupt: bool) -> Result<Call> {
        let signal =
            if is_interrupt { RequestedSignal::Interrupt } else { RequestedSignal::Terminate };
        self.call(|it| async move { Ok(it.child.signal(signal).await?) })
    }

    /// Tells whether the command still reads. With no bytes, it closes stdin.
    fn write(&self, bytes: Option<&[u8]>) -> Result<Call> {
        let bytes = bytes.map(<[u8]>::to_vec);
        self.call(|it| async move {
            let mut stdin = it.stdin.lock().await;
            let unpiped = || Failure::invalid("start the command with stdin=True to write to it");
            let stdin = stdin.as_mut().ok_or_else(unpiped)?;
            let written = match bytes {
                Some(bytes) => stdin.write_all(&bytes).await.and(stdin.flush().await),
                None => stdin.shutdown().await,
            };
            match written {
                Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
                Err(cause) => {
                    Err(cause.downcast::<Error>().map_or_else(Failure::other, Into::into))
                }
                Ok(()) => Ok(true),
            }
        })
    }

    fn resize(&self, columns: u16, rows: u16) -> Result<Call> {
        self.call(|it| async move { Ok(it.child.resize(columns, rows).await?) })
    }

    fn screen(&self, quiet: f64) -> Result<Call> {
        let quiet = seconds(quiet)?;
        self.call(|it| async move { Ok(json!(it.child.screen(quiet).await?).to_string()) })
    }
}

/// What has been fetched waits here, so that a read which is cancelled loses nothing.
#[pyclass(frozen, module = "eip._native")]
pub(crate) struct Stream(Owned<Fetching>);

struct Fetching {
    stream: tokio::sync::Mutex<OutputStream>,
    /// The bytes, and how many the daemon has dropped so far.
    fetched: Mutex<(Vec<u8>, u64)>,
}

impl Stream {
    fn new(stream: OutputStream) -> Result<Self> {
        Owned::new(Fetching { stream: stream.into(), fetched: Mutex::default() }).map(Self)
    }
}

#[pymethods]
impl Stream {
    /// Waits until there is something to take, or the stream has ended.
    fn fetch(&self) -> Result<Call> {
        let it = self.0.share()?;
        Ok(Call::new(async move {
            let mut stream = it.stream.lock().await;
            while it.fetched.lock().0.is_empty()
                && let Some(chunk) = stream.try_next().await?
            {
                *it.fetched.lock() = (chunk.into(), stream.dropped());
            }
            Ok(())
        }))
    }

    fn take(&self) -> Result<(Vec<u8>, u64)> {
        let it = self.0.share()?;
        let (bytes, dropped) = &mut *it.fetched.lock();
        Ok((std::mem::take(bytes), *dropped))
    }
}

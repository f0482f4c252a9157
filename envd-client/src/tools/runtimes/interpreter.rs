//! A runtime's process, and the lines of JSON that pass between it and the host.

use std::sync::Arc;
use std::time::Duration;

use eip_spec::types::RequestedSignal;
use futures_util::future::{BoxFuture, ready};
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::sync::CancellationToken;

use super::execution::{Execution, Outcome, Report};
use crate::tools::{Answer, Failure, Reply};
use crate::{Child, ChildStdin, Result, tasks};

const START_PATIENCE: Duration = Duration::from_secs(60);
/// A runtime that has not answered an interruption within this long is killed.
const GRACE: Duration = Duration::from_secs(5);
const MAX_MESSAGE_BYTES: usize = 16 << 20;

type CallTool<'a> = dyn Fn(String, Value) -> BoxFuture<'a, Answer<Reply>> + Sync + 'a;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Message {
    Running,
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    Output {
        output: Map<String, Value>,
    },
    Picture {
        data: String,
    },
    Call {
        #[serde(default)]
        id: Value,
        tool: String,
        #[serde(default)]
        arguments: Value,
    },
    Done {
        value: Option<String>,
        error: Option<String>,
    },
    /// What the host puts in place of a line that it cannot read.
    #[serde(skip)]
    Unreadable,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    /// It has been sent code, and has not said that it runs.
    Asked,
    Running,
    Ended,
}

pub(super) struct Interpreter {
    child: Child,
    requests: mpsc::UnboundedSender<String>,
    messages: mpsc::Receiver<Result<Message>>,
    phase: Phase,
    /// The id of a call whose reply the code is waiting for.
    unanswered: Option<Value>,
    /// They do the I/O, so that a caller who leaves cuts no line in two.
    _pumps: JoinSet<()>,
}

impl Interpreter {
    pub(super) fn new(mut child: Child) -> Self {
        let (requests, unsent) = mpsc::unbounded_channel();
        let (received, messages) = mpsc::channel(4);
        let lines = FramedRead::new(
            child.stdout().pushed(),
            LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES),
        );
        let said = lines.map(|line| match line {
            Ok(line) => Ok(serde_json::from_str(&line).unwrap_or(Message::Unreadable)),
            Err(LinesCodecError::Io(cause)) => {
                cause.downcast().map_or(Ok(Message::Unreadable), Err)
            }
            Err(LinesCodecError::MaxLineLengthExceeded) => Ok(Message::Unreadable),
        });
        let printed = (child.stderr().pushed())
            .map_ok(|bytes| Message::Stderr { text: String::from_utf8_lossy(&bytes).into() });
        let mut pumps = JoinSet::new();
        pumps.spawn(send(unsent, child.stdin.take()));
        pumps.spawn(receive(said, received.clone()));
        pumps.spawn(receive(printed, received));
        Self { child, requests, messages, phase: Phase::Idle, unanswered: None, _pumps: pumps }
    }

    /// Also tells whether the runtime began the code.
    pub(super) async fn run(
        &mut self,
        request: &Value,
        limit: Duration,
        canceled: &CancellationToken,
        call: &CallTool<'_>,
    ) -> Answer<(Execution, bool)> {
        let mut report = Report::default();
        self.write(request);
        self.phase = Phase::Asked;
        for (phase, limit) in [(Phase::Asked, START_PATIENCE), (Phase::Running, limit)] {
            let following = timeout(limit, self.follow(phase, &mut report, call));
            let (outcome, why) = match canceled.run_until_cancelled(following).await {
                Some(Ok(followed)) => {
                    followed?;
                    continue;
                }
                Some(Err(_)) => (
                    Outcome::Timeout,
                    format!("It timed out after {} seconds.", limit.as_secs_f64()),
                ),
                None => (Outcome::Canceled, "It was canceled.".into()),
            };
            self.interrupt(&mut report).await?;
            report.execution.outcome = outcome;
            let error = &mut report.execution.error;
            *error = Some(error.take().map_or(why.clone(), |told| format!("{told}\n{why}")));
            break;
        }
        let has_begun = report.has_begun;
        Ok((report.finish(), has_begun))
    }

    /// Takes messages for as long as it is in this phase. It may be dropped at any point.
    async fn follow(
        &mut self,
        phase: Phase,
        report: &mut Report,
        call: &CallTool<'_>,
    ) -> Answer<()> {
        while self.phase == phase {
            let Some(message) = self.messages.recv().await else {
                let status = self.child.wait().await.map_err(Failure::doubt)?;
                report.end(None, Some(format!("Its process ended: {status}.")));
                self.phase = Phase::Ended;
                break;
            };
            match message.map_err(Failure::doubt)? {
                Message::Running => (self.phase, report.has_begun) = (Phase::Running, true),
                Message::Stdout { text } => report.stdout.push(&text),
                Message::Stderr { text } => report.stderr.push(&text),
                Message::Output { output } => report.add_output(output),
                Message::Picture { data } => report.add_picture(&data),
                Message::Call { id, tool, arguments } => {
                    self.unanswered = Some(id);
                    let reply = match call(tool, arguments).await {
                        Ok(reply) => reply,
                        Err(Failure::Plain(why)) => Reply::failure(why),
                        Err(Failure::Unreached(why) | Failure::Doubt(why)) => {
                            return Err(Failure::Doubt(why));
                        }
                    };
                    self.answer(&reply);
                }
                Message::Done { value, error } => {
                    report.end(value, error);
                    (self.phase, report.has_begun) = (Phase::Idle, true);
                }
                Message::Unreadable => {
                    let why = "It sent a line that is no message, or has over 16 MiB.";
                    report.end(None, Some(why.into()));
                    // The code may have run all the same.
                    report.has_begun = true;
                    self.kill().await?;
                }
                Message::Unknown => {}
            }
        }
        Ok(())
    }

    /// Ends the execution, and only if it must the runtime.
    async fn interrupt(&mut self, report: &mut Report) -> Answer<()> {
        let refusal = || Reply::failure("the execution has been interrupted".into());
        let refuse = |_, _| ready(Ok(refusal())).boxed();
        let interrupting = async {
            // Until then, a signal would be lost, or end a runtime that is still starting.
            self.follow(Phase::Asked, report, &refuse).await?;
            if self.phase == Phase::Running {
                self.child.signal(RequestedSignal::Interrupt).await.map_err(Failure::doubt)?;
                self.answer(&refusal());
            }
            self.follow(Phase::Running, report, &refuse).await
        };
        match timeout(GRACE, interrupting).await {
            Ok(interrupted) => interrupted,
            Err(_) => self.kill().await,
        }
    }

    async fn kill(&mut self) -> Answer<()> {
        self.phase = Phase::Ended;
        self.child.kill().await.map(drop).map_err(Failure::doubt)
    }

    fn answer(&mut self, Reply { text, is_error, .. }: &Reply) {
        if let Some(id) = self.unanswered.take() {
            self.write(&json!({ "type": "reply", "id": id, "text": text, "is_error": is_error }));
        }
    }

    fn write(&self, message: &Value) {
        // A runtime that no longer reads is found out by its end, or by the timeout.
        _ = self.requests.send(format!("{message}\n"));
    }

    fn is_busy(&self) -> bool {
        matches!(self.phase, Phase::Asked | Phase::Running)
    }
}

async fn send(mut lines: mpsc::UnboundedReceiver<String>, stdin: Option<ChildStdin>) {
    let Some(mut stdin) = stdin else { return };
    while let Some(line) = lines.recv().await
        && stdin.write_all(line.as_bytes()).await.is_ok()
    {}
}

async fn receive(
    mut messages: impl Stream<Item = Result<Message>> + Unpin,
    to: mpsc::Sender<Result<Message>>,
) {
    while let Some(message) = messages.next().await
        && to.send(message).await.is_ok()
    {}
}

/// Where a runtime's process is, once it has been used.
pub(super) type Seat = Arc<Mutex<Option<Interpreter>>>;

/// The use of a runtime. If it is dropped during an execution, the next one waits until that is over.
pub(super) struct Turn(Option<OwnedMutexGuard<Option<Interpreter>>>);

impl Turn {
    pub(super) async fn take(seat: Seat) -> Self {
        Self(Some(seat.lock_owned().await))
    }

    fn seat(&mut self) -> &mut Option<Interpreter> {
        self.0.as_mut().expect("only a drop gives up the seat")
    }

    /// Tells whether there was a process, which has ended.
    pub(super) fn clear_if_over(&mut self) -> bool {
        self.seat().take_if(|it| it.phase == Phase::Ended || it.messages.is_closed()).is_some()
    }

    /// `start` is awaited only if there is none. It may give a note.
    pub(super) async fn interpreter_or(
        &mut self,
        start: impl Future<Output = Result<(Interpreter, Option<String>)>>,
    ) -> Result<(&mut Interpreter, Option<String>)> {
        let (interpreter, note) = match self.seat().take() {
            Some(interpreter) => (interpreter, None),
            None => start.await?,
        };
        Ok((self.seat().insert(interpreter), note))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let is_busy = |seat: &mut OwnedMutexGuard<Option<Interpreter>>| {
            seat.as_ref().is_some_and(Interpreter::is_busy)
        };
        let Some(mut seat) = self.0.take_if(is_busy) else { return };
        tasks::in_background(async move {
            if let Some(interpreter) = &mut *seat
                && interpreter.interrupt(&mut Report::default()).await.is_err()
            {
                interpreter.phase = Phase::Ended;
            }
        });
    }
}

//! A command as requests see it.

use std::sync::OnceLock;

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use parking_lot::Mutex;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::{mpsc, watch};

use super::launch::Manner;
use super::memory::KillCount;
use super::output::Output;
use super::stdin::{Feed, Stdin};
use super::table;
use super::terminal::Terminal;
use crate::base::Outcome;
use crate::methods::Resources;
use crate::sys;

/// What a shell exits with when its command has been killed.
const KILLED_IN_A_SHELL: i32 = 128 + libc::SIGKILL;

/// ```text
/// running ─▶ ended, cleanup pending ─▶ settled: cleanup complete or failed
/// ```
#[derive(Debug)]
pub(crate) struct Process {
    pub(super) serial: u64,
    pub(super) pid: i32,
    pub(super) keeps_descendants: bool,
    pub(super) command_line: String,
    pub(super) stdin: Stdin,
    pub(super) terminal: Option<Terminal>,
    /// Stdout and stderr.
    pub(super) streams: [Output; 2],
    status: watch::Sender<ProcessStatus>,
    requests: mpsc::UnboundedSender<Request>,
    /// Why the daemon gave the command up, if it did.
    failure: OnceLock<Error>,
    causes: Mutex<Causes>,
}

/// What a standard status cannot say.
#[derive(Debug)]
struct Causes {
    kills_before: KillCount,
    out_of_memory: Option<OutOfMemory>,
    signal: Option<i32>,
}

impl Causes {
    fn since(kills_before: KillCount) -> Self {
        Self { kills_before, out_of_memory: None, signal: None }
    }
}

/// What a handler asks of the command's supervisor.
#[derive(Debug)]
pub(super) enum Request {
    Signal(RequestedSignal),
    Stop(Ending),
}

/// How the first process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Exited(i32),
    Signaled(i32),
    TimedOut,
    Cancelled,
}

impl Ending {
    pub(super) const KILLED: Self = Self::Signaled(libc::SIGKILL);
}

impl Process {
    pub(super) fn new(
        resources: &Resources,
        feed: &Feed,
        manner: Manner,
        (pid, kills_before): (i32, KillCount),
        pipes: [Receiver; 2],
        terminal: Option<Terminal>,
    ) -> (Self, mpsc::UnboundedReceiver<Request>) {
        let serial = resources.common.next_serial();
        let running = ProcessStatus::new(Phase::Running, Cleanup::Pending);
        let (requests, receiver) = mpsc::unbounded_channel();
        let [stdout, stderr] = pipes;
        let process = Self {
            stdin: Stdin::new(feed, terminal.is_some()),
            terminal,
            serial,
            pid,
            keeps_descendants: manner.keeps_descendants,
            command_line: manner.command_line,
            streams: [(0, stdout), (1, stderr)].map(|(stream, pipe)| {
                Output::new(resources, table::reference(serial, stream), manner.overflow, pipe)
            }),
            status: watch::Sender::new(ProcessStatus {
                started_at: Some(crate::base::now()),
                ..running
            }),
            requests,
            failure: OnceLock::new(),
            causes: Causes::since(kills_before).into(),
        };
        (process, receiver)
    }

    pub(super) fn status(&self) -> ProcessStatus {
        self.status.borrow().clone()
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.status.borrow().cleanup != Cleanup::Pending
    }

    /// Whether all that still runs of it is what its first process has left behind.
    pub(super) fn is_left_over(&self) -> bool {
        let status = self.status.borrow();
        self.keeps_descendants
            && status.phase != Phase::Running
            && status.cleanup == Cleanup::Pending
    }

    pub(super) async fn ended(&self) {
        // We hold the sender, so it cannot fail.
        _ = self.status.subscribe().wait_for(|status| status.phase != Phase::Running).await;
    }

    pub(super) async fn settled(&self) {
        // We hold the sender, so it cannot fail.
        _ = self.status.subscribe().wait_for(|status| status.cleanup != Cleanup::Pending).await;
    }

    /// Waits until all that has been printed so far is stored.
    pub(super) async fn caught_up(&self) {
        futures_util::future::join_all(self.streams.iter().map(Output::caught_up)).await;
    }

    /// Tells whether the command was still running.
    pub(super) fn signal(&self, signal: RequestedSignal) -> bool {
        self.status.borrow().phase == Phase::Running
            && self.requests.send(Request::Signal(signal)).is_ok()
    }

    /// Kills the tree. `ending` becomes its status, unless it has ended by itself.
    pub(super) fn stop(&self, ending: Ending) {
        // With no supervisor, the command has ended already.
        _ = self.requests.send(Request::Stop(ending));
    }

    /// Kills the tree, and makes `failure` its status however it has ended. The first failure stands.
    pub(super) fn fail(&self, failure: Error) {
        if self.failure.set(failure).is_ok() {
            self.stop(Ending::KILLED);
        }
    }

    /// Makes `failure` its status, and leaves it to end by itself.
    pub(super) fn doom(&self, failure: Error) {
        self.failure.get_or_init(|| failure);
    }

    pub(super) fn summary(&self) -> ProcessSummary {
        ProcessSummary::new(table::handle(self.serial), self.command_line.clone(), self.status())
    }

    pub(super) fn failure(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(lost)
    }

    /// For a lasting shell, whose next script has causes of its own.
    pub(super) fn forget_causes(&self) {
        *self.causes.lock() = Causes::since(KillCount::now());
    }

    /// For an ending that the daemon has not forced.
    pub(super) fn note_causes(&self, ending: Ending) {
        let mut causes = self.causes.lock();
        if let Ending::KILLED | Ending::Exited(KILLED_IN_A_SHELL) = ending {
            causes.out_of_memory = causes.kills_before.has_risen();
        }
        if let Ending::Signaled(number) = ending {
            causes.signal = Some(number);
        }
    }

    pub(super) fn explain(&self) -> XProcessExplainResult {
        let status = self.status();
        let causes = self.causes.lock();
        let signal =
            (status.phase == Phase::Signaled).then(|| causes.signal.unwrap_or(libc::SIGKILL));
        XProcessExplainResult::new(
            signal.map(|number| NumberedSignal::new(number, sys::keeper::signal_name(number))),
            causes.out_of_memory.clone(),
            (status.phase == Phase::Failed).then(|| self.failure().message),
        )
    }

    /// Without an `ending`, nobody saw the first process end.
    pub(super) fn publish(&self, ending: Option<Ending>, cleanup: Cleanup) {
        use TerminationReason as Reason;
        let failure = self.failure.get().map(Error::kind);
        let (phase, reason, exit_code, signal) = match (failure, ending) {
            (Some(ErrorType::OutputLimitExceeded), _) => {
                (Phase::Failed, Reason::OutputLimit, None, None)
            }
            (Some(_), _) | (None, None) => (Phase::Failed, Reason::BackendLost, None, None),
            (_, Some(Ending::Exited(code))) => (Phase::Exited, Reason::Exit, Some(code), None),
            (_, Some(Ending::Signaled(number))) => {
                (Phase::Signaled, Reason::Signal, None, name(number))
            }
            (_, Some(Ending::TimedOut)) => (Phase::TimedOut, Reason::Timeout, None, None),
            (_, Some(Ending::Cancelled)) => (Phase::Cancelled, Reason::Cancelled, None, None),
        };
        self.stdin.end();
        self.status.send_modify(|status| {
            let ended_at = status.ended_at.or_else(|| Some(crate::base::now()));
            let termination_reason = Some(reason);
            *status = ProcessStatus {
                phase,
                termination_reason,
                exit_code,
                signal,
                ended_at,
                cleanup,
                ..*status
            };
        });
    }

    pub(super) fn output(&self) -> Outcome<ProcessOutput> {
        let [stdout, stderr] = &self.streams;
        Ok(ProcessOutput::new(stdout.info()?, stderr.info()?))
    }

    pub(super) fn info(&self, resources: &Resources) -> Outcome<ProcessInfo> {
        Ok(ProcessInfo {
            handle: table::handle(self.serial),
            device_id: resources.common.settings.device_id.clone(),
            session_id: resources.session_id.clone(),
            generation: resources.common.generation,
            status: self.status(),
            stdin_open: self.stdin.is_open(),
            output: self.output()?,
        })
    }
}

fn lost() -> Error {
    Error::new(
        ErrorType::UnknownOutcome,
        "the command was ended, and its status was lost with its keeper",
    )
}

fn name(signal: i32) -> Option<Signal> {
    match signal {
        libc::SIGINT => Some(Signal::Interrupt),
        libc::SIGTERM => Some(Signal::Terminate),
        libc::SIGKILL => Some(Signal::Kill),
        _ => None,
    }
}

//! How a command ended.

use std::fmt;

use eip_spec::Method;
use eip_spec::types::{
    OutOfMemory, Phase, ProcessStatus, Signal, TerminationReason, XProcessExplain,
    XProcessExplainResult,
};

use crate::Session;

/// What a shell exits with when its command has been killed.
const KILLED_IN_A_SHELL: i32 = 137;

/// How a command ended.
#[derive(Clone, Debug, PartialEq)]
pub struct ExitStatus {
    standard: ProcessStatus,
    explanation: Option<Box<XProcessExplainResult>>,
}

impl ExitStatus {
    /// Asks the daemon for more, if there may be more to tell. `reference` is one of the command's streams.
    pub(crate) async fn explained(
        session: &Session,
        standard: ProcessStatus,
        reference: &str,
    ) -> Self {
        let is_obscure = match standard.phase {
            Phase::Signaled => matches!(standard.signal, None | Some(Signal::Kill)),
            Phase::Exited => standard.exit_code == Some(KILLED_IN_A_SHELL),
            phase => phase == Phase::Failed,
        };
        let mut status = Self::from(standard);
        // The standard status is true without it, so a failure to ask is no failure of the caller's.
        if is_obscure && session.device().offers(Method::XProcessExplain).await.unwrap_or(false) {
            let explanation = session.call(XProcessExplain::new(reference.into())).await;
            status.explanation = explanation.ok().map(Box::new);
        }
        status
    }

    /// Whether it exited with 0.
    pub fn success(&self) -> bool {
        self.code() == Some(0)
    }

    /// The exit code, if it exited by itself.
    pub fn code(&self) -> Option<i32> {
        self.standard.exit_code
    }

    /// The number of the signal that ended it. A daemon that is not `envd` names only 2, 9 and 15.
    pub fn signal(&self) -> Option<i32> {
        match self.standard.signal {
            Some(Signal::Interrupt) => Some(2),
            Some(Signal::Kill) => Some(9),
            Some(Signal::Terminate) => Some(15),
            _ => Some(self.explanation.as_ref()?.signal.as_ref()?.number),
        }
    }

    /// Whether it was killed for running out of time.
    pub fn timed_out(&self) -> bool {
        self.standard.phase == Phase::TimedOut
    }

    /// Present if it, or the command that it ran as a shell, was killed as memory ran out.
    pub fn out_of_memory(&self) -> Option<&OutOfMemory> {
        self.explanation.as_ref()?.out_of_memory.as_ref()
    }

    /// All that the standard status says: the signal, the times, and whether the tree is gone.
    pub fn details(&self) -> &ProcessStatus {
        &self.standard
    }
}

impl From<ProcessStatus> for ExitStatus {
    fn from(standard: ProcessStatus) -> Self {
        Self { standard, explanation: None }
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(OutOfMemory { limit_bytes, .. }) = self.out_of_memory() {
            return match limit_bytes {
                Some(bytes) => write!(f, "killed at the memory limit of {} MiB", bytes >> 20),
                None => f.write_str("killed because memory ran out"),
            };
        }
        let explanation = self.explanation.as_deref();
        match (self.code(), self.standard.signal, self.standard.termination_reason) {
            (Some(code), ..) => write!(f, "exit code {code}"),
            (_, Some(signal), _) => write!(f, "ended by the {signal} signal"),
            (.., Some(TerminationReason::Signal)) => {
                match explanation.and_then(|told| told.signal.as_ref()) {
                    Some(signal) => {
                        write!(f, "ended by signal {} ({})", signal.number, signal.name)
                    }
                    None => f.write_str("ended by a signal that this daemon does not name"),
                }
            }
            (.., Some(TerminationReason::Timeout)) => f.write_str("timed out"),
            (.., Some(TerminationReason::OutputLimit)) => f.write_str(
                "killed for writing too much (max_output_bytes_per_stream, max_spool_bytes)",
            ),
            (.., Some(TerminationReason::BackendLost)) => {
                match explanation.and_then(|told| told.failure.as_ref()) {
                    Some(failure) => write!(f, "given up by the daemon: {failure}"),
                    None => f.write_str("lost by the daemon"),
                }
            }
            _ => self.standard.phase.fmt(f),
        }
    }
}

//! The audit log: a JSON line for each command, change, transfer, tunnel and refusal.
//!
//! Each line is one write on the caller's thread, so that a command's first line is in the file before the
//! command exists.

mod entry;
mod trail;

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::envelope::Request;
use eip_spec::types::ProcessStatus;
use eip_spec::{Class, Effect, Error, ErrorType, Method, WhenFull};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::time::Instant;

pub use self::entry::Entry;
use self::trail::Trail;
use crate::Caller;

/// Anyone can be turned away, and must not fill the disk by that.
const STRANGERS_PER_SECOND: u32 = 10;
/// How many mutations are remembered. A ledger must remember more, so that none of them can run again.
pub const REMEMBERED_CALLS: usize = 4_096;

/// What becomes of a call while the log cannot be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    /// It is denied, unless it only looks, or ends work.
    #[default]
    Refuse,
    /// It runs.
    Continue,
}

/// One log.
#[derive(Debug)]
pub struct Audit {
    trail: Mutex<Trail>,
    on_failure: OnFailure,
    seen: Mutex<Seen>,
    hasher: RandomState,
    strangers: Mutex<Strangers>,
}

/// The latest mutations, so that one which is sent again is not told twice.
#[derive(Debug, Default)]
struct Seen {
    told: HashMap<u64, Told>,
    oldest_first: VecDeque<u64>,
}

/// How much of a mutation is in the log.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Told {
    Request,
    Outcome,
}

#[derive(Debug)]
struct Strangers {
    second_began: Instant,
    listed: u32,
    unlisted: u64,
}

/// A call whose outcome is still to be told.
#[derive(Debug)]
pub struct Call {
    audit: Arc<Audit>,
    entry: Entry,
    method: Method,
    /// Its key in [`Audit::seen`].
    key: Option<u64>,
    is_recorded: bool,
}

/// A command that has outlasted the call which started it.
#[derive(Debug)]
pub struct Started {
    audit: Arc<Audit>,
    entry: Entry,
}

impl Audit {
    /// Appends to the file, which is made if need be.
    pub fn open(path: &Path, on_failure: OnFailure) -> Result<Arc<Self>, crate::Error> {
        let trail = Trail::open(path.into())
            .map_err(crate::Error::during(format_args!("cannot open the audit log {path:?}")))?;
        Ok(Arc::new(Self {
            trail: trail.into(),
            on_failure,
            seen: Mutex::default(),
            hasher: RandomState::new(),
            strangers: Strangers { second_began: Instant::now(), listed: 0, unlisted: 0 }.into(),
        }))
    }

    /// Records a request of `who`, before it runs. It gives nothing for one that has been told in full.
    pub fn begin(
        self: &Arc<Self>,
        who: Entry,
        is_read_only: bool,
        method: Method,
        request: &Request,
    ) -> Option<Call> {
        let session = request.session.as_deref();
        let key = (method.class() == Class::Replayed && !is_read_only)
            .then(|| self.hasher.hash_one((session, method, request.params.get())));
        let told = key.and_then(|key| self.note(key, Told::Request));
        if told == Some(Told::Outcome) {
            return None;
        }
        let entry = who.with("session", session).with("method", method.name());
        let entry = entry.with_params(request.params);
        let is_recorded = match method.effect() {
            Effect::Looks => true,
            Effect::Starts if !is_read_only && told.is_none() => {
                self.write(entry.clone().line("requested"))
            }
            _ => self.trail.lock().flush(),
        };
        Some(Call { audit: self.clone(), entry, method, key, is_recorded })
    }

    /// Records what is no call.
    pub fn record(&self, entry: Entry, outcome: &str) {
        self.write(entry.line(outcome));
    }

    /// Fails if a change must not be made now, because it could not be recorded.
    pub fn permit_change(&self) -> Result<(), Error> {
        let is_recorded = self.trail.lock().flush();
        self.permit(is_recorded)
    }

    fn permit(&self, is_recorded: bool) -> Result<(), Error> {
        if is_recorded || self.on_failure == OnFailure::Continue {
            return Ok(());
        }
        let why = "the audit log cannot be written, and nothing is done unrecorded (audit_failure)";
        Err(Error::new(ErrorType::Denied, why).with_field("audit_log"))
    }

    /// Records a refusal of someone with no valid token.
    pub fn turn_away(&self, caller: &Caller, reason: &str) {
        let mut strangers = self.strangers.lock();
        if strangers.second_began.elapsed() >= Duration::from_secs(1) {
            (strangers.second_began, strangers.listed) = (Instant::now(), 0);
        }
        if strangers.listed == STRANGERS_PER_SECOND {
            strangers.unlisted += 1;
            return;
        }
        strangers.listed += 1;
        let unlisted = Some(std::mem::take(&mut strangers.unlisted)).filter(|&count| count > 0);
        self.write(
            Entry::of(caller).with("reason", reason).with("unlisted", unlisted).line("refused"),
        );
    }

    /// Writes what is still held, or says how much is lost.
    pub fn finish(&self) -> Result<(), crate::Error> {
        let unlisted = std::mem::take(&mut self.strangers.lock().unlisted);
        if unlisted > 0 {
            self.write(Entry::default().with("unlisted", unlisted).line("refused"));
        }
        let mut trail = self.trail.lock();
        trail.flush();
        match trail.unwritten() {
            0 => Ok(()),
            lines => {
                Err(crate::Error(format!("{lines} lines of the audit log could not be written")))
            }
        }
    }

    /// Gives how much had been told before.
    fn note(&self, key: u64, told: Told) -> Option<Told> {
        let seen = &mut *self.seen.lock();
        // A repeat must not keep its key here for longer than the ledger keeps its id.
        if let Some(earlier) = seen.told.get_mut(&key) {
            return Some(if told == Told::Outcome {
                std::mem::replace(earlier, told)
            } else {
                *earlier
            });
        }
        seen.told.insert(key, told);
        seen.oldest_first.push_back(key);
        if seen.oldest_first.len() > REMEMBERED_CALLS
            && let Some(oldest) = seen.oldest_first.pop_front()
        {
            seen.told.remove(&oldest);
        }
        None
    }

    fn write(&self, line: String) -> bool {
        self.trail.lock().append(line)
    }
}

impl Call {
    /// Fails if the call must not run, because it could not be recorded.
    pub fn permit(&self) -> Result<(), Error> {
        self.audit.permit(self.is_recorded || self.method.when_full() == WhenFull::Passes)
    }

    /// Its operation id, if it starts a command that outlasts it.
    pub fn starts(&self) -> Option<&str> {
        let starts = matches!(self.method, Method::ProcessStart | Method::XProcessStart);
        self.entry.operation().filter(|_| starts)
    }

    /// Records the answer. If that has started a command, its line is left to the caller.
    pub fn conclude(self, answer: Result<&RawValue, &Error>) -> Option<Started> {
        let starts = self.starts().is_some();
        let Self { audit, entry, method, key, .. } = self;
        match (key, answer) {
            (_, Err(error)) if error.kind() == ErrorType::OperationInProgress => return None,
            // Without a receipt it has not run, and may yet.
            (Some(key), Err(error)) if error.data.receipt.is_none() => {
                audit.seen.lock().told.remove(&key);
            }
            (Some(key), _) if audit.note(key, Told::Outcome) == Some(Told::Outcome) => return None,
            _ => {}
        }
        let only_looks = method.effect() == Effect::Looks;
        let line = match answer {
            Err(error) if only_looks && error.kind() != ErrorType::Denied => return None,
            Err(error) => entry.failure(error),
            Ok(_) if only_looks => return None,
            Ok(result) if starts => {
                return Some(Started { audit, entry: entry.with_result(result) });
            }
            Ok(result) => entry.with_result(result).line("done"),
        };
        audit.write(line);
        None
    }
}

impl Started {
    /// Records its end, or that nobody knows it.
    pub fn end(self, status: Option<&ProcessStatus>) {
        match status {
            Some(status) => self.audit.record(self.entry.with_status(status), "done"),
            None => self.audit.record(self.entry, "unknown"),
        }
    }

    /// Records its start, for a witness who will not see its end.
    pub fn leave(self) {
        self.audit.record(self.entry, "started");
    }
}

//! The audit log: a JSON line for each command, change, transfer, tunnel and refusal.
//!
//! It is written here in the daemon, and not in a worker, where a command could reach it. Each line is one
//! write on the message thread, so that a command's first line is in the file before the command exists.

mod entry;
mod trail;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use eip_spec::envelope::Request;
use eip_spec::{Class, Effect, Error, ErrorType, Method, WhenFull};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::entry::Entry;
use self::trail::Trail;
use crate::base::answer::{Admission, Answer, Work};
use crate::base::lru::Lru;
use crate::base::{Caller, Outcome};
use crate::config::{AuditFailure, Settings};
use crate::methods::{Awaited, REMEMBERED_IDS};
use crate::session::Sessions;

/// Anyone can be turned away, and must not fill the disk by that.
const STRANGERS_PER_SECOND: u32 = 10;

#[derive(Debug)]
pub(super) struct Audit {
    trail: Mutex<Trail>,
    on_failure: AuditFailure,
    /// The latest mutations, so that one which is sent again is not told twice. There are fewer than a
    /// ledger remembers, so none of them can run again.
    seen: Mutex<Lru<u64, Told>>,
    hasher: RandomState,
    strangers: Mutex<Strangers>,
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
struct Call {
    audit: Arc<Audit>,
    sessions: Arc<Sessions>,
    entry: Entry,
    effect: Effect,
    /// Its key in [`Audit::seen`].
    key: Option<u64>,
    /// For a command that outlasts the call.
    end: Option<Awaited>,
}

impl Audit {
    pub(super) fn open(settings: &Settings) -> Result<Option<Arc<Self>>, crate::Error> {
        let Some(path) = &settings.keys.audit_log else { return Ok(None) };
        let trail = Trail::open(path.clone())
            .map_err(crate::Error::during(format_args!("cannot open the audit log {path:?}")))?;
        Ok(Some(Arc::new(Self {
            trail: trail.into(),
            on_failure: settings.keys.audit_failure,
            seen: Mutex::default(),
            hasher: RandomState::new(),
            strangers: Strangers { second_began: Instant::now(), listed: 0, unlisted: 0 }.into(),
        })))
    }

    /// Calls `admit`, unless the call could not be recorded, and records what comes of it.
    pub(super) fn witness(
        self: &Arc<Self>,
        sessions: &Arc<Sessions>,
        caller: &Caller,
        method: Method,
        request: &Request,
        admit: impl FnOnce() -> Outcome<Admission>,
    ) -> Outcome<Admission> {
        let session = request.session.as_deref();
        let key = (method.class() == Class::Replayed && !caller.is_read_only)
            .then(|| self.hasher.hash_one((session, method, request.params.get())));
        let told = key.and_then(|key| self.note(key, Told::Request));
        if told == Some(Told::Outcome) {
            return admit();
        }
        let entry = Entry::of(caller).with("session", session).with("method", method.name());
        let entry = entry.with_params(request.params);
        let end = (session.zip(entry.operation()))
            .filter(|_| matches!(method, Method::ProcessStart | Method::XProcessStart))
            .map(|(session, operation)| sessions.common.endings.expect(session, operation));
        let is_recorded = match method.effect() {
            Effect::Looks => true,
            Effect::Starts if !caller.is_read_only && told.is_none() => {
                self.write(entry.clone().line("requested"))
            }
            _ => self.trail.lock().flush(),
        };
        let may_run = is_recorded
            || self.on_failure == AuditFailure::Continue
            || method.when_full() == WhenFull::Passes;
        let why =
            "the daemon cannot write its audit log, and does nothing unrecorded (audit_failure)";
        let admission = if may_run {
            admit()
        } else {
            Err(Error::new(ErrorType::Denied, why).with_field("audit_log"))
        };
        let call = Call {
            audit: self.clone(),
            sessions: sessions.clone(),
            entry,
            effect: method.effect(),
            key,
            end,
        };
        match admission {
            Ok(Admission::Accepted(Work { future, tracker })) => {
                let future = future.inspect(|answer| call.conclude(answer)).boxed();
                return Ok(Admission::Accepted(Work { future, tracker }));
            }
            Ok(Admission::Answered(ref answer)) => call.conclude(answer),
            Err(ref refusal) => call.conclude(&Err(refusal.clone())),
        }
        admission
    }

    pub(super) fn turn_away(&self, caller: &Caller, reason: &str) {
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

    pub(super) fn finish(&self) -> Result<(), crate::Error> {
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
        let mut seen = self.seen.lock();
        // A repeat must not keep its key here for longer than the ledger keeps its id.
        if let Some(earlier) = seen.peek(&key) {
            return Some(if told == Told::Outcome {
                std::mem::replace(earlier, told)
            } else {
                *earlier
            });
        }
        seen.insert(key, told, Instant::now());
        if seen.len() > REMEMBERED_IDS / 4 {
            seen.evict(|_| true);
        }
        None
    }

    fn write(&self, line: String) -> bool {
        self.trail.lock().append(line)
    }
}

impl Call {
    fn conclude(self, answer: &Answer) {
        let Self { audit, sessions, entry, effect, key, end } = self;
        match (key, answer) {
            (_, Err(error)) if error.kind() == ErrorType::OperationInProgress => return,
            // Without a receipt it has not run, and may yet.
            (Some(key), Err(error)) if error.data.receipt.is_none() => {
                _ = audit.seen.lock().remove(&key)
            }
            (Some(key), _) if audit.note(key, Told::Outcome) == Some(Told::Outcome) => return,
            _ => {}
        }
        let line = match (answer, end) {
            (Err(error), _) => {
                if effect == Effect::Looks && error.kind() != ErrorType::Denied {
                    return;
                }
                entry.failure(error)
            }
            (Ok(_), _) if effect == Effect::Looks => return,
            (Ok(result), None) => entry.with_result(result).line("done"),
            (Ok(result), Some(end)) => {
                let entry = entry.with_result(result);
                sessions.tasks.spawn(async move {
                    audit.write(match end.await {
                        Ok(status) => entry.with_status(&status).line("done"),
                        Err(_) => entry.line("unknown"),
                    })
                });
                return;
            }
        };
        audit.write(line);
    }
}

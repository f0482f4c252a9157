//! Which operations of a Session are running, and how the finished ones ended.
//!
//! ```text
//! unknown ─▶ running ─▶ finished ─▶ collected ─▶ unknown
//!               └─ a method without replay ─────────▲
//! ```

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Weak;
use std::time::Duration;

use eip_spec::types::{CancelStatus, Receipt};
use eip_spec::{Class, Error, ErrorType, Sha256Digest};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::base::answer::Answer;
use crate::base::lru::Lru;
use crate::base::quota::Charge;
use crate::methods::command::Process;

/// How many collected ids a Session refuses to run again.
pub(crate) const REMEMBERED_IDS: usize = 16_384;

#[derive(Debug, Default)]
pub(super) struct Ledger {
    running: HashMap<String, (Sha256Digest, CancellationToken)>,
    finished: Lru<String, Record>,
    collected: Collected,
}

#[derive(Debug)]
pub(super) struct Record {
    pub(super) answer: Answer,
    pub(super) receipt: Receipt,
    /// The command that this operation started. While it runs, a replay must find it.
    pub(super) started: Option<Weak<Process>>,
    pub(super) _charges: [Charge; 2],
}

impl Record {
    fn may_go(&self) -> bool {
        self.started.as_ref().and_then(Weak::upgrade).is_none_or(|process| process.is_settled())
    }
}

impl Ledger {
    /// Gives the answer to an id that is known. Otherwise the operation is now running.
    pub(super) fn begin(
        &mut self,
        id: &str,
        (class, digest): (Class, Sha256Digest),
        cancel: &CancellationToken,
        now: Instant,
    ) -> Option<Answer> {
        let refuse = |kind, why: &str| Some(Err(Error::new(kind, why)));
        let reused = || refuse(ErrorType::Conflict, "that operation id belongs to another request");
        if let Some((running, _)) = self.running.get(id) {
            if *running != digest {
                return reused();
            }
            return refuse(ErrorType::OperationInProgress, "that operation is still running");
        }
        if let Some(record) = self.finished.renew(id, now) {
            if record.receipt.request_digest != digest {
                return reused();
            }
            return Some(record.answer.clone());
        }
        if class == Class::Replayed && self.collected.contains(id) {
            let why = "that operation has run, but its record has been collected";
            return refuse(ErrorType::UnknownOutcome, why);
        }
        self.running.insert(id.into(), (digest, cancel.clone()));
        None
    }

    /// Ends a running operation. Without a record, its id is free again.
    pub(super) fn end(&mut self, id: &str, record: Option<Record>, now: Instant) {
        if let (Some((id, _)), Some(record)) = (self.running.remove_entry(id), record) {
            self.finished.insert(id, record, now);
        }
    }

    pub(super) fn cancel(&mut self, id: &str, now: Instant) -> CancelStatus {
        if let Some((_, cancel)) = self.running.get(id) {
            cancel.cancel();
            CancelStatus::CancellationRequested
        } else if self.finished.renew(id, now).is_some() {
            CancelStatus::AlreadyTerminal
        } else {
            CancelStatus::NotFound
        }
    }

    pub(super) fn receipt(&mut self, id: &str, now: Instant) -> Option<Receipt> {
        self.finished.renew(id, now).map(|record| record.receipt.clone())
    }

    pub(super) fn is_running(&self, id: &str) -> bool {
        self.running.contains_key(id)
    }

    pub(super) fn record(&mut self, id: &str, now: Instant) -> Option<&Record> {
        self.finished.renew(id, now).map(|record| &*record)
    }

    pub(super) fn evict(&mut self) -> bool {
        self.finished.evict(Record::may_go).map(|(id, _)| self.collected.insert(&id)).is_some()
    }

    /// Collects the records that have not been used for `ttl`, and says when the next one is due.
    pub(super) fn expire(&mut self, now: Instant, ttl: Duration) -> Instant {
        for (id, _) in self.finished.expire(now, ttl, Record::may_go) {
            self.collected.insert(&id);
        }
        self.finished.next_expiry(now, ttl)
    }
}

/// The latest collected ids, as keyed hashes: eight bytes each, and nobody can aim for a collision.
#[derive(Debug, Default)]
struct Collected {
    hasher: RandomState,
    hashes: HashSet<u64>,
    oldest_first: VecDeque<u64>,
}

impl Collected {
    fn contains(&self, id: &str) -> bool {
        self.hashes.contains(&self.hasher.hash_one(id))
    }

    fn insert(&mut self, id: &str) {
        if self.oldest_first.len() == REMEMBERED_IDS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.hashes.remove(&oldest);
        }
        let hash = self.hasher.hash_one(id);
        self.hashes.insert(hash);
        self.oldest_first.push_back(hash);
    }
}

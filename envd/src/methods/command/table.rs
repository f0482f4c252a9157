//! A Session's commands, by handle and by output reference.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::types::{Cleanup, ProcessSummary};
use eip_spec::{Error, ErrorType, RetryHint};
use tokio::time::Instant;

use super::output::Output;
use super::process::Process;
use super::saved::Saved;
use crate::base::Outcome;
use crate::base::lru::Lru;
use crate::base::quota::{Charge, Resource};

pub(super) fn handle(serial: u64) -> String {
    format!("process-{serial}")
}

pub(super) fn reference(serial: u64, stream: usize) -> String {
    format!("{}-{serial}", ["stdout", "stderr"][stream])
}

/// The serial in `name`, if `spell` would have written it just so.
fn serial_in(name: &str, spell: impl Fn(u64) -> String) -> Option<u64> {
    name.rsplit('-').next()?.parse().ok().filter(|&serial| spell(serial) == name)
}

#[derive(Debug, Default)]
pub(crate) struct Commands {
    records: Lru<u64, Record>,
    /// Calls that save output take turns.
    saved: Arc<tokio::sync::Mutex<Option<Saved>>>,
    /// Each command that runs beyond the limit holds a clone.
    spares: Arc<()>,
}

/// A name is valid for as long as its charge is held.
#[derive(Debug)]
struct Record {
    lease: Lease,
    handle: Option<Charge>,
    references: [Option<Charge>; 2],
}

/// A command that a request is using, and which is not collected meanwhile.
#[derive(Clone, Debug)]
pub(super) struct Lease {
    process: Arc<Process>,
    /// Counts the leases, apart from the supervisor's hold on the command.
    users: Arc<()>,
}

impl Deref for Lease {
    type Target = Arc<Process>;

    fn deref(&self) -> &Arc<Process> {
        &self.process
    }
}

impl Record {
    fn may_go(&self) -> bool {
        Arc::strong_count(&self.lease.users) == 1 && self.lease.is_settled()
    }

    fn holds(&self, resource: Resource) -> bool {
        match resource {
            Resource::ProcessRecords => self.handle.is_some(),
            Resource::SpoolBytes => self.lease.streams.iter().any(Output::holds_bytes),
            Resource::Terminals => self.lease.terminal.is_some(),
            _ => true,
        }
    }

    fn collect(self) {
        self.lease.streams.iter().for_each(Output::release);
    }
}

impl Commands {
    /// Oldest first, with or without a handle.
    pub(crate) fn running(&self) -> Vec<ProcessSummary> {
        let all = self.records.values().map(|record| &record.lease);
        let mut running: Vec<_> = all.filter(|process| !process.is_settled()).collect();
        running.sort_by_key(|process| process.serial);
        running.into_iter().map(|process| process.summary()).collect()
    }

    pub(super) fn insert(
        &mut self,
        process: Arc<Process>,
        handle: Option<Charge>,
        references: [Charge; 2],
    ) -> Lease {
        let lease = Lease { process, users: Arc::new(()) };
        let record = Record { lease: lease.clone(), handle, references: references.map(Some) };
        self.records.insert(lease.serial, record, Instant::now());
        lease
    }

    pub(super) fn saved(&self) -> Arc<tokio::sync::Mutex<Option<Saved>>> {
        self.saved.clone()
    }

    pub(super) fn count_left_over(&self) -> u64 {
        self.records.values().filter(|record| record.lease.is_left_over()).count() as u64
    }

    /// The right to run one command beyond the limit, unless `most` others have it.
    pub(super) fn take_spare(&mut self, most: usize) -> Option<Arc<()>> {
        (Arc::strong_count(&self.spares) <= most).then(|| self.spares.clone())
    }

    pub(super) fn renew(&mut self, serial: u64) {
        self.records.renew(&serial, Instant::now());
    }

    fn with_handle(&mut self, name: &str) -> Outcome<&mut Record> {
        serial_in(name, handle)
            .and_then(|serial| self.records.renew(&serial, Instant::now()))
            .filter(|record| record.handle.is_some())
            .ok_or_else(|| {
                let why =
                    "this Session has no such process: it may have been released or collected";
                Error::new(ErrorType::NotFoundOrDenied, why).with_field("handle")
            })
    }

    fn with_reference(&mut self, name: &str) -> Outcome<(&mut Record, usize)> {
        let stream = usize::from(name.starts_with("stderr"));
        serial_in(name, |serial| reference(serial, stream))
            .and_then(|serial| self.records.renew(&serial, Instant::now()))
            .filter(|record| record.references[stream].is_some())
            .map(|record| (record, stream))
            .ok_or_else(unknown_reference)
    }

    pub(super) fn by_handle(&mut self, name: &str) -> Outcome<Lease> {
        self.with_handle(name).map(|record| record.lease.clone())
    }

    /// Oldest first.
    pub(super) fn with_handles_after(&self, after: Option<&str>) -> Outcome<Vec<Lease>> {
        let after = after.map_or(Some(0), |name| serial_in(name, handle)).ok_or_else(|| {
            Error::new(ErrorType::InvalidParams, "after: is not a handle").with_field("after")
        })?;
        let records = self
            .records
            .values()
            .filter(|record| record.handle.is_some() && record.lease.serial > after);
        let mut leases: Vec<_> = records.map(|record| record.lease.clone()).collect();
        leases.sort_unstable_by_key(|lease| lease.serial);
        Ok(leases)
    }

    /// Also tells which stream.
    pub(super) fn by_reference(&mut self, name: &str) -> Outcome<(Lease, usize)> {
        self.with_reference(name).map(|(record, stream)| (record.lease.clone(), stream))
    }

    pub(super) fn release_handle(&mut self, name: &str) -> Outcome<()> {
        let record = self.with_handle(name)?;
        if record.lease.status().cleanup != Cleanup::Complete {
            return Err(Error::new(
                ErrorType::Conflict,
                "the command's tree is not gone; wait for it or kill it",
            ));
        }
        record.handle = None;
        Ok(())
    }

    pub(super) fn release_output(&mut self, name: &str) -> Outcome<()> {
        let (record, stream) = self.with_reference(name)?;
        if record.handle.is_some() || !record.lease.is_settled() {
            let why = "the output belongs to a process; call `process.release` first";
            return Err(Error::new(ErrorType::Conflict, why).with_hint(RetryHint::AfterRefresh));
        }
        record.references[stream] = None;
        record.lease.streams[stream].release();
        if record.references.iter().all(Option::is_none) {
            let serial = record.lease.serial;
            self.records.remove(&serial);
        }
        Ok(())
    }

    /// Collects the least recently used finished command that holds some of `resource`.
    pub(crate) fn evict(&mut self, resource: Resource) -> bool {
        let evicted = self.records.evict(|record| record.holds(resource) && record.may_go());
        evicted.map(|(_, record)| record.collect()).is_some()
    }

    /// Collects the commands that have not been used for `ttl`, and says when the next one is due.
    pub(crate) fn expire(&mut self, now: Instant, ttl: Duration) -> Instant {
        for (_, record) in self.records.expire(now, ttl, Record::may_go) {
            record.collect();
        }
        self.records.next_expiry(now, ttl)
    }
}

pub(super) fn unknown_reference() -> Error {
    let why = "this Session has no such output: it may have been released or collected";
    Error::new(ErrorType::InvalidHandle, why).with_field("reference")
}

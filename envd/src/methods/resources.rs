//! What one Session owns.
//!
//! Each table has a lock of its own. None is held across an `await`.

use std::cmp::Reverse;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::{DevicePath, Scope};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::command::{Commands, Shells};
use super::files::{Cursors, Watches};
use super::ledger::Ledger;
use super::transfer::{Listeners, Transfers};
use super::{Common, Controlled};
use crate::base::fence::Fence;
use crate::base::quota::{Account, Charge, Exhausted, Resource};
use crate::base::tasks::Tasks;
use crate::base::threads::blocking;
use crate::base::{Limits, millis};

/// How long a close waits for commands and calls to end. The published client waits five seconds.
pub(crate) const CLOSE_PATIENCE: Duration = Duration::from_millis(4500);

#[derive(Debug)]
pub(crate) struct Resources {
    pub(super) session_id: String,
    pub(crate) working_directory: DevicePath,
    pub(super) fence: Fence,
    pub(super) common: Arc<Common>,
    pub(crate) account: Arc<Account>,
    pub(super) ledger: Mutex<Ledger>,
    pub(super) commands: Mutex<Commands>,
    pub(super) shells: Mutex<Shells>,
    pub(super) cursors: Mutex<Cursors>,
    pub(super) watches: Mutex<Watches>,
    pub(super) transfers: Mutex<Transfers>,
    pub(super) listeners: Mutex<Listeners>,
    pub(crate) egress: Mutex<Option<Controlled>>,
    #[cfg(feature = "checkpoints")]
    pub(super) parcels: Mutex<super::checkpoints::Parcels>,
    /// By operation id.
    #[cfg(feature = "checkpoints")]
    pub(super) progress: Mutex<std::collections::HashMap<String, eip_spec::types::Progress>>,
    #[cfg(feature = "desktop")]
    pub(super) seat: Mutex<super::desktop::Seat>,
    /// Everything that runs for this Session watches this token, and is tracked by `tasks`.
    pub(super) closing: CancellationToken,
    pub(super) tasks: Tasks,
    /// The daemon is about to stop, so commands get SIGTERM.
    pub(crate) terminating: CancellationToken,
    /// Whether the host has called `environment.readiness`.
    pub(super) is_ready: AtomicBool,
    pub(super) operation_ended: Notify,
    pub(super) command_ended: Notify,
    pub(super) cleanup_failed: AtomicBool,
}

impl Resources {
    pub(crate) fn new(
        common: Arc<Common>,
        session_id: String,
        working_directory: DevicePath,
        fence: Fence,
        account: Arc<Account>,
        closing: CancellationToken,
    ) -> Arc<Self> {
        let resources = Arc::new(Self {
            session_id,
            working_directory,
            fence,
            common,
            account,
            ledger: Mutex::default(),
            commands: Mutex::default(),
            shells: Mutex::default(),
            cursors: Mutex::default(),
            watches: Mutex::default(),
            transfers: Mutex::default(),
            listeners: Mutex::default(),
            egress: Mutex::default(),
            #[cfg(feature = "checkpoints")]
            parcels: Mutex::default(),
            #[cfg(feature = "checkpoints")]
            progress: Mutex::default(),
            #[cfg(feature = "desktop")]
            seat: Mutex::default(),
            closing,
            tasks: Tasks::default(),
            terminating: CancellationToken::new(),
            is_ready: AtomicBool::new(false),
            operation_ended: Notify::new(),
            command_ended: Notify::new(),
            cleanup_failed: AtomicBool::new(false),
        });
        let member = Arc::downgrade(&resources);
        resources.common.members.lock().insert(resources.session_id.clone(), member);
        resources
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.common.settings.limits
    }

    pub(crate) fn running(&self) -> Vec<eip_spec::types::ProcessSummary> {
        self.commands.lock().running()
    }

    /// Charges a resource, first evicting as little finished history as makes room for it.
    pub(super) fn reserve(&self, resource: Resource, amount: u64) -> Result<Charge, Exhausted> {
        loop {
            let limit = match self.account.charge(resource, amount) {
                Ok(charge) => return Ok(charge),
                Err(limit) => limit,
            };
            let evicted = match limit.scope {
                Scope::Session => self.evict(resource),
                // Whoever holds most gives way, so that no Session can starve the others.
                Scope::Device => {
                    let mut sessions = self.common.members();
                    sessions.sort_by_cached_key(|session| Reverse(session.account.used(resource)));
                    sessions.iter().any(|session| session.evict(resource))
                }
            };
            if !evicted {
                return Err(limit);
            }
        }
    }

    fn evict(&self, resource: Resource) -> bool {
        match resource {
            Resource::OperationRecords | Resource::LedgerBytes => self.ledger.lock().evict(),
            Resource::ProcessRecords
            | Resource::SpoolBytes
            | Resource::SpoolObjects
            | Resource::Terminals => self.commands.lock().evict(resource),
            Resource::TransferRecords => self.transfers.lock().evict(),
            _ => false,
        }
    }

    /// Returns when a command has ended. Meanwhile it collects the records whose time is up.
    pub(crate) async fn until_a_command_ends(&self) {
        loop {
            tokio::select! {
                () = self.command_ended.notified() => return,
                () = sleep_until(self.expire_records(Instant::now())) => {}
            }
        }
    }

    /// Collects the records whose time is up, and says when to look again.
    fn expire_records(&self, now: Instant) -> Instant {
        let ttl = millis(self.limits().operation_record_ttl_ms);
        let transfer_ttl = millis(self.limits().file_transfer_record_ttl_ms);
        let ledger = self.ledger.lock().expire(now, ttl);
        let commands = self.commands.lock().expire(now, ttl);
        let transfers = self.transfers.lock().expire(now, transfer_ttl);
        ledger.min(commands).min(transfers).max(now + Duration::from_millis(20))
    }

    /// Ends all that runs, and gives back all that is held. Tells whether everything has ended.
    pub(crate) async fn close(&self) -> bool {
        self.closing.cancel();
        self.transfers.lock().abort_all();
        drop(take(&mut *self.listeners.lock()));
        self.tasks.close();
        let has_ended = timeout(CLOSE_PATIENCE, self.tasks.wait()).await.is_ok();
        #[cfg(feature = "desktop")]
        drop(take(&mut *self.seat.lock()));
        let held = (
            take(&mut *self.commands.lock()),
            take(&mut *self.shells.lock()),
            take(&mut *self.watches.lock()),
            take(&mut *self.transfers.lock()),
            take(&mut *self.ledger.lock()),
            #[cfg(feature = "checkpoints")]
            take(&mut *self.parcels.lock()),
        );
        // Deleting a large spool takes a while.
        let delete = move || {
            drop(held);
            Ok(())
        };
        // Without a thread, it has been deleted on this one.
        _ = blocking(delete).await;
        has_ended && !self.cleanup_failed.load(Relaxed)
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.common.members.lock().remove(&self.session_id);
    }
}

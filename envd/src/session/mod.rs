//! A Session: what it owns, and how it lives and ends.
//!
//! The rest of the engine reaches a Session through [`Session::admit`] for requests, and through
//! [`Session::receive_frame`] and its kin for data. They take and give only what the wire can carry,
//! so a [`Worker`] can stand behind them.

mod hold;
mod ledger;
mod operation;
mod routes;

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::envelope::Request;
use eip_spec::types::*;
use eip_spec::{DevicePath, Error, ErrorType, Method, Scope};
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::hold::Host;
pub(crate) use self::hold::{Hold, TAKE_UP_TIME};
use self::ledger::Ledger;
pub(crate) use self::ledger::REMEMBERED_IDS;
pub(crate) use self::operation::Op;
use crate::carrier::Origin;
use crate::command::{Commands, Shells};
use crate::config::Limits;
use crate::device::Device;
use crate::dispatch::{self, Admission, answer};
use crate::files::{Cursors, Fence, Watches};
use crate::quota::{Account, Charge, Exhausted, Resource};
pub(crate) use crate::threads::blocking;
use crate::transfer::Transfers;
use crate::worker::Worker;
use crate::{Outcome, millis};

/// How long a close waits for commands and calls to end. The published client waits five seconds.
pub(crate) const CLOSE_PATIENCE: Duration = Duration::from_millis(4500);

#[derive(Debug)]
pub(crate) struct Session {
    pub(crate) id: String,
    pub(crate) device: Arc<Device>,
    pub(crate) working_directory: DevicePath,
    pub(crate) fence: Fence,
    /// Behind a boundary it holds all that the tables below would.
    pub(crate) worker: Option<Worker>,
    pub(crate) account: Arc<Account>,
    pub(crate) commands: Mutex<Commands>,
    pub(crate) shells: Mutex<Shells>,
    pub(crate) cursors: Mutex<Cursors>,
    pub(crate) watches: Mutex<Watches>,
    pub(crate) transfers: Mutex<Transfers>,
    /// Everything that runs for this Session watches this token, and is tracked by `tasks`.
    pub(crate) closing: CancellationToken,
    pub(crate) tasks: TaskTracker,
    pub(crate) cleanup_failed: AtomicBool,
    closed: CancellationToken,
    ledger: Mutex<Ledger>,
    presence: Mutex<Presence>,
    presence_changed: Notify,
    is_ready: AtomicBool,
}

/// The signs of life that keep a Session open.
#[derive(Debug)]
struct Presence {
    last_request: Instant,
    carrier: Carrier,
    host: Host,
    /// Whether a worker had a command at the last look. It does not tell when that ends.
    was_running: bool,
}

/// ```text
/// Attached ── connection lost ──▶ Lost ── grace over ──▶ (closed)
///   │ ▲────── session.attach ──────┘
///   └── x.session.park ──▶ Parked ── commands over, retention over ──▶ (closed)
/// ```
#[derive(Debug)]
enum Carrier {
    Attached(Origin),
    Lost {
        since: Instant,
    },
    /// Every connection may use it.
    Parked,
    /// Every connection may use it, and it never expires.
    Lasting,
}

impl Session {
    pub(crate) fn open(
        device: Arc<Device>,
        id: String,
        origin: Option<Origin>,
        (working_directory, fence): (DevicePath, Fence),
        worker: Option<Worker>,
    ) -> Arc<Self> {
        let carrier = origin
            .filter(|_| device.assigned.is_none())
            .map_or(Carrier::Lasting, Carrier::Attached);
        let presence = Presence {
            last_request: Instant::now(),
            carrier,
            host: Host::Awaited,
            was_running: false,
        };
        let shared = worker
            .as_ref()
            .map(|worker| worker.account.clone())
            .or_else(|| device.assigned.clone());
        let session = Arc::new(Self {
            id,
            working_directory,
            fence,
            worker,
            account: shared.unwrap_or_else(|| Account::for_session(&device.account, None)),
            commands: Mutex::default(),
            shells: Mutex::default(),
            cursors: Mutex::default(),
            watches: Mutex::default(),
            transfers: Mutex::default(),
            closing: device.stopping.child_token(),
            tasks: TaskTracker::new(),
            cleanup_failed: AtomicBool::new(false),
            closed: CancellationToken::new(),
            ledger: Mutex::default(),
            presence: Mutex::new(presence),
            presence_changed: Notify::new(),
            is_ready: AtomicBool::new(false),
            device,
        });
        session.device.tasks.spawn(session.clone().live());
        session
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.device.settings.limits
    }

    pub(crate) fn describe(&self) -> SessionResult {
        SessionResult::new(self.device.session_descriptor(&self.id, &self.working_directory))
    }

    pub(crate) fn is_attached_to(&self, origin: &Origin) -> bool {
        match &self.presence.lock().carrier {
            Carrier::Attached(own) => own == origin,
            Carrier::Lost { .. } => false,
            Carrier::Parked | Carrier::Lasting => true,
        }
    }

    pub(crate) fn is_parked(&self) -> bool {
        matches!(self.presence.lock().carrier, Carrier::Parked)
    }

    /// The last use of a parked Session in which nothing runs.
    pub(crate) fn finished_since(&self) -> Option<Instant> {
        let is_busy = [Resource::Processes, Resource::Operations]
            .iter()
            .any(|&held| self.account.used(held) > 0);
        (self.is_parked() && !is_busy).then(|| self.presence.lock().last_request)
    }

    /// A parked Session's retention starts when its last command ends.
    pub(crate) fn note_command_end(&self) {
        if self.is_parked() {
            self.presence.lock().last_request = Instant::now();
        }
    }

    pub(crate) fn admit(
        self: Arc<Self>,
        origin: &Origin,
        method: Method,
        request: &Request,
    ) -> Outcome<Admission> {
        let not_yet = |why| Err(Error::new(ErrorType::NotInitialized, why));
        if method == Method::SessionAttach {
            let SessionAttach {} = dispatch::params(request)?;
            self.attach(origin);
        } else if !self.is_attached_to(origin) {
            return not_yet(
                "the Session is not attached to this connection; call `session.attach`",
            );
        }
        self.note_request(method);
        match method {
            _ if !self.device.offers(method) => Err(dispatch::unsupported(method)),
            Method::SessionAttach => Ok(Admission::Answered(answer(self.describe()))),
            Method::SessionKeepalive => {
                let SessionKeepalive {} = dispatch::params(request)?;
                Ok(Admission::Answered(answer(SessionKeepaliveResult::new(true))))
            }
            Method::XSessionPark => {
                dispatch::params::<XSessionPark>(request)?;
                if !self.is_parked() {
                    self.device.make_room_to_park()?;
                }
                self.presence.lock().carrier = Carrier::Parked;
                self.presence_changed.notify_one();
                Ok(Admission::Answered(answer(XDone::new())))
            }
            Method::SessionClose => {
                let SessionClose {} = dispatch::params(request)?;
                self.closing.cancel();
                Ok(Admission::of_device(&self.device, None, self.clone().report_close()))
            }
            _ if let Some(worker) = &self.worker => {
                if !self.is_parked()
                    && matches!(
                        method,
                        Method::ShellExec | Method::ProcessStart | Method::XProcessStart
                    )
                {
                    self.device.relieve_spool();
                }
                worker.forward(method, request, &self.tasks)
            }
            _ if method == Method::EnvironmentReadiness || self.is_ready.load(Relaxed) => {
                let job = routes::route(method, request)?;
                // Here and not in the handler, so that a request sent right behind it is admitted.
                self.is_ready.store(true, Relaxed);
                operation::admit(self, method, job)
            }
            _ => not_yet("the Session is not ready; call `environment.readiness` first"),
        }
    }

    fn note_request(&self, method: Method) {
        let mut presence = self.presence.lock();
        presence.last_request = Instant::now();
        presence.host.note_request(method == Method::SessionKeepalive);
    }

    /// To a worker, `session.attach` says that the host's connection has changed.
    fn attach(&self, origin: &Origin) {
        if self.device.assigned.is_some() {
            self.abort_transfers();
        } else if !self.is_attached_to(origin) {
            self.presence.lock().carrier = Carrier::Attached(origin.clone());
            self.abort_transfers();
            self.presence_changed.notify_one();
        }
    }

    /// Charges a resource, first evicting as little finished history as makes room for it.
    pub(crate) fn reserve(&self, resource: Resource, amount: u64) -> Result<Charge, Exhausted> {
        loop {
            let limit = match self.account.charge(resource, amount) {
                Ok(charge) => return Ok(charge),
                Err(limit) => limit,
            };
            let evicted = match limit.scope {
                Scope::Session => self.evict(resource),
                // Whoever holds most gives way, so that no Session can starve the others.
                Scope::Device => {
                    let mut sessions: Vec<_> =
                        self.device.sessions.lock().values().cloned().collect();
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

    /// Sleeps from deadline to deadline until the Session ends, then gives back all that it holds.
    async fn live(self: Arc<Self>) {
        while !self.closing.is_cancelled() {
            let now = Instant::now();
            let (end, origin) = self.end_of_life();
            if end <= now {
                tracing::info!("a Session expired");
                break;
            }
            tokio::select! {
                () = tokio::time::sleep_until(end.min(self.expire_records(now))) => {}
                () = origin.lost() => self.lose(&origin),
                () = self.presence_changed.notified() => {}
                () = self.closing.cancelled() => {}
                Some(()) = OptionFuture::from(self.worker.as_ref().map(Worker::ended)) => break,
            }
        }
        self.closing.cancel();
        self.transfers.lock().abort_all();
        if let Some(worker) = &self.worker {
            let closed = tokio::time::timeout(
                CLOSE_PATIENCE + Duration::from_millis(100),
                worker.call(Some(&self.id), SessionClose {}),
            )
            .await;
            let has_failed = closed.is_ok_and(|closed| {
                closed.is_err_and(|error| error.kind() == ErrorType::CleanupFailed)
            });
            self.cleanup_failed.store(has_failed, Relaxed);
            worker.dismiss().await;
        }
        self.tasks.close();
        if tokio::time::timeout(CLOSE_PATIENCE, self.tasks.wait()).await.is_err() {
            self.cleanup_failed.store(true, Relaxed);
        }
        let held = (
            std::mem::take(&mut *self.commands.lock()),
            std::mem::take(&mut *self.shells.lock()),
            std::mem::take(&mut *self.watches.lock()),
            std::mem::take(&mut *self.transfers.lock()),
            std::mem::take(&mut *self.ledger.lock()),
        );
        // Deleting a large spool takes a while.
        let delete = move || {
            drop(held);
            Ok(())
        };
        // Without a thread, it has been deleted on this one.
        _ = blocking(delete).await;
        self.device.cleanup_failed.fetch_or(self.cleanup_failed.load(Relaxed), Relaxed);
        self.device.sessions.lock().remove(&self.id);
        self.device.session_closed.send_replace(());
        self.closed.cancel();
    }

    /// When the Session expires unless something changes, and the connection to watch till then.
    fn end_of_life(&self) -> (Instant, Origin) {
        let (mut presence, lifecycle) = (self.presence.lock(), &self.device.settings.lifecycle);
        let is_running = self.worker.is_some()
            && matches!(presence.carrier, Carrier::Parked)
            && self.account.used(Resource::Processes) > 0;
        if std::mem::replace(&mut presence.was_running, is_running) {
            presence.last_request = Instant::now();
        }
        let idle = presence.last_request + millis(lifecycle.idle_timeout_ms);
        let grace = millis(lifecycle.disconnect_grace_ms);
        match &presence.carrier {
            Carrier::Attached(origin) => {
                let unheard = presence.host.deadline(presence.last_request, grace);
                (unheard.map_or(idle, |unheard| unheard.min(idle)), origin.clone())
            }
            Carrier::Lost { since } => (idle.min(*since + grace), Origin::STATELESS),
            Carrier::Lasting => (Instant::now() + millis(u64::MAX), Origin::STATELESS),
            Carrier::Parked => {
                let retention = millis(self.limits().operation_record_ttl_ms);
                let end = match [Resource::Processes, Resource::ProcessRecords]
                    .map(|held| self.account.used(held))
                {
                    [0, 0] => idle,
                    [0, _] => presence.last_request + retention,
                    _ => Instant::now() + retention.max(Duration::from_millis(20)),
                };
                (end, Origin::STATELESS)
            }
        }
    }

    fn lose(&self, origin: &Origin) {
        let mut presence = self.presence.lock();
        if matches!(&presence.carrier, Carrier::Attached(own) if own == origin) {
            presence.carrier = Carrier::Lost { since: Instant::now() };
            self.abort_transfers();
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

    async fn report_close(self: Arc<Self>) -> Outcome<SessionCloseResult> {
        self.closed.cancelled().await;
        if self.cleanup_failed.load(Relaxed) {
            let why = "the Session is closed, but a command or a call of it could not be ended";
            let mut error = Error::new(ErrorType::CleanupFailed, why);
            error.data.dispatch_stage = eip_spec::DispatchStage::Completed;
            return Err(error);
        }
        Ok(SessionCloseResult::new(true))
    }
}

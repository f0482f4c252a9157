//! A Session, as the server sees it.
//!
//! The server reaches one through [`Session::admit`] for requests, and [`Session::receive_frame`] and its
//! kin for data. Here its `life` is kept: attaching, parking and expiry. All else goes to its `backend`.
//!
//! The lock of [`Sessions`] may be held while that of a Session's life is taken, and never the reverse.

mod backend;
mod hold;
mod life;
mod sessions;
pub(crate) mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use eip_spec::frame::{Address, Frame};
use eip_spec::types::{
    SessionAttach, SessionClose, SessionCloseResult, SessionKeepalive, SessionKeepaliveResult,
    SessionResult, SessionSummary, XDone, XSessionPark,
};
use eip_spec::{DispatchStage, Error, ErrorType, Method};
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

pub(crate) use self::backend::Own;
use self::backend::{Backend, News};
pub(crate) use self::hold::Hold;
use self::life::{Commands, Life, Terms};
pub(crate) use self::sessions::Sessions;
use crate::base::answer::{Admission, answer, read, unsupported};
use crate::base::outbox::Outbox;
use crate::base::quota::Resource;
use crate::base::{Caller, Origin, Outcome, millis};
use crate::methods::Direction;

#[derive(Debug)]
pub(crate) struct Session {
    pub(crate) id: String,
    pub(crate) closing: CancellationToken,
    /// Who has last used it.
    user: Mutex<Caller>,
    /// The name of the read-only token that opened it, if one did.
    reader: Option<Arc<str>>,
    opened_at: SystemTime,
    siblings: Arc<Sessions>,
    backend: Backend,
    life: Mutex<Life>,
    life_changed: Notify,
    closed: CancellationToken,
    /// Set before `closed`, if all that it ran has ended.
    is_clean: AtomicBool,
}

impl Session {
    pub(crate) fn describe(&self) -> SessionResult {
        let mut described =
            self.siblings.common.describe_session(&self.id, self.backend.working_directory());
        if let Some(boundary) = self.backend.boundary() {
            described.descriptor.boundary.clone_from(boundary);
        }
        described.descriptor.egress = self.backend.egress();
        described
    }

    pub(crate) fn is_attached_to(&self, origin: &Origin) -> bool {
        self.life.lock().is_attached_to(origin)
    }

    /// Through another's Session, a read-only token could end calls and feed commands.
    pub(crate) fn is_open_to(&self, caller: &Caller) -> bool {
        !caller.is_read_only || self.reader == caller.token
    }

    pub(crate) fn note_use_by(&self, caller: &Caller) {
        self.user.lock().clone_from(caller);
    }

    async fn summary(&self) -> SessionSummary {
        let Caller { token, peer, forwarded_for, .. } = self.user.lock().clone();
        let commands = self.backend.running().await;
        SessionSummary::new(
            self.id.clone(),
            self.opened_at.into(),
            token.as_deref().map(String::from),
            peer.map(|peer| peer.to_string()),
            forwarded_for,
            self.life.lock().in_a_word().into(),
            self.backend.working_directory().clone(),
            commands,
        )
    }

    pub(crate) fn admit(
        self: Arc<Self>,
        origin: &Origin,
        method: Method,
        params: &RawValue,
    ) -> Outcome<Admission> {
        if method == Method::SessionAttach {
            let SessionAttach {} = read(params)?;
            self.attach(origin);
        } else if !self.is_attached_to(origin) {
            let why = "the Session is not attached to this connection; call `session.attach`";
            return Err(Error::new(ErrorType::NotInitialized, why));
        }
        self.life.lock().note_request(method == Method::SessionKeepalive, Instant::now());
        match method {
            _ if !self.siblings.common.offers(method) => Err(unsupported(method)),
            Method::SessionAttach => Ok(Admission::Answered(answer(self.describe()))),
            Method::SessionKeepalive => {
                let SessionKeepalive {} = read(params)?;
                Ok(Admission::Answered(answer(SessionKeepaliveResult::new(true))))
            }
            Method::XSessionPark => {
                read::<XSessionPark>(params)?;
                self.park()?;
                Ok(Admission::Answered(answer(XDone::new())))
            }
            Method::SessionClose => {
                let SessionClose {} = read(params)?;
                self.closing.cancel();
                Ok(Admission::of(&self.siblings.tasks, self.clone().report_close()))
            }
            _ => self.backend.admit(method, params, || {
                if !self.is_parked() {
                    self.siblings.relieve_spool();
                }
            }),
        }
    }

    /// Takes a frame from the peer behind `outbox`.
    pub(crate) fn receive_frame(&self, frame: Frame, outbox: &Outbox) {
        self.backend.receive_frame(frame, outbox);
    }

    /// Like an ATTACH frame, for a carrier that states a direction. A refusal harms nothing.
    pub(crate) async fn attach_transfer(
        &self,
        address: &Address,
        direction: Direction,
        outbox: &Outbox,
    ) -> bool {
        address.handle().starts_with(direction.noun())
            && self.backend.attach_transfer(address, outbox).await
    }

    /// Like a RESET frame. Tells whether the handle is known.
    pub(crate) async fn reset_transfer(&self, address: &Address, outbox: &Outbox) -> bool {
        self.backend.reset_transfer(address, outbox).await
    }

    /// Ends the transfers that need the connection which they had.
    pub(crate) fn abort_transfers(&self) {
        self.backend.abort_transfers();
    }

    fn attach(&self, origin: &Origin) {
        if self.life.lock().attach(origin) {
            self.abort_transfers();
            self.life_changed.notify_one();
        }
    }

    fn park(&self) -> Outcome<()> {
        if !self.is_parked() {
            self.siblings.make_room_to_park()?;
        }
        self.life.lock().park();
        self.life_changed.notify_one();
        Ok(())
    }

    fn is_parked(&self) -> bool {
        self.life.lock().parked_since().is_some()
    }

    fn holds(&self, resource: Resource) -> bool {
        self.backend.account().used(resource) > 0
    }

    /// The last use of a parked Session in which nothing runs.
    fn finished_since(&self) -> Option<Instant> {
        let is_busy = self.holds(Resource::Processes) || self.holds(Resource::Operations);
        self.life.lock().parked_since().filter(|_| !is_busy)
    }

    /// Sleeps from deadline to deadline until the Session ends, then gives back all that it holds.
    async fn live(self: Arc<Self>) {
        while !self.closing.is_cancelled() {
            let now = Instant::now();
            let end = self.end_of_life(now);
            if end.is_some_and(|end| end <= now) {
                tracing::info!("a Session expired");
                break;
            }
            let origin = self.life.lock().origin();
            tokio::select! {
                Some(()) = OptionFuture::from(end.map(sleep_until)) => {}
                () = origin.lost() => {
                    if self.life.lock().lose(&origin, Instant::now()) {
                        tracing::debug!("it has lost its connection, and waits for another");
                        self.abort_transfers();
                    }
                }
                () = self.life_changed.notified() => {}
                () = self.closing.cancelled() => {}
                news = self.backend.news() => match news {
                    News::CommandEnded => self.life.lock().note_command_end(Instant::now()),
                    News::Failed => {
                        tracing::warn!("a Session has lost the process that served it");
                        break;
                    }
                },
            }
        }
        self.closing.cancel();
        let is_clean = self.backend.close().await;
        tracing::debug!(is_clean, "closed");
        self.is_clean.store(is_clean, Relaxed);
        self.siblings.remove(&self.id, is_clean);
        self.closed.cancel();
    }

    fn end_of_life(&self, now: Instant) -> Option<Instant> {
        let settings = &self.siblings.common.settings;
        let terms = Terms {
            idle: millis(settings.lifecycle.idle_timeout_ms),
            grace: millis(settings.lifecycle.disconnect_grace_ms),
            retention: millis(settings.limits.operation_record_ttl_ms),
        };
        let commands =
            match [Resource::Processes, Resource::ProcessRecords].map(|it| self.holds(it)) {
                [true, _] => Commands::Running,
                [false, true] => Commands::Finished,
                [false, false] => Commands::None,
            };
        self.life.lock().end(commands, terms, now)
    }

    async fn report_close(self: Arc<Self>) -> Outcome<SessionCloseResult> {
        self.closed.cancelled().await;
        if !self.is_clean.load(Relaxed) {
            let why = "the Session is closed, but a command or a call of it could not be ended";
            let mut error = Error::new(ErrorType::CleanupFailed, why);
            error.data.dispatch_stage = DispatchStage::Completed;
            return Err(error);
        }
        Ok(SessionCloseResult::new(true))
    }
}

//! Downloads and uploads. They speak data frames on every carrier; HTTP translates at its edge.

mod reader;
mod state;
mod tunnel;
mod writer;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use eip_spec::frame::{Address, Frame, Kind, Reset};
use eip_spec::types::SessionAttach;
use eip_spec::{Error, ErrorType, RetryHint, Timestamp};
use tokio::time::Instant;

pub(crate) use self::reader::{close_reader, open_archive_reader, open_reader};
pub(crate) use self::state::Direction;
use self::state::{Phase, Transfer};
pub(crate) use self::tunnel::connect;
pub(crate) use self::writer::{
    abort_writer, commit_writer, open_archive_writer, open_saving_writer, open_writer,
};
use crate::carrier::Outbox;
use crate::lru::Lru;
use crate::quota::{Charge, Resource};
use crate::session::{Op, Session, TAKE_UP_TIME};
use crate::threads::charged_to;
use crate::{Outcome, millis};

/// A Session's transfers. Finished ones stay for a while, so that late frames find them.
#[derive(Debug, Default)]
pub(crate) struct Transfers(Lru<String, (Arc<Transfer>, Charge)>);

impl Transfers {
    fn get(&mut self, handle: &str) -> Option<Arc<Transfer>> {
        self.0.renew(handle, Instant::now()).map(|(transfer, _)| transfer.clone())
    }

    pub(crate) fn abort_all(&self) {
        self.0.values().for_each(|(transfer, _)| transfer.abort(Reset::Cancelled));
    }

    /// A download whose bytes have all arrived needs no connection, so it can still be verified.
    fn lose_connection(&self) {
        self.0.values().for_each(|(transfer, _)| transfer.lose_connection());
    }

    pub(crate) fn evict(&mut self) -> bool {
        self.0.evict(|(transfer, _)| transfer.is_over()).is_some()
    }

    /// Forgets the finished transfers that have not been used for `ttl`, and says when the next is due.
    pub(crate) fn expire(&mut self, now: Instant, ttl: Duration) -> Instant {
        self.0.expire(now, ttl, |(transfer, _)| transfer.is_over());
        self.0.next_expiry(now, ttl)
    }
}

impl Session {
    /// Takes a frame from the peer behind `outbox`.
    pub(crate) fn receive_frame(&self, frame: Frame, outbox: &Outbox) {
        if let Some(worker) = &self.worker {
            return worker.pass_frame(frame, outbox);
        }
        let transfer = self.transfers.lock().get(frame.address.handle());
        match transfer {
            Some(transfer) => transfer.receive(frame, outbox),
            None => outbox.send_frame(frame.address.frame(0, Kind::Reset(Reset::Denied))),
        }
    }

    /// Like an ATTACH frame, for a carrier that states a direction. A refusal harms nothing.
    pub(crate) async fn attach_transfer(
        &self,
        address: &Address,
        direction: Direction,
        outbox: &Outbox,
    ) -> bool {
        match &self.worker {
            _ if !address.handle().starts_with(direction.noun()) => false,
            Some(worker) => {
                worker.open_with(address.frame(0, Kind::Attach), outbox).await
                    == Some(Kind::Attached)
            }
            None => self
                .transfers
                .lock()
                .get(address.handle())
                .is_some_and(|transfer| transfer.attach(outbox)),
        }
    }

    /// Like a RESET frame. Tells whether the handle is known.
    pub(crate) async fn reset_transfer(&self, address: &Address, outbox: &Outbox) -> bool {
        let reset = address.frame(0, Kind::Reset(Reset::Cancelled));
        let is_known = match &self.worker {
            Some(worker) => match worker.open_with(reset.clone(), outbox).await {
                Some(answer) => return answer != Kind::Reset(Reset::Denied),
                None => true,
            },
            None => self.transfers.lock().get(address.handle()).is_some(),
        };
        self.receive_frame(reset, outbox);
        is_known
    }

    pub(crate) fn abort_transfers(&self) {
        match &self.worker {
            Some(worker) => drop(worker.call(Some(&self.id), SessionAttach {})),
            None => self.transfers.lock().lose_connection(),
        }
    }
}

/// The capacity for one transfer, taken before its file is opened.
struct Opening {
    slot: Arc<Charge>,
    record: Charge,
    lifetime: Duration,
    /// A tunnel expires only while nobody has attached it, and leaves no record.
    is_tunnel: bool,
}

impl Opening {
    fn new(op: &Op, timeout_ms: Option<u64>) -> Outcome<Self> {
        let longest = op.limits().max_file_transfer_duration_ms;
        Ok(Self {
            slot: op.session.reserve(Resource::Transfers, 1)?.into(),
            record: op.session.reserve(Resource::TransferRecords, 1)?,
            lifetime: millis(timeout_ms.unwrap_or(longest).min(longest)),
            is_tunnel: false,
        })
    }

    /// For one direction of a tunnel. The two share a slot.
    fn for_tunnel(op: &Op, slot: Arc<Charge>) -> Outcome<Self> {
        Ok(Self {
            slot,
            record: op.session.reserve(Resource::TransferRecords, 0)?,
            lifetime: TAKE_UP_TIME,
            is_tunnel: true,
        })
    }

    /// Registers the transfer and starts `pump`, which moves its bytes. Gives its handle and expiry.
    fn start<F>(
        self,
        op: &Op,
        direction: Direction,
        pump: impl FnOnce(Arc<Transfer>) -> F,
    ) -> Outcome<(String, Timestamp)>
    where
        F: Future<Output = Result<(), Reset>> + Send + 'static,
    {
        let session = &op.session;
        let handle = format!("{}-{}", direction.noun(), session.device.next_serial());
        let address = Address::new(&session.id, &handle)
            .ok()
            .filter(|address| (address.overhead() as u64) < op.limits().max_transfer_frame_bytes)
            .ok_or_else(|| {
                Error::new(
                    ErrorType::QuotaExceeded,
                    "no byte fits in a frame (max_transfer_frame_bytes)",
                )
            })?;
        let transfer = Arc::new(Transfer::new(address, direction, self.slot));
        session.transfers.lock().0.insert(
            handle.clone(),
            (transfer.clone(), self.record),
            Instant::now(),
        );

        let (pump, closing) =
            (charged_to(&session.account, pump(transfer.clone())), session.closing.clone());
        let (deadline, idle) =
            (Instant::now() + self.lifetime, millis(op.limits().file_transfer_idle_ttl_ms));
        let is_tunnel = self.is_tunnel;
        let owner = session.clone();
        session.tasks.spawn(async move {
            tokio::select! {
                Err(reset) = pump => transfer.abort(reset),
                () = transfer.expired(deadline, idle, is_tunnel) => transfer.abort(Reset::Expired),
                () = closing.cancelled() => transfer.abort(Reset::Cancelled),
                () = transfer.wait(|state| matches!(state.phase, Phase::Over(_)).then_some(())) => {}
            }
            if is_tunnel {
                owner.transfers.lock().0.remove(&transfer.address.handle().to_owned());
            }
        });
        Ok((handle, (SystemTime::now() + self.lifetime).into()))
    }
}

/// A transfer that cannot open for now may be able to later.
fn with_opening_hint(error: Error) -> Error {
    match error.kind() {
        ErrorType::QuotaExceeded => error.with_hint(RetryHint::AfterCapacity),
        ErrorType::Conflict => error.with_hint(RetryHint::AfterRefresh),
        _ => error,
    }
}

fn find(op: &Op, handle: &str, direction: Direction) -> Outcome<Arc<Transfer>> {
    let transfer = op.session.transfers.lock().get(handle);
    (transfer.filter(|transfer| transfer.direction == direction))
        .ok_or_else(|| invalid_handle(direction, "is not one of this Session's"))
}

fn invalid_handle(direction: Direction, cause: impl std::fmt::Display) -> Error {
    let noun = direction.noun();
    Error::new(ErrorType::InvalidHandle, format!("the {noun} {cause}")).with_field(noun)
}

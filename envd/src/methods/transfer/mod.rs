//! Downloads and uploads. They speak data frames on every carrier; HTTP translates at its edge.

#[cfg(feature = "egress")]
mod catcher;
mod listener;
#[cfg(feature = "checkpoints")]
mod parcel;
#[cfg(feature = "desktop")]
mod picture;
mod reader;
mod state;
mod stdio;
mod tunnel;
mod writer;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use eip_spec::frame::{Address, Frame, Kind, Reset};
use eip_spec::types::{XDone, XTransferEnd};
use eip_spec::{Error, ErrorType, RetryHint, Timestamp};
use tokio::time::Instant;

#[cfg(feature = "egress")]
pub(crate) use self::catcher::{catch, missed};
pub(crate) use self::listener::{Listeners, accept, close_listener, listen};
#[cfg(feature = "checkpoints")]
pub(crate) use self::parcel::{open_parcel_reader, open_parcel_writer};
#[cfg(feature = "desktop")]
pub(crate) use self::picture::{PictureOpening, close_picture};
pub(crate) use self::reader::{close_reader, open_archive_reader, open_reader};
pub(crate) use self::state::Direction;
use self::state::{Phase, Transfer};
pub(crate) use self::stdio::{open_output, open_stdin};
pub(crate) use self::tunnel::connect;
pub(crate) use self::writer::{
    abort_writer, commit_writer, open_archive_writer, open_saving_writer, open_writer,
};
use crate::base::lru::Lru;
use crate::base::outbox::Outbox;
use crate::base::quota::{Charge, Resource};
use crate::base::threads::charged_to;
use crate::base::{Outcome, millis};
use crate::methods::{Op, Resources, TAKE_UP_TIME};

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

impl Resources {
    /// Takes a frame from the peer behind `outbox`.
    pub(crate) fn receive_frame(&self, frame: Frame, outbox: &Outbox) {
        let transfer = self.transfers.lock().get(frame.address.handle());
        match transfer {
            Some(transfer) => transfer.receive(frame, outbox),
            None => outbox.send_frame(frame.address.frame(0, Kind::Reset(Reset::Denied))),
        }
    }

    /// Tells whether the transfer was there, and waiting for a peer.
    pub(crate) fn attach_transfer(&self, address: &Address, outbox: &Outbox) -> bool {
        let transfer = self.transfers.lock().get(address.handle());
        transfer.is_some_and(|transfer| transfer.attach(outbox))
    }

    pub(crate) fn has_transfer(&self, address: &Address) -> bool {
        self.transfers.lock().get(address.handle()).is_some()
    }

    pub(crate) fn abort_transfers(&self) {
        self.transfers.lock().lose_connection();
    }
}

/// The capacity for one transfer, taken before its file is opened.
struct Opening {
    slot: Arc<Charge>,
    record: Charge,
    lifetime: Duration,
    is_tunnel: bool,
    /// What its handle has after the direction's noun.
    mark: &'static str,
}

impl Opening {
    fn new(op: &Op, timeout_ms: Option<u64>) -> Outcome<Self> {
        let longest = op.limits().max_file_transfer_duration_ms;
        Ok(Self {
            slot: op.resources.reserve(Resource::Transfers, 1)?.into(),
            record: op.resources.reserve(Resource::TransferRecords, 1)?,
            lifetime: millis(timeout_ms.unwrap_or(longest).min(longest)),
            is_tunnel: false,
            mark: "",
        })
    }

    /// For one direction of a tunnel. The two share a slot.
    fn for_tunnel(op: &Op, slot: Arc<Charge>) -> Outcome<Self> {
        Ok(Self {
            slot,
            record: op.resources.reserve(Resource::TransferRecords, 0)?,
            lifetime: TAKE_UP_TIME,
            is_tunnel: true,
            mark: "",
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
        let resources = &op.resources;
        let handle =
            format!("{}{}-{}", direction.noun(), self.mark, resources.common.next_serial());
        let address = Address::new(&resources.session_id, &handle)
            .ok()
            .filter(|address| (address.overhead() as u64) < op.limits().max_transfer_frame_bytes)
            .ok_or_else(|| {
                Error::new(
                    ErrorType::QuotaExceeded,
                    "no byte fits in a frame (max_transfer_frame_bytes)",
                )
            })?;
        let transfer = Arc::new(Transfer::new(address, direction, self.is_tunnel, self.slot));
        resources.transfers.lock().0.insert(
            handle.clone(),
            (transfer.clone(), self.record),
            Instant::now(),
        );

        let (pump, closing) =
            (charged_to(&resources.account, pump(transfer.clone())), resources.closing.clone());
        let (deadline, idle) =
            (Instant::now() + self.lifetime, millis(op.limits().file_transfer_idle_ttl_ms));
        let owner = resources.clone();
        resources.tasks.spawn(async move {
            tokio::select! {
                Err(reset) = pump => transfer.abort(reset),
                () = transfer.expired(deadline, idle) => transfer.abort(Reset::Expired),
                () = closing.cancelled() => transfer.abort(Reset::Cancelled),
                () = transfer.wait(|state| matches!(state.phase, Phase::Over(_)).then_some(())) => {}
            }
            if transfer.is_tunnel {
                owner.transfers.lock().0.remove(&transfer.address.handle().to_owned());
            }
        });
        Ok((handle, (SystemTime::now() + self.lifetime).into()))
    }
}

pub(crate) async fn end(op: Op, params: XTransferEnd) -> Outcome<XDone> {
    let transfer = op.resources.transfers.lock().get(&params.handle);
    transfer.inspect(|transfer| transfer.abort(Reset::Cancelled));
    Ok(XDone::new())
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
    let transfer = op.resources.transfers.lock().get(handle);
    (transfer.filter(|transfer| transfer.direction == direction))
        .ok_or_else(|| invalid_handle(direction, "is not one of this Session's"))
}

fn invalid_handle(direction: Direction, cause: impl std::fmt::Display) -> Error {
    let noun = direction.noun();
    Error::new(ErrorType::InvalidHandle, format!("the {noun} {cause}")).with_field(noun)
}

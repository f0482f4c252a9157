//! One host's transfers. The relay plays the daemon for each, and moves its bytes as any client would.
//! So they work whatever the Device's carrier is, and go on when that is cut.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use eip_spec::credit::{WINDOW, Window};
use eip_spec::frame::{Address, Frame, Kind, Message, Reset};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::outbox::Outbox;
use crate::carrier::Upload;
use crate::connection::transfer::Transfer;
use crate::{Error, size, tasks};

/// Finished transfers stay for late frames to find, until there are this many.
const RECORDS: usize = 1024;

/// Dropping it ends those that are moving.
pub(super) struct Transfers {
    outbox: Outbox,
    records: Mutex<Records>,
}

#[derive(Default)]
struct Records {
    by_address: HashMap<Address, Record>,
    oldest_first: VecDeque<Address>,
}

/// The way to a transfer's task.
struct Record {
    frames: mpsc::Sender<Frame>,
    /// It passes the frames that wait.
    abort: Option<oneshot::Sender<Reset>>,
    is_moving: Arc<AtomicBool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Download,
    /// The daemon keeps its last chunks until it is ended.
    TunnelDownload,
    Upload,
}

impl Transfers {
    pub(super) fn new(outbox: Outbox) -> Self {
        Self { outbox, records: Mutex::default() }
    }

    /// Gets ready for the host to attach what one call has opened.
    pub(super) fn expect(&self, reader: Option<Transfer>, writer: Option<Transfer>) {
        let down = if writer.is_some() { Direction::TunnelDownload } else { Direction::Download };
        reader.into_iter().for_each(|reader| self.start(reader, down));
        writer.into_iter().for_each(|writer| self.start(writer, Direction::Upload));
    }

    fn start(&self, transfer: Transfer, direction: Direction) {
        let Records { by_address, oldest_first } = &mut *self.records.lock();
        let address = transfer.address().clone();
        // A replayed call names the same ones again.
        if by_address.contains_key(&address) {
            return;
        }
        let is_idle = |address: &Address| !by_address[address].is_moving.load(Relaxed);
        if oldest_first.len() >= RECORDS
            && let Some(at) = oldest_first.iter().position(is_idle)
            && let Some(oldest) = oldest_first.remove(at)
        {
            by_address.remove(&oldest);
        }
        // A whole window, and the frames that frame it.
        let ((sender, frames), (abort, aborted)) = (mpsc::channel(WINDOW + 2), oneshot::channel());
        let is_moving = Arc::<AtomicBool>::default();
        let record = Record { frames: sender, abort: Some(abort), is_moving: is_moving.clone() };
        by_address.insert(address.clone(), record);
        oldest_first.push_back(address.clone());
        let host = HostSide { address, frames, outbox: self.outbox.clone(), offset: 0 };
        tasks::spawn(carry(transfer, direction, host, aborted, is_moving));
    }

    /// Leaves a transfer to its host, unless it is moving.
    pub(super) fn give_up(&self, address: &Address) -> bool {
        let Records { by_address, oldest_first } = &mut *self.records.lock();
        if by_address.get(address).is_some_and(|record| record.is_moving.load(Relaxed)) {
            return false;
        }
        by_address.remove(address);
        oldest_first.retain(|other| other != address);
        true
    }

    pub(super) async fn receive(&self, frame: Frame) {
        if let Some(record) = self.records.lock().by_address.get_mut(&frame.address) {
            return record.receive(frame);
        }
        self.outbox.send(Message::Data(frame.address.frame(0, Kind::Reset(Reset::Denied)))).await;
    }
}

impl Record {
    fn receive(&mut self, frame: Frame) {
        let reset = match frame.kind {
            Kind::Reset(_) => Reset::Cancelled,
            _ if self.frames.try_send(frame).is_ok() => return,
            _ => Reset::Protocol,
        };
        if let Some(abort) = self.abort.take() {
            // A task that has ended has sent RESET, and no frame follows that.
            _ = abort.send(reset);
        }
    }
}

/// Why a transfer has ended early.
enum Stop {
    /// The daemon knows.
    ByDaemon(Reset),
    Here(Reset),
    /// Its record is gone.
    Forgotten,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        match error {
            Error::Reset(reset) => Self::ByDaemon(reset),
            _ if error.is_session_over() => Self::ByDaemon(Reset::Cancelled),
            _ => {
                tracing::warn!("a transfer has failed: {error}");
                Self::Here(Reset::Internal)
            }
        }
    }
}

const OUT_OF_TURN: Stop = Stop::Here(Reset::Protocol);

/// Sees one transfer through, and then stays to answer a late frame.
async fn carry(
    mut transfer: Transfer,
    direction: Direction,
    mut host: HostSide,
    aborted: oneshot::Receiver<Reset>,
    is_moving: Arc<AtomicBool>,
) {
    let carrying = async {
        if host.next().await?.kind != Kind::Attach {
            return Err(OUT_OF_TURN);
        }
        is_moving.store(true, Relaxed);
        match direction {
            Direction::Upload => Box::pin(upload(&mut transfer, &mut host)).await?,
            _ => Box::pin(download(&transfer, &mut host)).await?,
        }
        if direction == Direction::TunnelDownload && transfer.is_resumable() {
            transfer.leave();
        }
        is_moving.store(false, Relaxed);
        host.next().await.map(drop)
    };
    let stop = tokio::select! {
        biased;
        ended = carrying => ended.err().unwrap_or(OUT_OF_TURN),
        reset = aborted => reset.map_or(Stop::Forgotten, Stop::Here),
    };
    let was_moving = is_moving.swap(false, Relaxed);
    let reset = match stop {
        Stop::Forgotten if was_moving => return transfer.leave(),
        Stop::Forgotten => return,
        Stop::ByDaemon(reset) => reset,
        Stop::Here(reset) => {
            Box::pin(transfer.end()).await;
            reset
        }
    };
    host.send(host.offset, Kind::Reset(reset)).await;
}

struct HostSide {
    address: Address,
    frames: mpsc::Receiver<Frame>,
    outbox: Outbox,
    /// How many bytes have passed.
    offset: u64,
}

impl HostSide {
    async fn next(&mut self) -> Result<Frame, Stop> {
        self.frames.recv().await.ok_or(Stop::Forgotten)
    }

    async fn send(&self, offset: u64, kind: Kind) {
        self.outbox.send(Message::Data(self.address.frame(offset, kind))).await;
    }
}

async fn download(transfer: &Transfer, host: &mut HostSide) -> Result<(), Stop> {
    let frame_bytes = size(transfer.session().descriptor().limits.max_transfer_frame_bytes);
    let room = frame_bytes.saturating_sub(host.address.overhead()).max(1);
    let chunks = transfer.clone().download().await?;
    let pieces =
        chunks.map_ok(|chunk| futures_util::stream::iter(split(chunk, room).map(Ok::<_, Error>)));
    let mut pieces = pieces.try_flatten().fuse();
    host.send(0, Kind::Attached).await;
    let mut window = Window::default();
    while !pieces.is_done() || !window.is_settled() {
        tokio::select! {
            frame = host.next() => match frame? {
                Frame { kind: Kind::Credit, offset, .. } if window.credit(offset).is_ok() => {}
                _ => return Err(OUT_OF_TURN),
            },
            piece = pieces.next(), if !pieces.is_done() && window.has_room() => {
                let Some(piece) = piece.transpose()? else { continue };
                window.chunk(host.offset, piece.len()).map_err(|_| Stop::Here(Reset::Internal))?;
                host.send(host.offset, Kind::Chunk(piece)).await;
                host.offset = window.offset();
            }
        }
    }
    host.send(host.offset, Kind::End).await;
    Ok(())
}

async fn upload(transfer: &mut Transfer, host: &mut HostSide) -> Result<(), Stop> {
    let (sender, mut chunks) = mpsc::channel(1);
    let chunks = futures_util::stream::poll_fn(move |cx| chunks.poll_recv(cx));
    let mut content = Upload::new(chunks.boxed(), transfer.chunk_bytes());
    let receiving = async {
        host.send(0, Kind::Attached).await;
        loop {
            match host.next().await? {
                Frame { kind: Kind::Chunk(chunk), offset, .. } if offset == host.offset => {
                    host.offset += chunk.len() as u64;
                    // If the upload has failed, it says why.
                    _ = sender.send(Ok(chunk)).await;
                    host.send(host.offset, Kind::Credit).await;
                }
                Frame { kind: Kind::End, offset, .. } if offset == host.offset => break,
                _ => return Err(OUT_OF_TURN),
            }
        }
        drop(sender);
        Ok(())
    };
    let sending = async { Ok(transfer.upload(&mut content).await?) };
    tokio::try_join!(receiving, sending)?;
    host.send(host.offset, Kind::EndAck).await;
    Ok(())
}

fn split(mut chunk: Bytes, most: usize) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || (!chunk.is_empty()).then(|| chunk.split_to(most.min(chunk.len()))))
}

//! `/eip/piece`: a resumable transfer, in bounded requests that can each be sent again.
//!
//! Each request resumes the transfer, plays the host's part in the frames for a moment, and leaves.
//! To fill a long link, a host sends a request before the one before it is through.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use eip_serving::http::{Request, Response, empty, read_body, single_header, typed};
use eip_spec::credit::{PIECE_BYTES, WINDOW};
use eip_spec::frame::{Address, Frame, Kind, Message, Reset};
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::header::{CONTENT_LENGTH, HeaderValue};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::http::HOLD_TIME;
use super::http_transfer::{MEDIA_TYPE, Named};
use crate::base::lru::Lru;
use crate::base::outbox::{Outbox, Outgoing, outbox};
use crate::methods::Direction;
use crate::session::Session;

const OFFSET: &str = "eip-transfer-offset";
const CONFIRMED: &str = "eip-transfer-confirmed";
const END: &str = "eip-transfer-end";
/// How long a download's piece waits for more chunks, while the one before it keeps the link busy.
const LINGER: Duration = Duration::from_millis(5);
const REMEMBERED_UPLOADS: usize = 1024;

/// How far the pieces of the latest uploads have come, so that one which overtakes another can wait.
#[derive(Default)]
pub(super) struct Arrivals(Mutex<Lru<Address, watch::Sender<u64>>>);

impl Arrivals {
    fn of(&self, address: &Address) -> watch::Sender<u64> {
        let (mut uploads, now) = (self.0.lock(), Instant::now());
        if let Some(known) = uploads.renew(address, now) {
            return known.clone();
        }
        if uploads.len() >= REMEMBERED_UPLOADS {
            uploads.evict(|_| true);
        }
        let arrived = watch::Sender::new(0);
        uploads.insert(address.clone(), arrived.clone(), now);
        arrived
    }
}

pub(super) async fn respond(
    named: Named,
    request: Request,
    arrivals: &Arrivals,
) -> Result<Response, StatusCode> {
    let Named { session, address, direction } = named;
    let number = |name| single_header(&request, name).map(|text| text.parse::<u64>().ok());
    let offset = number(OFFSET).flatten().filter(|&it| it <= u64::MAX / 2);
    let confirmed = number(CONFIRMED).unwrap_or(offset).filter(|&it| Some(it) <= offset);
    let (offset, confirmed) = offset.zip(confirmed).ok_or(StatusCode::BAD_REQUEST)?;
    let is_last = request.headers().contains_key(END);
    if !address.handle().starts_with(direction.noun()) {
        return Err(StatusCode::CONFLICT);
    }
    let body = read_body(request.into_body(), PIECE_BYTES as u64).await?;
    let (outbox, frames) = outbox();
    let mut piece =
        Piece { session, address, outbox, frames, offset, chunks: Vec::new(), has_ended: false };
    let moving = async {
        match direction {
            Direction::Read => piece.read(confirmed).await,
            Direction::Write => {
                let arrived = arrivals.of(&piece.address);
                piece.write_in_turn(&arrived, confirmed, body.into(), is_last).await
            }
        }
    };
    // After that time, the answer tells how far it has come.
    match timeout(HOLD_TIME, moving).await.unwrap_or(Ok(())) {
        Ok(()) => Ok(piece.answer()),
        Err(Reset::Limit) => Err(StatusCode::PAYLOAD_TOO_LARGE),
        Err(_) => Err(StatusCode::CONFLICT),
    }
}

struct Piece {
    session: Arc<Session>,
    address: Address,
    outbox: Outbox,
    frames: Outgoing,
    /// Where the next piece starts.
    offset: u64,
    chunks: Vec<Bytes>,
    has_ended: bool,
}

impl Piece {
    fn send(&self, kind: Kind) {
        self.session.receive_frame(self.address.frame(self.offset, kind), &self.outbox);
    }

    async fn receive(&mut self) -> Result<Frame, Reset> {
        match self.frames.next().await {
            Some(Message::Data(Frame { kind: Kind::Reset(reset), .. })) => Err(reset),
            Some(Message::Data(frame)) => {
                self.has_ended |= matches!(frame.kind, Kind::End | Kind::EndAck);
                Ok(frame)
            }
            _ => Err(Reset::Internal),
        }
    }

    /// Takes the chunks that are ready, or else waits for one. Half a window is left for the next piece.
    async fn read(&mut self, confirmed: u64) -> Result<(), Reset> {
        self.session.receive_frame(self.address.frame(confirmed, Kind::Resume), &self.outbox);
        let ready = self.receive().await?.offset;
        if ready < self.offset {
            return Err(Reset::Protocol);
        }
        // The next chunk may need the credit that only a later request can bring.
        let give_up = (confirmed < self.offset).then(|| Instant::now() + LINGER);
        while !self.has_ended && self.chunks.len() < WINDOW / 2 {
            let is_due = self.offset < ready || !self.frames.is_empty();
            let frame = match give_up {
                Some(give_up) if !is_due => timeout_at(give_up, self.receive()).await.ok(),
                _ if is_due || self.chunks.is_empty() => Some(self.receive().await),
                _ => None,
            };
            match frame.transpose()? {
                None => break,
                // The piece before has it.
                Some(Frame { offset, kind: Kind::Chunk(_), .. }) if offset < self.offset => {}
                // A later request has confirmed more, so nobody waits for this one.
                Some(Frame { offset, .. }) if offset != self.offset => return Err(Reset::Protocol),
                Some(Frame { kind: Kind::Chunk(chunk), .. }) => {
                    self.offset += chunk.len() as u64;
                    self.chunks.push(chunk);
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Only one request at a time can play the host, so each waits until the one before it has `arrived`.
    async fn write_in_turn(
        &mut self,
        arrived: &watch::Sender<u64>,
        confirmed: u64,
        body: Bytes,
        is_last: bool,
    ) -> Result<(), Reset> {
        let (start, end) = (self.offset, self.offset + body.len() as u64);
        if confirmed < start {
            // The sender is ours, so this cannot fail.
            _ = arrived.subscribe().wait_for(|&arrived| arrived >= start).await;
        }
        if start < end && end <= *arrived.borrow() && !is_last {
            self.offset = end;
            return Ok(());
        }
        self.write(body, is_last).await?;
        arrived.send_modify(|arrived| *arrived = end.max(*arrived));
        Ok(())
    }

    /// Waits for the piece before to be written, and not for this one. So the disk and the network overlap.
    async fn write(&mut self, body: Bytes, is_last: bool) -> Result<(), Reset> {
        self.send(Kind::Resume);
        while self.receive().await?.offset < self.offset {}
        let len = body.len() as u64;
        if len > 0 {
            self.send(Kind::Chunk(body));
            self.offset += len;
        }
        if is_last {
            self.send(Kind::End);
            while !self.has_ended {
                self.receive().await?;
            }
        }
        Ok(())
    }

    fn answer(self) -> Response {
        let len: usize = self.chunks.iter().map(Bytes::len).sum();
        let chunks = self.chunks.into_iter().map(hyper::body::Frame::data).map(io::Result::Ok);
        let mut response = typed(empty(StatusCode::OK), MEDIA_TYPE)
            .map(|_| StreamBody::new(futures_util::stream::iter(chunks)).boxed_unsync());
        let headers = response.headers_mut();
        headers.insert(CONTENT_LENGTH, len.into());
        headers.insert(OFFSET, self.offset.into());
        if self.has_ended {
            headers.insert(END, HeaderValue::from_static("true"));
        }
        response
    }
}

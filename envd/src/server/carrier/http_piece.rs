//! `/eip/piece`: a resumable transfer, in bounded requests that can each be sent again.
//!
//! Each request resumes the transfer, plays the host's part in the frames for a moment, and leaves.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use eip_serving::http::{Request, Response, empty, read_body, single_header, typed};
use eip_spec::credit::PIECE_BYTES;
use eip_spec::frame::{Address, Frame, Kind, Message, Reset};
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::header::{CONTENT_LENGTH, HeaderValue};
use tokio::time::timeout;

use super::http::HOLD_TIME;
use super::http_transfer::{MEDIA_TYPE, Named};
use crate::base::outbox::{Outbox, Outgoing, outbox};
use crate::methods::Direction;
use crate::session::Session;

const OFFSET: &str = "eip-transfer-offset";
const END: &str = "eip-transfer-end";

pub(super) async fn respond(named: Named, request: Request) -> Result<Response, StatusCode> {
    let Named { session, address, direction } = named;
    let offset = single_header(&request, OFFSET).and_then(|text| text.parse::<u64>().ok());
    let offset = offset.filter(|&it| it <= u64::MAX / 2).ok_or(StatusCode::BAD_REQUEST)?;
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
            Direction::Read => piece.read().await,
            Direction::Write => piece.write(body.into(), is_last).await,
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

    /// Takes all the chunks that are ready, or else waits for one.
    async fn read(&mut self) -> Result<(), Reset> {
        self.send(Kind::Resume);
        let ready = self.receive().await?.offset;
        while !self.has_ended
            && (self.offset < ready || self.chunks.is_empty() || !self.frames.is_empty())
        {
            let Frame { offset, kind, .. } = self.receive().await?;
            if offset != self.offset {
                // A later request has confirmed more, so nobody waits for this one.
                return Err(Reset::Protocol);
            }
            if let Kind::Chunk(chunk) = kind {
                self.offset += chunk.len() as u64;
                self.chunks.push(chunk);
            }
        }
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

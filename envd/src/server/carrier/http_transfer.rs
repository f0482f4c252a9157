//! `/eip/transfer`: HTTP bodies on one side, data frames on the other.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use eip_serving::http::{Request, Response, empty, single_header, typed};
use eip_spec::credit::Window;
use eip_spec::frame::{Address, Frame, Kind, Message, Reset};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Incoming};
use hyper::{Method, StatusCode};

use crate::base::Caller;
use crate::base::outbox::{Outbox, Outgoing, outbox};
use crate::methods::Direction;
use crate::server::device::Device;
use crate::session::Session;

pub(super) const MEDIA_TYPE: &str = "application/octet-stream";

/// The transfer that a request's headers name.
pub(super) struct Named {
    pub(super) session: Arc<Session>,
    pub(super) address: Address,
    pub(super) direction: Direction,
}

impl Named {
    pub(super) fn by(
        request: &Request,
        device: &Device,
        caller: &Caller,
    ) -> Result<Self, StatusCode> {
        if !single_header(request, "content-type")
            .is_some_and(|media| media.eq_ignore_ascii_case(MEDIA_TYPE))
        {
            return Err(StatusCode::UNSUPPORTED_MEDIA_TYPE);
        }
        let required = |name| single_header(request, name).ok_or(StatusCode::BAD_REQUEST);
        let named = required("eip-session")?;
        let selected = device.mounted.session_behind(named);
        let address =
            Address::new(selected.as_deref().unwrap_or(named), required("eip-transfer-handle")?);
        let address = address.map_err(|_| StatusCode::BAD_REQUEST)?;
        let direction = match required("eip-transfer-direction")? {
            "read" => Direction::Read,
            "write" => Direction::Write,
            _ => return Err(StatusCode::BAD_REQUEST),
        };
        let takes_body = request.method() != Method::DELETE && direction == Direction::Write;
        if !takes_body && !request.body().is_end_stream() {
            return Err(StatusCode::BAD_REQUEST);
        }
        let session =
            device.sessions.get_stateless(address.session(), caller).ok_or(StatusCode::CONFLICT)?;
        Ok(Self { session, address, direction })
    }
}

pub(super) async fn respond(named: Named, request: Request) -> Result<Response, StatusCode> {
    let Named { session, address, direction } = named;
    let is_reset = request.method() == Method::DELETE;
    let (outbox, outgoing) = outbox();
    let is_accepted = match is_reset {
        true => session.reset_transfer(&address, &outbox).await,
        false => session.attach_transfer(&address, direction, &outbox).await,
    };
    if !is_accepted {
        return Err(StatusCode::CONFLICT);
    }
    let peer = Peer { session, address, outbox, outgoing, is_finished: is_reset };
    let response = match direction {
        _ if is_reset => empty(StatusCode::NO_CONTENT),
        Direction::Read => peer.download(),
        Direction::Write => peer.upload(request.into_body()).await?,
    };
    Ok(typed(response, MEDIA_TYPE))
}

/// Plays the host's part in the frames. A request that is cut short resets its transfer.
struct Peer {
    session: Arc<Session>,
    address: Address,
    outbox: Outbox,
    outgoing: Outgoing,
    is_finished: bool,
}

impl Peer {
    fn send(&self, offset: u64, kind: Kind) {
        self.session.receive_frame(self.address.frame(offset, kind), &self.outbox);
    }

    async fn receive(&mut self) -> Result<Frame, Reset> {
        match self.outgoing.next().await {
            Some(Message::Data(Frame { kind: Kind::Reset(reset), .. })) => Err(reset),
            Some(Message::Data(frame)) => {
                self.is_finished = matches!(frame.kind, Kind::End | Kind::EndAck);
                Ok(frame)
            }
            _ => Err(Reset::Internal),
        }
    }

    fn download(self) -> Response {
        let chunks = futures_util::stream::try_unfold(self, async |mut peer| {
            let chunk =
                peer.next_chunk().await.map_err(|reset| io::Error::other(reset.to_string()))?;
            Ok(chunk.map(|chunk| (hyper::body::Frame::data(chunk), peer)))
        });
        Response::new(StreamBody::new(chunks).boxed_unsync())
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>, Reset> {
        while !self.is_finished {
            if let Frame { offset, kind: Kind::Chunk(chunk), .. } = self.receive().await? {
                self.send(offset + chunk.len() as u64, Kind::Credit);
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    async fn upload(mut self, mut body: Incoming) -> Result<Response, StatusCode> {
        let (mut window, mut has_ended) = (Window::default(), false);
        while !self.is_finished {
            tokio::select! {
                biased;
                frame = self.receive() => match frame {
                    // The engine's offsets are in order.
                    Ok(Frame { kind: Kind::Credit, offset, .. }) => _ = window.credit(offset),
                    Ok(_) => {}
                    Err(Reset::Limit) => return Err(StatusCode::PAYLOAD_TOO_LARGE),
                    Err(_) => return Err(StatusCode::CONFLICT),
                },
                piece = body.frame(), if window.has_room() && !has_ended => {
                    let offset = window.offset();
                    match piece.transpose().map_err(|_| StatusCode::BAD_REQUEST)?.map(|piece| piece.into_data()) {
                        Some(Ok(chunk)) if !chunk.is_empty() => {
                            // We have waited for room.
                            _ = window.chunk(offset, chunk.len());
                            self.send(offset, Kind::Chunk(chunk));
                        }
                        Some(_) => {}
                        None => {
                            has_ended = true;
                            self.send(offset, Kind::End);
                        }
                    }
                }
            }
        }
        Ok(empty(StatusCode::NO_CONTENT))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if !self.is_finished {
            self.send(0, Kind::Reset(Reset::Cancelled));
        }
    }
}

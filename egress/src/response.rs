//! Taking secrets out of a response.

use std::io::Write;

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use futures_util::{SinkExt, StreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::upgrade::Upgraded;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{Message, Role, WebSocketConfig};

use crate::journal::Refusal;
use crate::mask::{Mask, Shape};

pub(crate) type Fault = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Body = UnsyncBoxBody<Bytes, Fault>;
/// Each secret text, and what the guest knows it as.
pub(crate) type Pairs = Vec<(Vec<u8>, Vec<u8>)>;

/// A body of a known length up to this is read whole, so that its new length can be given.
const MAX_BUFFERED_BYTES: u64 = 256 << 10;
/// This much of gzip gives at most about a megabyte.
const GZIP_STEP_BYTES: usize = 1024;
const MAX_MESSAGE_BYTES: usize = 16 << 20;

fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(Fault::from).boxed_unsync()
}

/// The text of an answer that is the gateway's own.
pub(crate) fn excuse(told: &str) -> String {
    format!("the gateway: {told}\n")
}

pub(crate) fn bad_gateway(told: &str) -> Response<Body> {
    let mut response = Response::new(full(excuse(told)));
    *response.status_mut() = StatusCode::BAD_GATEWAY;
    response
}

pub(crate) async fn masked(
    response: Response<Incoming>,
    pairs: Pairs,
) -> Result<Response<Body>, Refusal> {
    let (mut head, body) = response.into_parts();
    head.extensions.remove::<hyper::ext::ReasonPhrase>();
    mask_headers(&mut head.headers, &Mask::new(pairs.clone(), Shape::Free));
    if body.is_end_stream() || head.status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(Response::from_parts(head, full("")));
    }
    let is_gzip = is_gzip(&head.headers)?;
    let length = body.size_hint().exact().filter(|_| !is_gzip);
    let kind = head.headers.get(header::CONTENT_TYPE).map_or(&b""[..], HeaderValue::as_bytes);
    let shape = match length {
        _ if kind.starts_with(b"application/grpc") => Shape::Messages,
        Some(length) if length > MAX_BUFFERED_BYTES => Shape::Sized,
        _ => Shape::Free,
    };
    let masking = Masking {
        body: Some(body),
        mask: Mask::new(pairs, shape),
        gzip: is_gzip.then(|| MultiGzDecoder::new(Vec::new())),
        unread: Bytes::new(),
        trailers: None,
    };
    let mut body =
        StreamBody::new(futures_util::stream::try_unfold(masking, Masking::next)).boxed_unsync();
    if is_gzip {
        head.headers.remove(header::CONTENT_ENCODING);
        head.headers.remove(header::CONTENT_LENGTH);
    } else if length.is_some() && shape == Shape::Free {
        let whole =
            body.collect().await.map_err(|_| Refusal::Failed("its answer was cut short".into()))?;
        let trailers = whole.trailers().cloned().map(Ok);
        let bytes = whole.to_bytes();
        head.headers.insert(header::CONTENT_LENGTH, bytes.len().into());
        body = full(bytes).with_trailers(std::future::ready(trailers)).boxed_unsync();
    }
    Ok(Response::from_parts(head, body))
}

/// It refuses every other coding, in which a secret would not be seen.
fn is_gzip(headers: &HeaderMap) -> Result<bool, Refusal> {
    let codings = |name: &str, plain: &str| {
        let values = headers.get_all(name).iter().map(HeaderValue::as_bytes);
        let values =
            values.filter(|it| !it.is_empty() && !it.eq_ignore_ascii_case(plain.as_bytes()));
        values.map(<[u8]>::to_ascii_lowercase).collect::<Vec<_>>()
    };
    let is_plain = codings("transfer-encoding", "chunked").is_empty()
        && codings("grpc-encoding", "identity").is_empty();
    match &codings("content-encoding", "identity")[..] {
        [] if is_plain => Ok(false),
        [only] if is_plain && only == b"gzip" => Ok(true),
        _ => Err(Refusal::Blocked(
            "its answer is compressed in a way that could hide a secret".into(),
        )),
    }
}

fn mask_headers(headers: &mut HeaderMap, mask: &Mask) {
    let values = headers.iter_mut().filter(|(name, _)| *name != header::CONTENT_LENGTH);
    for (_, value) in values {
        *value = HeaderValue::from_bytes(&mask.whole(value.as_bytes()))
            .unwrap_or(HeaderValue::from_static(""));
    }
}

struct Masking {
    /// `None` once it has ended.
    body: Option<Incoming>,
    mask: Mask,
    gzip: Option<MultiGzDecoder<Vec<u8>>>,
    unread: Bytes,
    trailers: Option<HeaderMap>,
}

impl Masking {
    async fn next(mut self) -> Result<Option<(Frame<Bytes>, Self)>, Fault> {
        loop {
            let Some(body) = &mut self.body else {
                return Ok(self.trailers.take().map(|it| (Frame::trailers(it), self)));
            };
            let passed = if !self.unread.is_empty() {
                tokio::task::consume_budget().await;
                self.step()?
            } else if let Some(frame) = body.frame().await {
                match frame?.into_data() {
                    Ok(data) => self.unread = data,
                    Err(frame) => self.trailers = frame.into_trailers().ok(),
                }
                continue;
            } else {
                self.body = None;
                self.trailers.iter_mut().for_each(|trailers| mask_headers(trailers, &self.mask));
                let last = self.gzip.take().map(MultiGzDecoder::finish).transpose()?;
                [self.mask.push(&last.unwrap_or_default()), self.mask.finish()].concat()
            };
            if !passed.is_empty() {
                return Ok(Some((Frame::data(passed.into()), self)));
            }
        }
    }

    fn step(&mut self) -> std::io::Result<Vec<u8>> {
        let Some(gzip) = &mut self.gzip else {
            return Ok(self.mask.push(&std::mem::take(&mut self.unread)));
        };
        let len = self.unread.len().min(GZIP_STEP_BYTES);
        gzip.write_all(&self.unread[..len]).and_then(|()| gzip.flush())?;
        self.unread.advance(len);
        Ok(self.mask.push(&std::mem::take(gzip.get_mut())))
    }
}

/// Passes whole messages, so that no secret hides between two frames. An extension's frame ends it.
pub(crate) async fn relay(guest: Upgraded, server: Upgraded, pairs: Pairs) {
    let config = WebSocketConfig::default().max_message_size(Some(MAX_MESSAGE_BYTES));
    let open =
        |stream, role| WebSocketStream::from_raw_socket(TokioIo::new(stream), role, Some(config));
    let (mut to_guest, mut from_guest) = open(guest, Role::Server).await.split();
    let (mut to_server, mut from_server) = open(server, Role::Client).await.split();
    let (free, sized) = (Mask::new(pairs.clone(), Shape::Free), Mask::new(pairs, Shape::Sized));
    let text = |mask: &Mask, text: &str| {
        String::from_utf8_lossy(&mask.whole(text.as_bytes())).into_owned()
    };
    // Each side's pings are answered here, and passed on to keep the other alive.
    let sending = async {
        while let Some(Ok(message)) = from_guest.next().await {
            if !message.is_pong() && to_server.send(message).await.is_err() {
                break;
            }
        }
    };
    let receiving = async {
        while let Some(Ok(message)) = from_server.next().await {
            let message = match message {
                Message::Text(said) => Message::text(text(&free, &said)),
                // A binary form may count its bytes.
                Message::Binary(bytes) => Message::binary(sized.whole(&bytes)),
                Message::Ping(bytes) => Message::Ping(sized.whole(&bytes).into()),
                Message::Close(mut frame) => {
                    frame.iter_mut().for_each(|it| it.reason = text(&sized, &it.reason).into());
                    Message::Close(frame)
                }
                Message::Pong(_) | Message::Frame(_) => continue,
            };
            if to_guest.send(message).await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        () = sending => {}
        () = receiving => {}
    }
    // One side may still be owed the answer to its close.
    _ = tokio::time::timeout(std::time::Duration::from_secs(5), async {
        tokio::join!(to_guest.flush(), to_server.flush())
    })
    .await;
}

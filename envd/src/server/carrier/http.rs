//! HTTP/1.1: one envelope for each request, and no state on a connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, StatusCode};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::http_transfer::Named;
use super::{Gate, http_piece, http_transfer};
use crate::base::Caller;
use crate::server::device::Device;
use crate::server::dialect::Conversation;
use crate::server::metrics;
use crate::session::Hold;

/// How long a connection may be silent: when idle, in a handshake, in a header or in a body.
pub(super) const SILENCE: Duration = Duration::from_secs(75);
/// How long a request that waits is kept open. Proxies cut one after a minute.
pub(super) const HOLD_TIME: Duration = Duration::from_secs(25);

pub(super) type Request = hyper::Request<Incoming>;
pub(super) type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;

pub(super) struct Server {
    pub(super) device: Arc<Device>,
    pub(super) gate: Gate,
}

/// The other end of one connection.
pub(super) struct Visitor<'a> {
    pub(super) peer: SocketAddr,
    pub(super) lack: Option<Lack>,
    /// Set once it has shown a token.
    pub(super) is_known: &'a AtomicBool,
}

/// Why a connection is good for nothing but the health check.
#[derive(Clone, Copy)]
pub(super) enum Lack {
    Tls,
    Certificate,
}

impl Server {
    pub(super) async fn respond(&self, request: Request, visitor: &Visitor<'_>) -> Response {
        let mut response = self.route(request, visitor).await.unwrap_or_else(|status| {
            let mut refusal = empty(status);
            // Its body may be unread, and then nothing more can be read from this connection.
            if status != StatusCode::TOO_MANY_REQUESTS {
                refusal.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            refusal
        });
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    }

    async fn route(&self, request: Request, visitor: &Visitor<'_>) -> Result<Response, StatusCode> {
        let (verb, path) = (request.method(), own_path(request.uri().path()));
        let is_allowed = match path {
            "/healthz" if verb == Method::GET || verb == Method::HEAD => {
                let is_well = !self.device.sessions.draining.is_cancelled();
                return Ok(empty(if is_well {
                    StatusCode::OK
                } else {
                    StatusCode::SERVICE_UNAVAILABLE
                }));
            }
            "/metrics" => verb == Method::GET,
            _ => verb == Method::POST || (verb, path) == (&Method::DELETE, "/eip/transfer"),
        };
        if !is_allowed {
            return Err(refused(StatusCode::METHOD_NOT_ALLOWED));
        }
        if request.uri().query().is_some()
            || request.headers().contains_key(header::CONTENT_ENCODING)
        {
            return Err(refused(StatusCode::BAD_REQUEST));
        }
        let caller = self.identify(&request, visitor).await?;
        let named = || Named::by(&request, &self.device, &caller);
        let answer = match path {
            "/eip/control" => self.control(request, caller).await,
            "/metrics" => metrics::scrape(&self.device)
                .map(|page| whole(page, "text/plain; version=0.0.4; charset=utf-8"))
                .ok_or(StatusCode::NOT_FOUND),
            "/eip/transfer" => http_transfer::respond(named().map_err(refused)?, request).await,
            "/eip/piece" => http_piece::respond(named().map_err(refused)?, request).await,
            "/eip/presence" => self.hold(&request, &caller).await,
            _ => Err(StatusCode::NOT_FOUND),
        };
        answer.map_err(refused)
    }

    async fn identify(
        &self,
        request: &Request,
        visitor: &Visitor<'_>,
    ) -> Result<Caller, StatusCode> {
        let located = |caller| Caller {
            peer: Some(visitor.peer),
            forwarded_for: single_header(request, "x-forwarded-for")
                .map(|text| format!("{text:.256}")),
            ..caller
        };
        let authorization = single_header(request, "authorization").unwrap_or_default();
        let (status, reason) = match visitor.lack {
            Some(Lack::Tls) => (StatusCode::UPGRADE_REQUIRED, "it came without TLS".into()),
            Some(Lack::Certificate) => {
                (StatusCode::FORBIDDEN, "it has no client certificate".into())
            }
            None => match self.gate.admit(authorization.as_bytes()).await {
                Ok(caller) => {
                    visitor.is_known.store(true, Relaxed);
                    return Ok(located(caller));
                }
                Err(reason) => (StatusCode::UNAUTHORIZED, reason),
            },
        };
        self.device.turn_away(&located(Caller::default()), Some(status.as_u16()), &reason);
        Err(status)
    }

    /// The server drops this future when its connection closes.
    async fn hold(&self, request: &Request, caller: &Caller) -> Result<Response, StatusCode> {
        let id = single_header(request, "eip-session").ok_or(StatusCode::BAD_REQUEST)?;
        let session = self.device.sessions.get_stateless(id, caller).ok_or(StatusCode::CONFLICT)?;
        let hold = Hold::new(session.clone());
        // Either ends the hold in good order.
        _ = timeout(HOLD_TIME, session.closing.cancelled()).await;
        hold.release();
        Ok(empty(StatusCode::NO_CONTENT))
    }

    async fn control(&self, request: Request, caller: Caller) -> Result<Response, StatusCode> {
        let mut conversation = Conversation::stateless(self.device.clone(), caller);
        if request.headers().contains_key("eip-session") {
            let selector = single_header(&request, "eip-session").ok_or(StatusCode::BAD_REQUEST)?;
            if !conversation.resume(selector) {
                // EIP 0.3 never sends this header here.
                let is_stale = self.device.mounted.may_have_given(selector);
                return Err(if is_stale { StatusCode::CONFLICT } else { StatusCode::BAD_REQUEST });
            }
        }
        if !single_header(&request, "content-type")
            .is_some_and(|media| eip_spec::stdio::is_json_type(media.as_bytes()))
        {
            return Err(StatusCode::UNSUPPORTED_MEDIA_TYPE);
        }
        let body =
            read_body(request.into_body(), self.device.settings().limits.max_request_bytes).await?;
        let text = String::from_utf8(body).map_err(|_| StatusCode::BAD_REQUEST)?;
        let (respond, reply) = oneshot::channel();
        // The request may have been cut.
        conversation.receive(&text, |reply| _ = respond.send(reply));
        drop(text);
        let reply = reply.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        if reply.is_overloaded {
            return Err(StatusCode::TOO_MANY_REQUESTS);
        }
        let mut response = whole(reply.text, "application/json");
        if let Some(selector) = conversation.selector().and_then(|selector| selector.parse().ok()) {
            response.headers_mut().insert("eip-session", selector);
        }
        Ok(response)
    }
}

/// Not every proxy can take its prefix off a path.
fn own_path(path: &str) -> &'static str {
    const OWN: [&str; 6] =
        ["/eip/control", "/eip/piece", "/eip/transfer", "/eip/presence", "/metrics", "/healthz"];
    OWN.into_iter().find(|own| path.ends_with(own)).unwrap_or_default()
}

fn refused(status: StatusCode) -> StatusCode {
    tracing::debug!(status = status.as_u16(), reason = reason_for(status), "refused");
    status
}

/// A URL or a header may hold a token by mistake, so none is quoted.
fn reason_for(status: StatusCode) -> &'static str {
    match status {
        StatusCode::BAD_REQUEST => "it has a query or an encoding, or a bad header or body",
        StatusCode::NOT_FOUND => "there is no such path",
        StatusCode::METHOD_NOT_ALLOWED => "that HTTP method is not for this path",
        StatusCode::REQUEST_TIMEOUT => "the body stopped coming",
        StatusCode::CONFLICT => "its Session or transfer is not there",
        StatusCode::PAYLOAD_TOO_LARGE => "the body is over a limit",
        StatusCode::UNSUPPORTED_MEDIA_TYPE => "its Content-Type is wrong",
        StatusCode::TOO_MANY_REQUESTS => "too many calls are in flight",
        _ => status.canonical_reason().unwrap_or_default(),
    }
}

fn whole(text: String, media: &'static str) -> Response {
    typed(Response::new(Full::new(text.into()).map_err(io::Error::other).boxed_unsync()), media)
}

pub(super) async fn read_body(mut body: Incoming, limit: u64) -> Result<Vec<u8>, StatusCode> {
    let mut bytes = Vec::new();
    loop {
        if (bytes.len() as u64).saturating_add(body.size_hint().lower()) > limit {
            return Err(StatusCode::PAYLOAD_TOO_LARGE);
        }
        match timeout(SILENCE, body.frame()).await.map_err(|_| StatusCode::REQUEST_TIMEOUT)? {
            Some(Ok(frame)) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            Some(Err(_)) => return Err(StatusCode::BAD_REQUEST),
            None => return Ok(bytes),
        }
    }
}

/// A header that is repeated is ambiguous, and counts as absent.
pub(super) fn single_header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    let mut values = request.headers().get_all(name).into_iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

pub(super) fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Empty::new().map_err(io::Error::other).boxed_unsync());
    *response.status_mut() = status;
    response
}

pub(super) fn typed(mut response: Response, media: &'static str) -> Response {
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media));
    response
}

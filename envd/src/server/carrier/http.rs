//! HTTP/1.1: one envelope for each request, and no state on a connection.

use std::sync::Arc;
use std::time::Duration;

use eip_serving::http::{Request, Response, empty, read_body, single_header, whole};
use eip_serving::listener::{Service, Visitor};
use eip_serving::{ServerTls, prometheus};
use futures_util::future::BoxFuture;
use hyper::header::{self, HeaderValue};
use hyper::{Method, StatusCode};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::http_transfer::Named;
use super::{Gate, http_piece, http_transfer};
use crate::base::Caller;
use crate::server::device::Device;
use crate::server::dialect::Conversation;
use crate::server::metrics;
use crate::session::Hold;

/// How long a request that waits is kept open. Proxies cut one after a minute.
pub(super) const HOLD_TIME: Duration = Duration::from_secs(25);

struct Server {
    device: Arc<Device>,
    gate: Gate,
    arrivals: http_piece::Arrivals,
}

impl Service for Server {
    fn respond<'a>(&'a self, request: Request, visitor: &'a Visitor) -> BoxFuture<'a, Response> {
        Box::pin(async move {
            self.route(request, visitor).await.unwrap_or_else(|status| {
                let mut refusal = empty(status);
                // Its body may be unread, and then nothing more can be read from this connection.
                if status != StatusCode::TOO_MANY_REQUESTS {
                    let close = HeaderValue::from_static("close");
                    refusal.headers_mut().insert(header::CONNECTION, close);
                }
                refusal
            })
        })
    }

    fn is_well(&self) -> bool {
        !self.device.sessions.draining.is_cancelled()
    }

    fn stopping(&self) -> &CancellationToken {
        &self.device.sessions.stopping
    }

    fn turn_away(&self, caller: &Caller, reason: &str) {
        self.device.turn_away(caller, None, reason);
    }

    fn count_connection(&self) -> Arc<()> {
        self.device.metrics.count_connection()
    }
}

pub(crate) async fn serve(
    device: Arc<Device>,
    listener: TcpListener,
    gate: Gate,
    tls: Option<ServerTls>,
) {
    let server = Arc::new(Server { device: device.clone(), gate, arrivals: Default::default() });
    let connections = eip_serving::listener::serve(server, listener, tls).await;
    // Closing the Sessions answers the calls in flight. Those answers get a moment to leave.
    device.sessions.drain().await;
    // The rest end with the process.
    _ = timeout(Duration::from_millis(250), connections.wait()).await;
}

impl Server {
    async fn route(&self, request: Request, visitor: &Visitor) -> Result<Response, StatusCode> {
        let (verb, path) = (request.method(), own_path(request.uri().path()));
        let is_allowed = match path {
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
                .map(|page| whole(page, prometheus::MEDIA_TYPE))
                .ok_or(StatusCode::NOT_FOUND),
            "/eip/transfer" => http_transfer::respond(named().map_err(refused)?, request).await,
            "/eip/piece" => {
                http_piece::respond(named().map_err(refused)?, request, &self.arrivals).await
            }
            "/eip/presence" => self.hold(&request, &caller).await,
            _ => Err(StatusCode::NOT_FOUND),
        };
        answer.map_err(refused)
    }

    async fn identify(&self, request: &Request, visitor: &Visitor) -> Result<Caller, StatusCode> {
        let authorization = single_header(request, "authorization").unwrap_or_default();
        let (status, reason) = match visitor.lack() {
            Some((status, reason)) => (status, reason.into()),
            None => match self.gate.admit(authorization.as_bytes()).await {
                Ok(caller) => {
                    visitor.vouch_for();
                    return Ok(visitor.locate(caller, request));
                }
                Err(reason) => (StatusCode::UNAUTHORIZED, reason),
            },
        };
        let stranger = visitor.locate(Caller::default(), request);
        self.device.turn_away(&stranger, Some(status.as_u16()), &reason);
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
    const OWN: [&str; 5] =
        ["/eip/control", "/eip/piece", "/eip/transfer", "/eip/presence", "/metrics"];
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

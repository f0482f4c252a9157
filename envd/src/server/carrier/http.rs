//! HTTP/1.1: one envelope for each request, and no state on a connection.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::http_transfer::Named;
use super::{Gate, ServerTls, http_piece, http_transfer};
use crate::base::Origin;
use crate::server::device::Device;
use crate::server::dialect::Conversation;
use crate::server::metrics;
use crate::session::Hold;

/// How long a connection may be silent: when idle, in a handshake, in a header or in a body.
const SILENCE: Duration = Duration::from_secs(75);
/// How long a request that waits is kept open. Proxies cut one after a minute.
pub(super) const HOLD_TIME: Duration = Duration::from_secs(25);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub(super) type Request = hyper::Request<Incoming>;
pub(super) type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;

struct Server {
    device: Arc<Device>,
    gate: Gate,
}

pub(crate) async fn serve(
    device: Arc<Device>,
    listener: TcpListener,
    gate: Gate,
    tls: Option<ServerTls>,
) {
    let server = Arc::new(Server { device, gate });
    // Ends the connections that have not yet shown the token, so that they cannot keep a host out.
    let (connections, mut strangers) = (TaskTracker::new(), CancellationToken::new());
    while let Some(accepted) =
        server.device.sessions.stopping.run_until_cancelled(listener.accept()).await
    {
        // Descriptors may be short for a while.
        let Ok((socket, peer)) =
            accepted.inspect_err(|cause| tracing::debug!(%cause, "cannot accept"))
        else {
            std::mem::take(&mut strangers).cancel();
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        // A connection works without it, only more slowly.
        _ = socket.set_nodelay(true);
        let (server, tls, evicted) = (server.clone(), tls.clone(), strangers.clone());
        let span = tracing::debug_span!("connection", carrier = "http", %peer);
        connections.spawn(async move {
            let is_known = AtomicBool::new(false);
            let mut serving = pin!(server.greet(socket, tls, &is_known).instrument(span));
            if evicted.run_until_cancelled(&mut serving).await.is_none() {
                // A host's first request may be on its way.
                if timeout(ACCEPT_RETRY * 4, &mut serving).await.is_err() && is_known.load(Relaxed)
                {
                    serving.await;
                }
            }
        });
    }
    drop(listener);
    // Closing the Sessions answers the calls in flight. Those answers get a moment to leave.
    server.device.sessions.drain().await;
    connections.close();
    // The rest end with the process.
    _ = timeout(Duration::from_millis(250), connections.wait()).await;
}

impl Server {
    async fn greet(&self, socket: TcpStream, tls: Option<ServerTls>, is_known: &AtomicBool) {
        let Some(ServerTls(acceptor)) = tls else { return self.converse(socket, is_known).await };
        let handshake = timeout(SILENCE, acceptor.accept(socket));
        match self.device.sessions.stopping.run_until_cancelled(handshake).await {
            Some(Ok(Ok(stream))) => Box::pin(self.converse(stream, is_known)).await,
            Some(Ok(Err(cause))) => tracing::debug!(reason = format!("TLS: {cause}"), "refused"),
            Some(Err(_)) => tracing::debug!(reason = "TLS: no handshake in time", "refused"),
            None => {}
        }
    }

    async fn converse(&self, stream: impl AsyncRead + AsyncWrite + Unpin, is_known: &AtomicBool) {
        let _counted = self.device.metrics.count_connection();
        let service = hyper::service::service_fn(async |request| {
            Ok::<_, Infallible>(self.respond(request, is_known).await)
        });
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(SILENCE)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(stream), service)
        );
        if self.device.sessions.stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            // The daemon is stopping, whether or not the reply has left.
            _ = timeout(crate::methods::CLOSE_PATIENCE, connection).await;
        }
    }

    async fn respond(&self, request: Request, is_known: &AtomicBool) -> Response {
        let mut response = self.route(request, is_known).await.unwrap_or_else(|status| {
            tracing::debug!(status = status.as_u16(), reason = reason_for(status), "refused");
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

    async fn route(&self, request: Request, is_known: &AtomicBool) -> Result<Response, StatusCode> {
        let (verb, path, headers) = (request.method(), request.uri().path(), request.headers());
        let is_allowed = match path {
            "/metrics" => verb == Method::GET,
            _ => verb == Method::POST || (verb, path) == (&Method::DELETE, "/eip/transfer"),
        };
        if !is_allowed {
            return Err(StatusCode::METHOD_NOT_ALLOWED);
        }
        let is_foreign = [header::COOKIE, header::CONTENT_ENCODING]
            .iter()
            .any(|name| headers.contains_key(name));
        if request.uri().query().is_some() || is_foreign {
            return Err(StatusCode::BAD_REQUEST);
        }
        let authorization = single_header(&request, "authorization").unwrap_or_default();
        if !self.gate.admits(authorization.as_bytes()).await {
            return Err(StatusCode::UNAUTHORIZED);
        }
        is_known.store(true, Relaxed);
        match path {
            "/eip/control" => self.control(request).await,
            "/metrics" => metrics::scrape(&self.device)
                .map(|page| whole(page, "text/plain; version=0.0.4; charset=utf-8"))
                .ok_or(StatusCode::NOT_FOUND),
            "/eip/transfer" => {
                http_transfer::respond(Named::by(&request, &self.device)?, request).await
            }
            "/eip/piece" => http_piece::respond(Named::by(&request, &self.device)?, request).await,
            "/eip/presence" => self.hold(&request).await,
            _ => Err(StatusCode::NOT_FOUND),
        }
    }

    /// The server drops this future when its connection closes.
    async fn hold(&self, request: &Request) -> Result<Response, StatusCode> {
        let id = single_header(request, "eip-session").ok_or(StatusCode::BAD_REQUEST)?;
        let session = (self.device.sessions.get(id))
            .filter(|session| session.is_attached_to(&Origin::STATELESS))
            .ok_or(StatusCode::CONFLICT)?;
        let hold = Hold::new(session.clone());
        // Either ends the hold in good order.
        _ = timeout(HOLD_TIME, session.closing.cancelled()).await;
        hold.release();
        Ok(empty(StatusCode::NO_CONTENT))
    }

    async fn control(&self, request: Request) -> Result<Response, StatusCode> {
        let mut conversation = Conversation::stateless(self.device.clone());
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

/// A URL or a header may hold a token by mistake, so none is quoted.
fn reason_for(status: StatusCode) -> &'static str {
    match status {
        StatusCode::BAD_REQUEST => {
            "it has a query, a cookie or an encoding, or a bad header or body"
        }
        StatusCode::UNAUTHORIZED => "the token is missing or wrong",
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

//! The health check, and the parts of other answers.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, StatusCode};
use tokio::time::timeout;

/// How long a connection may be silent: when idle, in a handshake, in a header or in a body.
pub const SILENCE: Duration = Duration::from_secs(75);

/// What a service is given.
pub type Request = hyper::Request<Incoming>;
/// What it gives.
pub type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;

/// The answer to a health check, if this is one. Not every proxy can take its prefix off a path.
pub(crate) fn health(request: &Request, is_well: impl FnOnce() -> bool) -> Option<Response> {
    let is_check = request.uri().path().ends_with("/healthz")
        && matches!(*request.method(), Method::GET | Method::HEAD);
    is_check
        .then(|| empty(if is_well() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }))
}

/// An answer with this body.
pub fn whole(text: String, media: &'static str) -> Response {
    typed(Response::new(Full::new(text.into()).map_err(io::Error::other).boxed_unsync()), media)
}

/// Fails with the status that says why.
pub async fn read_body(mut body: Incoming, limit: u64) -> Result<Vec<u8>, StatusCode> {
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
pub fn single_header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    let mut values = request.headers().get_all(name).into_iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

/// An answer with no body.
pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Empty::new().map_err(io::Error::other).boxed_unsync());
    *response.status_mut() = status;
    response
}

/// Sets the `Content-Type`.
pub fn typed(mut response: Response, media: &'static str) -> Response {
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media));
    response
}

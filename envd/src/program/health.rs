//! `envd health`, for an image that has no curl.

use std::time::Duration;

use hyper::{Request, StatusCode};

use crate::Error;
use crate::server::carrier::outbound::Outbound;

const PATIENCE: Duration = Duration::from_secs(5);

/// A listener with TLS answers this request without it, so no certificate need be trusted.
pub(super) async fn ask(address: &str) -> Result<(), Error> {
    let bare = address.trim_start_matches("https://").trim_start_matches("http://");
    let url = format!("http://{}/healthz", bare.trim_end_matches("/healthz").trim_end_matches('/'));
    let url = url.parse().map_err(|_| Error("the address must be HOST:PORT".into()))?;
    let outbound = Outbound::new(url, None)?;
    let answer =
        tokio::time::timeout(PATIENCE, outbound.send(Request::get("/"), Default::default()));
    let why = match answer.await.map(|answer| answer.map(|answer| answer.status())) {
        Ok(Ok(StatusCode::OK)) => return Ok(()),
        Ok(Ok(StatusCode::SERVICE_UNAVAILABLE)) => "the daemon is stopping".into(),
        Ok(Ok(status)) => format!("it answered {status}"),
        Ok(Err(cause)) => cause.to_string(),
        Err(_) => "no answer within 5 s".into(),
    };
    Err(Error(format!("{bare} is not well: {why}")))
}

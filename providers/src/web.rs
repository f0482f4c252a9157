//! An HTTP client for a cloud's API.

use std::time::Duration;

use crate::{Error, Result};

/// It follows no redirect, which could expose a credential. So could a proxy, without TLS.
pub(crate) fn client(may_use_proxy: bool) -> Result<reqwest::Client> {
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(eip_tls::client([]).map_err(Error::failure)?)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10));
    if may_use_proxy { builder } else { builder.no_proxy() }.build().map_err(Error::failure)
}

/// The status, and the service's own words without the `secret`.
pub(crate) async fn refusal(mut response: reqwest::Response, secret: &str) -> String {
    let mut body = Vec::new();
    while let Ok(Some(piece)) = response.chunk().await
        && body.len() < 1 << 20
    {
        body.extend(piece);
    }
    let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    let places = [&body["message"], &body["error"]["message"], &body["error"], &body["detail"]];
    let words = places.into_iter().find_map(|place| place.as_str()).unwrap_or("no reason");
    let words = if secret.is_empty() { words.into() } else { words.replace(secret, "…") };
    format!("{}: {words:.300}", response.status())
}

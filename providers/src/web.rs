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

//! An HTTP client for a cloud's API.

use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Result};

/// It follows no redirect, which could expose a credential. So could a proxy, without TLS.
pub(crate) fn client(may_use_proxy: bool) -> Result<reqwest::Client> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[expect(deprecated, reason = "ring is the one crypto provider of this project")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(
            tls.map_err(Error::failure)?.with_root_certificates(roots).with_no_client_auth(),
        )
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10));
    if may_use_proxy { builder } else { builder.no_proxy() }.build().map_err(Error::failure)
}

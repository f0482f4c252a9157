//! Where a daemon listens, and all that is shown to get in. It lasts from connection to connection.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::{Token, TokenHash};
use parking_lot::Mutex;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Url};

use crate::{Credential, Error, Result};

/// A proxy's header may not take the place of one of these.
const OWN_HEADERS: [&str; 5] =
    ["authorization", "connection", "content-length", "content-type", "transfer-encoding"];

#[derive(Default)]
pub(crate) struct Options {
    pub(crate) trusted_pem: Vec<Vec<u8>>,
    /// A chain and its key.
    pub(crate) client_certificate: Option<[PathBuf; 2]>,
    pub(crate) headers: Vec<(String, String)>,
    /// A Unix socket, in place of the URL's host.
    pub(crate) socket: Option<PathBuf>,
}

pub(crate) struct Site {
    /// With no `/` at its end.
    pub(super) base: String,
    /// Scheme, host and port. A path may hold a secret, so errors name only this.
    pub(super) origin: String,
    credential: Credential,
    options: Options,
    /// The token that the daemon last took.
    taken: Mutex<Option<Token>>,
}

impl Site {
    pub(crate) fn new(url: &str, credential: Credential, options: Options) -> Result<Self> {
        // The error does not repeat the URL: a mistaken one may hold a secret.
        let is_plain = |url: &Url| url.as_str() == url.origin().ascii_serialization() + url.path();
        let url = (Url::parse(url).ok())
            .filter(|url| matches!(url.scheme(), "http" | "https") && is_plain(url))
            .ok_or_else(|| {
                let form =
                    "http://HOST[:PORT][/PATH] or https://…, with no user, query or fragment";
                Error::Invalid(format!("the URL must be {form}"))
            })?;
        Ok(Self {
            base: url.as_str().trim_end_matches('/').into(),
            origin: url.origin().ascii_serialization(),
            credential,
            options,
            taken: Mutex::default(),
        })
    }

    pub(super) fn client(&self) -> Result<Client> {
        let is_secure = self.origin.starts_with("https:");
        let mut builder = Client::builder()
            .tls_backend_preconfigured(self.tls(is_secure)?)
            .default_headers(self.headers()?)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(10))
            .pool_idle_timeout(Duration::from_secs(15));
        // A proxy could read a plain request, token and all.
        if !is_secure {
            builder = builder.no_proxy();
        }
        if let Some(path) = &self.options.socket {
            builder = builder.unix_socket(path.as_path());
        }
        builder.build().map_err(|cause| Error::Invalid(eip_tls::explain(&cause)))
    }

    /// The token to show, and an earlier one for a daemon that does not know of it yet.
    pub(super) async fn tokens(&self) -> Result<(Token, Option<Token>)> {
        match (self.credential.token().await, self.taken.lock().clone()) {
            (Ok(token), taken) => {
                let earlier = taken.filter(|it| TokenHash::from(it) != TokenHash::from(&token));
                Ok((token, earlier))
            }
            // Its file may be in the midst of being replaced.
            (Err(error), Some(taken)) => {
                tracing::debug!(%error, "the earlier token stays in use");
                Ok((taken, None))
            }
            (Err(error), None) => Err(error),
        }
    }

    pub(super) fn note_taken(&self, token: Token) {
        *self.taken.lock() = Some(token);
    }

    pub(super) fn has_let_us_in(&self) -> bool {
        self.taken.lock().is_some()
    }

    /// No error quotes a header, whose name may be a secret in the wrong place.
    fn headers(&self) -> Result<HeaderMap> {
        let parse = |(name, value): &(String, String)| {
            let (Ok(name), Ok(mut value)) =
                (HeaderName::try_from(name), HeaderValue::try_from(value))
            else {
                return Err(Error::Invalid(
                    "a header must be a name with no space, and one line of text".into(),
                ));
            };
            if OWN_HEADERS.contains(&name.as_str()) || name.as_str().starts_with("eip-") {
                return Err(Error::Invalid(format!(
                    "EIP needs the header {name} itself; have the proxy read another"
                )));
            }
            value.set_sensitive(true);
            Ok((name, value))
        };
        self.options.headers.iter().map(parse).collect()
    }

    fn tls(&self, is_used: bool) -> Result<rustls::ClientConfig> {
        let Options { trusted_pem, client_certificate, .. } = &self.options;
        let more =
            trusted_pem.iter().map(|pem| eip_tls::certificates(pem)).collect::<Option<Vec<_>>>();
        let more = more.ok_or_else(|| {
            Error::Invalid("the certificates to trust are not in PEM form".into())
        })?;
        // Loading the system's roots takes longer than a plain request does.
        if !is_used {
            return match client_certificate {
                Some(_) => Err(Error::Invalid("a client certificate needs an https:// URL".into())),
                None => Ok(eip_tls::trusting(rustls::RootCertStore::empty())),
            };
        }
        let mut config = eip_tls::client(more.into_iter().flatten()).map_err(|cause| {
            Error::Invalid(format!("a certificate to trust is not valid: {cause}"))
        })?;
        if let Some([chain, key]) = client_certificate.clone() {
            let certificate =
                eip_tls::ClientCertificate::new(chain, key).map_err(Error::Invalid)?;
            config.client_auth_cert_resolver = Arc::new(certificate);
        }
        Ok(config)
    }
}

impl std::fmt::Debug for Site {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Site").field(&self.origin).finish()
    }
}

//! HTTP and HTTPS.

mod transfer;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use eip_spec::ErrorType;
use eip_spec::frame::Reset;
use reqwest::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio_util::sync::CancellationToken;

use super::{Fault, MAX_MESSAGE_BYTES, OwnedReply};
use crate::{Credential, Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Http {
    client: Client,
    /// Scheme, host and port.
    origin: String,
    credential: Credential,
    /// Why it was given up, with the requests in flight and the connections that wait for more.
    loss: Arc<OnceLock<Error>>,
    lost: CancellationToken,
}

impl Http {
    pub(crate) fn new(url: &str, credential: Credential, trusted_pem: &[Vec<u8>]) -> Result<Self> {
        // The error does not repeat the URL: a mistaken one may hold a secret.
        let is_bare =
            |url: &Url| url.as_str() == format!("{}/", url.origin().ascii_serialization());
        let url = (Url::parse(url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https") && is_bare(url)))
        .ok_or_else(|| {
            Error::Invalid(
                "the URL must be http://HOST[:PORT] or https://HOST[:PORT], and no more".into(),
            )
        })?;
        let is_secure = url.scheme() == "https";
        let mut builder = Client::builder()
            .tls_backend_preconfigured(tls(is_secure, trusted_pem)?)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(10))
            .pool_idle_timeout(Duration::from_secs(15));
        // A proxy could read a plain request, token and all.
        if !is_secure {
            builder = builder.no_proxy();
        }
        let client = builder.build().map_err(|cause| Error::Invalid(eip_tls::explain(&cause)))?;
        Ok(Self {
            client,
            origin: url.origin().ascii_serialization(),
            credential,
            loss: Arc::default(),
            lost: CancellationToken::new(),
        })
    }

    pub(super) fn abandon(&self, cause: &str) {
        self.loss.get_or_init(|| Error::Connection(cause.into()));
        self.lost.cancel();
    }

    pub(super) fn loss(&self) -> Option<Error> {
        self.loss.get().cloned()
    }

    pub(super) async fn lost(&self) {
        self.lost.cancelled().await;
    }

    async fn unless_abandoned<T>(
        &self,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let outcome = self.lost.run_until_cancelled(work).await;
        outcome.unwrap_or_else(|| Err(Fault::Unanswered(self.loss().expect("it is set first"))))
    }

    /// Keeps a request open for as long as the daemon lets it. A daemon that sees it cut starts the
    /// Session's disconnect grace.
    pub(super) async fn hold(&self, session: &str) -> Result<(), Fault> {
        let request = self.request(Method::POST, "presence");
        let request = request.header("EIP-Session", session).header(CONTENT_LENGTH, 0);
        self.unless_abandoned(self.send(request)).await.map(drop)
    }

    pub(super) async fn exchange(&self, text: String) -> Result<OwnedReply, Fault> {
        self.unless_abandoned(self.post(text)).await
    }

    async fn post(&self, text: String) -> Result<OwnedReply, Fault> {
        let request = self.request(Method::POST, "control");
        let mut response =
            self.send(request.header(CONTENT_TYPE, "application/json").body(text)).await?;
        let mut body = Vec::new();
        while let Some(piece) =
            response.chunk().await.map_err(|cause| Fault::Unanswered(self.broken(cause)))?
        {
            body.extend_from_slice(&piece);
            if body.len() > MAX_MESSAGE_BYTES {
                return Err(Fault::Unanswered(Error::protocol("a reply is larger than 256 MiB")));
            }
        }
        str::from_utf8(&body)
            .map_err(Error::protocol)
            .and_then(OwnedReply::parse)
            .map_err(Fault::Unanswered)
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}/eip/{path}", self.origin))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Fault> {
        let token = self.credential.token().await.map_err(Fault::Refused)?;
        let mut authorization =
            HeaderValue::try_from(token.authorization()).expect("a token is visible ASCII");
        authorization.set_sensitive(true);
        let response = match request.header(AUTHORIZATION, authorization).send().await {
            Ok(response) => response,
            Err(cause) if cause.is_connect() || cause.is_builder() => {
                return Err(Fault::Unsent(self.broken(cause)));
            }
            Err(cause) => return Err(Fault::Unanswered(self.broken(cause))),
        };
        let is_transfer =
            ["/eip/transfer", "/eip/piece"].iter().any(|end| response.url().path().ends_with(end));
        // A daemon marks all of its answers so, and a proxy does not mark its own.
        let is_daemons =
            response.headers().get(CACHE_CONTROL).is_some_and(|mark| mark == "no-store");
        let unexpected =
            Error::Connection(format!("{} answered {}", self.origin, response.status()));
        Err(match response.status() {
            status if status.is_success() => return Ok(response),
            StatusCode::UNAUTHORIZED => Fault::Refused(Error::Unauthorized),
            StatusCode::TOO_MANY_REQUESTS => {
                let why = "the Device has too many calls in flight (max_concurrent_operations)";
                Fault::Refused(eip_spec::Error::new(ErrorType::Busy, why).into())
            }
            StatusCode::PAYLOAD_TOO_LARGE if !is_daemons => {
                let why = format!(
                    "a proxy at {} refused the request as too large (413); raise its limit on request \
                     bodies, such as nginx's client_max_body_size",
                    self.origin
                );
                Fault::Refused(eip_spec::Error::new(ErrorType::QuotaExceeded, why).into())
            }
            StatusCode::PAYLOAD_TOO_LARGE if is_transfer => {
                Fault::Refused(Error::Reset(Reset::Limit))
            }
            StatusCode::CONFLICT if is_transfer => Fault::Refused(Error::Reset(Reset::Cancelled)),
            // A gateway says this whether or not it has passed the request on.
            status if status.is_server_error() => Fault::Unanswered(unexpected),
            _ => Fault::Refused(unexpected),
        })
    }

    fn broken(&self, cause: reqwest::Error) -> Error {
        let what = if cause.is_connect() { "cannot connect to" } else { "lost the connection to" };
        let why = eip_tls::explain(&cause.without_url());
        Error::Connection(format!("{what} {}: {why}", self.origin))
    }
}

fn tls(is_used: bool, trusted_pem: &[Vec<u8>]) -> Result<rustls::ClientConfig> {
    let not_pem = || Error::Invalid("the certificates to trust are not in PEM form".into());
    let mut more = Vec::new();
    for pem in trusted_pem {
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
        let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
        more.extend(found.ok().filter(|found| !found.is_empty()).ok_or_else(not_pem)?);
    }
    // Loading the system's roots takes longer than a plain request does.
    if !is_used {
        return Ok(eip_tls::trusting(rustls::RootCertStore::empty()));
    }
    eip_tls::client(more)
        .map_err(|cause| Error::Invalid(format!("a certificate to trust is not valid: {cause}")))
}

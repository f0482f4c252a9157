//! HTTP and HTTPS.

mod site;
mod transfer;

use std::error::Error as _;
use std::fmt;
use std::sync::{Arc, OnceLock};

use eip_spec::frame::Reset;
use eip_spec::{ErrorType, Token};
use reqwest::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use tokio_util::sync::CancellationToken;

pub(crate) use self::site::{Options, Site};
use super::{Fault, MAX_MESSAGE_BYTES, OwnedReply};
use crate::{Error, Result};

/// Hides the type of reqwest's client. Otherwise the compiler goes through all of its parts, for each
/// future that holds a Session, to prove that it is `Send`.
trait Requests: fmt::Debug + Send + Sync {
    fn request(&self, method: Method, url: String) -> RequestBuilder;
}

impl Requests for Client {
    fn request(&self, method: Method, url: String) -> RequestBuilder {
        Client::request(self, method, url)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Http {
    client: Arc<dyn Requests>,
    site: Arc<Site>,
    /// Why it was given up, with the requests in flight and the connections that wait for more.
    loss: Arc<OnceLock<Error>>,
    lost: CancellationToken,
}

impl Http {
    pub(crate) fn new(site: Arc<Site>) -> Result<Self> {
        Ok(Self {
            client: Arc::new(site.client()?),
            site,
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

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}/eip/{path}", self.site.base))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Fault> {
        let response = self.send_past_proxies(request).await?;
        match response.status().is_success() {
            true => Ok(response),
            false => Err(self.daemons_refusal(&response)),
        }
    }

    /// Gives a success, or a refusal that is the server's own.
    pub(crate) async fn send_past_proxies(
        &self,
        request: RequestBuilder,
    ) -> Result<Response, Fault> {
        let (mut token, earlier) = self.site.tokens().await.map_err(Fault::Refused)?;
        let again = earlier.and_then(|earlier| Some((request.try_clone()?, earlier)));
        let mut response = self.send_with(request, &token).await?;
        if let Some((request, earlier)) =
            again.filter(|_| response.status() == StatusCode::UNAUTHORIZED)
        {
            tracing::debug!("the new token is refused; showing the one before");
            (response, token) = (self.send_with(request, &earlier).await?, earlier);
        }
        if response.status().is_success() || response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.site.note_taken(token);
            return Ok(response);
        }
        // A daemon marks all of its answers so, and a proxy does not mark its own.
        let is_daemons =
            response.headers().get(CACHE_CONTROL).is_some_and(|mark| mark == "no-store");
        if is_daemons { Ok(response) } else { Err(self.proxys_refusal(&response)) }
    }

    async fn send_with(&self, request: RequestBuilder, token: &Token) -> Result<Response, Fault> {
        let mut authorization =
            HeaderValue::try_from(token.authorization()).expect("a token is visible ASCII");
        authorization.set_sensitive(true);
        request.header(AUTHORIZATION, authorization).send().await.map_err(|cause| {
            let is_unsent = cause.is_connect() || cause.is_builder();
            (if is_unsent { Fault::Unsent } else { Fault::Unanswered })(self.broken(cause))
        })
    }

    fn daemons_refusal(&self, response: &Response) -> Fault {
        let is_transfer =
            ["/transfer", "/piece"].iter().any(|end| response.url().path().ends_with(end));
        let said = |more| {
            Error::Connection(format!("{} answered {}{more}", self.site.origin, response.status()))
        };
        Fault::Refused(match response.status() {
            // The token may be in the midst of a rotation.
            StatusCode::UNAUTHORIZED if self.site.has_let_us_in() => {
                return Fault::Unsent(Error::Unauthorized);
            }
            StatusCode::UNAUTHORIZED => Error::Unauthorized,
            StatusCode::FORBIDDEN => {
                said("; if it requires a client certificate, give --client-cert and --client-key")
            }
            StatusCode::UPGRADE_REQUIRED => said("; it serves TLS, so use https://"),
            StatusCode::TOO_MANY_REQUESTS => {
                let why = "the Device has too many calls in flight (max_concurrent_operations)";
                eip_spec::Error::new(ErrorType::Busy, why).into()
            }
            StatusCode::PAYLOAD_TOO_LARGE if is_transfer => Error::Reset(Reset::Limit),
            StatusCode::CONFLICT if is_transfer => Error::Reset(Reset::Cancelled),
            status if status.is_server_error() => return Fault::Unanswered(said("")),
            _ => said(""),
        })
    }

    fn proxys_refusal(&self, response: &Response) -> Fault {
        let status = response.status();
        let said = |more| format!("a proxy at {} answered {status}{more}", self.site.origin);
        match status.as_u16() {
            413 => {
                let why = said(
                    "; raise its limit on request bodies, such as nginx's client_max_body_size",
                );
                Fault::Refused(eip_spec::Error::new(ErrorType::QuotaExceeded, why).into())
            }
            // A gateway says this whether or not it has passed the request on.
            500.. => Fault::Unanswered(Error::Connection(said(""))),
            // A route that has worked may be absent for a moment, while the proxy is set up anew.
            404 if self.site.has_let_us_in() => Fault::Unsent(Error::Connection(said(""))),
            408 | 425 | 429 => Fault::Unsent(Error::Connection(said(""))),
            404 | 405 => Fault::Refused(Error::Connection(said("; check the URL's path"))),
            300..=303 | 307 | 308 | 401 | 403 | 407 => {
                let step = "; if it wants a login, give --header or --client-cert";
                Fault::Refused(Error::Connection(said(step)))
            }
            _ => Fault::Refused(Error::Connection(said(""))),
        }
    }

    fn broken(&self, cause: reqwest::Error) -> Error {
        let what = if cause.is_connect() { "cannot connect to" } else { "lost the connection to" };
        // The library keeps the type of this error, and the proxy's status, to itself.
        let mut causes = std::iter::successors(cause.source(), |&cause| cause.source());
        let by_proxy = causes.any(|cause| cause.to_string().starts_with("tunnel error"));
        let way = if by_proxy { " through the proxy in HTTPS_PROXY" } else { "" };
        let why = eip_tls::explain(&cause.without_url());
        Error::Connection(format!("{what} {}{way}: {why}", self.site.origin))
    }
}

//! A connection that the daemon makes: TCP, then a proxy's tunnel if there is one, then TLS.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::pulse::Pulse;
use crate::Error;
use crate::base::tasks;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(crate) type Stream = Box<dyn Duplex>;

/// Why there is no connection.
pub(crate) enum Failure {
    Passing(String),
    /// Someone has said no, and will again unless something is changed.
    Refused(String),
}

impl Failure {
    pub(crate) fn of_status(who: impl fmt::Display, status: StatusCode) -> Self {
        let said = format!("{who} answered {status}");
        match status.as_u16() {
            408 | 425 | 429 | 500.. => Self::Passing(said),
            407 => Self::Refused(said + "; give HTTPS_PROXY as http://USER:PASSWORD@HOST:PORT"),
            _ => Self::Refused(said),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => Self::Refused(eip_tls::explain(&cause)),
            _ => Self::Passing(eip_settings::in_words(eip_tls::explain(&cause))),
        }
    }
}

impl From<hyper::Error> for Failure {
    fn from(cause: hyper::Error) -> Self {
        Self::Passing(eip_tls::explain(&cause))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Passing(cause) | Self::Refused(cause)) = self;
        f.write_str(cause)
    }
}

/// The way to one server.
pub(crate) struct Outbound {
    url: Uri,
    proxy: Option<Intercept>,
    ca_file: Option<PathBuf>,
    /// Present if the URL asks for TLS.
    tls: Option<TlsConnector>,
}

impl Outbound {
    /// It trusts the system's roots, and those in `ca_file`.
    pub(crate) fn new(url: Uri, ca_file: Option<PathBuf>) -> Result<Self, Error> {
        let mut this = Self { url, proxy: None, ca_file, tls: None };
        // A proxy could read a plain connection, token and all.
        if is_secure(&this.url) {
            this.proxy = proxy_for(&this.url, |name| std::env::var(name).ok())?;
            this.reload()?;
        }
        Ok(this)
    }

    /// Reads the certificates to trust again. If that fails, the earlier ones stay.
    pub(crate) fn reload(&mut self) -> Result<(), Error> {
        if is_secure(&self.url) {
            let more = self.ca_file.as_deref().map(eip_tls::read_certificates).transpose();
            let config = eip_tls::client(more.map_err(Error)?.unwrap_or_default());
            self.tls =
                Some(Arc::new(config.map_err(Error::during("cannot use the CA file"))?).into());
        }
        Ok(())
    }

    pub(crate) async fn connect(&self, pulse: &Pulse) -> Result<Stream, Failure> {
        let stream = match &self.proxy {
            None => tcp(&self.url, pulse).await?,
            Some(proxy) => self.tunnel(proxy, pulse).await?,
        };
        Ok(self.secure(&self.url, stream).await?)
    }

    /// Makes a connection for this one request, and gives the head of the answer.
    pub(crate) async fn send(
        &self,
        request: hyper::http::request::Builder,
        body: Bytes,
    ) -> Result<Response<Incoming>, Failure> {
        let path = self.url.path_and_query().map_or("/", |path| path.as_str());
        let host = self.url.authority().map_or("", |authority| authority.as_str());
        exchange(self.connect(&Pulse::new()).await?, request.uri(path).header(HOST, host), body)
            .await
    }

    async fn tunnel(&self, proxy: &Intercept, pulse: &Pulse) -> Result<Stream, Failure> {
        let who = format!("the proxy {}", address(proxy.uri()));
        let target = address(&self.url);
        let mut request = Request::connect(&target).header(HOST, &target);
        if let Some(credentials) = proxy.basic_auth() {
            request = request.header(PROXY_AUTHORIZATION, credentials);
        }
        let asking = async {
            let stream = self.secure(proxy.uri(), tcp(proxy.uri(), pulse).await?).await?;
            exchange(stream, request, Bytes::new()).await
        };
        let answer = asking.await.map_err(|failure| match failure {
            Failure::Passing(cause) => Failure::Passing(format!("{who}: {cause}")),
            Failure::Refused(cause) => Failure::Refused(format!("{who}: {cause}")),
        })?;
        if !answer.status().is_success() {
            return Err(Failure::of_status(who, answer.status()));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(answer).await?)))
    }

    async fn secure(&self, url: &Uri, stream: Stream) -> io::Result<Stream> {
        let Some(tls) = self.tls.as_ref().filter(|_| is_secure(url)) else { return Ok(stream) };
        let name = ServerName::try_from(host(url).to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(tls.connect(name, stream).await?))
    }
}

async fn tcp(url: &Uri, pulse: &Pulse) -> io::Result<Stream> {
    let socket = TcpStream::connect(address(url)).await?;
    socket.set_nodelay(true)?;
    Ok(Box::new(pulse.watch(socket)))
}

async fn exchange(
    stream: Stream,
    request: hyper::http::request::Builder,
    body: Bytes,
) -> Result<Response<Incoming>, Failure> {
    let request =
        request.body(Full::new(body)).map_err(|cause| Failure::Refused(cause.to_string()))?;
    let mut builder = hyper::client::conn::http1::Builder::new();
    // Some proxies know a header only by its usual spelling.
    let (mut sender, connection) =
        builder.title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    // If it fails, so does the request.
    tasks::spawn(async { _ = connection.with_upgrades().await });
    Ok(sender.send_request(request).await?)
}

fn is_secure(url: &Uri) -> bool {
    matches!(url.scheme_str(), Some("wss" | "https"))
}

fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn address(url: &Uri) -> String {
    let port = url.port_u16().unwrap_or(if is_secure(url) { 443 } else { 80 });
    format!("{}:{port}", url.host().unwrap_or_default())
}

/// The error does not repeat the proxy's URL, which may hold a password.
fn proxy_for(
    url: &Uri,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>, Error> {
    let either = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|it| !it.is_empty())
    };
    let is_loopback = host(url) == "localhost"
        || host(url).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    let Some(proxy) = either("HTTPS_PROXY").filter(|_| !is_loopback) else { return Ok(None) };
    let target: Uri =
        format!("https://{}", address(url)).parse().map_err(Error::during("the URL"))?;
    let choose = |proxy: &str, exceptions: String| {
        Matcher::builder().https(proxy).no(exceptions).build().intercept(&target)
    };
    // The matcher gives nothing both for an exception and for a proxy that it cannot read.
    if choose("http://any", either("NO_PROXY").unwrap_or_default()).is_none() {
        return Ok(None);
    }
    let is_usable = |it: &Intercept| matches!(it.uri().scheme_str(), Some("http" | "https"));
    let form = "variable HTTPS_PROXY must be http://[USER:PASSWORD@]HOST[:PORT] or https://…, with \
                % escapes in the password; or name this host in NO_PROXY";
    choose(proxy.trim(), String::new())
        .filter(is_usable)
        .map(Some)
        .ok_or_else(|| Error(form.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(url: &str, variables: &[(&str, &str)]) -> Result<Option<String>, Error> {
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        Ok(proxy_for(&url.parse().unwrap(), variable)?.map(|proxy| address(proxy.uri())))
    }

    #[test]
    fn the_variables_choose_the_proxy_in_either_case() {
        let set = [("https_proxy", "u:p%40@gate:3128"), ("NO_PROXY", ".corp, 10.0.0.0/8")];
        assert_eq!(proxy("wss://example.com/eip", &set).unwrap().unwrap(), "gate:3128");
        for url in ["wss://a.corp", "wss://10.1.2.3:8443", "wss://localhost", "wss://[::1]"] {
            assert_eq!(proxy(url, &set).unwrap(), None, "{url}");
        }
        let refusal = proxy("wss://a", &[("HTTPS_PROXY", "socks5://u:secret@gate")]).unwrap_err();
        assert!(refusal.0.contains("HTTPS_PROXY must") && !refusal.0.contains("secret"));
    }
}

//! This machine's proxy, which speaks HTTP, HTTP over TLS, or SOCKS5.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, client, server};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, OnceCell};
use tokio_rustls::TlsConnector;
use tokio_socks::tcp::Socks5Stream;

use crate::hello::Duplex;
use crate::host::Host;
use crate::journal::{Journal, Refusal};
use crate::response::{self, Body, Fault};

const HTTP_PORT: u16 = 80;

pub(crate) struct Proxies {
    matcher: Matcher,
    /// Loading the system's roots is slow, and few proxies need them.
    tls: OnceCell<Arc<ClientConfig>>,
}

pub(crate) struct Proxy<'a> {
    entry: Intercept,
    tls: &'a OnceCell<Arc<ClientConfig>>,
}

impl Proxies {
    /// Without `tls`, a proxy is checked against the system's roots.
    pub(crate) fn from_env(tls: Option<ClientConfig>) -> Self {
        Self { matcher: Matcher::from_env(), tls: OnceCell::new_with(tls.map(Arc::new)) }
    }

    pub(crate) fn for_host(&self, host: &Host, port: u16) -> Option<Proxy<'_>> {
        let scheme = if port == HTTP_PORT { "http" } else { "https" };
        let url = format!("{scheme}://{}", host.with_port(port)).parse().ok()?;
        let entry = self.matcher.intercept(&url).filter(|_| !host.is_local_name())?;
        Some(Proxy { entry, tls: &self.tls })
    }
}

impl Proxy<'_> {
    fn scheme(&self) -> &str {
        self.entry.uri().scheme_str().unwrap_or("http")
    }

    fn is_socks(&self) -> bool {
        self.scheme().starts_with("socks")
    }

    /// Most HTTP proxies refuse other ports than the web's, where ssh and databases are.
    pub(crate) fn carries(&self, port: u16) -> bool {
        self.is_socks() || [HTTP_PORT, 443].contains(&port)
    }

    /// Whether it wants the requests themselves. Squid, for one, gives no tunnel to that port.
    pub(crate) fn forwards(&self, port: u16) -> bool {
        !self.is_socks() && port == HTTP_PORT
    }

    async fn reach(&self) -> Result<Box<dyn Duplex>, Fault> {
        let usual_port = match self.scheme() {
            "http" => HTTP_PORT,
            "https" => 443,
            "socks5" | "socks5h" => 1080,
            _ => return Err("its URL must begin with http://, https:// or socks5://".into()),
        };
        let url = self.entry.uri();
        let name = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let socket = TcpStream::connect((name, url.port_u16().unwrap_or(usual_port))).await?;
        socket.set_nodelay(true)?;
        if self.scheme() != "https" {
            return Ok(Box::new(socket));
        }
        let load = || async {
            Ok::<_, Fault>(tokio::task::spawn_blocking(|| eip_tls::client([])).await??.into())
        };
        let connector = TlsConnector::from(self.tls.get_or_try_init(load).await?.clone());
        Ok(Box::new(connector.connect(ServerName::try_from(name.to_owned())?, socket).await?))
    }

    pub(crate) async fn tunnel(&self, host: &Host, port: u16) -> Result<Box<dyn Duplex>, Refusal> {
        let asking = async {
            let (stream, target) = (self.reach().await?, host.with_port(port));
            match self.is_socks() {
                true => self.by_socks(stream, &target).await,
                false => self.by_connect(stream, &target).await,
            }
        };
        asking.await.map_err(failed)
    }

    async fn by_socks(
        &self,
        stream: Box<dyn Duplex>,
        target: &str,
    ) -> Result<Box<dyn Duplex>, Fault> {
        let agreed = match self.entry.raw_auth() {
            Some((user, password)) => {
                Socks5Stream::connect_with_password_and_socket(stream, target, user, password).await
            }
            None => Socks5Stream::connect_with_socket(stream, target).await,
        };
        Ok(agreed?.into_inner())
    }

    async fn by_connect(
        &self,
        stream: Box<dyn Duplex>,
        target: &str,
    ) -> Result<Box<dyn Duplex>, Fault> {
        let mut request = Request::connect(target).header(header::HOST, target);
        if let Some(login) = self.entry.basic_auth() {
            request = request.header(header::PROXY_AUTHORIZATION, login);
        }
        let (mut sender, connection) = client().handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        let answer = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
        if !answer.status().is_success() {
            return Err(answered(answer.status()));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(answer).await?)))
    }

    pub(crate) async fn forwarding(&self) -> Result<Forwarding, Refusal> {
        let stream = self.reach().await.map_err(failed)?;
        Ok(Forwarding { stream, login: self.entry.basic_auth().cloned() })
    }
}

/// A connection to a proxy that is given plain HTTP, request by request.
pub(crate) struct Forwarding {
    stream: Box<dyn Duplex>,
    login: Option<HeaderValue>,
}

impl Forwarding {
    /// Returns when the guest or the proxy has closed.
    pub(crate) async fn run(
        self,
        guest: impl Duplex,
        host: &Host,
        journal: &Journal,
    ) -> hyper::Result<()> {
        let (sender, connection) = client().handshake(TokioIo::new(self.stream)).await?;
        let forwarder = Forwarder { sender: sender.into(), login: self.login, host, journal };
        let service = service_fn(|request| forwarder.answer(request).boxed());
        let mut builder = server::conn::http1::Builder::new();
        builder.preserve_header_case(true).auto_date_header(false).half_close(true);
        let mut serving = pin!(builder.serve_connection(TokioIo::new(guest), service));
        tokio::select! {
            biased;
            served = &mut serving => return served,
            // Its failure reaches the request that it concerns.
            _ = connection => serving.as_mut().graceful_shutdown(),
        }
        serving.await
    }
}

struct Forwarder<'a> {
    sender: Mutex<client::conn::http1::SendRequest<Incoming>>,
    login: Option<HeaderValue>,
    host: &'a Host,
    journal: &'a Journal,
}

impl Forwarder<'_> {
    /// An error ends the guest's connection, as the proxy has ended ours.
    async fn answer(&self, mut request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        if let Err(refusal) = self.address(&mut request) {
            return Ok(self.refuse(&refusal));
        }
        let mut sender = self.sender.lock().await;
        sender.ready().await?;
        let response = sender.send_request(request).await?;
        Ok(self.without_login(response).await.unwrap_or_else(|refusal| self.refuse(&refusal)))
    }

    /// The request goes to the host that was dialled and allowed, whichever one it names.
    fn address(&self, request: &mut Request<Incoming>) -> Result<(), Refusal> {
        let path = request.uri().path_and_query().map_or("", |path| path.as_str());
        // The answer to TRACE would hold the proxy's login.
        if !path.starts_with('/') || [Method::CONNECT, Method::TRACE].contains(request.method()) {
            let why = "through a proxy, a request needs a path, and cannot be CONNECT or TRACE";
            return Err(Refusal::Blocked(why.into()));
        }
        let place = self.host.with_port(HTTP_PORT);
        let place = place.strip_suffix(":80").unwrap_or(&place);
        *request.uri_mut() = format!("http://{place}{path}").parse().map_err(Refusal::failed)?;
        let headers = request.headers_mut();
        headers.insert(header::HOST, place.parse().map_err(Refusal::failed)?);
        headers.remove(header::UPGRADE);
        headers.remove(header::PROXY_AUTHORIZATION);
        headers.extend(self.login.clone().map(|login| (header::PROXY_AUTHORIZATION, login)));
        Ok(())
    }

    /// A proxy's own page for an error may quote the request.
    async fn without_login(&self, response: Response<Incoming>) -> Result<Response<Body>, Refusal> {
        if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Err(failed(answered(response.status())));
        }
        let may_quote = response.status().as_u16() >= 400
            && !response.headers().contains_key(header::CONTENT_ENCODING);
        let login = self.login.as_ref().and_then(|it| it.to_str().ok()?.strip_prefix("Basic "));
        let Some(login) = login.filter(|_| may_quote) else {
            return Ok(response.map(|body| body.map_err(Fault::from).boxed_unsync()));
        };
        let login = login.trim_end_matches('=');
        let in_link = login.replace('+', "%2B").replace('/', "%2F");
        let pairs = [login, &in_link].map(|form| (form.into(), b"hidden".into()));
        response::masked(response, pairs.into()).await
    }

    fn refuse(&self, refusal: &Refusal) -> Response<Body> {
        response::bad_gateway(&self.journal.refused(self.host, Some(HTTP_PORT), refusal))
    }
}

fn client() -> client::conn::http1::Builder {
    let mut builder = client::conn::http1::Builder::new();
    // Some proxies know a header only by its usual spelling.
    builder.preserve_header_case(true).title_case_headers(true);
    builder
}

fn answered(status: StatusCode) -> Fault {
    let step = match status {
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => "; give USER:PASSWORD@ in its URL",
        _ => "",
    };
    format!("it answered {status}{step}").into()
}

fn failed(cause: Fault) -> Refusal {
    let cause = eip_settings::in_words(eip_tls::explain(&*cause));
    Refusal::Failed(format!("through this machine's proxy: {cause}"))
}

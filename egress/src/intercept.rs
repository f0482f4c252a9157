//! HTTPS to a host that gets a secret. The guest's connection has one to the server, in the same version of HTTP.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority as Address;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::dial::Stream;
use crate::hello::{Duplex, Hello};
use crate::host::{self, Host};
use crate::journal::{Journal, Refusal};
use crate::mask::{Mask, Shape};
use crate::policy::Policy;
use crate::response::{self, Body, Fault, Pairs};
use crate::trust::{Authority, Roots};

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(30);
const MAX_STREAMS: u32 = 100;

/// Verifies the server, and offers it the versions of HTTP that the guest has offered.
pub(crate) async fn secure(
    server: Stream,
    host: &Host,
    hello: Hello,
    roots: &Roots,
) -> Result<TlsStream<Stream>, Refusal> {
    let mut config = roots.client.clone();
    config.alpn_protocols = hello.protocols;
    config.alpn_protocols.retain(|it| it == b"h2" || it == b"http/1.1");
    let name = ServerName::try_from(host.to_string()).map_err(Refusal::failed)?;
    TlsConnector::from(Arc::new(config)).connect(name, server).await.map_err(Refusal::failed)
}

pub(crate) struct Interception {
    host: Host,
    port: u16,
    policy: watch::Receiver<Arc<Policy>>,
    journal: Arc<Journal>,
    /// The guest's and the server's side of a WebSocket that has been agreed.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade, Pairs)>>,
}

#[derive(Clone)]
enum Sender {
    One(Arc<tokio::sync::Mutex<client::conn::http1::SendRequest<Incoming>>>),
    Two(client::conn::http2::SendRequest<Incoming>),
}

impl Sender {
    async fn send(self, request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::One(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Two(mut sender) => sender.send_request(request).await,
        }
    }
}

impl Interception {
    pub(crate) fn new(
        host: Host,
        port: u16,
        policy: watch::Receiver<Arc<Policy>>,
        journal: Arc<Journal>,
    ) -> Arc<Self> {
        Arc::new(Self { host, port, policy, journal, upgrade: None.into() })
    }

    pub(crate) async fn run(
        self: Arc<Self>,
        guest: Box<dyn Duplex>,
        server: TlsStream<Stream>,
        authority: &Authority,
    ) {
        let name = self.host.to_string();
        let shaking = async {
            let protocol = server.get_ref().1.alpn_protocol();
            let is_two = protocol == Some(b"h2");
            let acceptor = TlsAcceptor::from(authority.server(&name, protocol)?);
            let guest = acceptor.accept(guest).await.map_err(
                |_| "the command does not trust the gateway, whose authority is in $SSL_CERT_FILE",
            )?;
            Ok::<_, Fault>((TokioIo::new(guest), connect(Box::new(server), is_two).await?))
        };
        let shaken = tokio::time::timeout(HANDSHAKE_PATIENCE, shaking).await;
        let (guest, (sender, upstream)) = match shaken.unwrap_or_else(|late| Err(late.into())) {
            Ok(both) => both,
            Err(cause) => {
                let refusal = Refusal::Failed(eip_tls::explain(&*cause));
                return drop(self.journal.refused(&self.host, Some(self.port), &refusal));
            }
        };
        let mut upstream = JoinSet::from_iter([upstream]);
        let (this, is_two) = (self.clone(), matches!(sender, Sender::Two(_)));
        let service =
            service_fn(move |request| this.clone().answer(request, sender.clone()).boxed());
        // When the server closes, the guest gets what is under way, and then connects anew.
        // A connection that fails has told the guest so by ending.
        if is_two {
            let mut builder = server::conn::http2::Builder::new(TokioExecutor::new());
            builder.max_concurrent_streams(MAX_STREAMS).auto_date_header(false);
            let mut serving = pin!(builder.serve_connection(guest, service));
            tokio::select! {
                _ = &mut serving => return,
                _ = upstream.join_next() => serving.as_mut().graceful_shutdown(),
            }
            _ = serving.await;
            return;
        }
        let mut builder = server::conn::http1::Builder::new();
        builder.preserve_header_case(true).auto_date_header(false);
        let mut serving = pin!(builder.serve_connection(guest, service).with_upgrades());
        tokio::select! {
            // An upgrade ends the server's connection too, and must be seen first.
            biased;
            _ = &mut serving => {}
            _ = upstream.join_next() => {
                // That would turn the answer to an upgrade into `Connection: close`.
                if self.upgrade.lock().is_none() {
                    serving.as_mut().graceful_shutdown();
                }
                _ = serving.await;
            }
        }
        let upgrade = self.upgrade.lock().take();
        if let Some((guest, server, pairs)) = upgrade
            && let Ok((guest, server)) = tokio::try_join!(guest, server)
        {
            response::relay(guest, server, pairs).await;
        }
    }

    /// An error ends the guest's connection or stream, as the server has ended ours.
    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        sender: Sender,
    ) -> hyper::Result<Response<Body>> {
        let policy = self.policy.borrow().clone();
        let pairs = match self.prepare(&mut request, &policy) {
            Ok(pairs) => pairs,
            Err(refusal) => return Ok(self.refuse(&refusal)),
        };
        let guest_side = request.extensions_mut().remove::<OnUpgrade>();
        let mut response = sender.send(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let Some(guest_side) = guest_side else {
                return Ok(self.refuse(&Refusal::Failed("it switched protocols unasked".into())));
            };
            let server_side = hyper::upgrade::on(&mut response);
            *self.upgrade.lock() = Some((guest_side, server_side, pairs.clone()));
        }
        Ok(response::masked(response, pairs).await.unwrap_or_else(|refusal| self.refuse(&refusal)))
    }

    fn refuse(&self, refusal: &Refusal) -> Response<Body> {
        response::bad_gateway(&self.journal.refused(&self.host, Some(self.port), refusal))
    }

    /// Puts the secrets in, and gives what must be taken out of the response.
    fn prepare(&self, request: &mut Request<Incoming>, policy: &Policy) -> Result<Pairs, Refusal> {
        let blocked = |why: &str| Err(Refusal::Blocked(why.into()));
        let name = self.host.name().unwrap_or_default();
        if !self.is_meant_by(request) {
            return blocked("the request names another host than the one that it was sent to");
        }
        let is_websocket = |it: &HeaderValue| it.as_bytes().eq_ignore_ascii_case(b"websocket");
        if [Method::CONNECT, Method::TRACE].contains(request.method())
            || !request.headers().get_all(header::UPGRADE).iter().all(is_websocket)
        {
            return blocked(
                "a host that gets a secret takes no CONNECT or TRACE, and no upgrade but to WebSocket",
            );
        }
        let pair = |one: &str, other: &str| (Vec::from(one), Vec::from(other));
        let mut pairs: Pairs = policy.secrets().map(|it| pair(&it.value, &it.sentinel)).collect();
        let own = policy.secrets().filter(|secret| secret.is_for(name));
        let injection =
            Mask::new(own.map(|it| pair(&it.sentinel, &it.value)).collect(), Shape::Free);
        let headers = request.headers_mut();
        for (field, value) in headers.iter_mut() {
            let login = basic_login(value).filter(|_| field == header::AUTHORIZATION);
            let sent = login.as_ref().map_or(value.as_bytes(), |(_, decoded)| decoded);
            let text = String::from_utf8_lossy(sent);
            if text.contains("a13n_") && policy.misplaced(name).any(|it| text.contains(it)) {
                return blocked(
                    "the request holds a secret that was removed, or is for another host",
                );
            }
            let mut real = injection.whole(sent);
            if real == sent {
                continue;
            }
            if let Some((encoded, _)) = &login {
                let secret = BASE64_STANDARD.encode(real);
                pairs.push(pair(secret.trim_end_matches('='), encoded.trim_end_matches('=')));
                pairs.push(pair(&secret, encoded));
                real = format!("Basic {secret}").into();
            }
            *value = HeaderValue::from_bytes(&real).map_err(Refusal::failed)?;
            value.set_sensitive(true);
        }
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        headers.remove("grpc-accept-encoding");
        Ok(pairs)
    }

    /// A server that has many names goes by these, and not by the one in the handshake.
    fn is_meant_by(&self, request: &Request<Incoming>) -> bool {
        let in_headers = request.headers().get_all(header::HOST).iter();
        let named: Vec<_> = (in_headers.map(|value| Address::try_from(value.as_bytes()).ok()))
            .chain(request.uri().authority().cloned().map(Some))
            .collect();
        let is_ours = |address: &Address| {
            !address.as_str().contains('@')
                && host::name(address.host()).ok().as_deref() == self.host.name()
                && [address.host().into(), format!("{}:{}", address.host(), self.port)]
                    .contains(&address.to_string())
        };
        !named.is_empty() && named.iter().all(|address| address.as_ref().is_some_and(is_ours))
    }
}

/// Gives the credentials of `Basic`, as they were sent and decoded.
fn basic_login(value: &HeaderValue) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
    let encoded = Some(encoded.trim()).filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some((encoded.into(), BASE64_STANDARD.decode(encoded).ok()?))
}

/// The future drives the connection. Its failure reaches the request that it concerns.
async fn connect(
    server: Box<dyn Duplex>,
    is_two: bool,
) -> hyper::Result<(Sender, BoxFuture<'static, ()>)> {
    let server = TokioIo::new(server);
    if is_two {
        let (sender, connection) =
            client::conn::http2::handshake(TokioExecutor::new(), server).await?;
        return Ok((Sender::Two(sender), connection.map(drop).boxed()));
    }
    let mut builder = client::conn::http1::Builder::new();
    let (sender, connection) = builder.preserve_header_case(true).handshake(server).await?;
    Ok((Sender::One(Arc::new(sender.into())), connection.with_upgrades().map(drop).boxed()))
}

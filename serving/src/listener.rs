//! The connections of an HTTP listener: accepting them, TLS, and ending them.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::StatusCode;
use hyper::header::{CACHE_CONTROL, HeaderValue};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::http::{Request, Response, SILENCE, health, single_header};
use crate::{Caller, Error, ServerTls};

const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// How long a request in flight gets once the service is stopping.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
/// The first byte of TLS, and of no HTTP request.
const HANDSHAKE: u8 = 0x16;

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

type Stream = Box<dyn Duplex>;

/// What stands behind a listener.
pub trait Service: Send + Sync {
    /// Answers anything but a health check.
    fn respond<'a>(&'a self, request: Request, visitor: &'a Visitor) -> BoxFuture<'a, Response>;

    /// What the health check says.
    fn is_well(&self) -> bool;

    /// Ends the listener and its connections.
    fn stopping(&self) -> &CancellationToken;

    /// Is told of someone who has got as far as no request.
    fn turn_away(&self, caller: &Caller, reason: &str);

    /// A connection holds this for as long as it speaks HTTP.
    fn count_connection(&self) -> Arc<()> {
        Arc::default()
    }
}

/// The other end of one connection.
#[derive(Debug)]
pub struct Visitor {
    peer: Option<SocketAddr>,
    lack: Option<Lack>,
    is_known: Arc<AtomicBool>,
}

#[derive(Clone, Copy, Debug)]
enum Lack {
    Tls,
    Certificate,
}

impl Visitor {
    /// Whether it came by [`serve_local`].
    pub fn is_local(&self) -> bool {
        self.peer.is_none()
    }

    /// Why the connection is good for nothing but the health check, if it is.
    pub fn lack(&self) -> Option<(StatusCode, &'static str)> {
        Some(match self.lack? {
            Lack::Tls => (StatusCode::UPGRADE_REQUIRED, "it came without TLS"),
            Lack::Certificate => (StatusCode::FORBIDDEN, "it has no client certificate"),
        })
    }

    /// Says that it has shown a token, so that it stays when descriptors are short.
    pub fn vouch_for(&self) {
        self.is_known.store(true, Relaxed);
    }

    /// Adds where `request` came from.
    pub fn locate(&self, caller: Caller, request: &Request) -> Caller {
        let forwarded_for =
            single_header(request, "x-forwarded-for").map(|text| format!("{text:.256}"));
        Caller { peer: self.peer, forwarded_for, ..caller }
    }
}

/// Listens with room for a burst of connections. Also gives the address, with its port.
pub fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr), Error> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(4096)?;
        listener.local_addr().map(|address| (listener, address))
    };
    bind().map_err(Error::during(format_args!("cannot listen on {address}")))
}

/// Accepts connections until the service is stopping, and gives those that are still open.
pub async fn serve(
    service: Arc<dyn Service>,
    listener: TcpListener,
    tls: Option<ServerTls>,
) -> TaskTracker {
    // Ends the connections that have not yet shown the token, so that they cannot keep a host out.
    let (connections, mut strangers) = (TaskTracker::new(), CancellationToken::new());
    while let Some(accepted) = service.stopping().run_until_cancelled(listener.accept()).await {
        // Descriptors may be short for a while.
        let Ok((socket, peer)) =
            accepted.inspect_err(|cause| tracing::debug!(%cause, "cannot accept"))
        else {
            std::mem::take(&mut strangers).cancel();
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        // A connection works without it, only more slowly.
        _ = socket.set_nodelay(true);
        let (service, tls, evicted) = (service.clone(), tls.clone(), strangers.clone());
        let span = tracing::debug_span!("connection", carrier = "http", %peer);
        connections.spawn(async move {
            let is_known = Arc::<AtomicBool>::default();
            let mut serving =
                pin!(greet(service, socket, peer, tls, is_known.clone()).instrument(span));
            if evicted.run_until_cancelled(&mut serving).await.is_none() {
                // A host's first request may be on its way.
                if timeout(ACCEPT_RETRY * 4, &mut serving).await.is_err() && is_known.load(Relaxed)
                {
                    serving.await;
                }
            }
        });
    }
    connections.close();
    connections
}

/// Serves one connection from this machine, such as one on a private Unix socket.
pub async fn serve_local(
    service: Arc<dyn Service>,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) {
    let visitor = Visitor { peer: None, lack: None, is_known: Arc::default() };
    converse(service, Box::new(stream), visitor).await;
}

async fn greet(
    service: Arc<dyn Service>,
    socket: TcpStream,
    peer: SocketAddr,
    tls: Option<ServerTls>,
    is_known: Arc<AtomicBool>,
) {
    let opening = timeout(SILENCE, async {
        match tls {
            None => Ok((Box::new(socket) as Stream, None)),
            Some(tls) => Box::pin(secure(socket, &tls)).await,
        }
    });
    let peer = Some(peer);
    let opened = service.stopping().run_until_cancelled(opening).await;
    let reason = match opened {
        Some(Ok(Ok((stream, lack)))) => {
            return converse(service, stream, Visitor { peer, lack, is_known }).await;
        }
        Some(Ok(Err(cause))) => format!("TLS: {cause}"),
        Some(Err(_)) => "TLS: no handshake in time".into(),
        None => return,
    };
    service.turn_away(&Caller { peer, ..Caller::default() }, &reason);
}

/// It lets through what lacks TLS or a certificate, so that a health check needs neither.
async fn secure(socket: TcpStream, tls: &ServerTls) -> std::io::Result<(Stream, Option<Lack>)> {
    let mut first = [0];
    socket.peek(&mut first).await?;
    if first != [HANDSHAKE] {
        return Ok((Box::new(socket), Some(Lack::Tls)));
    }
    let stream = tls.acceptor().await.accept(socket).await?;
    let is_unnamed = tls.requires_certificate() && stream.get_ref().1.peer_certificates().is_none();
    Ok((Box::new(stream), is_unnamed.then_some(Lack::Certificate)))
}

async fn converse(service: Arc<dyn Service>, stream: Stream, visitor: Visitor) {
    let (_counted, stopping) = (service.count_connection(), service.stopping().clone());
    let mut connection = connection(service, stream, visitor);
    if stopping.run_until_cancelled(&mut connection).await.is_none() {
        // The service is stopping, whether or not the reply has left.
        _ = timeout(STOP_PATIENCE, connection).await;
    }
}

/// It takes no more requests once the service is stopping.
fn connection(
    service: Arc<dyn Service>,
    stream: Stream,
    visitor: Visitor,
) -> BoxFuture<'static, ()> {
    let mut stopping = service.stopping().clone().cancelled_owned().boxed().fuse();
    let visitor = Arc::new(visitor);
    let respond = hyper::service::service_fn(move |request| {
        respond(service.clone(), request, visitor.clone()).map(Ok::<_, Infallible>)
    });
    let mut connection = Box::pin(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(SILENCE)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), respond)
            .with_upgrades(),
    );
    Box::pin(std::future::poll_fn(move |cx| {
        if stopping.poll_unpin(cx).is_ready() {
            connection.as_mut().graceful_shutdown();
        }
        connection.poll_unpin(cx).map(drop)
    }))
}

async fn respond(service: Arc<dyn Service>, request: Request, visitor: Arc<Visitor>) -> Response {
    let mut response = match health(&request, || service.is_well()) {
        Some(verdict) => verdict,
        None => service.respond(request, &visitor).await,
    };
    // It also tells a client that this answer is not a proxy's.
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

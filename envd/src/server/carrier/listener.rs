//! The connections of an HTTP listener: accepting them, TLS, and ending them.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::http::{Lack, SILENCE, Server, Visitor};
use super::outbound::Stream;
use super::{Gate, ServerTls};
use crate::base::Caller;
use crate::server::device::Device;

const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// The first byte of TLS, and of no HTTP request.
const HANDSHAKE: u8 = 0x16;

pub(crate) async fn serve(
    device: Arc<Device>,
    listener: TcpListener,
    gate: Gate,
    tls: Option<ServerTls>,
) {
    let server = Arc::new(Server { device, gate });
    // Ends the connections that have not yet shown the token, so that they cannot keep a host out.
    let (connections, mut strangers) = (TaskTracker::new(), CancellationToken::new());
    while let Some(accepted) =
        server.device.sessions.stopping.run_until_cancelled(listener.accept()).await
    {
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
        let (server, tls, evicted) = (server.clone(), tls.clone(), strangers.clone());
        let span = tracing::debug_span!("connection", carrier = "http", %peer);
        connections.spawn(async move {
            let is_known = AtomicBool::new(false);
            let mut serving = pin!(greet(&server, socket, peer, tls, &is_known).instrument(span));
            if evicted.run_until_cancelled(&mut serving).await.is_none() {
                // A host's first request may be on its way.
                if timeout(ACCEPT_RETRY * 4, &mut serving).await.is_err() && is_known.load(Relaxed)
                {
                    serving.await;
                }
            }
        });
    }
    drop(listener);
    // Closing the Sessions answers the calls in flight. Those answers get a moment to leave.
    server.device.sessions.drain().await;
    connections.close();
    // The rest end with the process.
    _ = timeout(Duration::from_millis(250), connections.wait()).await;
}

async fn greet(
    server: &Server,
    socket: TcpStream,
    peer: SocketAddr,
    tls: Option<ServerTls>,
    is_known: &AtomicBool,
) {
    let opening = timeout(SILENCE, async {
        match tls {
            None => Ok((Box::new(socket) as Stream, None)),
            Some(tls) => Box::pin(secure(socket, &tls)).await,
        }
    });
    let reason = match server.device.sessions.stopping.run_until_cancelled(opening).await {
        Some(Ok(Ok((stream, lack)))) => {
            return converse(server, stream, Visitor { peer, lack, is_known }).await;
        }
        Some(Ok(Err(cause))) => format!("TLS: {cause}"),
        Some(Err(_)) => "TLS: no handshake in time".into(),
        None => return,
    };
    server.device.turn_away(&Caller { peer: Some(peer), ..Caller::default() }, None, &reason);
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

async fn converse(server: &Server, stream: Stream, visitor: Visitor<'_>) {
    let _counted = server.device.metrics.count_connection();
    let service = hyper::service::service_fn(async |request| {
        Ok::<_, Infallible>(server.respond(request, &visitor).await)
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(SILENCE)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service)
    );
    if server.device.sessions.stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        // The daemon is stopping, whether or not the reply has left.
        _ = timeout(crate::methods::CLOSE_PATIENCE, connection).await;
    }
}

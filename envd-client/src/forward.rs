//! A port of this machine that leads to one on the Device.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use eip_spec::{ErrorType, Method};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::{Error, Result, Session};

const BUFFER_BYTES: usize = 64 << 10;

/// Gives each connection to a local port a [`Tunnel`](crate::Tunnel). Dropping it ends them all.
#[derive(Debug)]
pub struct Forward {
    address: SocketAddr,
    accepting: JoinSet<()>,
}

impl Session {
    /// Listens on this machine's loopback at `local`, or at a free port for 0, for the Device's port `remote`.
    pub async fn forward(&self, local: u16, remote: u16) -> Result<Forward> {
        if !self.device().offers(Method::XPortConnect).await? {
            let why = "this daemon lacks the extension `x.port.connect`; `envd` has it";
            return Err(eip_spec::Error::new(ErrorType::Unsupported, why).into());
        }
        let session = self.queueing();
        Forward::new(local, move || {
            let session = session.clone();
            async move { session.connect(remote).await }
        })
        .await
    }
}

impl Forward {
    /// As [`Session::forward`], for whatever `connect` leads to.
    pub async fn new<F, S>(
        local: u16,
        connect: impl Fn() -> F + Clone + Send + 'static,
    ) -> Result<Self>
    where
        F: Future<Output = Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + 'static,
    {
        let taken = |cause| Error::Local(format!("cannot listen on port {local}: {cause}"), None);
        let listeners = listen(local).await.map_err(taken)?;
        let address = listeners[0].local_addr().map_err(taken)?;
        let accepting = listeners.into_iter().map(|it| accept(it, connect.clone()));
        Ok(Self { address, accepting: accepting.collect() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Like dropping it, and waits until the port is free.
    pub async fn close(mut self) {
        self.accepting.shutdown().await;
    }
}

/// On both loopbacks, because `localhost` may mean either.
async fn listen(port: u16) -> io::Result<Vec<TcpListener>> {
    loop {
        let first = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        return match TcpListener::bind((Ipv6Addr::LOCALHOST, first.local_addr()?.port())).await {
            Ok(second) => Ok(vec![first, second]),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => match port {
                0 => continue,
                _ => Err(error),
            },
            // This machine has no IPv6.
            Err(_) => Ok(vec![first]),
        };
    }
}

async fn accept<F, S>(listener: TcpListener, connect: impl Fn() -> F)
where
    F: Future<Output = Result<S>> + Send + 'static,
    S: AsyncRead + AsyncWrite + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        match listener.accept().await {
            Ok((socket, _)) => {
                let connecting = connect();
                connections.spawn(async move {
                    match connecting.await {
                        Ok(far) => join(socket, far).await,
                        Err(error) => tracing::warn!("{error}"),
                    }
                });
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

pub(crate) async fn join(mut socket: TcpStream, far: impl AsyncRead + AsyncWrite) {
    // A connection works without it, only more slowly.
    _ = socket.set_nodelay(true);
    let (from_near, to_near) = socket.split();
    let (from_far, to_far) = tokio::io::split(far);
    let sending = async {
        match pass(from_near, to_far).await {
            // A server may answer and close before it has read all: its answer must still arrive.
            Err(Broken::Sink) => Ok(()),
            passed => passed,
        }
    };
    if tokio::try_join!(sending, pass(from_far, to_near)).is_err() {
        // A reset, so that a stream which was cut does not pass for a whole one.
        _ = socket.set_zero_linger();
    }
}

enum Broken {
    Source,
    Sink,
}

async fn pass(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Result<(), Broken> {
    let mut from = BufReader::with_capacity(BUFFER_BYTES, from);
    loop {
        let chunk = from.fill_buf().await.map_err(|_| Broken::Source)?;
        if chunk.is_empty() {
            return to.shutdown().await.map_err(|_| Broken::Sink);
        }
        to.write_all(chunk).await.map_err(|_| Broken::Sink)?;
        let len = chunk.len();
        from.consume(len);
    }
}

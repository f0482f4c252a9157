//! Connections that begin on the Device.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use eip_spec::types::{
    XPortAccept, XPortCatch, XPortClose, XPortListen, XPortListenResult, XPortMissed,
    XPortMissedResult,
};
use eip_spec::{Call, ErrorType};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::{Error, Result, Session, Tunnel};

const WAIT_MS: u64 = 20_000;

/// Ports on the Device. They are held until [`Listener::close`], or the end of the Session.
#[derive(Clone, Debug)]
pub struct Listener {
    session: Session,
    handle: String,
}

/// A connection to a [`Listener`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Incoming {
    /// Its bytes.
    pub tunnel: Tunnel,
    /// The name that was dialled, unless it was the loopback. It is the Device's word.
    pub name: Option<String>,
    /// The port that was dialled.
    pub port: u16,
}

impl Session {
    /// Listens at `port` on the Device's loopback. It needs the extension `x.port.listen`.
    pub async fn listen(&self, port: u16) -> Result<Listener> {
        Listener::open(self, XPortListen::new(port)).await
    }

    /// Listens for connections to any name, on a Device whose DNS server is `127.0.0.53`.
    pub async fn catch(&self, ports: XPortCatch) -> Result<Listener> {
        Listener::open(self, ports).await
    }
}

impl Listener {
    async fn open<P: Call<Result = XPortListenResult>>(
        session: &Session,
        params: P,
    ) -> Result<Self> {
        if !session.device().offers(P::METHOD).await? {
            let why = format!("this daemon lacks the extension `{}`; `envd` has it", P::METHOD);
            return Err(eip_spec::Error::new(ErrorType::Unsupported, why).into());
        }
        Ok(Self { handle: session.call(params).await?.listener, session: session.queueing() })
    }

    /// Runs `handle` for each connection, until the listener fails. Dropping the future ends them all.
    pub async fn serve<F>(&self, handle: impl Fn(Incoming) -> F + Clone + Send + 'static) -> Error
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            let accepting = XPortAccept::new(self.handle.clone(), WAIT_MS);
            let (accepted, route) = match self.session.open_transfer(accepting).await {
                Ok((result, route)) => (result.connection, route),
                Err(error) => return error,
            };
            let (Some(accepted), handle) = (accepted, handle.clone()) else { continue };
            connections.spawn(async move {
                match Tunnel::attach(route, &accepted.reader, &accepted.writer).await {
                    Ok(tunnel) => {
                        handle(Incoming { tunnel, name: accepted.name, port: accepted.port }).await;
                    }
                    Err(error) => tracing::debug!("a connection was lost as it came: {error}"),
                }
            });
        }
    }

    /// Leads each connection to `port` on this machine's loopback, until the listener fails.
    pub async fn lead_to(&self, port: u16) -> Error {
        self.serve(move |incoming: Incoming| async move {
            // The last one's error is the one that is told.
            let loopbacks =
                [SocketAddr::from((Ipv6Addr::LOCALHOST, port)), (Ipv4Addr::LOCALHOST, port).into()];
            match TcpStream::connect(&loopbacks[..]).await {
                Ok(socket) => crate::forward::join(socket, incoming.tunnel).await,
                Err(cause) => tracing::warn!("cannot connect to port {port} here: {cause}"),
            }
        })
        .await
    }

    /// For one from [`Session::catch`]: the attempts to connect that it has not got. A `cursor` starts at 0.
    pub async fn missed(&self, cursor: u64) -> Result<XPortMissedResult> {
        self.session.call(XPortMissed::new(self.handle.clone(), cursor)).await
    }

    /// Frees its ports.
    pub async fn close(&self) -> Result<()> {
        self.session.call(XPortClose::new(self.handle.clone())).await.map(drop)
    }
}

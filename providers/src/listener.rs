//! A plain WebSocket listener for daemons that dial.

use std::net::SocketAddr;

use axum::serve::ListenerExt;
use envd_client::{Host, Token};
use tokio_util::task::AbortOnDropHandle;

use crate::{Error, Result};

/// It stops listening when it is dropped.
pub(crate) struct Listener {
    pub(crate) host: Host,
    pub(crate) address: SocketAddr,
    /// Whether the system chose its port, so that nobody knows that yet.
    pub(crate) has_new_port: bool,
    _serving: AbortOnDropHandle<std::io::Result<()>>,
}

impl Listener {
    pub(crate) async fn bind(address: &str, token: Token, allows_plaintext: bool) -> Result<Self> {
        let asked: SocketAddr = address.parse().map_err(|_| {
            Error::spec("listen: needs an IP address and a port, as in listen:127.0.0.1:7448")
        })?;
        if !asked.ip().is_loopback() && !allows_plaintext {
            return Err(Error::spec(format_args!(
                "listen:{asked} would take the token and all data in the clear; add \
                 --allow-plaintext on a network that you trust"
            )));
        }
        let failed = |cause| Error::unavailable(format_args!("cannot listen on {asked}: {cause}"));
        let socket = tokio::net::TcpListener::bind(asked).await.map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        let host = Host::new(token);
        let app = axum::Router::new().fallback(host.route());
        // A connection works without it, only more slowly.
        let socket = socket.tap_io(|stream| _ = stream.set_nodelay(true));
        let serving =
            AbortOnDropHandle::new(tokio::spawn(async { axum::serve(socket, app).await }));
        Ok(Self { host, address, has_new_port: asked.port() == 0, _serving: serving })
    }
}

//! A plain WebSocket listener for daemons that dial.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::header::AUTHORIZATION;
use axum::serve::ListenerExt;
use eip_spec::TokenHash;
use envd_client::{Admit, Credential, Host};
use tokio_util::task::AbortOnDropHandle;

use crate::{Error, Result};

/// How long a token is still taken after another has been seen in its place.
const OVERLAP: Duration = Duration::from_secs(300);

/// It stops listening when it is dropped.
pub(crate) struct Listener {
    pub(crate) host: Host,
    pub(crate) address: SocketAddr,
    /// Whether the system chose its port, so that nobody knows that yet.
    pub(crate) has_new_port: bool,
    _serving: AbortOnDropHandle<std::io::Result<()>>,
}

impl Listener {
    pub(crate) async fn bind(
        address: &str,
        credential: Credential,
        allows_plaintext: bool,
    ) -> Result<Self> {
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
        let host = host_for(credential).await?;
        let app = axum::Router::new().fallback(host.route());
        // A connection works without it, only more slowly.
        let socket = socket.tap_io(|stream| _ = stream.set_nodelay(true));
        let serving =
            AbortOnDropHandle::new(tokio::spawn(async { axum::serve(socket, app).await }));
        Ok(Self { host, address, has_new_port: asked.port() == 0, _serving: serving })
    }
}

/// It asks for the token whenever a daemon dials, so that it can be rotated.
async fn host_for(credential: Credential) -> Result<Host> {
    let first = TokenHash::from(&credential.token().await?);
    let known = Arc::new(tokio::sync::Mutex::new((first, None::<(TokenHash, Instant)>)));
    Ok(Host::with_authenticator(move |headers| {
        let (credential, known) = (credential.clone(), known.clone());
        async move {
            let (current, earlier) = &mut *known.lock().await;
            match credential.token().await.map(|token| TokenHash::from(&token)) {
                Ok(new) if new != *current => {
                    *earlier = Some((std::mem::replace(current, new), Instant::now()))
                }
                Ok(_) => {}
                Err(error) => tracing::warn!("the earlier token stays in use: {error}"),
            }
            let earlier =
                earlier.filter(|(_, since)| since.elapsed() < OVERLAP).map(|(hash, _)| hash);
            let shown = headers.get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
            let is_valid = earlier.into_iter().chain([*current]).any(|hash| hash.authorizes(shown));
            if is_valid { Admit::AnyDevice } else { Admit::Never }
        }
    }))
}

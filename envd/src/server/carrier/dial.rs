//! Dialling a host, and again whenever the connection is lost.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::{Token, TokenHash};
use hyper::Uri;
use hyper::header::{AUTHORIZATION, HeaderValue, SEC_WEBSOCKET_PROTOCOL, SERVER};
use tokio::time::{Instant, timeout};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::error::{Error as WsError, ProtocolError};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use super::backoff::Backoff;
use super::outbound::{Failure, Outbound};
use super::pulse::Pulse;
use super::read_token;
use super::websocket::{Socket, converse};
use crate::Error;
use crate::base::{millis, size};
use crate::server::device::Device;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The least time that a host which has taken this daemon gets to finish a rotation or a deployment.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(300);

/// A host to dial, for [`Engine::dial`](crate::Engine::dial).
#[derive(Clone, Debug)]
pub struct Dial {
    url: Uri,
    credential: Credential,
    ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug)]
enum Credential {
    Fixed(Token),
    File(PathBuf),
}

impl Dial {
    /// `url` is `ws://` or `wss://`, with no user, query or fragment.
    pub fn new(url: &str, token: Token) -> Result<Self, Error> {
        Ok(Self { url: parse_url(url)?, credential: Credential::Fixed(token), ca_file: None })
    }

    /// Reads the token anew for each attempt, so that it can be rotated.
    pub fn with_token_file(url: &str, path: impl Into<PathBuf>) -> Result<Self, Error> {
        Ok(Self { url: parse_url(url)?, credential: Credential::File(path.into()), ca_file: None })
    }

    /// Trusts the certificates in a PEM file, beside the system's.
    #[must_use]
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(path.into());
        self
    }

    pub(crate) fn token_file(&self) -> Option<PathBuf> {
        match &self.credential {
            Credential::Fixed(_) => None,
            Credential::File(path) => Some(path.clone()),
        }
    }

    /// Reads all that the first attempt would.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.token().and(Outbound::new(self.url.clone(), self.ca_file.clone())).map(drop)
    }

    fn token(&self) -> Result<Token, Error> {
        match &self.credential {
            Credential::Fixed(token) => Ok(token.clone()),
            Credential::File(path) => read_token(path),
        }
    }

    pub(crate) async fn serve(self, device: Arc<Device>) -> Result<(), Error> {
        let settings = device.settings();
        let most = settings.limits.max_request_bytes.max(settings.limits.max_transfer_frame_bytes);
        let mut dialler = Dialler {
            outbound: Outbound::new(self.url.clone(), self.ca_file.clone())?,
            dial: self,
            config: (WebSocketConfig::default())
                .max_message_size(Some(size(most)))
                .max_frame_size(Some(size(most))),
            pulse: Pulse::new(),
            taken: None,
        };
        let patience = REFUSAL_PATIENCE.max(millis(settings.lifecycle.disconnect_grace_ms));
        let (mut backoff, mut refused_since, sessions) = (Backoff::new(), None, &device.sessions);
        while let Some(connected) = sessions.stopping.run_until_cancelled(dialler.connect()).await {
            match connected {
                Ok(socket) => {
                    refused_since = None;
                    if converse(&device, socket, &dialler.pulse).await {
                        backoff = Backoff::new();
                    }
                }
                Err(Failure::Refused(cause))
                    if dialler.taken.is_none()
                        || refused_since.get_or_insert_with(Instant::now).elapsed() > patience
                            && sessions.count() == 0 =>
                {
                    return Err(Error(format!("cannot dial {}: {cause}", dialler.dial.url)));
                }
                Err(cause) => {
                    refused_since.take_if(|_| matches!(cause, Failure::Passing(_)));
                    tracing::warn!(%cause, "cannot reach the host; will dial again");
                }
            }
            let delay = backoff.next(sessions.has_unparked());
            sessions.stopping.run_until_cancelled(tokio::time::sleep(delay)).await;
            if let Err(error) = dialler.outbound.reload() {
                tracing::warn!(%error, "the earlier certificates to trust stay in use");
            }
        }
        Ok(())
    }
}

struct Dialler {
    dial: Dial,
    outbound: Outbound,
    config: WebSocketConfig,
    pulse: Pulse,
    /// The token that the host last took.
    taken: Option<Token>,
}

impl Dialler {
    /// A host that refuses a new token may not know of it yet, so it is then shown the one before.
    async fn connect(&mut self) -> Result<Socket, Failure> {
        let token = match (self.dial.token(), &self.taken) {
            (Ok(token), _) => token,
            (Err(error), Some(taken)) => {
                tracing::warn!(%error, "the earlier token stays in use");
                taken.clone()
            }
            (Err(error), None) => return Err(Failure::Refused(error.0)),
        };
        match (self.attempt(&token).await, &self.taken) {
            (Err(Failure::Refused(cause)), Some(taken))
                if TokenHash::from(taken) != TokenHash::from(&token) =>
            {
                tracing::warn!(cause, "the new token is refused; trying the one before");
                self.attempt(taken).await
            }
            (socket, _) => socket.inspect(|_| self.taken = Some(token)),
        }
    }

    async fn attempt(&self, token: &Token) -> Result<Socket, Failure> {
        let mut request = (&self.dial.url).into_client_request()?;
        let mut authorization =
            HeaderValue::try_from(token.authorization()).map_err(WsError::from)?;
        authorization.set_sensitive(true);
        request.headers_mut().insert(AUTHORIZATION, authorization);
        request.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static("eip.v1"));
        let connecting = async {
            let stream = self.outbound.connect(&self.pulse).await?;
            Ok(tokio_tungstenite::client_async_with_config(request, stream, Some(self.config))
                .await?
                .0)
        };
        let late = |_| Failure::Passing("no connection within 10 s".into());
        timeout(CONNECT_TIMEOUT, connecting).await.map_err(late)?
    }
}

/// The error does not repeat the URL: a mistaken one may hold a secret.
fn parse_url(text: &str) -> Result<Uri, Error> {
    let is_plain = |url: &Uri| {
        let Some(authority) = url.authority() else { return false };
        let has_bad_port = authority.port().is_none() && authority.as_str() != authority.host();
        matches!(url.scheme_str(), Some("ws" | "wss"))
            && !has_bad_port
            && !authority.as_str().contains('@')
    };
    (text.parse().ok().filter(|url| is_plain(url) && !text.contains(['?', '#']))).ok_or_else(|| {
        Error(
            "the URL must be ws://HOST[:PORT][/PATH] or wss://…, with no user, query or fragment"
                .into(),
        )
    })
}

impl From<WsError> for Failure {
    fn from(error: WsError) -> Self {
        match error {
            WsError::Http(response) => {
                // A proxy signs what it passes on too, so this cannot tell which of the two said no.
                let who = match response.headers().get(SERVER) {
                    Some(server) => format!("the host, or the proxy before it ({server:.64?}),"),
                    None => "the host".into(),
                };
                Self::of_status(who, response.status())
            }
            WsError::Protocol(ProtocolError::SecWebSocketSubProtocolError(_)) => {
                Self::Refused("the host did not select the subprotocol `eip.v1`".into())
            }
            WsError::Io(cause) => cause.into(),
            _ => Self::Passing(error.to_string()),
        }
    }
}

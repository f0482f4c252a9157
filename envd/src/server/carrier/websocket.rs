//! Reverse WebSocket: the daemon dials, and the host still does all the asking.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::Token;
use eip_spec::frame::{Frame, Message};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use hyper::Uri;
use hyper::header::{AUTHORIZATION, HeaderValue, SEC_WEBSOCKET_PROTOCOL};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, MissedTickBehavior, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::error::{Error as WsError, ProtocolError};
use tokio_tungstenite::tungstenite::protocol::{Message as WsMessage, WebSocketConfig};
use tokio_util::either::Either;

use super::backoff::Backoff;
use super::link::{Incoming, Link};
use super::pulse::{Pulse, Watched};
use super::{read_token, tls};
use crate::Error;
use crate::base::outbox::Outgoing;
use crate::base::size;
use crate::server::device::Device;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(20);
/// A ping, and ten seconds for its answer.
const SILENCE: Duration = Duration::from_secs(30);

type Socket = WebSocketStream<Either<Watched<TcpStream>, Box<TlsStream<Watched<TcpStream>>>>>;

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

    fn is_secure(&self) -> bool {
        self.url.scheme_str() == Some("wss")
    }

    fn host(&self) -> &str {
        self.url.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    async fn connect(
        &self,
        tls: Option<&TlsConnector>,
        max_message: usize,
        pulse: &Pulse,
    ) -> Result<Socket, Failure> {
        let token = match &self.credential {
            Credential::Fixed(token) => token.clone(),
            Credential::File(path) => {
                read_token(path).map_err(|error| Failure::Lasting(error.0))?
            }
        };
        let mut request = (&self.url).into_client_request()?;
        let mut authorization =
            HeaderValue::try_from(token.authorization()).map_err(WsError::from)?;
        authorization.set_sensitive(true);
        request.headers_mut().insert(AUTHORIZATION, authorization);
        request.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static("eip.v1"));

        let port = self.url.port_u16().unwrap_or(if self.is_secure() { 443 } else { 80 });
        let socket = TcpStream::connect((self.host(), port)).await.map_err(WsError::Io)?;
        socket.set_nodelay(true).map_err(WsError::Io)?;
        let socket = pulse.watch(socket);
        let stream = match tls {
            None => Either::Left(socket),
            Some(tls) => {
                let name = ServerName::try_from(self.host().to_owned())
                    .map_err(|cause| Failure::Lasting(cause.to_string()))?;
                Either::Right(Box::new(tls.connect(name, socket).await.map_err(WsError::Io)?))
            }
        };
        let config = WebSocketConfig::default()
            .max_message_size(Some(max_message))
            .max_frame_size(Some(max_message));
        Ok(tokio_tungstenite::client_async_with_config(request, stream, Some(config)).await?.0)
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

enum Failure {
    Passing(String),
    Lasting(String),
}

impl From<WsError> for Failure {
    fn from(error: WsError) -> Self {
        match &error {
            WsError::Http(response) => match response.status().as_u16() {
                408 | 425 | 429 | 500.. => {
                    Self::Passing(format!("the host answered {}", response.status()))
                }
                _ => Self::Lasting(format!("the host answered {}", response.status())),
            },
            WsError::Protocol(ProtocolError::SecWebSocketSubProtocolError(_)) => {
                Self::Lasting("the host did not select the subprotocol `eip.v1`".into())
            }
            WsError::Io(cause) => match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => {
                    Self::Lasting(eip_tls::explain(cause))
                }
                _ => Self::Passing(eip_tls::explain(cause)),
            },
            _ => Self::Passing(error.to_string()),
        }
    }
}

pub(crate) async fn serve(device: Arc<Device>, dial: Dial) -> Result<(), Error> {
    let tls = dial.is_secure().then(|| tls::connector(dial.ca_file.as_deref())).transpose()?;
    let (limits, stopping) = (&device.settings().limits, &device.sessions.stopping);
    let max_message = size(limits.max_request_bytes.max(limits.max_transfer_frame_bytes));
    let mut backoff = Backoff::new();
    let pulse = Pulse::new();
    loop {
        let connecting = timeout(CONNECT_TIMEOUT, dial.connect(tls.as_ref(), max_message, &pulse));
        let Some(connected) = stopping.run_until_cancelled(connecting).await else { return Ok(()) };
        match connected
            .unwrap_or_else(|_| Err(Failure::Passing("no connection within 10 s".into())))
        {
            Ok(socket) => {
                if converse(&device, socket, &pulse).await {
                    backoff = Backoff::new();
                }
            }
            Err(Failure::Passing(cause)) => {
                tracing::warn!(cause, "cannot reach the host; will dial again")
            }
            Err(Failure::Lasting(cause)) => {
                return Err(Error(format!("cannot dial {}: {cause}", dial.url)));
            }
        }
        let delay = backoff.next(device.sessions.has_unparked());
        stopping.run_until_cancelled(tokio::time::sleep(delay)).await;
    }
}

/// Serves one connection to its end. Tells whether it got as far as `initialize`.
async fn converse(device: &Arc<Device>, socket: Socket, pulse: &Pulse) -> bool {
    tracing::info!("connected to the host");
    let (sink, stream) = socket.split();
    let (mut link, outgoing) = Link::new(device.clone(), "websocket");
    let mut writing = pin!(write(outgoing, sink));
    let (result, is_writable) = tokio::select! {
        result = link.serve(Reader { stream, device, pulse }) => (result, true),
        result = &mut writing => (result.map_err(Error::during("cannot write to the host")), false),
    };
    let was_initialized = link.is_initialized();
    drop(link);
    match result {
        Ok(()) => tracing::info!("disconnected from the host"),
        Err(cause) => tracing::warn!(%cause, "lost the host"),
    }
    if device.sessions.stopping.is_cancelled() {
        device.sessions.drain().await;
    }
    if is_writable {
        // The last replies get a moment, and the ledger has those that matter.
        _ = timeout(Duration::from_millis(100), writing).await;
    }
    was_initialized
}

struct Reader<'a> {
    stream: SplitStream<Socket>,
    device: &'a Device,
    pulse: &'a Pulse,
}

impl Incoming for Reader<'_> {
    async fn next(&mut self, is_sessionless: bool) -> Result<Option<Message>, Error> {
        const TASK: &str = "cannot read from the host";
        let limits = &self.device.settings().limits;
        loop {
            let message = tokio::select! {
                biased;
                message = self.stream.next() => message,
                () = self.pulse.stops_for(SILENCE) => return Err(Error("the host answers no ping".into())),
            };
            return match message.transpose() {
                Ok(Some(WsMessage::Text(text)))
                    if text.len() as u64 <= limits.max_request_bytes =>
                {
                    Ok(Some(Message::Control(text.as_str().into())))
                }
                Ok(Some(WsMessage::Binary(bytes)))
                    if bytes.len() as u64 <= limits.max_transfer_frame_bytes =>
                {
                    let decode =
                        if is_sessionless { Frame::decode_sessionless } else { Frame::decode };
                    decode(bytes)
                        .map(|frame| Some(Message::Data(frame)))
                        .map_err(Error::during(TASK))
                }
                Ok(Some(WsMessage::Text(_) | WsMessage::Binary(_))) | Err(WsError::Capacity(_)) => {
                    Err(Error(
                        "a message is over its limit (max_request_bytes, max_transfer_frame_bytes)"
                            .into(),
                    ))
                }
                Ok(Some(WsMessage::Close(_)) | None) => Ok(None),
                Ok(Some(_)) => continue,
                Err(WsError::Utf8(_)) => Err(Error("a message is not UTF-8".into())),
                Err(cause) => Err(Error::during(TASK)(cause)),
            };
        }
    }
}

async fn write(
    mut outgoing: Outgoing,
    mut sink: SplitSink<Socket, WsMessage>,
) -> Result<(), WsError> {
    let mut pings = tokio::time::interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let message = tokio::select! {
            _ = pings.tick() => WsMessage::Ping(Default::default()),
            message = outgoing.next() => match message {
                Some(Message::Control(text)) => WsMessage::text(text),
                Some(Message::Data(frame)) => WsMessage::Binary(frame.encode()),
                None => return sink.close().await,
            },
        };
        sink.feed(message).await?;
        if outgoing.is_empty() {
            sink.flush().await?;
        }
    }
}

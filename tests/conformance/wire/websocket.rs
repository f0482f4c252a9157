//! Reverse WebSocket, down to the handshake.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use eip_spec::Token;
use eip_spec::frame::{Frame, Message};
use serde_json::Value;
use tungstenite::protocol::Role;

use super::{Silence, Wire};
use crate::daemon::Daemon;
use crate::verdict::{Check, Stop};

pub(crate) const SELECTED: &str = "Sec-WebSocket-Protocol: eip.v1\r\n";

/// Where a daemon dials.
pub(crate) struct Door {
    listener: TcpListener,
    pub(crate) address: SocketAddr,
    token: Token,
}

/// An attempt to connect that has not been answered.
pub(crate) struct Knock {
    socket: TcpStream,
    /// With names in lower case.
    pub(crate) headers: Value,
}

pub(crate) struct WebSocket {
    pub(crate) socket: tungstenite::WebSocket<TcpStream>,
    pub(crate) door: Arc<Door>,
    /// The payload of each pong that has come.
    pub(crate) pongs: Vec<bytes::Bytes>,
    /// What the daemon sent with its request to connect.
    pub(crate) headers: Value,
}

impl Door {
    pub(crate) fn new(address: SocketAddr, token: Token) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        Ok(Self { address: listener.local_addr()?, listener, token })
    }

    pub(crate) fn knock(
        &self,
        mut daemon: Option<&mut Daemon>,
        patience: Duration,
    ) -> Check<Knock> {
        let deadline = Instant::now() + patience;
        let socket = loop {
            if let Ok((socket, _)) = self.listener.accept() {
                break socket;
            }
            std::thread::sleep(Duration::from_millis(2));
            if daemon.as_mut().is_some_and(|daemon| daemon.wait(Duration::ZERO).is_some())
                || Instant::now() > deadline
            {
                return Err(Stop::fail(
                    "nothing",
                    "that the daemon dials",
                    daemon.and_then(Daemon::obituary).unwrap_or_else(|| "nothing in time".into()),
                ));
            }
        };
        socket
            .set_nodelay(true)
            .and(socket.set_read_timeout(Some(patience)))
            .and(socket.set_write_timeout(Some(patience)))?;
        let lines = BufReader::new((&socket).take(64 << 10))
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty());
        let field = |line: String| {
            line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().to_owned()))
        };
        Ok(Knock { headers: lines.filter_map(field).collect(), socket })
    }

    pub(crate) fn admit(
        self: &Arc<Self>,
        daemon: Option<&mut Daemon>,
        patience: Duration,
    ) -> Check<Wire> {
        let knock = self.knock(daemon, patience)?;
        if !knock.headers["authorization"]
            .as_str()
            .is_some_and(|value| self.token.authorizes(value.as_bytes()))
        {
            knock.answer(401, "")?;
            return Err(Stop::fail("nothing", "a daemon with the token", "a request without it"));
        }
        let headers = knock.headers.clone();
        let socket = tungstenite::WebSocket::from_raw_socket(
            knock.answer(101, SELECTED)?,
            Role::Server,
            None,
        );
        Ok(Wire::WebSocket(
            WebSocket { socket, door: self.clone(), pongs: Vec::new(), headers }.into(),
        ))
    }
}

impl Knock {
    pub(crate) fn answer(mut self, status: u16, headers: &str) -> io::Result<TcpStream> {
        let key = tungstenite::handshake::derive_accept_key(
            self.headers["sec-websocket-key"].as_str().unwrap_or_default().as_bytes(),
        );
        let rest = match status {
            101 => format!(
                "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {key}\r\n"
            ),
            _ => "Content-Length: 0\r\n".into(),
        };
        self.socket
            .write_all(format!("HTTP/1.1 {status} Answer\r\n{rest}{headers}\r\n").as_bytes())
            .map(|()| self.socket)
    }
}

impl WebSocket {
    pub(crate) fn send(&mut self, message: tungstenite::Message) {
        _ = self.socket.send(message);
    }

    pub(super) fn receive(&mut self, patience: Duration) -> Result<Message, Silence> {
        let deadline = Instant::now() + patience;
        loop {
            let left = deadline.checked_duration_since(Instant::now()).ok_or(Silence::TimedOut)?;
            _ = self.socket.get_ref().set_read_timeout(Some(left));
            match self.socket.read() {
                Ok(tungstenite::Message::Text(text)) => {
                    return Ok(Message::Control(text.as_str().into()));
                }
                Ok(tungstenite::Message::Binary(bytes)) => {
                    return Frame::decode(bytes)
                        .map(Message::Data)
                        .map_err(|cause| Silence::Garbled(cause.to_string()));
                }
                Ok(tungstenite::Message::Ping(_)) => {}
                Ok(tungstenite::Message::Pong(payload)) => self.pongs.push(payload),
                Err(tungstenite::Error::Io(cause))
                    if matches!(
                        cause.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) => {}
                _ => return Err(Silence::Closed),
            }
        }
    }
}

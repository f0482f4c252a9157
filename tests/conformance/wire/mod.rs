//! The three carriers, with nothing between a case and their bytes.

pub(crate) mod http;
pub(crate) mod websocket;

use std::io::{Read, Write};
use std::process::{Child, ChildStdin};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use bytes::BytesMut;
use eip_spec::frame::Message;
use eip_spec::stdio;

use self::http::Http;
use self::websocket::WebSocket;

/// What a faulty daemon can make this program hold.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Carrier {
    Stdio,
    Http,
    Websocket,
}

impl Carrier {
    pub(crate) const ALL: [Self; 3] = [Self::Stdio, Self::Http, Self::Websocket];

    pub(crate) fn name(self) -> &'static str {
        ["stdio", "http", "websocket"][self as usize]
    }
}

pub(crate) enum Wire {
    Stdio(Pipes),
    Http(Http),
    WebSocket(Box<WebSocket>),
}

/// Why no message came.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Silence {
    TimedOut,
    Closed,
    Garbled(String),
}

impl Wire {
    /// A failure to send shows as a failure to receive.
    pub(crate) fn send(&mut self, message: &Message) {
        crate::exchange::sent(message);
        match (self, message) {
            (Self::Stdio(pipes), _) => {
                let mut bytes = Vec::new();
                let rest = stdio::encode(message, &mut bytes);
                bytes.extend_from_slice(rest);
                pipes.write(bytes);
            }
            (Self::Http(http), Message::Control(text)) => http.send(text),
            (Self::Http(_), Message::Data(_)) => {}
            (Self::WebSocket(socket), Message::Control(text)) => {
                socket.send(tungstenite::Message::text(text))
            }
            (Self::WebSocket(socket), Message::Data(frame)) => {
                socket.send(tungstenite::Message::Binary(frame.encode()))
            }
        }
    }

    pub(crate) fn receive(&mut self, patience: Duration) -> Result<Message, Silence> {
        self.next(patience).inspect(crate::exchange::received)
    }

    fn next(&mut self, patience: Duration) -> Result<Message, Silence> {
        let inbox = match self {
            Self::Stdio(pipes) => &pipes.inbox,
            Self::Http(http) => &http.inbox,
            Self::WebSocket(socket) => return socket.receive(patience),
        };
        inbox.recv_timeout(patience).map_err(|cause| {
            if cause == RecvTimeoutError::Timeout { Silence::TimedOut } else { Silence::Closed }
        })?
    }
}

/// Each way has a thread, so that a daemon which neither reads nor writes cannot hang a case.
pub(crate) struct Pipes {
    outbox: Option<mpsc::Sender<Vec<u8>>>,
    inbox: Receiver<Result<Message, Silence>>,
}

impl Pipes {
    pub(crate) fn of(child: &mut Child) -> Self {
        let ((outbox, unsent), (received, inbox)) =
            (mpsc::channel::<Vec<u8>>(), mpsc::sync_channel(64));
        let (stdin, stdout): (Option<ChildStdin>, _) = (child.stdin.take(), child.stdout.take());
        std::thread::spawn(move || {
            let mut stdin = stdin?;
            unsent.iter().try_for_each(|bytes| stdin.write_all(&bytes).ok())
        });
        std::thread::spawn(move || {
            let (mut stdout, mut decoder) =
                (stdout?, stdio::Decoder::new(MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES));
            let (mut input, mut piece) = (BytesMut::new(), vec![0; 1 << 16]);
            loop {
                match decoder.decode(&mut input) {
                    Ok(Some(message)) => received.send(Ok(message)).ok()?,
                    Ok(None) => {
                        let len = stdout.read(&mut piece).ok().filter(|&len| len > 0)?;
                        input.extend_from_slice(&piece[..len]);
                    }
                    Err(cause) => {
                        return received.send(Err(Silence::Garbled(cause.to_string()))).ok();
                    }
                }
            }
        });
        Self { outbox: Some(outbox), inbox }
    }

    pub(crate) fn write(&self, bytes: impl Into<Vec<u8>>) {
        self.outbox.as_ref().map(|outbox| outbox.send(bytes.into()));
    }

    pub(crate) fn close(&mut self) {
        self.outbox = None;
    }
}

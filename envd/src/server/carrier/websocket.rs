//! Reverse WebSocket: the daemon dials, and the host still does all the asking.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::frame::{Frame, Message};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::time::{Instant, MissedTickBehavior, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::error::Error as WsError;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Message as WsMessage};

use super::link::{Incoming, Link};
use super::outbound::Stream;
use super::pulse::Pulse;
use crate::Error;
use crate::base::Caller;
use crate::base::outbox::Outgoing;
use crate::server::device::Device;

const PING_INTERVAL: Duration = Duration::from_secs(20);
/// A ping, and ten seconds for its answer.
const SILENCE: Duration = Duration::from_secs(30);

pub(super) type Socket = WebSocketStream<Stream>;

/// Serves one connection to its end. Tells whether it got as far as `initialize`.
pub(super) async fn converse(device: &Arc<Device>, socket: Socket, pulse: &Pulse) -> bool {
    tracing::info!("connected to the host");
    let (sink, stream) = socket.split();
    let (mut link, outgoing) =
        Link::new(device.clone(), "websocket", Caller::with_token("default".into(), false));
    let mut writing = pin!(write(device, outgoing, sink));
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
    device: &Device,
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
                None if device.sessions.stopping.is_cancelled() => {
                    let frame = CloseFrame { code: CloseCode::Away, reason: "the daemon was stopped".into() };
                    return sink.send(WsMessage::Close(Some(frame))).await;
                }
                None => return sink.close().await,
            },
        };
        sink.feed(message).await?;
        if outgoing.is_empty() {
            sink.flush().await?;
        }
    }
}

//! An operator's WebSocket to a hub. As with a daemon, the side that dials also pings.

use std::sync::Arc;
use std::time::Duration;

use eip_spec::frame::{Frame, Message};
use futures_util::{SinkExt, StreamExt};
use reqwest::header::{
    CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use reqwest::{RequestBuilder, Response};
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Message as WsMessage, Role, WebSocketConfig};

use crate::carrier::MAX_MESSAGE_BYTES;
use crate::carrier::framed::Framed;
use crate::{Error, Result};

/// Proxies cut a connection that is idle for a minute. A hub that is silent for good fails a keepalive.
const PING_INTERVAL: Duration = Duration::from_secs(20);

pub(super) fn ask_for(request: RequestBuilder) -> RequestBuilder {
    (request.header(CONNECTION, "upgrade").header(UPGRADE, "websocket"))
        .header(SEC_WEBSOCKET_VERSION, "13")
        .header(SEC_WEBSOCKET_KEY, generate_key())
        .header(SEC_WEBSOCKET_PROTOCOL, "eip.v1")
}

pub(super) async fn take_up(response: Response) -> Result<Framed> {
    let stream = response.upgrade().await.map_err(|cause| broken(&cause.without_url()))?;
    let most = Some(MAX_MESSAGE_BYTES);
    let config = WebSocketConfig::default().max_message_size(most).max_frame_size(most);
    let config = config.read_buffer_size(32 << 10);
    let (sink, stream) =
        WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await.split();
    let sink = Arc::new(tokio::sync::Mutex::new(sink));
    let start = (stream, sink.clone());
    let incoming = futures_util::stream::try_unfold(start, |(mut stream, sink)| async move {
        loop {
            let Ok(next) = timeout(PING_INTERVAL, stream.next()).await else {
                let ping =
                    async { sink.lock().await.send(WsMessage::Ping(Default::default())).await };
                // What keeps it from leaving shows life as well, and a broken socket fails the next read.
                _ = timeout(Duration::from_secs(1), ping).await;
                continue;
            };
            let message = match next.transpose().map_err(|cause| broken(&cause))? {
                Some(WsMessage::Text(text)) => Message::Control(text.as_str().into()),
                Some(WsMessage::Binary(bytes)) => {
                    Message::Data(Frame::decode(bytes).map_err(Error::protocol)?)
                }
                Some(WsMessage::Close(_)) | None => {
                    return Err(Error::Connection("the hub closed the connection".into()));
                }
                Some(_) => continue,
            };
            return Ok(Some((message, (stream, sink))));
        }
    });
    let sink = futures_util::sink::unfold(sink, |sink, message| async move {
        let message = match message {
            Message::Control(text) => WsMessage::text(text),
            Message::Data(frame) => WsMessage::Binary(frame.encode()),
        };
        let sent = sink.lock().await.send(message).await;
        sent.map(|()| sink)
    });
    Ok(Framed::over_messages(incoming, sink))
}

fn broken(cause: &(dyn std::error::Error + 'static)) -> Error {
    Error::Connection(format!("the connection to the hub broke: {}", eip_tls::explain(cause)))
}

//! One episode, which is one WebSocket.

use envd_client::Tunnel;
use futures_util::{SinkExt, StreamExt};
use serde_json::Value;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{WebSocketStream, client_async_with_config};

use super::Service;
use crate::{Error, Result};

/// An episode of an environment. Dropping it ends it.
///
/// A step is not idempotent, so no message is ever sent twice. The tunnel mends a lost connection by
/// itself. Where it cannot, the episode is over.
#[derive(Debug)]
pub struct Episode<'a> {
    service: &'a Service,
    /// Absent after a message that has had no reply.
    socket: Option<WebSocketStream<Tunnel>>,
}

impl Service {
    /// Begins an episode. An environment says itself how many it takes at once.
    pub async fn episode(&self) -> Result<Episode<'_>> {
        let most = Some(Episode::MAX_MESSAGE_BYTES);
        let config = WebSocketConfig::default().max_message_size(most).max_frame_size(most);
        let tunnel = self.session.connect(self.port).await?;
        match client_async_with_config("ws://localhost/ws", tunnel, Some(config)).await {
            Ok((socket, _)) => Ok(Episode { service: self, socket: Some(socket) }),
            Err(cause) => Err(self.explain(Error::failure(cause).within("/ws")).await),
        }
    }
}

impl Episode<'_> {
    /// The most that OpenEnv's own client takes.
    pub const MAX_MESSAGE_BYTES: usize = 100 << 20;

    /// Sends one of OpenEnv's messages as JSON, and gives the reply on one line. `close` has none.
    ///
    /// A message that the service refuses has a reply too, of the type `error`.
    pub async fn send(&mut self, message: &str) -> Result<Option<String>> {
        let parsed: Value = serde_json::from_str(message).unwrap_or_default();
        let Some(kind) = parsed["type"].as_str() else {
            return Err(Error::spec(
                r#"a message must be a JSON object such as {"type": "state"}"#,
            ));
        };
        let over = || Error::conflict("the episode is over, and this message was not sent");
        let mut socket = self.socket.take().ok_or_else(over)?;
        let sent = socket.send(Message::text(message)).await;
        if kind == "close" {
            return Ok(None);
        }
        while sent.is_ok()
            && let Some(Ok(reply)) = socket.next().await
        {
            if let Message::Text(reply) = reply {
                self.socket = Some(socket);
                return Ok(Some(reply.replace(['\r', '\n'], " ")));
            }
        }
        let why = format!(
            "the episode ended with no reply to `{kind:.32}`: it is unknown whether that took effect, and \
             it was not sent again"
        );
        Err(self.service.explain(Error::unknown(why)).await)
    }
}

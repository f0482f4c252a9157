//! One connection of a framed carrier: stdio, in memory, or WebSocket.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::frame::Message;
use tracing::{Instrument, Span};

use crate::Error;
use crate::base::outbox::{Outbox, Outgoing, outbox};
use crate::base::{Caller, Origin};
use crate::server::device::Device;
use crate::server::dialect::Conversation;
use crate::server::dispatch::Reply;
use crate::server::metrics::Counted;

const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);
/// A peer that lets this much pile up unread gets no more of its requests read either.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

/// Tells connections apart in the log.
static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// Dropping it tells its Sessions that their carrier is lost.
pub(super) struct Link {
    device: Arc<Device>,
    origin: Origin,
    outbox: Outbox,
    conversation: Conversation,
    span: Span,
    _counted: Counted,
}

impl Link {
    pub(super) fn new(device: Arc<Device>, carrier: &str, caller: Caller) -> (Self, Outgoing) {
        let (outbox, outgoing) = outbox();
        let origin = Origin::new();
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let conversation = Conversation::framed(device.clone(), origin.clone(), caller);
        (
            Self {
                _counted: device.metrics.count_connection(),
                device,
                origin,
                outbox,
                conversation,
                span: tracing::debug_span!("connection", carrier, id),
            },
            outgoing,
        )
    }

    pub(super) fn is_initialized(&self) -> bool {
        self.conversation.has_begun()
    }

    /// Serves `incoming` until it has no more or the Device stops.
    pub(super) async fn serve(&mut self, mut incoming: impl Incoming) -> Result<(), Error> {
        let stopping = self.device.sessions.stopping.clone();
        let span = self.span.clone();
        let serving = async {
            let first = tokio::time::timeout(INITIALIZE_TIMEOUT, incoming.next(false)).await;
            let mut next =
                first.map_err(|_| Error("the host sent no `initialize` within 30 s".into()))??;
            while let Some(message) = next {
                self.receive(message).await;
                if !self.is_initialized() {
                    return Err(Error(
                        "the host's first message was not a successful `initialize`".into(),
                    ));
                }
                self.outbox.backlog_below(MAX_BACKLOG_BYTES).await;
                // Messages that are buffered already must not keep their handlers from running.
                tokio::task::consume_budget().await;
                next = incoming.next(self.conversation.is_sessionless()).await?;
            }
            Ok(())
        };
        let result = stopping.run_until_cancelled(serving.instrument(span)).await.unwrap_or(Ok(()));
        // The cause may quote the peer, so it is left to the caller.
        tracing::debug!(parent: &self.span, in_good_order = result.is_ok(), "the connection has ended");
        result
    }

    async fn receive(&mut self, message: Message) {
        match message {
            Message::Control(text) => {
                let outbox = self.outbox.clone();
                self.conversation
                    .receive(&text, move |reply: Reply| outbox.send(Message::Control(reply.text)));
            }
            Message::Data(frame) => self.conversation.receive_frame(frame, &self.outbox).await,
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.origin.lose();
    }
}

/// The reading half of a framed carrier.
pub(super) trait Incoming {
    /// `None` when the peer has closed the connection in good order.
    async fn next(&mut self, is_sessionless: bool) -> Result<Option<Message>, Error>;
}

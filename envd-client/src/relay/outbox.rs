//! Messages on their way to one host.

use std::sync::Arc;

use eip_spec::frame::Message;
use futures_util::{Stream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::carrier::weight;

/// Senders wait while a host leaves this much unread.
const BACKLOG_BYTES: u32 = 32 << 20;

type Queued = (Message, OwnedSemaphorePermit);

#[derive(Clone)]
pub(super) struct Outbox {
    queue: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
}

pub(super) struct Outgoing(mpsc::UnboundedReceiver<Queued>);

pub(super) fn outbox() -> (Outbox, Outgoing) {
    let (queue, outgoing) = mpsc::unbounded_channel();
    (Outbox { queue, room: Semaphore::new(BACKLOG_BYTES as usize).into() }, Outgoing(outgoing))
}

impl Outbox {
    /// Messages leave in the order of these calls.
    pub(super) async fn send(&self, message: Message) {
        let weight = u32::try_from(weight(&message)).unwrap_or(u32::MAX).min(BACKLOG_BYTES);
        if let Ok(room) = self.room.clone().acquire_many_owned(weight).await {
            // A message for a host that has gone is dropped.
            _ = self.queue.send((message, room));
        }
    }

    /// Waits until no sender does.
    pub(super) async fn has_room(&self) {
        // The semaphore is never closed.
        _ = self.room.acquire().await;
    }
}

impl Outgoing {
    /// It ends once nobody can send any more.
    pub(super) fn into_stream<E>(mut self) -> impl Stream<Item = Result<Message, E>> + Unpin {
        futures_util::stream::poll_fn(move |cx| self.0.poll_recv(cx))
            .map(|(message, _)| Ok(message))
    }
}

//! Messages on their way to one peer.

use eip_spec::frame::{Frame, Message};
use tokio::sync::{mpsc, watch};

/// Sending never waits, so it can be done under a lock, and no reply is lost to a slow peer. Whoever
/// could produce without end first waits for [`Outbox::backlog_below`].
#[derive(Clone, Debug)]
pub(crate) struct Outbox {
    messages: mpsc::UnboundedSender<Message>,
    backlog: watch::Sender<usize>,
}

/// The carrier's side of an [`Outbox`].
#[derive(Debug)]
pub(crate) struct Outgoing {
    messages: mpsc::UnboundedReceiver<Message>,
    backlog: watch::Sender<usize>,
}

pub(crate) fn outbox() -> (Outbox, Outgoing) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let backlog = watch::Sender::new(0);
    (
        Outbox { messages: sender, backlog: backlog.clone() },
        Outgoing { messages: receiver, backlog },
    )
}

fn weight(message: &Message) -> usize {
    size_of::<Message>()
        + match message {
            Message::Control(text) => text.len(),
            Message::Data(frame) => frame.encoded_len(),
        }
}

impl Outbox {
    /// A message for a peer that has gone is dropped.
    pub(crate) fn send(&self, message: Message) {
        self.backlog.send_if_modified(|bytes| {
            *bytes += weight(&message);
            false
        });
        // The connection's end is logged where it is seen.
        _ = self.messages.send(message);
    }

    pub(crate) fn send_frame(&self, frame: Frame) {
        self.send(Message::Data(frame));
    }

    pub(crate) fn backlog(&self) -> usize {
        *self.backlog.borrow()
    }

    /// It also returns when the peer has gone.
    pub(crate) async fn backlog_below(&self, most: usize) {
        if self.backlog() >= most {
            let mut backlog = self.backlog.subscribe();
            tokio::select! {
                _ = backlog.wait_for(|&bytes| bytes < most) => {}
                () = self.messages.closed() => {}
            }
        }
    }
}

impl Outgoing {
    /// `None` once nobody can send any more.
    pub(crate) async fn next(&mut self) -> Option<Message> {
        let message = self.messages.recv().await?;
        self.backlog.send_modify(|bytes| *bytes -= weight(&message));
        Some(message)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }
}

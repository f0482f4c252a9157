//! This dialect's frames have no credit. A task for each transfer gives and awaits it for the client.

use std::collections::HashMap;
use std::sync::Arc;

use eip_spec::credit::Window;
use eip_spec::frame::{Address, Frame, Kind, Message};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::Visit;
use crate::base::outbox::{Outbox, outbox};
use crate::base::tasks;
use crate::methods::CLOSE_PATIENCE;
use crate::session::Session;

const MAX_BACKLOG_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Transfers(Mutex<HashMap<Address, mpsc::Sender<Frame>>>);

impl Visit {
    /// Waits while an upload's window is full, which is what holds the client back.
    pub(in crate::server::dialect) async fn receive_frame(&self, frame: Frame, client: &Outbox) {
        let Ok(session) = self.session() else { return };
        let inbox = {
            let mut transfers = self.transfers.0.lock();
            transfers.retain(|_, inbox| !inbox.is_closed());
            match (
                transfers.get(&frame.address),
                &frame.kind,
                Address::new(&session.id, frame.address.handle()),
            ) {
                (Some(inbox), ..) => inbox.clone(),
                (None, Kind::Attach | Kind::Reset(_), Ok(address)) => {
                    let (inbox, frames) = mpsc::channel(1);
                    let relay = relay(session, address, frames, client.clone());
                    tasks::spawn(self.ended.clone().run_until_cancelled_owned(relay));
                    transfers.entry(frame.address.clone()).or_insert(inbox).clone()
                }
                // It was on its way when the transfer was reset.
                _ => return,
            }
        };
        // The transfer has ended meanwhile.
        _ = inbox.send(frame).await;
    }
}

async fn relay(
    session: Arc<Session>,
    address: Address,
    mut from_client: mpsc::Receiver<Frame>,
    client: Outbox,
) {
    let ((engine, mut from_engine), bare) = (outbox(), address.without_session());
    let (mut upload, mut is_reset) = (Window::default(), false);
    loop {
        tokio::select! {
            biased;
            Some(Message::Data(Frame { offset, kind, .. })) = from_engine.next() => match kind {
                // The engine's offsets are in order.
                Kind::Credit => _ = upload.credit(offset),
                Kind::Attach | Kind::Attached | Kind::Resume | Kind::Resumed => client.send_frame(bare.frame(offset, kind)),
                Kind::Chunk(ref bytes) => {
                    let end = offset + bytes.len() as u64;
                    client.send_frame(bare.frame(offset, kind));
                    client.backlog_below(MAX_BACKLOG_BYTES).await;
                    session.receive_frame(address.frame(end, Kind::Credit), &engine);
                }
                Kind::End | Kind::EndAck | Kind::Reset(_) => return client.send_frame(bare.frame(offset, kind)),
            },
            Some(Frame { offset, kind, .. }) = from_client.recv(), if upload.has_room() => {
                match &kind {
                    // The engine finds any fault in it.
                    Kind::Chunk(bytes) => _ = upload.chunk(offset, bytes.len()),
                    Kind::Reset(_) => is_reset = true,
                    _ => {}
                }
                session.receive_frame(address.frame(offset, kind), &engine);
            }
            // A second RESET gets no answer.
            () = tokio::time::sleep(CLOSE_PATIENCE), if is_reset => return,
        }
    }
}

//! Which peer each of a worker's transfers belongs to.

use eip_spec::frame::{Address, Frame, Kind, Message, Reset};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Worker;
use crate::base::lru::Lru;
use crate::base::outbox::Outbox;
use crate::methods::CLOSE_PATIENCE;

/// Finished transfers stay for a while, as they do in the worker.
#[derive(Debug)]
pub(super) struct Routes {
    known: Lru<Address, Route>,
    most: u64,
}

#[derive(Debug)]
struct Route {
    address: Address,
    /// Until the last frame.
    peer: Option<Outbox>,
    first_answer: Option<oneshot::Sender<Kind>>,
}

impl Routes {
    pub(super) fn new(most: u64) -> Self {
        Self { known: Lru::default(), most }
    }

    fn insert(
        &mut self,
        address: &Address,
        peer: &Outbox,
        first_answer: Option<oneshot::Sender<Kind>>,
    ) {
        let route = Route { address: address.clone(), peer: Some(peer.clone()), first_answer };
        self.known.insert(address.clone(), route, Instant::now());
        // Every frame for an unknown handle is answered, so the rest are no more than the worker knows.
        if self.known.len() as u64 > self.most {
            self.known.evict(|route| route.peer.is_none());
        }
    }

    pub(super) fn deliver(&mut self, frame: Frame) {
        let Some(route) = self.known.renew(&frame.address, Instant::now()) else { return };
        if let Some(waiter) = route.first_answer.take() {
            // The request may have been cut.
            _ = waiter.send(frame.kind.clone());
        }
        let peer = match frame.kind {
            Kind::End | Kind::EndAck | Kind::Reset(_) => route.peer.take(),
            _ => route.peer.clone(),
        };
        if frame.kind == Kind::Reset(Reset::Denied) {
            self.known.remove(&frame.address);
        }
        peer.inspect(|peer| peer.send_frame(frame));
    }

    pub(super) fn reset_all(&mut self) {
        for Route { address, peer, .. } in std::mem::take(&mut self.known).values() {
            peer.iter()
                .for_each(|peer| peer.send_frame(address.frame(0, Kind::Reset(Reset::Cancelled))));
        }
    }
}

impl Worker {
    pub(in crate::session) fn pass_frame(&self, frame: Frame, from: &Outbox) {
        let mut routes = self.link.routes.lock();
        if routes
            .known
            .renew(&frame.address, Instant::now())
            .is_none_or(|route| route.peer.is_none())
        {
            routes.insert(&frame.address, from, None);
        }
        if self.link.outbox.backlog() <= super::MAX_BACKLOG_BYTES {
            self.link.outbox.send(Message::Data(frame));
        }
    }

    /// Sends a transfer's first frame, and gives the answer. `None` if it has had one.
    pub(in crate::session) async fn open_with(&self, frame: Frame, from: &Outbox) -> Option<Kind> {
        let (waiter, answer) = oneshot::channel();
        {
            let mut routes = self.link.routes.lock();
            if routes.known.renew(&frame.address, Instant::now()).is_some() {
                return None;
            }
            routes.insert(&frame.address, from, Some(waiter));
        }
        self.link.outbox.send(Message::Data(frame));
        tokio::time::timeout(CLOSE_PATIENCE, answer).await.ok()?.ok()
    }
}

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
    /// For a resumable transfer, how many RESUME frames await their answer. What comes before the last
    /// answer was meant for an earlier peer.
    resumes: Option<usize>,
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
        let route = Route {
            address: address.clone(),
            peer: Some(peer.clone()),
            first_answer,
            resumes: None,
        };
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
        if let Some(awaited @ 1..) = &mut route.resumes {
            *awaited -= usize::from(matches!(frame.kind, Kind::Resumed | Kind::Reset(_)));
            if *awaited > 0 {
                return;
            }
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

    fn note(&mut self, frame: &Frame, from: &Outbox) {
        let known = self.known.renew(&frame.address, Instant::now());
        let resumes = known.as_ref().and_then(|route| route.resumes);
        match frame.kind {
            Kind::Resume => {
                self.insert(&frame.address, from, None);
                if let Some(route) = self.known.renew(&frame.address, Instant::now()) {
                    route.resumes = Some(resumes.unwrap_or(0) + 1);
                }
            }
            // It may follow END, and gets no answer.
            Kind::Credit if resumes.is_some() => {}
            _ if known.is_some_and(|route| route.peer.is_some()) => {}
            _ => self.insert(&frame.address, from, None),
        }
    }

    /// The worker has let go of their peers too, so no last frame will come for those.
    pub(super) fn suspend_resumable(&mut self) {
        self.known
            .values_mut()
            .filter(|route| route.resumes.is_some())
            .for_each(|route| route.peer = None);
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
        if self.link.outbox.backlog() <= super::MAX_BACKLOG_BYTES {
            self.link.routes.lock().note(&frame, from);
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

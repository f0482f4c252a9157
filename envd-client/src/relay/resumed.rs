//! The transfers that a host resumes by itself. Their frames pass as they are, so the relay holds
//! nothing that they need, and they outlast it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use eip_spec::frame::{Address, Frame, Kind, Message};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::outbox::Outbox;
use crate::carrier::Link;
use crate::carrier::framed::Attachment;
use crate::{Session, tasks};

/// Finished ones stay for the host's last frames, until there are this many.
const RECORDS: usize = 256;

pub(super) struct Resumed {
    outbox: Outbox,
    passages: Mutex<HashMap<Address, Passage>>,
    /// Only the end of its connection tells a host to resume.
    pub(super) cut: CancellationToken,
}

struct Passage {
    link: Arc<Link>,
    is_finished: Arc<AtomicBool>,
    _passing: AbortOnDropHandle<()>,
}

impl Resumed {
    pub(super) fn new(outbox: Outbox) -> Self {
        Self { outbox, passages: Mutex::default(), cut: CancellationToken::new() }
    }

    /// Gets ready for a RESUME.
    pub(super) async fn open(&self, session: &Session, address: &Address) {
        let listening = session.attached_link().await.ok().and_then(|link| match &*link {
            Link::Framed(framed) => Some((framed.listen(address.clone()).ok()?, link)),
            Link::Http(_) => None,
        });
        let Some((frames, link)) = listening else { return self.cut.cancel() };
        let is_finished = Arc::<AtomicBool>::default();
        let passing = pass_down(frames, self.outbox.clone(), is_finished.clone(), self.cut.clone());
        let mut passages = self.passages.lock();
        if passages.len() >= RECORDS {
            passages.retain(|_, passage| !passage.is_finished.load(Relaxed));
        }
        let _passing = AbortOnDropHandle::new(tasks::spawn(passing));
        passages.insert(address.clone(), Passage { link, is_finished, _passing });
    }

    /// Gives back a frame that is not of these transfers.
    pub(super) fn pass_up(&self, frame: Frame) -> Option<Frame> {
        match self.passages.lock().get(&frame.address).map(|passage| &*passage.link) {
            Some(Link::Framed(framed)) => framed.pass(frame),
            _ => return Some(frame),
        }
        None
    }
}

async fn pass_down(
    mut frames: Attachment,
    outbox: Outbox,
    is_finished: Arc<AtomicBool>,
    cut: CancellationToken,
) {
    while let Some(frame) = frames.next().await {
        let is_last = matches!(frame.kind, Kind::End | Kind::EndAck | Kind::Reset(_));
        outbox.send(Message::Data(frame)).await;
        is_finished.store(is_last, Relaxed);
    }
    if !is_finished.load(Relaxed) {
        cut.cancel();
    }
}

//! Tells a slow connection from a dead one, by the bytes that move and not by whole messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

use eip_spec::envelope::Id;

/// More than keepalives move while a call waits.
const LEAST_BYTES: usize = 4 << 10;

/// Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pulse(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    /// Read or written.
    bytes: AtomicUsize,
    latest_answered: AtomicI64,
}

impl Pulse {
    pub(crate) fn note_bytes(&self, len: usize) {
        self.0.bytes.fetch_add(len, Relaxed);
    }

    pub(super) fn note_reply(&self, id: &Id) {
        if let Id::Number(number) = id {
            self.0.latest_answered.fetch_max(*number, Relaxed);
        }
    }

    /// For the request that is about to get this id.
    pub(super) fn watch(&self, id: i64) -> Watch {
        Watch { pulse: self.clone(), id, bytes: self.0.bytes.load(Relaxed) }
    }
}

pub(crate) struct Watch {
    pulse: Pulse,
    id: i64,
    bytes: usize,
}

impl Watch {
    /// Whether bytes have moved since the last look, and no later request has been answered.
    pub(crate) fn is_in_a_queue(&mut self) -> bool {
        let counts = &self.pulse.0;
        let before = std::mem::replace(&mut self.bytes, counts.bytes.load(Relaxed));
        self.bytes.wrapping_sub(before) >= LEAST_BYTES
            && counts.latest_answered.load(Relaxed) < self.id
    }
}

//! Tells of a command's end to whoever has seen the operation that started it, across a worker's boundary.

use std::collections::HashMap;
use std::sync::OnceLock;

use eip_spec::types::ProcessStatus;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

/// It fails if the Session ends without a word of the command.
pub(crate) type Awaited = oneshot::Receiver<ProcessStatus>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Ended {
    pub(super) session: String,
    pub(super) operation: String,
    pub(super) status: ProcessStatus,
}

#[derive(Default)]
pub(crate) struct Endings {
    /// By Session and operation.
    awaited: Mutex<HashMap<(String, String), oneshot::Sender<ProcessStatus>>>,
    /// In a worker, the way to its daemon.
    relay: OnceLock<Box<dyn Fn(Ended) + Send + Sync>>,
}

impl Endings {
    /// Of two that expect one operation, the first hears.
    pub(crate) fn expect(&self, session: &str, operation: &str) -> Awaited {
        let (sender, receiver) = oneshot::channel();
        let mut awaited = self.awaited.lock();
        awaited.retain(|_, sender| !sender.is_closed());
        awaited.entry((session.into(), operation.into())).or_insert(sender);
        receiver
    }

    pub(crate) fn relay_to(&self, relay: impl Fn(Ended) + Send + Sync + 'static) {
        self.relay.get_or_init(|| Box::new(relay));
    }

    pub(crate) fn tell(&self, ended: Ended) {
        if let Some(relay) = self.relay.get() {
            return relay(ended);
        }
        if let Some(sender) = self.awaited.lock().remove(&(ended.session, ended.operation)) {
            // Whoever expected it has heard that the call failed.
            _ = sender.send(ended.status);
        }
    }

    pub(crate) fn forget_session(&self, id: &str) {
        self.awaited.lock().retain(|(session, _), _| session != id);
    }
}

impl std::fmt::Debug for Endings {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Endings")
    }
}

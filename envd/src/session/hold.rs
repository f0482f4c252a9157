//! A request that a host keeps open, to show that it is still there.

use std::sync::Arc;

use tokio::time::Instant;

use super::Session;

/// Dropping it, other than by [`Hold::release`], says that it was cut.
pub(crate) struct Hold {
    session: Arc<Session>,
    is_released: bool,
}

impl Hold {
    pub(crate) fn new(session: Arc<Session>) -> Self {
        session.life.lock().hold();
        Self { session, is_released: false }
    }

    /// A host that does not hold again may only be asleep, so nothing follows from this.
    pub(crate) fn release(mut self) {
        self.is_released = true;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.session.life.lock().let_go((!self.is_released).then(Instant::now));
        self.session.life_changed.notify_one();
    }
}

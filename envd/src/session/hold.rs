//! Whether a Session's host is still there, where no connection tells.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Session;

/// How long a Session or a transfer waits to be used for the first time. The reply that names it may
/// have been lost, and then nobody will ever close it.
pub(crate) const TAKE_UP_TIME: Duration = Duration::from_secs(25);

/// ```text
/// Awaited ── a request ──▶ Present ── the last hold is cut ──▶ CutOff
///                             ▲────────── a hold, or a keepalive ──┘
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Host {
    Awaited,
    Present { holds: usize },
    CutOff { since: Instant },
}

impl Host {
    /// Any request but a keepalive may have been sent before the host was killed.
    pub(super) fn note_request(&mut self, is_keepalive: bool) {
        if *self == Self::Awaited || is_keepalive && matches!(self, Self::CutOff { .. }) {
            *self = Self::Present { holds: 0 };
        }
    }

    pub(super) fn deadline(self, last_request: Instant, grace: Duration) -> Option<Instant> {
        match self {
            Self::Awaited => Some(last_request + TAKE_UP_TIME),
            Self::Present { .. } => None,
            Self::CutOff { since } => Some(since + grace),
        }
    }

    fn holds(self) -> usize {
        match self {
            Self::Present { holds } => holds,
            Self::Awaited | Self::CutOff { .. } => 0,
        }
    }
}

/// A request that a host keeps open. Dropping it, other than by [`Hold::release`], says that it was cut.
pub(crate) struct Hold {
    session: Arc<Session>,
    is_released: bool,
}

impl Hold {
    pub(crate) fn new(session: Arc<Session>) -> Self {
        let host = &mut session.presence.lock().host;
        *host = Host::Present { holds: host.holds() + 1 };
        Self { session: session.clone(), is_released: false }
    }

    /// A host that does not hold again may only be asleep, so nothing follows from this.
    pub(crate) fn release(mut self) {
        self.is_released = true;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let host = &mut self.session.presence.lock().host;
        *host = match host.holds().saturating_sub(1) {
            0 if !self.is_released => Host::CutOff { since: Instant::now() },
            holds => Host::Present { holds },
        };
        self.session.presence_changed.notify_one();
    }
}

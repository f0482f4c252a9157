//! When a Session ends. Nothing here reads a clock.

use std::time::Duration;

use tokio::time::Instant;

use crate::base::Origin;
use crate::methods::TAKE_UP_TIME;

/// The signs of life that keep a Session open.
#[derive(Debug)]
pub(super) struct Life {
    last_use: Instant,
    presence: Presence,
    host: Host,
    /// Whether a command ran at the last look. The news of its end may still be on its way.
    was_running: bool,
}

/// ```text
/// Attached ── connection lost ──▶ Lost ── grace over ──▶ (closed)
///   │ ▲────── session.attach ──────┘
///   └── x.session.park ──▶ Parked ── commands over, retention over ──▶ (closed)
/// ```
#[derive(Debug)]
enum Presence {
    Attached(Origin),
    Lost {
        since: Instant,
    },
    /// Every connection may use it.
    Parked,
    /// Every connection may use it, and it never expires.
    Lasting,
}

/// Whether the host is still there, where no connection tells.
///
/// ```text
/// Awaited ── a request ──▶ Present ── the last hold is cut ──▶ CutOff
///                             ▲────────── a hold, or a keepalive ──┘
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
enum Host {
    Awaited,
    Present { holds: usize },
    CutOff { since: Instant },
}

/// What a Session has of commands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Commands {
    None,
    Finished,
    Running,
}

/// How long a Session is kept in each state.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub(super) idle: Duration,
    pub(super) grace: Duration,
    pub(super) retention: Duration,
}

impl Life {
    /// Without an `origin`, it is any connection's, and lasts as long as the Device.
    pub(super) fn new(origin: Option<Origin>, now: Instant) -> Self {
        let presence = origin.map_or(Presence::Lasting, Presence::Attached);
        Self { last_use: now, presence, host: Host::Awaited, was_running: false }
    }

    pub(super) fn is_attached_to(&self, origin: &Origin) -> bool {
        match &self.presence {
            Presence::Attached(own) => own == origin,
            Presence::Lost { .. } => false,
            Presence::Parked | Presence::Lasting => true,
        }
    }

    pub(super) fn in_a_word(&self) -> &'static str {
        match (&self.presence, self.host) {
            (Presence::Lost { .. }, _) | (Presence::Attached(_), Host::CutOff { .. }) => {
                "disconnected"
            }
            (Presence::Attached(_), _) => "attached",
            (Presence::Parked, _) => "parked",
            (Presence::Lasting, _) => "lasting",
        }
    }

    /// The connection whose loss matters.
    pub(super) fn origin(&self) -> Origin {
        match &self.presence {
            Presence::Attached(origin) => origin.clone(),
            _ => Origin::STATELESS,
        }
    }

    /// The last use, if it is parked.
    pub(super) fn parked_since(&self) -> Option<Instant> {
        matches!(self.presence, Presence::Parked).then_some(self.last_use)
    }

    /// Tells whether it has changed connections.
    pub(super) fn attach(&mut self, origin: &Origin) -> bool {
        let is_new = !self.is_attached_to(origin);
        if is_new {
            self.presence = Presence::Attached(origin.clone());
        }
        is_new
    }

    /// Tells whether that was still its connection.
    pub(super) fn lose(&mut self, origin: &Origin, now: Instant) -> bool {
        let was_ours = matches!(&self.presence, Presence::Attached(own) if own == origin);
        if was_ours {
            self.presence = Presence::Lost { since: now };
        }
        was_ours
    }

    pub(super) fn park(&mut self) {
        self.presence = Presence::Parked;
    }

    /// Any request but a keepalive may have been sent before the host was killed.
    pub(super) fn note_request(&mut self, is_keepalive: bool, now: Instant) {
        self.last_use = now;
        if self.host == Host::Awaited || is_keepalive && matches!(self.host, Host::CutOff { .. }) {
            self.host = Host::Present { holds: 0 };
        }
    }

    /// A parked Session's retention starts when its last command ends.
    pub(super) fn note_command_end(&mut self, now: Instant) {
        if self.parked_since().is_some() {
            self.last_use = now;
        }
    }

    pub(super) fn hold(&mut self) {
        self.host = Host::Present { holds: self.holds() + 1 };
    }

    /// Ends a hold, which may have been cut at some moment.
    pub(super) fn let_go(&mut self, cut_at: Option<Instant>) {
        self.host = match (self.holds().saturating_sub(1), cut_at) {
            (0, Some(since)) => Host::CutOff { since },
            (holds, _) => Host::Present { holds },
        };
    }

    fn holds(&self) -> usize {
        if let Host::Present { holds } = self.host { holds } else { 0 }
    }

    /// When it expires, unless something changes. `None` is never.
    pub(super) fn end(
        &mut self,
        commands: Commands,
        terms: Terms,
        now: Instant,
    ) -> Option<Instant> {
        if std::mem::replace(&mut self.was_running, commands == Commands::Running) {
            self.note_command_end(now);
        }
        let idle = self.last_use + terms.idle;
        Some(match (&self.presence, self.host, commands) {
            (Presence::Lasting, ..) => return None,
            (Presence::Attached(_), Host::Awaited, _) => idle.min(self.last_use + TAKE_UP_TIME),
            (Presence::Attached(_), Host::Present { .. }, _) => idle,
            (Presence::Attached(_), Host::CutOff { since }, _)
            | (&Presence::Lost { since }, ..) => idle.min(since + terms.grace),
            (Presence::Parked, _, Commands::None) => idle,
            (Presence::Parked, _, Commands::Finished) => self.last_use + terms.retention,
            // Its end wakes the Session, so this is only a second line of defence.
            (Presence::Parked, _, Commands::Running) => now + terms.retention.max(TAKE_UP_TIME),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_state_has_its_own_end() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let [idle, grace, retention] = [1000, 30, 5000].map(Duration::from_secs);
        let terms = Terms { idle, grace, retention };
        let origin = Origin::new();
        let mut life = Life::new(Some(origin.clone()), start);
        assert_eq!(life.end(Commands::None, terms, start), Some(start + TAKE_UP_TIME));

        life.note_request(false, at(1));
        assert_eq!(life.end(Commands::None, terms, at(1)), Some(at(1001)));
        assert!(!life.lose(&Origin::new(), at(2)) && life.lose(&origin, at(2)));
        assert_eq!(life.end(Commands::Running, terms, at(2)), Some(at(32)));

        life.park();
        assert!(life.end(Commands::Running, terms, at(9000)) > Some(at(9000)));
        assert_eq!(life.end(Commands::Finished, terms, at(9500)), Some(at(14_500)));
    }
}

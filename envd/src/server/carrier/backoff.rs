//! How long a daemon waits before it dials again.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(30);
/// While a Session waits out its grace, a longer sleep could miss the host's return.
const LONGEST_URGENT: Duration = Duration::from_secs(1);

/// The most that the next wait may be.
#[derive(Debug)]
pub(super) struct Backoff(Duration);

impl Backoff {
    pub(super) fn new() -> Self {
        Self(FIRST)
    }

    /// It is random, so that the daemons of a host that restarts do not all come back at once.
    pub(super) fn next(&mut self, is_urgent: bool) -> Duration {
        let most = if is_urgent { self.0.min(LONGEST_URGENT) } else { self.0 };
        self.0 = LONGEST.min(most * 2);
        most * u32::from(u8::from_ne_bytes(crate::sys::random())) / 256
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_half_a_minute_unless_a_session_waits() {
        let mut backoff = Backoff::new();
        let longest = (0..200).map(|_| backoff.next(false)).max().unwrap();
        assert!((LONGEST / 2..LONGEST).contains(&longest), "{longest:?}");
        assert!((0..200).all(|_| backoff.next(true) < Duration::from_secs(1)));
    }
}

//! Pauses between attempts.

use std::time::Duration;

use tokio::time::Instant;

/// Each pause is up to twice the last. They are of random length, so that hosts which were refused
/// together do not come back together.
pub(crate) struct Backoff {
    next: Duration,
    longest: Duration,
    began: Instant,
    patience: Duration,
}

impl Backoff {
    /// The attempts may take `patience` from now.
    pub(crate) fn new(patience: Duration) -> Self {
        let longest = Duration::from_secs(8);
        Self { next: Duration::from_millis(200), longest, began: Instant::now(), patience }
    }

    /// Tells whether there is time for another attempt, and waits if so.
    pub(crate) async fn pause(&mut self) -> bool {
        self.pause_beyond(Duration::ZERO).await
    }

    /// Likewise, for a server that has asked for a pause of `least`.
    pub(crate) async fn pause_beyond(&mut self, least: Duration) -> bool {
        let share = f64::from(getrandom::u32().unwrap_or_default()) / f64::from(u32::MAX);
        let pause = least.saturating_add(self.next.mul_f64(0.5 + share / 2.0));
        self.next = self.longest.min(self.next * 2);
        let has_time = self.began.elapsed().saturating_add(pause) < self.patience;
        if has_time {
            tokio::time::sleep(pause).await;
        }
        has_time
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn attempts_spread_out_and_end_in_time() {
        let patience = Duration::from_secs(60);
        let attempts = async || {
            let (mut backoff, began, mut count) = (Backoff::new(patience), Instant::now(), 0);
            while backoff.pause().await {
                count += 1;
            }
            assert!((10..=20).contains(&count) && began.elapsed() <= patience, "{count}");
            began.elapsed()
        };
        let ends = futures_util::future::join_all((0..20).map(|_| attempts())).await;
        assert!(BTreeSet::from_iter(ends).len() > 10);
    }
}

//! How much a transfer keeps on its way.
//!
//! All that a sender has written lies ahead of its next call, in buffers that it cannot see. So it sends enough to
//! fill the link, and little more. The time that credit takes tells how much that is.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long a call may have to wait behind one transfer.
const QUEUE: Duration = Duration::from_millis(250);
const FIRST_BYTES: u64 = 128 << 10;
const LEAST_BYTES: u64 = 8 << 10;
const MOST_BYTES: u64 = 4 << 20;

/// How many bytes may be without credit.
#[derive(Debug)]
pub struct Allowance {
    bytes: u64,
    credited: u64,
    /// The least time that credit has taken, which is the link's own delay.
    quickest: Duration,
    uncredited: VecDeque<Sent>,
}

#[derive(Debug)]
struct Sent {
    end: u64,
    /// The bytes that were without credit then, with its own.
    in_flight: u64,
    at: Instant,
}

impl Default for Allowance {
    fn default() -> Self {
        Self {
            bytes: FIRST_BYTES,
            credited: 0,
            quickest: Duration::MAX,
            uncredited: VecDeque::new(),
        }
    }
}

impl Allowance {
    /// The size of each chunk, for a sender that keeps `chunks` of them on their way.
    pub fn share(&self, chunks: usize) -> usize {
        usize::try_from(self.bytes).unwrap_or(usize::MAX) / chunks
    }

    /// Records a chunk that ends at the offset `end`.
    pub fn sent(&mut self, end: u64, now: Instant) {
        let in_flight = end.saturating_sub(self.credited);
        self.uncredited.push_back(Sent { end, in_flight, at: now });
    }

    /// Records credit for every chunk that ends at or before `offset`.
    pub fn credited(&mut self, offset: u64, now: Instant) {
        let covered = self.uncredited.partition_point(|sent| sent.end <= offset);
        let Some(sent) = self.uncredited.drain(..covered).next_back() else { return };
        let waited = now.saturating_duration_since(sent.at);
        self.credited = sent.end;
        self.quickest = self.quickest.min(waited);
        let bearable = self.quickest + QUEUE;
        let fitting = u128::from(sent.in_flight) * bearable.as_micros() / waited.as_micros().max(1);
        let fitting = u64::try_from(fitting).unwrap_or(u64::MAX).clamp(LEAST_BYTES, MOST_BYTES);
        // A source that had little to send says nothing against the link.
        self.bytes =
            if waited <= bearable { self.bytes.max(fitting) } else { self.bytes.min(fitting) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::credit::WINDOW;

    /// Gives the part of the link that is used, and the longest wait behind the transfer's second half.
    fn simulate(bytes_per_second: u32, round_trip: Duration, total: u64) -> (f64, Duration) {
        let time_for = |bytes: u64| Duration::from_secs(bytes) / bytes_per_second;
        let (mut allowance, mut credits) = (Allowance::default(), VecDeque::new());
        let start = Instant::now();
        let (mut now, mut free_at, mut end, mut longest) = (start, start, 0, Duration::ZERO);
        while end < total {
            if credits.len() == WINDOW {
                let offset;
                (offset, now) = credits.pop_front().unwrap();
                allowance.credited(offset, now);
            }
            let len = allowance.share(WINDOW).min(256 << 10) as u64;
            end += len;
            free_at = free_at.max(now) + time_for(len);
            allowance.sent(end, now);
            credits.push_back((end, free_at + round_trip));
            if end > total / 2 {
                longest = longest.max(free_at - now);
            }
        }
        (time_for(end).div_duration_f64(free_at - start), longest)
    }

    #[test]
    fn any_link_is_filled_and_little_is_queued() {
        for (bytes_per_second, round_trip_ms, longest_ms) in
            [(12_500_000, 50, 300), (1_000_000, 600, 400), (100_000, 1, 500), (20_000, 50, 1200)]
        {
            let total = u64::from(bytes_per_second) * 30;
            let (used, longest) =
                simulate(bytes_per_second, Duration::from_millis(round_trip_ms), total);
            assert!(
                used > 0.85 && longest.as_millis() < longest_ms,
                "{bytes_per_second}: {used} {longest:?}"
            );
        }
    }
}

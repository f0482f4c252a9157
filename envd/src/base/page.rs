//! How much fits in one reply.

use std::io;

use eip_spec::{Error, ErrorType};
use serde::Serialize;

use crate::base::{Limits, Outcome};

/// The published client refuses a larger reply, whatever the Device advertises.
const CLIENT_CEILING: u64 = 1 << 20;

/// Room for the envelope, the ids and a receipt.
fn slack(limits: &Limits) -> u64 {
    4096.min(limits.max_response_bytes / 2)
}

/// Lowers the preview size until the two of a command fit in a reply.
pub(crate) fn preview_that_fits(limits: &Limits) -> u64 {
    let room = limits.max_response_bytes - slack(limits);
    limits.max_output_preview_bytes.min(room / 8 * 3).max(1)
}

/// The encoded bytes that a result may spend on its content.
fn room(limits: &Limits) -> u64 {
    let two_previews = limits.max_output_preview_bytes.div_ceil(3).saturating_mul(8);
    let slack = slack(limits);
    (CLIENT_CEILING - slack).max(two_previews).min(limits.max_response_bytes - slack)
}

/// The bytes of output that fit beside a preview of `preview_len`.
pub(crate) fn output_bytes(limits: &Limits, preview_len: usize) -> u64 {
    (room(limits) / 4 * 3).saturating_sub(preview_len as u64 + 3).max(1)
}

/// What is left of a page of text, entries or matches.
pub(crate) struct Budget {
    /// Counts text as UTF-8, and items as JSON.
    content: u64,
    /// Counts everything as JSON.
    encoded: u64,
    is_empty: bool,
}

impl Budget {
    pub(crate) fn new(limits: &Limits) -> Self {
        let encoded = room(limits);
        let content = if limits.preview_is_set { limits.max_output_preview_bytes } else { encoded };
        Self { content, encoded, is_empty: true }
    }

    /// For a page that is not file content, and so is not bounded by the preview size.
    pub(crate) fn of_a_reply(limits: &Limits) -> Self {
        Self { content: room(limits), ..Self::new(limits) }
    }

    /// Sets room aside for a part of the result that is not the page.
    pub(crate) fn beside(mut self, part: &impl Serialize) -> Self {
        self.encoded = self.encoded.saturating_sub(encoded_len(part));
        self
    }

    /// No longer text can fit.
    pub(crate) fn remaining(&self) -> usize {
        crate::base::size(self.content.min(self.encoded))
    }

    /// Whether `item` fits. If not even the first does, no page could make progress.
    pub(crate) fn admit(&mut self, item: &impl Serialize) -> Outcome<bool> {
        let len = encoded_len(item) + 1;
        self.spend(len, len)
    }

    /// Likewise for a line of text, which costs `extra` encoded bytes elsewhere in the result.
    pub(crate) fn admit_text(&mut self, line: &str, extra: u64) -> Outcome<bool> {
        self.spend(line.len() as u64, encoded_len(&line) - 2 + extra)
    }

    fn spend(&mut self, content: u64, encoded: u64) -> Outcome<bool> {
        match self.content.checked_sub(content).zip(self.encoded.checked_sub(encoded)) {
            Some((content, encoded)) => {
                *self = Self { content, encoded, is_empty: false };
                Ok(true)
            }
            None if self.is_empty => Err(Error::new(
                ErrorType::OutputLimitExceeded,
                format!(
                    "the first item does not fit in a page of {} bytes (max_output_preview_bytes); \
                     ask for shorter lines or less context",
                    self.remaining()
                ),
            )),
            None => Ok(false),
        }
    }
}

fn encoded_len(value: &impl Serialize) -> u64 {
    struct Counter(u64);

    impl io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len() as u64;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut counter = Counter(0);
    serde_json::to_writer(&mut counter, value).map_or(u64::MAX / 2, |()| counter.0)
}

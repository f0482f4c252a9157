//! Flow control for one transfer.

use std::collections::VecDeque;

/// How many chunks may be on their way without credit.
pub const WINDOW: usize = 8;
/// The most that one request on `/eip/piece` uploads. It is nginx's default limit on a body.
pub const PIECE_BYTES: usize = 1 << 20;

/// The chunks of a transfer that have not been credited yet. Both ends keep one.
#[derive(Debug, Default)]
pub struct Window {
    offset: u64,
    credited: u64,
    uncredited_ends: VecDeque<u64>,
}

/// A frame that does not fit its transfer. It ends that transfer, and nothing else.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(&'static str);

impl Window {
    /// Where the next chunk starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Where the first chunk without credit starts.
    pub fn credited(&self) -> u64 {
        self.credited
    }

    /// Whether another chunk may be sent.
    pub fn has_room(&self) -> bool {
        self.uncredited_ends.len() < WINDOW
    }

    /// Whether every chunk has its credit, which END must wait for.
    pub fn is_settled(&self) -> bool {
        self.uncredited_ends.is_empty()
    }

    /// Records a chunk, sent or received.
    pub fn chunk(&mut self, offset: u64, len: usize) -> Result<(), Violation> {
        if offset != self.offset {
            return Err(Violation("a chunk does not start where the last one ended"));
        }
        if !self.has_room() {
            return Err(Violation("a chunk came without credit"));
        }
        self.offset = offset.saturating_add(len as u64);
        self.uncredited_ends.push_back(self.offset);
        Ok(())
    }

    /// Records credit, sent or received, for every chunk that ends at or before `offset`.
    pub fn credit(&mut self, offset: u64) -> Result<(), Violation> {
        let last = (self.uncredited_ends.iter().position(|&end| end == offset))
            .ok_or(Violation("credit does not name the end of an outstanding chunk"))?;
        self.uncredited_ends.drain(..=last);
        self.credited = offset;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_is_cumulative_and_names_a_boundary() {
        let mut window = Window::default();
        for offset in (0..80).step_by(10) {
            window.chunk(offset, 10).unwrap();
        }
        assert!(window.chunk(80, 10).is_err(), "a ninth chunk");
        assert!(window.credit(25).is_err(), "inside a chunk");
        window.credit(30).unwrap();
        assert!(window.credit(30).is_err(), "repeated");
        assert!(window.chunk(81, 10).is_err(), "a gap");
        assert!(window.has_room() && !window.is_settled());
        window.credit(80).unwrap();
        assert!(window.is_settled());
    }
}

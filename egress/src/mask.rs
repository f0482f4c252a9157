//! Taking secrets out of a stream, however it is cut into chunks.

use std::cmp::Reverse;

/// What a replacement may change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Anything.
    Free,
    /// Not the length, which has been promised. So a secret becomes stars.
    Sized,
    /// The same, and the stream is of gRPC's messages, none of which may wait for the next.
    Messages,
}

/// Replaces texts. It holds back the end of an open line, whatever that is. To hold only what begins a text
/// would tell a guest, byte by byte, whether its guess was right.
pub struct Mask {
    /// Longest first.
    pairs: Vec<(Vec<u8>, Vec<u8>)>,
    begins: [bool; 256],
    held: Vec<u8>,
    messages: Option<Messages>,
}

impl Mask {
    /// Each pair is a text and what takes its place.
    pub fn new(mut pairs: Vec<(Vec<u8>, Vec<u8>)>, shape: Shape) -> Self {
        pairs.retain(|(text, _)| !text.is_empty());
        pairs.sort_by_key(|(text, _)| Reverse(text.len()));
        let mut begins = [false; 256];
        for (text, replacement) in &mut pairs {
            begins[usize::from(text[0])] = true;
            if shape != Shape::Free {
                *replacement = vec![b'*'; text.len()];
            }
        }
        let messages = (shape == Shape::Messages).then(Messages::default);
        Self { pairs, begins, held: Vec::new(), messages }
    }

    /// Gives what can be passed on now.
    pub fn push(&mut self, mut chunk: &[u8]) -> Vec<u8> {
        let mut passed = Vec::with_capacity(chunk.len());
        while !chunk.is_empty() {
            let end = self.messages.as_mut().and_then(|messages| messages.end_in(chunk));
            let part;
            (part, chunk) = chunk.split_at(end.unwrap_or(chunk.len()));
            self.held.extend_from_slice(part);
            let taken = self.replace(&self.held, end.is_some(), &mut passed);
            self.held.drain(..taken);
        }
        passed
    }

    /// Gives what was held back.
    pub fn finish(&mut self) -> Vec<u8> {
        let held = std::mem::take(&mut self.held);
        self.whole(&held)
    }

    /// For a text that stands alone.
    pub fn whole(&self, text: &[u8]) -> Vec<u8> {
        let mut passed = Vec::with_capacity(text.len());
        self.replace(text, true, &mut passed);
        passed
    }

    /// Gives how much of `text` it has dealt with.
    fn replace(&self, text: &[u8], is_last: bool, passed: &mut Vec<u8>) -> usize {
        let (mut done, settled) = (0, if is_last { text.len() } else { self.settled(text) });
        while done < settled {
            let plain = text[done..settled].iter().take_while(|&&it| !self.begins[usize::from(it)]);
            let plain = &text[done..][..plain.count().max(1)];
            let here = self.pairs.iter().find(|(own, _)| text[done..].starts_with(own));
            let (len, replacement) =
                here.map_or((plain.len(), plain), |(own, other)| (own.len(), &other[..]));
            passed.extend_from_slice(replacement);
            done += len;
        }
        done
    }

    /// Before this place, nothing that is still to come can complete a text.
    fn settled(&self, text: &[u8]) -> usize {
        let longest = self.pairs.first().map_or(1, |(own, _)| own.len());
        let open = text.len().saturating_sub(longest - 1);
        let ends_all =
            |byte: &u8| *byte == b'\n' && !self.pairs.iter().any(|it| it.0.contains(byte));
        text[open..].iter().rposition(ends_all).map_or(open, |at| open + at + 1)
    }
}

/// Each message has a byte of flags and four of length before it.
#[derive(Default)]
struct Messages {
    header_seen: u8,
    left: usize,
}

impl Messages {
    /// Takes `chunk` up to the end of a message, and gives that place if it is there.
    fn end_in(&mut self, chunk: &[u8]) -> Option<usize> {
        let mut at = 0;
        while self.header_seen < 5 {
            let byte = *chunk.get(at)?;
            self.left = if self.header_seen == 0 { 0 } else { self.left << 8 | usize::from(byte) };
            (self.header_seen, at) = (self.header_seen + 1, at + 1);
        }
        let taken = self.left.min(chunk.len() - at);
        self.left -= taken;
        (self.left == 0).then(|| {
            self.header_seen = 0;
            at + taken
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(shape: Shape) -> Mask {
        Mask::new(vec![("abc".into(), "1".into()), ("abcde".into(), "2".into())], shape)
    }

    #[test]
    fn no_cut_lets_a_secret_through() {
        let text = b"ababcabcdexabcdab";
        for size in 1..=text.len() {
            let mut mask = mask(Shape::Free);
            let mut passed: Vec<_> = text.chunks(size).flat_map(|chunk| mask.push(chunk)).collect();
            passed.extend(mask.finish());
            assert_eq!(passed, b"ab12x1dab", "{size}");
        }
    }

    #[test]
    fn what_waits_does_not_tell_a_right_guess_from_a_wrong_one() {
        assert_eq!(mask(Shape::Free).push(b"echo: ab"), b"echo");
        assert_eq!(mask(Shape::Free).push(b"echo: xy"), b"echo");
        assert_eq!(mask(Shape::Free).push(b"data: ab\n\nab"), b"data: ab\n\n");
        assert_eq!(mask(Shape::Messages).push(b"\0\0\0\0\x05abcab\0"), b"\0\0\0\0\x05***ab");
    }
}

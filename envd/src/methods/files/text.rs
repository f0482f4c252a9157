//! Text is UTF-8 without NUL, and only LF ends a line.

use std::io::{self, Read};

use crate::methods::Op;

pub(super) const BUFFER_BYTES: usize = 128 << 10;

pub(super) fn not_text() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "is not text: it has NUL or invalid UTF-8")
}

/// Checks text that arrives in pieces, cut anywhere.
#[derive(Default)]
pub(super) struct Validator {
    /// The start of a character that the last piece cut.
    unfinished: Vec<u8>,
}

impl Validator {
    pub(super) fn feed(&mut self, mut piece: &[u8]) -> io::Result<()> {
        while let (false, [next, rest @ ..]) = (self.unfinished.is_empty(), piece) {
            let mut character = std::mem::take(&mut self.unfinished);
            character.push(*next);
            self.feed(&character)?;
            piece = rest;
        }
        match simdutf8::compat::from_utf8(piece) {
            _ if memchr::memchr(0, piece).is_some() => return Err(not_text()),
            Ok(_) => {}
            Err(cut) if cut.error_len().is_none() => {
                self.unfinished.extend(&piece[cut.valid_up_to()..])
            }
            Err(_) => return Err(not_text()),
        }
        Ok(())
    }

    pub(super) fn finish(&self) -> io::Result<()> {
        if self.unfinished.is_empty() { Ok(()) } else { Err(not_text()) }
    }
}

/// A reader that fails on anything but text, and when its operation is interrupted.
pub(super) struct TextReader<'a, R> {
    source: R,
    validator: Validator,
    op: &'a Op,
}

impl<'a, R> TextReader<'a, R> {
    pub(super) fn new(op: &'a Op, source: R) -> Self {
        Self { source, validator: Validator::default(), op }
    }
}

impl<R: Read> Read for TextReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.op.check().map_err(io::Error::other)?;
        let len = self.source.read(buffer)?;
        match len {
            0 if !buffer.is_empty() => self.validator.finish()?,
            _ => self.validator.feed(&buffer[..len])?,
        }
        Ok(len)
    }
}

/// The first `max_chars` code points of `line`, and whether that leaves any out.
/// A character that `line` itself cuts counts as left out.
pub(super) fn cut(line: &[u8], max_chars: usize) -> (&str, bool) {
    let enough = &line[..line.len().min(max_chars.saturating_mul(4))];
    let text = enough.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let end = match text.len() > max_chars {
        true => text.char_indices().nth(max_chars).map_or(text.len(), |(at, _)| at),
        false => text.len(),
    };
    (&text[..end], end < line.len())
}

/// How many lines `bytes` ends, up to `most`, and how many bytes to take for them. If it ends fewer,
/// that is all of it.
pub(super) fn take_lines(bytes: &[u8], most: u64) -> (u64, usize) {
    let ended = memchr::memchr_iter(b'\n', bytes).count() as u64;
    if ended < most {
        return (ended, bytes.len());
    }
    let last = memchr::memchr_iter(b'\n', bytes).take(crate::base::size(most)).last();
    (most, last.map_or(0, |at| at + 1))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn pieces_get_the_verdict_of_the_whole(text in "\\PC{0,8}", damage: Option<(prop::sample::Index, u8)>, step in 1..5usize) {
            let mut bytes = text.into_bytes();
            if let Some((at, byte)) = damage {
                bytes.insert(at.index(bytes.len() + 1), byte);
            }
            let mut validator = Validator::default();
            let verdict = bytes.chunks(step).try_for_each(|piece| validator.feed(piece)).and_then(|()| validator.finish());
            prop_assert_eq!(verdict.is_ok(), str::from_utf8(&bytes).is_ok() && !bytes.contains(&0));
        }

        #[test]
        fn a_cut_counts_code_points(text in "\\PC{0,8}", most in 1..10usize) {
            let expected: String = text.chars().take(most).collect();
            prop_assert_eq!(cut(text.as_bytes(), most), (&*expected, expected != text));
        }
    }
}

//! The bytes of a file, as a search sees them.

use std::io::{self, BufReader, Read};

use eip_spec::types::SkipReason;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::cursors::Position;
use super::pages::Found;
use super::query::Query;
use crate::base::Outcome;
use crate::methods::files::text::Validator;

/// A file is binary if it has a NUL among this many bytes, as Git has it.
const SNIFFED_BYTES: usize = 8000;

/// Why the search of a file ends early.
#[derive(Debug)]
pub(super) enum Stop {
    /// A fault of the file's own, which leaves it out.
    Skip(SkipReason),
    /// Any other. Going on would hide results.
    Fail(eip_spec::Error),
}

impl Stop {
    pub(super) fn found_at<T>(self, file: Position) -> Outcome<(Position, Found<T>)> {
        match self {
            Self::Skip(reason) => Ok((file, Found::Skipped(reason))),
            Self::Fail(error) => Err(error),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// As the standard has it: only UTF-8 without NUL is text, and a CR or a BOM is content.
    Strict { max_file_bytes: u64 },
    /// As an editor has it: a BOM decides the encoding, CRLF ends a line, and other bytes stay as they are.
    Lenient,
}

pub(super) struct Content {
    source: Box<dyn Read + Send>,
    reading: Reading,
    /// Until it has found a fault, and only where that would matter.
    validator: Option<Validator>,
    to_sniff: usize,
    pub(super) has_other_encoding: bool,
}

impl Content {
    pub(super) fn new(file: impl Read + Send + 'static, reading: Reading, query: &Query) -> Self {
        let mut decoder = DecodeReaderBytesBuilder::new();
        decoder.utf8_passthru(true).strip_bom(true);
        // Without the buffer, the look for a BOM would be a system call of its own.
        let decoded = |file| decoder.build(BufReader::new(file));
        let source: Box<dyn Read + Send> = match reading {
            Reading::Strict { max_file_bytes } => Box::new(file.take(max_file_bytes)),
            Reading::Lenient if query.names_cr => Box::new(decoded(file)),
            Reading::Lenient => Box::new(PlainEndings { source: decoded(file), holds_cr: false }),
        };
        let is_lenient = reading == Reading::Lenient;
        Self {
            source,
            reading,
            validator: (!is_lenient || query.goes_beyond_ascii).then(Validator::default),
            to_sniff: if is_lenient { SNIFFED_BYTES } else { 0 },
            has_other_encoding: false,
        }
    }

    /// Like `Read::read`, for a buffer of two bytes or more.
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Stop> {
        let len = self.source.read(buffer).map_err(|_| Stop::Skip(SkipReason::Unreadable))?;
        let sniffed = self.to_sniff.min(len);
        self.to_sniff -= sniffed;
        if memchr::memchr(0, &buffer[..sniffed]).is_some() {
            return Err(Stop::Skip(SkipReason::Binary));
        }
        let checked = match &mut self.validator {
            Some(validator) if len == 0 => validator.finish(),
            Some(validator) => validator.feed(&buffer[..len]),
            None => Ok(()),
        };
        if checked.is_err() {
            if self.reading != Reading::Lenient {
                return Err(Stop::Skip(SkipReason::NotText));
            }
            self.has_other_encoding = true;
            self.validator = None;
        }
        Ok(len)
    }
}

/// Spares the read that would only tell of the end. A file that has grown, or that does not know its
/// size, is read until that comes.
pub(super) struct Measured<R> {
    source: R,
    stated_len: u64,
    len: u64,
    is_at_end: bool,
}

impl<R> Measured<R> {
    pub(super) fn new(source: R, stated_len: u64) -> Self {
        Self { source, stated_len, len: 0, is_at_end: false }
    }
}

impl<R: Read> Read for Measured<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.is_at_end {
            return Ok(0);
        }
        let len = self.source.read(buffer)?;
        self.len += len as u64;
        self.is_at_end = len < buffer.len() && self.len == self.stated_len;
        Ok(len)
    }
}

/// Turns CRLF into LF.
struct PlainEndings<R> {
    source: R,
    /// The last piece ended with a CR, whose fate depends on the next.
    holds_cr: bool,
}

impl<R: Read> Read for PlainEndings<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let held = usize::from(std::mem::take(&mut self.holds_cr));
            buffer[..held].fill(b'\r');
            let len = match self.source.read(&mut buffer[held..])? {
                0 => return Ok(held),
                len => held + len,
            };
            let mut kept = 0;
            let mut from = 0;
            while let Some(cr) = memchr::memchr(b'\r', &buffer[from..len]).map(|at| from + at) {
                self.holds_cr = cr + 1 == len;
                let stays = !self.holds_cr && buffer[cr + 1] != b'\n';
                let end = cr + usize::from(stays);
                buffer.copy_within(from..end, kept);
                kept += end - from;
                from = cr + 1;
            }
            if kept < from {
                buffer.copy_within(from..len, kept);
            }
            if let len @ 1.. = kept + len - from {
                return Ok(len);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn all_is_read_whatever_size_was_stated(len in 0..20usize, stated_len in 0..20u64, step in 1..25usize) {
            let mut reader = Measured::new(io::repeat(1).take(len as u64), stated_len);
            let reads = std::iter::repeat_with(|| reader.read(&mut vec![0; step]).unwrap());
            proptest::prop_assert_eq!(reads.take_while(|&len| len > 0).sum::<usize>(), len);
        }

        #[test]
        fn endings_are_plain_wherever_the_pieces_are_cut(text in "[a\r\n]{0,20}", step in 2..6usize) {
            let mut reader = PlainEndings { source: text.as_bytes(), holds_cr: false };
            let mut piece = vec![0; step];
            let mut all = Vec::new();
            while let len @ 1.. = reader.read(&mut piece).unwrap() {
                all.extend_from_slice(&piece[..len]);
            }
            proptest::prop_assert_eq!(all, text.replace("\r\n", "\n").into_bytes());
        }
    }
}

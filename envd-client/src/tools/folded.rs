//! A text with some differences folded away, and the way from a match in it back to the original.

use std::ops::Range;

use super::text::{UNKNOWN, is_stand_in};

#[derive(Default)]
pub(super) struct Folded {
    pub(super) text: String,
    /// Each piece that is not as it was: where it is here, and where it was.
    changes: Vec<(Range<usize>, Range<usize>)>,
}

impl Folded {
    pub(super) const MAX_FOUND: usize = 100;

    /// The text as a model sees it: CRLF becomes LF, and a stand-in U+FFFD.
    pub(super) fn line_endings(original: &str) -> Self {
        Self::new(original, |line| line.trim_end_matches('\r'), |next, text| text.push(next))
    }

    /// Also drops the spaces at the ends of lines, and makes typographic characters plain.
    pub(super) fn loosely(original: &str) -> Self {
        Self::new(original, str::trim_end, plain)
    }

    /// Also drops all other white space within a line.
    pub(super) fn without_spaces(original: &str) -> Self {
        Self::new(original, str::trim_end, |next, text| {
            if !next.is_whitespace() {
                plain(next, text);
            }
        })
    }

    fn new(original: &str, trim: fn(&str) -> &str, fold: impl Fn(char, &mut String)) -> Self {
        let (mut folded, mut start) = (Self::default(), 0);
        for line in original.split_inclusive('\n') {
            let kept = line.strip_suffix('\n').map_or(line, trim);
            for (at, next) in kept.char_indices() {
                folded.add(original, start + at..start + at + next.len_utf8(), |text| {
                    fold(if is_stand_in(next) { UNKNOWN } else { next }, text)
                });
            }
            if kept.len() < line.len() {
                folded
                    .add(original, start + kept.len()..start + line.len(), |text| text.push('\n'));
            }
            start += line.len();
        }
        folded
    }

    fn add(&mut self, original: &str, piece: Range<usize>, write: impl FnOnce(&mut String)) {
        let start = self.text.len();
        write(&mut self.text);
        if self.text[start..] != original[piece.clone()] {
            match self.changes.last_mut() {
                // A run of dropped spaces is one change.
                Some((here, there))
                    if here.start == self.text.len() && there.end == piece.start =>
                {
                    there.end = piece.end;
                }
                _ => self.changes.push((start..self.text.len(), piece)),
            }
        }
    }

    /// Every span of the original that matches, and none that overlaps an earlier one.
    pub(super) fn find_all(&self, needle: &str) -> Vec<Range<usize>> {
        let span = |(start, _)| Some(self.origin(start)?..self.origin(start + needle.len())?);
        self.text.match_indices(needle).filter_map(span).collect()
    }

    /// The spans of the original that match, overlapping ones included.
    pub(super) fn find(&self, needle: &str) -> Vec<Range<usize>> {
        let (mut spans, mut from) = (Vec::new(), 0);
        while spans.len() < Self::MAX_FOUND
            && let Some(at) = self.text.get(from..).and_then(|rest| rest.find(needle))
        {
            let start = from + at;
            spans.extend(
                self.origin(start)
                    .zip(self.origin(start + needle.len()))
                    .map(|(start, end)| start..end),
            );
            from = self.text.ceil_char_boundary(start + 1).max(start + 1);
        }
        spans
    }

    /// There is none inside a piece, such as between the letters of a ligature.
    fn origin(&self, offset: usize) -> Option<usize> {
        match self.changes[..self.changes.partition_point(|(here, _)| here.start < offset)].last() {
            Some((here, there)) => Some(there.end + offset.checked_sub(here.end)?),
            None => Some(offset),
        }
    }
}

/// Adds a character, with no difference that is easily missed.
pub(super) fn plain(next: char, text: &mut String) {
    unicode_normalization::char::decompose_compatible(next, |part| {
        text.push(match part {
            '\u{2018}'..='\u{201b}' => '\'',
            '\u{201c}'..='\u{201f}' => '"',
            '\u{2010}'..='\u{2015}' | '\u{2212}' => '-',
            other => other,
        });
    });
}

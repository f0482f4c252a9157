//! Searches one file in bounded memory, and can pause after any line.
//!
//! The buffer holds whole lines where it can. A line that is longer than the window, or a file in a
//! multiline search, is seen through windows that overlap:
//!
//! ```text
//! 0    at                 settled         filled
//! ├────┼──────────────────┼───────────────┤
//!  done  matches start here  and may end here
//! ```

use std::collections::VecDeque;
use std::ops::Range;

use eip_spec::types::{Line, LineRole, SkipReason};
use memchr::{memchr, memchr_iter, memrchr, memrchr_iter};

use super::content::{Content, Stop};
use super::query::Query;
use crate::base::Outcome;

const FIRST_BUFFER_BYTES: usize = 64 << 10;
const WINDOW_BYTES: usize = 4 << 20;
/// One character, which is all that `^` and `\b` look back at.
const LOOK_BEHIND_BYTES: usize = 4;

/// Fails once the call is to stop.
pub(super) type Check<'a> = &'a dyn Fn() -> Outcome<()>;

/// What is told of the lines. The default is their numbers alone.
#[derive(Clone, Copy, Default)]
pub(super) struct Style {
    pub(super) context_lines: usize,
    pub(super) max_chars: usize,
    pub(super) max_bytes: usize,
    /// Whether a long line is shown around its match, and not from its start.
    pub(super) follows_match: bool,
    /// Whether to look for more than one match in a line.
    pub(super) counts_all: bool,
}

pub(super) struct Row {
    pub(super) line: Line,
    pub(super) matches: u64,
    pub(super) has_newline: bool,
}

pub(super) struct Scanner {
    content: Content,
    style: Style,
    window: usize,
    buffer: Vec<u8>,
    at: usize,
    settled: usize,
    filled: usize,
    is_at_end: bool,
    has_slid: bool,
    /// The number of the line at `at`.
    number: u64,
    /// That line, if it started in an earlier window.
    unfinished: Option<Row>,
    /// No match starts before this.
    resume: usize,
    /// Where the latest match of a multiline search ends.
    covered: usize,
    /// The next match of a multiline search, and else a place in the next line that may match.
    ahead: Option<Range<usize>>,
    /// The latest lines, which become context if a match follows.
    recent: VecDeque<Row>,
    /// How many more lines are context of the latest match.
    trailing: usize,
    ready: VecDeque<Row>,
}

impl Scanner {
    /// `buffer` is empty, or comes from [`Self::into_buffer`].
    pub(super) fn new(content: Content, style: Style, buffer: Vec<u8>) -> Self {
        Self {
            content,
            style,
            window: WINDOW_BYTES,
            buffer,
            at: 0,
            settled: 0,
            filled: 0,
            is_at_end: false,
            has_slid: false,
            number: 1,
            unfinished: None,
            resume: 0,
            covered: 0,
            ahead: None,
            recent: VecDeque::new(),
            trailing: 0,
            ready: VecDeque::new(),
        }
    }

    pub(super) fn into_buffer(mut self) -> Vec<u8> {
        self.buffer.truncate(FIRST_BUFFER_BYTES);
        self.buffer
    }

    /// The next line that matches or is context. `query` must be the same each time.
    pub(super) fn next(&mut self, query: &Query, check: Check) -> Result<Option<Row>, Stop> {
        loop {
            match self.ready.pop_front() {
                Some(row) => return Ok(Some(row)),
                None if self.at < self.settled => self.advance(query),
                None if self.is_at_end => return Ok(None),
                None => self.refill(query, check)?,
            }
        }
    }

    /// Reads the rest without searching it, to learn whether it is text.
    pub(super) fn drain(&mut self, check: Check) -> Result<(), Stop> {
        while !self.is_at_end {
            self.filled = 0;
            self.fill(check)?;
        }
        Ok(())
    }

    /// Why a match may have been missed so far.
    pub(super) fn doubt(&self, query: &Query) -> Option<SkipReason> {
        if self.has_slid && query.longest > self.overlap() {
            return Some(SkipReason::SearchedInParts);
        }
        self.content.has_other_encoding.then_some(SkipReason::OtherEncoding)
    }

    fn overlap(&self) -> usize {
        self.window / 4
    }

    fn fill(&mut self, check: Check) -> Result<(), Stop> {
        while !self.is_at_end && self.buffer.len() - self.filled >= 2 {
            check().map_err(Stop::Fail)?;
            let len = self.content.read(&mut self.buffer[self.filled..])?;
            self.filled += len;
            self.is_at_end = len == 0;
        }
        Ok(())
    }

    fn refill(&mut self, query: &Query, check: Check) -> Result<(), Stop> {
        let done = self.at.saturating_sub(LOOK_BEHIND_BYTES);
        self.buffer.copy_within(done..self.filled, 0);
        for offset in [&mut self.at, &mut self.filled, &mut self.resume, &mut self.covered] {
            *offset = offset.saturating_sub(done);
        }
        self.ahead = None;
        self.settled = loop {
            self.fill(check)?;
            let after_lines =
                |end| memrchr(b'\n', &self.buffer[self.at..end]).map(|at| self.at + at + 1);
            if self.is_at_end {
                break self.filled;
            } else if !query.is_multiline
                && let Some(end) = after_lines(self.filled)
            {
                break end;
            } else if self.buffer.len() == self.window {
                let end = self.filled - self.overlap();
                let end = after_lines(end).unwrap_or(end);
                self.has_slid = true;
                break end;
            }
            let len = (self.buffer.len() * 2).max(FIRST_BUFFER_BYTES).min(self.window);
            let mut larger = vec![0; len];
            larger[..self.filled].copy_from_slice(&self.buffer[..self.filled]);
            self.buffer = larger;
        };
        Ok(())
    }

    fn advance(&mut self, query: &Query) {
        if self.trailing == 0 && self.covered <= self.at && self.unfinished.is_none() {
            self.skip_ahead(query);
        }
        if self.at < self.settled {
            self.take_line(query);
        }
    }

    /// Passes over the lines that can be neither a match nor its context.
    fn skip_ahead(&mut self, query: &Query) {
        let candidate = self.look_ahead(query).start;
        if self.is_at_end && candidate == usize::MAX {
            // No line is left that would need a number.
            self.at = self.settled;
            return;
        }
        let before = &self.buffer[self.at..candidate.min(self.settled)];
        if let Some(newline) = memrchr_iter(b'\n', before).nth(self.style.context_lines) {
            self.number += memchr_iter(b'\n', &before[..=newline]).count() as u64;
            self.at += newline + 1;
            self.recent.clear();
        }
    }

    fn look_ahead(&mut self, query: &Query) -> Range<usize> {
        let from = self.at.max(self.resume);
        let ahead = self.ahead.take().filter(|ahead| ahead.start >= from).or_else(|| {
            if query.is_multiline {
                return query.find(&self.buffer[..self.filled], from);
            }
            let offset = self.at + query.candidate(&self.buffer[self.at..self.settled])?;
            Some(offset..offset)
        });
        self.ahead.insert(ahead.unwrap_or(usize::MAX..usize::MAX)).clone()
    }

    /// Takes the line at `at`, or as much of it as is settled.
    fn take_line(&mut self, query: &Query) {
        let start = self.at;
        let newline = memchr(b'\n', &self.buffer[start..self.filled]).map(|at| start + at);
        let text_end = newline.unwrap_or(self.filled);
        let is_whole = text_end < self.settled || self.is_at_end;
        let continues_match = self.covered > start;
        let last_start = if is_whole { text_end } else { self.settled - 1 };
        let (first, matches) = self.find_in_line(query, last_start, text_end);

        let earlier = self.unfinished.take();
        let is_first_part = earlier.is_none();
        let shown = first.filter(|_| self.style.follows_match);
        let mut row = match earlier {
            Some(row) if row.matches > 0 || shown.is_none() => row,
            _ => {
                let text = &self.buffer[start..text_end];
                let shown = shown.map_or(0..0, |found| found.start - start..found.end - start);
                let part = excerpt(text, shown, self.style);
                let line = Line::new(
                    self.number,
                    if continues_match { LineRole::Continuation } else { LineRole::Context },
                    String::from_utf8_lossy(&text[part.clone()]).into(),
                    part.start > 0 || !is_first_part,
                    part.end < text.len() || newline.is_none() && !self.is_at_end,
                );
                Row { line, matches: 0, has_newline: false }
            }
        };
        row.matches += matches;
        if row.matches > 0 && row.line.role == LineRole::Context {
            row.line.role = LineRole::Match;
        }
        if is_whole {
            self.at = newline.map_or(text_end, |newline| newline + 1);
            self.number += 1;
            self.deliver(Row { has_newline: newline.is_some(), ..row });
        } else {
            self.at = self.settled;
            self.unfinished = Some(row);
        }
    }

    /// The first match that starts from `at` to `last_start`, and how many do.
    fn find_in_line(
        &mut self,
        query: &Query,
        last_start: usize,
        text_end: usize,
    ) -> (Option<Range<usize>>, u64) {
        let text_start = if self.unfinished.is_some() { 0 } else { self.at };
        let mut first = None;
        let mut count = 0;
        let mut previous_end = None;
        loop {
            let found = if query.is_multiline {
                Some(self.look_ahead(query))
            } else {
                let text = &self.buffer[text_start..text_end];
                let found = query.find(text, self.at.max(self.resume) - text_start);
                found.map(|found| text_start + found.start..text_start + found.end)
            };
            // The edge of a window is not the end of a line, though `$` takes it for one.
            let is_real = |found: &Range<usize>| {
                found.end < self.filled || self.is_at_end || !query.looks_ahead
            };
            let Some(found) = found.filter(|found| found.start <= last_start && is_real(found))
            else {
                return (first, count);
            };
            self.resume = found.end + usize::from(found.is_empty());
            count += u64::from(previous_end.replace(found.end) != Some(found.end));
            first.get_or_insert(found.clone());
            if query.is_multiline {
                self.covered = found.end;
            } else if !self.style.counts_all {
                return (first, count);
            }
        }
    }

    fn deliver(&mut self, row: Row) {
        if row.line.role != LineRole::Context {
            self.ready.append(&mut self.recent);
            self.ready.push_back(row);
            self.trailing = self.style.context_lines;
        } else if self.trailing > 0 {
            self.ready.push_back(row);
            self.trailing -= 1;
        } else {
            self.recent.push_back(row);
            if self.recent.len() > self.style.context_lines {
                self.recent.pop_front();
            }
        }
    }
}

/// The part of a line to show: its start if `found` is well within that, and else from a little before.
fn excerpt(line: &[u8], found: Range<usize>, style: Style) -> Range<usize> {
    let starts_char = |&at: &usize| line[at] & 0xc0 != 0x80;
    let from = |start: usize| {
        let end = line.len().min(start + style.max_bytes);
        match end - start <= style.max_chars {
            true => start..end,
            false => start..(start..end).filter(starts_char).nth(style.max_chars).unwrap_or(end),
        }
    };
    let head = from(0);
    if head.end == line.len() || found.end <= head.end / 4 * 3 {
        return head;
    }
    let before = found.start.saturating_sub(style.max_bytes / 4)..found.start;
    from(before.rev().filter(starts_char).take(style.max_chars / 4).last().unwrap_or(found.start))
}

#[cfg(test)]
mod tests {
    use eip_spec::types::XFileGrep;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::super::content::Reading;
    use super::*;

    fn query(pattern: &str, multiline: bool) -> Query {
        let mut params = XFileGrep::new("/".parse().unwrap(), pattern.into());
        params.multiline = multiline;
        Query::of_grep(&params).unwrap()
    }

    /// Scans through a window of 32 bytes, and shows 12 characters of a line.
    fn scan(text: &str, query: &Query, context_lines: usize) -> (Vec<Row>, Option<SkipReason>) {
        let content = Content::new(std::io::Cursor::new(text.to_owned()), Reading::Lenient, query);
        let style = Style {
            context_lines,
            max_chars: 12,
            max_bytes: 48,
            follows_match: true,
            counts_all: true,
        };
        let mut scanner = Scanner { window: 32, ..Scanner::new(content, style, Vec::new()) };
        let rows = std::iter::from_fn(|| scanner.next(query, &|| Ok(())).unwrap()).collect();
        assert!(scanner.buffer.capacity() <= 32);
        (rows, scanner.doubt(query))
    }

    /// The role and the matches of each line, from the whole text at once.
    fn plainly(text: &str, query: &Query) -> Vec<(LineRole, u64)> {
        let all = |text: &str| {
            let after = |found: &Range<usize>| found.end + usize::from(found.is_empty());
            let next = |found: &Range<usize>| query.find(text.as_bytes(), after(found));
            std::iter::successors(query.find(text.as_bytes(), 0), next).collect::<Vec<_>>()
        };
        let mut start = 0;
        let judge = |line: &str| {
            let span = start..=start + line.len();
            let found = if query.is_multiline { all(text) } else { all(line) };
            let is_here =
                |found: &&Range<usize>| !query.is_multiline || span.contains(&found.start);
            let count = found.iter().filter(is_here).count() as u64;
            let is_covered = found.iter().any(|found| found.start < start && start < found.end);
            start += line.len() + 1;
            match count {
                _ if query.is_multiline && is_covered => (LineRole::Continuation, count),
                0 => (LineRole::Context, 0),
                _ => (LineRole::Match, count),
            }
        };
        text.lines().map(judge).collect()
    }

    proptest! {
        #[test]
        fn windows_find_what_the_whole_text_has(
            text in "([abé x]{0,5}\n|\n|[abx ]{20,70}\n){0,12}[ab]{0,2}",
            pattern in select(&["ab", "^a", "b$", "^$", "$", r"\ba\b", "é", r"\Aa", r"a\s", "b.a", "a..b"][..]),
            multiline: bool,
            context in 0..3usize,
        ) {
            let query = query(pattern, multiline);
            let lines = plainly(&text, &query);
            let is_shown = |at: &usize| {
                let near = at.saturating_sub(context)..lines.len().min(at + context + 1);
                lines[near].iter().any(|(role, _)| *role != LineRole::Context)
            };
            let expected: Vec<_> =
                (0..lines.len()).filter(is_shown).map(|at| (at as u64 + 1, lines[at])).collect();
            let (rows, _) = scan(&text, &query, context);
            let found: Vec<_> =
                rows.iter().map(|row| (row.line.number, (row.line.role, row.matches))).collect();
            prop_assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_long_line_is_shown_around_its_match() {
        let text = format!("{}find{}\nfind\n", "é".repeat(30), "y".repeat(50));
        let (rows, doubt) = scan(&text, &query("fi", false), 0);
        let shown = |Row { line, .. }: &Row| (line.cut_before, line.text.clone(), line.cut_after);
        assert_eq!(shown(&rows[0]), (true, "éééfindyyyyy".into(), true));
        assert_eq!(shown(&rows[1]), (false, "find".into(), false));
        assert_eq!(doubt, None);
    }

    #[test]
    fn a_match_that_could_outgrow_the_overlap_leaves_a_doubt() {
        let (rows, doubt) = scan(&format!("a{}b\n", "x".repeat(100)), &query("^a.*x$", false), 0);
        assert_eq!((rows.len(), doubt), (0, Some(SkipReason::SearchedInParts)));
    }
}

//! `file.read_text`.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use eip_spec::types::{FileReadText, FileReadTextResult};

use super::Operand;
use super::text::{self, Validator};
use crate::base::page::Budget;
use crate::base::{Outcome, size};
use crate::methods::Op;

/// A line number in `truncated_lines`, at its longest.
const NUMBER_BYTES: u64 = 21;

pub(crate) fn read_text(op: &Op, params: FileReadText) -> Outcome<FileReadTextResult> {
    let file = Operand::target(op.fence(), "path", params.path)?;
    let failed = |cause| file.failed(cause);
    let (source, metadata) = file.open()?;
    let mut page =
        FileReadTextResult::new(file.info(&metadata), String::new(), params.line_offset, 0, false);
    let mut budget = Budget::new(op.limits()).beside(&page.info);
    let mut lines = Lines { source: BufReader::with_capacity(text::BUFFER_BYTES, source), op };
    lines.skip(params.line_offset).map_err(failed)?;

    let max_chars = size(params.max_line_length);
    let mut start = Vec::new();
    while page.lines_read < params.line_limit && lines.has_more().map_err(failed)? {
        // A few bytes more than can be shown tell a long line from one that just fits.
        let enough = max_chars.saturating_mul(4).min(budget.remaining()).saturating_add(4);
        let line = lines.next(&mut start, enough).map_err(failed)?;
        let (shown, is_cut) = text::cut(&start, max_chars);
        let before = page.text.len();
        page.text.push_str(shown);
        page.text.extend(line.has_newline.then_some('\n'));
        if !budget.admit_text(&page.text[before..], if is_cut { NUMBER_BYTES } else { 0 })? {
            page.text.truncate(before);
            return Ok(FileReadTextResult { has_more: true, ..page });
        }
        line.verdict.map_err(failed)?;
        page.lines_read += 1;
        page.truncated_lines.extend(is_cut.then(|| params.line_offset + page.lines_read));
    }
    Ok(FileReadTextResult { has_more: lines.has_more().map_err(failed)?, ..page })
}

/// Holds one buffer, however long a line is. Bytes after the last line taken are not checked.
struct Lines<'a> {
    source: BufReader<File>,
    op: &'a Op,
}

struct Line {
    has_newline: bool,
    /// Whether all of it is text. That matters only if it turns out to fit the page.
    verdict: io::Result<()>,
}

impl Lines<'_> {
    fn fill(&mut self) -> io::Result<&[u8]> {
        if self.source.buffer().is_empty() {
            self.op.check().map_err(io::Error::other)?;
        }
        self.source.fill_buf()
    }

    fn has_more(&mut self) -> io::Result<bool> {
        Ok(!self.fill()?.is_empty())
    }

    fn skip(&mut self, mut lines: u64) -> io::Result<()> {
        let mut validator = Validator::default();
        while lines > 0 && self.has_more()? {
            let (ended, len) = text::take_lines(self.source.buffer(), lines);
            validator.feed(&self.source.buffer()[..len])?;
            self.source.consume(len);
            lines -= ended;
        }
        validator.finish()
    }

    /// Reads a whole line, and puts its first `enough` bytes in `start`, without the LF.
    fn next(&mut self, start: &mut Vec<u8>, enough: usize) -> io::Result<Line> {
        start.clear();
        let mut validator = Validator::default();
        let mut line = Line { has_newline: false, verdict: Ok(()) };
        while !line.has_newline && line.verdict.is_ok() && self.has_more()? {
            let buffer = self.source.buffer();
            let end = memchr::memchr(b'\n', buffer);
            let piece = &buffer[..end.unwrap_or(buffer.len())];
            line = Line { has_newline: end.is_some(), verdict: validator.feed(piece) };
            start.extend_from_slice(&piece[..piece.len().min(enough - start.len())]);
            self.source.consume(piece.len() + usize::from(line.has_newline));
        }
        Ok(Line { verdict: line.verdict.and_then(|()| validator.finish()), ..line })
    }
}

//! `file.search` and `x.file.search`.

use std::collections::VecDeque;

use eip_spec::types::{
    FilePath, FileSearch, FileSearchResult, LineRole, SearchMatch, XFileSearch, XFileSearchResult,
};
use eip_walk::Options;
use globset::GlobSet;

use super::candidates::{Candidates, Choice, Counted, Goal};
use super::content::{Reading, Stop};
use super::cursors::Position;
use super::pages::{Found, Request, Source, page_from_cursor, standard_page};
use super::query::Query;
use super::scanner::{Check, Row, Scanner, Style};
use crate::base::page::Budget;
use crate::base::{Outcome, size};
use crate::methods::Op;
use crate::methods::files::glob::Glob;
use crate::methods::files::walk;

pub(crate) fn search(op: &Op, params: FileSearch) -> Outcome<FileSearchResult> {
    let mut source = Search::open(op, &params, None)?;
    let (matches, has_more) = standard_page(op, &mut source, params.max_results)?;
    let omitted = source.candidates.names_not_utf8();
    Ok(FileSearchResult { matches, ..FileSearchResult::new(params.offset, has_more, omitted) })
}

pub(crate) fn search_from_cursor(op: &Op, mut params: XFileSearch) -> Outcome<XFileSearchResult> {
    let cursor = params.cursor.take();
    let max_results = std::mem::take(&mut params.search.max_results);
    let digest = eip_spec::request_digest(&params);
    let request = Request { digest, cursor: cursor.as_deref(), max_results };
    let page = page_from_cursor(op, request, |after| Search::open(op, &params.search, after))?;
    Ok(XFileSearchResult::new(page.items, page.skipped, page.next_cursor))
}

struct Search {
    candidates: Candidates,
    style: Style,
    per_file: u64,
    to_skip: u64,
    current: Option<Matches>,
}

type Next = Option<(Position, Found<SearchMatch>)>;

impl Search {
    fn open(op: &Op, params: &FileSearch, after: Option<&Position>) -> Outcome<Self> {
        let FileSearch { include_hidden, max_file_bytes, .. } = *params;
        let candidates = || {
            let query = Query::of_search(params)?;
            let ignore = walk::ignore_files(params.respect_git_ignore);
            let choice = Choice {
                options: Options { recursive: true, include_hidden, ignore },
                pattern: Glob::new("include_pattern", &params.include_pattern)?,
                included: GlobSet::empty(),
                excluded: GlobSet::empty(),
            };
            let reading = Reading::Strict { max_file_bytes };
            Candidates::open(op, params.root.clone(), (query, reading), choice, after)
        };
        // Too many files is an error even when the page fills before the excess is reached.
        if let Some(most) = params.max_files.filter(|_| after.is_none()) {
            candidates()?.limit_files(op, most, max_file_bytes)?;
        }
        let max_chars = size(params.max_line_length);
        // A line that is cut by this does not fit in a reply.
        let too_many_bytes = Budget::of_a_reply(op.limits()).remaining() + 1;
        Ok(Self {
            candidates: candidates()?,
            style: Style {
                context_lines: params.context_lines as usize,
                max_chars,
                max_bytes: max_chars.saturating_mul(4).min(too_many_bytes),
                ..Style::default()
            },
            per_file: params.max_matches_per_file.map_or(u64::MAX, u64::from),
            to_skip: if after.is_some() { 0 } else { params.offset },
            current: None,
        })
    }

    fn next_file(&mut self, op: &Op, wanted: u64) -> Outcome<Next> {
        let wanted = self.to_skip.saturating_add(wanted);
        let counted = self.candidates.next(op, Goal::Lines { wanted, per_file: self.per_file })?;
        let Some(Counted { position, matches, skipped }) = counted else { return Ok(None) };
        if matches <= self.to_skip {
            self.to_skip -= matches;
            return Ok(Some((position, skipped.map_or(Found::Nothing, Found::Skipped))));
        }
        let files = &self.candidates.files;
        let scanner = match files.scan(op, &position, self.style) {
            Ok(Some(scanner)) => scanner,
            Ok(None) => return Ok(Some((position, Found::Nothing))),
            Err(stop) => return stop.found_at(position).map(Some),
        };
        let path = match &*position.name() {
            "" => files.root.spelled().clone(),
            relative => files.root.child(relative)?,
        };
        let rows = VecDeque::new();
        self.next_match(op, Matches { position, path, scanner, rows, seen: 0, left: self.per_file })
    }

    fn next_match(&mut self, op: &Op, mut file: Matches) -> Outcome<Next> {
        let query = &self.candidates.files.query;
        loop {
            match file.advance(query, self.style.context_lines, &|| op.check()) {
                Ok(true) if self.to_skip > 0 => self.to_skip -= 1,
                Ok(true) => break,
                Ok(false) => {
                    let doubt = file.scanner.doubt(query).map_or(Found::Nothing, Found::Skipped);
                    return Ok(Some((file.position, doubt)));
                }
                Err(stop) => return stop.found_at(file.position).map(Some),
            }
        }
        let room = Budget::of_a_reply(op.limits()).remaining();
        let found = file.render(self.style.context_lines as u64, room);
        let position = file.position.at_line(found.line_number);
        self.current = Some(file);
        Ok(Some((position, Found::Item(found))))
    }
}

impl Source for Search {
    type Item = SearchMatch;

    fn next(&mut self, op: &Op, wanted: u64) -> Outcome<Next> {
        loop {
            let next = match self.current.take() {
                Some(file) => self.next_match(op, file)?,
                None => self.next_file(op, wanted)?,
            };
            // A cursor does not say how much of an offset is left, so no page may end within one.
            if self.to_skip == 0 || next.is_none() {
                return Ok(next);
            }
        }
    }
}

/// The matches of one file. It gives each its own context, where the scanner gives each line once.
struct Matches {
    position: Position,
    path: FilePath,
    scanner: Scanner,
    /// The current match, and the lines around it.
    rows: VecDeque<Row>,
    /// How many of those come up to and including the match.
    seen: usize,
    /// How many more matches count.
    left: u64,
}

impl Matches {
    /// Moves to the next match, if there is one.
    fn advance(&mut self, query: &Query, around: usize, check: Check) -> Result<bool, Stop> {
        while self.left > 0 {
            if self.seen > around {
                self.rows.pop_front();
                self.seen -= 1;
            }
            while self.rows.len() <= self.seen + around
                && let Some(row) = self.scanner.next(query, check)?
            {
                self.rows.push_back(row);
            }
            let Some(row) = self.rows.get(self.seen) else { break };
            self.seen += 1;
            if row.line.role == LineRole::Match {
                self.left -= 1;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The context stops growing once it is over `room`, because no reply could take it.
    fn render(&self, around: u64, room: usize) -> SearchMatch {
        let line = &self.rows[self.seen - 1].line;
        let mut context = String::new();
        for row in self.rows.iter().filter(|row| row.line.number.abs_diff(line.number) <= around) {
            if context.len() <= room {
                context.extend([row.line.text.as_str(), if row.has_newline { "\n" } else { "" }]);
            }
        }
        SearchMatch {
            context,
            context_start_line: line.number.saturating_sub(around).max(1),
            ..SearchMatch::new(self.path.clone(), line.number, line.text.clone(), line.cut_after)
        }
    }
}

//! `x.file.grep`.

use eip_spec::types::{GrepOutput, LineRole, MatchedFile, SkipReason, XFileGrep, XFileGrepResult};
use eip_walk::{Ignore, Options};

use super::candidates::{Candidates, Choice, Counted, Goal};
use super::content::Reading;
use super::cursors::Position;
use super::pages::{Found, Request, Source, page_from_cursor};
use super::query::Query;
use super::scanner::{Scanner, Style};
use crate::base::page::Budget;
use crate::base::{Outcome, size};
use crate::methods::Op;
use crate::methods::files::filter::filter;
use crate::methods::files::glob::Glob;

/// How many characters a match and the context before it may have between them.
const MAX_HELD_CHARS: usize = 1 << 20;

pub(crate) fn grep(op: &Op, mut params: XFileGrep) -> Outcome<XFileGrepResult> {
    let cursor = params.cursor.take();
    let max_results = std::mem::take(&mut params.max_results);
    let digest = eip_spec::request_digest(&params);
    let request = Request { digest, cursor: cursor.as_deref(), max_results };
    let mut page = page_from_cursor(op, request, |after| Grep::open(op, &params, after))?;
    page.items.dedup_by(|next, file| {
        let is_same = next.relative_path == file.relative_path;
        if is_same {
            file.lines.append(&mut next.lines);
        }
        is_same
    });
    Ok(XFileGrepResult::new(page.items, page.skipped, page.next_cursor))
}

/// Gives one item for each line, or for each file.
struct Grep {
    candidates: Candidates,
    output: GrepOutput,
    style: Style,
    /// The file whose lines are being given.
    current: Option<(Position, Scanner)>,
    /// What remains to be said of the file that was given last.
    doubt: Option<(Position, SkipReason)>,
}

type Next = Option<(Position, Found<MatchedFile>)>;

impl Grep {
    fn open(op: &Op, params: &XFileGrep, after: Option<&Position>) -> Outcome<Self> {
        let query = Query::of_grep(params)?;
        let ignore = if params.respect_git_ignore { Ignore::GitBelowRoot } else { Ignore::Nothing };
        let choice = Choice {
            options: Options { recursive: true, include_hidden: params.include_hidden, ignore },
            pattern: Glob::new("include_pattern", &params.include_pattern)?,
            included: filter("include", &params.include)?,
            excluded: filter("exclude", &params.exclude)?,
        };
        let context_lines = params.context_lines as usize;
        // Whatever its bytes become in JSON, a line then fits in a reply.
        let max_chars = size(params.max_line_length)
            .min(Budget::of_a_reply(op.limits()).remaining() / 16)
            .min(MAX_HELD_CHARS / (context_lines + 1));
        let root = params.root.clone();
        Ok(Self {
            candidates: Candidates::open(op, root, (query, Reading::Lenient), choice, after)?,
            output: params.output,
            style: Style {
                context_lines,
                max_chars,
                max_bytes: max_chars * 4,
                follows_match: true,
                counts_all: false,
            },
            current: None,
            doubt: None,
        })
    }

    fn next_file(&mut self, op: &Op, wanted: u64) -> Outcome<Next> {
        let goal = match self.output {
            GrepOutput::Files => Goal::Files { wanted },
            GrepOutput::Counts => Goal::Counts { wanted },
            _ => Goal::Lines { wanted, per_file: u64::MAX },
        };
        let Some(Counted { position, matches, skipped }) = self.candidates.next(op, goal)? else {
            return Ok(None);
        };
        if matches == 0 {
            return Ok(Some((position, skipped.map_or(Found::Nothing, Found::Skipped))));
        }
        if self.output != GrepOutput::Lines {
            let count = (self.output == GrepOutput::Counts).then_some(matches);
            let file = MatchedFile::new(position.name(), count, Vec::new());
            self.doubt = skipped.map(|reason| (position.clone(), reason));
            return Ok(Some((position.at_line(0), Found::Item(file))));
        }
        match self.candidates.files.scan(op, &position, self.style) {
            Ok(Some(scanner)) => self.next_line(op, position, scanner),
            Ok(None) => Ok(Some((position, Found::Nothing))),
            Err(stop) => stop.found_at(position).map(Some),
        }
    }

    fn next_line(&mut self, op: &Op, file: Position, mut scanner: Scanner) -> Outcome<Next> {
        let query = &self.candidates.files.query;
        match scanner.next(query, &|| op.check()) {
            Ok(Some(row)) => {
                let position = file.at_line(row.line.number);
                let item = MatchedFile::new(file.name(), None, vec![row.line]);
                self.current = Some((file, scanner));
                Ok(Some((position, Found::Item(item))))
            }
            Ok(None) => {
                Ok(Some((file, scanner.doubt(query).map_or(Found::Nothing, Found::Skipped))))
            }
            Err(stop) => stop.found_at(file).map(Some),
        }
    }
}

impl Source for Grep {
    type Item = MatchedFile;

    fn next(&mut self, op: &Op, wanted: u64) -> Outcome<Next> {
        if let Some((position, reason)) = self.doubt.take() {
            return Ok(Some((position, Found::Skipped(reason))));
        }
        match self.current.take() {
            Some((file, scanner)) => self.next_line(op, file, scanner),
            None => self.next_file(op, wanted),
        }
    }

    fn counts(file: &MatchedFile) -> bool {
        file.lines.iter().all(|line| line.role == LineRole::Match)
    }
}

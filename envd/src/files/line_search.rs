//! Searching one file.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};

use eip_spec::types::{FilePath, FileSearch, SearchMatch, SearchMode};
use eip_spec::{Error, ErrorType};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};

use super::text::{self, TextReader};
use crate::session::Op;
use crate::{Outcome, size, sys};

const MAX_QUERY_BYTES: usize = 16 << 10;

pub(super) struct LineSearch<'a> {
    op: &'a Op,
    params: &'a FileSearch,
    matcher: RegexMatcher,
}

impl<'a> LineSearch<'a> {
    pub(super) fn new(op: &'a Op, params: &'a FileSearch) -> Outcome<Self> {
        Ok(Self { op, params, matcher: compile(params)? })
    }

    /// A function that tells how many lines of a file match, up to `most`. A file that is not text, or
    /// cannot be read, has none. Each thread makes its own, for the buffers that it keeps.
    pub(super) fn counter(&self, most: u64) -> impl FnMut(&FilePath) -> Outcome<u64> {
        let (mut searcher, matcher) = (searcher().line_number(false).build(), self.matcher.clone());
        move |path| {
            let mut count = Count { found: 0, most };
            let searched = self.open(path).and_then(|mut text| {
                searcher.search_reader(&matcher, &mut text, &mut count)?;
                // Bad bytes after the last match that is needed still disqualify the file.
                if count.found == most {
                    io::copy(&mut text, &mut io::sink())?;
                }
                Ok(count.found)
            });
            unless_skipped(searched, path)
        }
    }

    /// Hands `take` the matches in `range`, until it says that it has had enough.
    pub(super) fn render(
        &self,
        path: &FilePath,
        range: std::ops::Range<u64>,
        take: &mut dyn FnMut(SearchMatch) -> Outcome<bool>,
    ) -> Outcome<()> {
        let around = self.params.context_lines as usize;
        let mut sink = Render {
            path,
            around,
            max_chars: size(self.params.max_line_length)
                .min(size(self.op.limits().max_response_bytes)),
            range,
            seen: 0,
            recent: VecDeque::new(),
            unfinished: VecDeque::new(),
            take,
        };
        let mut searcher = searcher().before_context(around).after_context(around).build();
        let searched = self.open(path).and_then(|text| {
            searcher.search_reader(&self.matcher, text, &mut sink)?;
            sink.hand_over(u64::MAX).map(drop)
        });
        unless_skipped(searched, path)
    }

    fn open(&self, path: &FilePath) -> io::Result<TextReader<'a, io::Take<File>>> {
        let pinned = self.op.fence().target(path.as_str().as_ref())?;
        let file = sys::without_blocking().read(true).open(&*pinned)?;
        let (metadata, most) = (file.metadata()?, self.params.max_file_bytes);
        if !metadata.is_file() || metadata.len() > most {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(TextReader::new(self.op, file.take(most)))
    }
}

/// A fault of the file's own leaves it out. Any other would silently hide results.
fn unless_skipped<T: Default>(searched: io::Result<T>, path: &FilePath) -> Outcome<T> {
    searched.or_else(|cause| match cause.downcast::<Error>() {
        Ok(error)
            if matches!(
                error.kind(),
                eip_spec::ErrorType::Denied | eip_spec::ErrorType::NotFoundOrDenied
            ) =>
        {
            Ok(T::default())
        }
        Ok(error) => Err(error),
        Err(cause) if sys::is_out_of_descriptors(&cause) => {
            Err(super::operand::failure("root", path, cause))
        }
        Err(_) => Ok(T::default()),
    })
}

fn searcher() -> SearcherBuilder {
    let mut builder = SearcherBuilder::new();
    builder.bom_sniffing(false);
    builder
}

fn compile(params: &FileSearch) -> Outcome<RegexMatcher> {
    let refuse = |detail, cause: &str| {
        Error::new(ErrorType::InvalidParams, format!("query: {cause}"))
            .with_field("query")
            .with_detail(detail)
    };
    match params.query.len() {
        0 => return Err(refuse("empty_pattern", "must not be empty")),
        len if len > MAX_QUERY_BYTES => {
            return Err(refuse("pattern_too_large", "must be at most 16 KiB"));
        }
        _ => {}
    }
    let invalid = |cause: &dyn std::fmt::Display| {
        let cause = cause.to_string();
        refuse(
            "invalid_regex",
            cause.lines().last().unwrap_or_default().trim_start_matches("error: "),
        )
    };
    // The library wraps a pattern in a group, which would make `a)(b` valid.
    if params.mode == SearchMode::Regex {
        regex_syntax::parse(&params.query).map_err(|cause| invalid(&cause))?;
    }
    let mut builder = RegexMatcherBuilder::new();
    builder
        .fixed_strings(params.mode == SearchMode::Literal)
        .case_insensitive(!params.case_sensitive)
        .multi_line(true)
        .size_limit(10 << 20);
    // Knowing that no match spans lines lets whole buffers be searched at once. A query that names
    // LF cannot promise that, and goes line by line.
    (builder.line_terminator(Some(b'\n')).build(&params.query))
        .or_else(|_| builder.line_terminator(None).build(&params.query))
        .map_err(|cause| invalid(&cause))
}

struct Count {
    found: u64,
    most: u64,
}

impl Sink for Count {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, _: &SinkMatch) -> io::Result<bool> {
        self.found += 1;
        Ok(self.found < self.most)
    }
}

/// Gives each match its own context, where the searcher merges those that overlap.
struct Render<'a> {
    path: &'a FilePath,
    around: usize,
    max_chars: usize,
    /// Which matches are wanted, counting from 0.
    range: std::ops::Range<u64>,
    seen: u64,
    /// The last `around` lines, cut. The searcher sends all of those that precede a match.
    recent: VecDeque<String>,
    /// Matches that wait for the lines after them.
    unfinished: VecDeque<SearchMatch>,
    take: &'a mut dyn FnMut(SearchMatch) -> Outcome<bool>,
}

impl Render<'_> {
    /// Tells whether to go on.
    fn line(&mut self, bytes: &[u8], number: Option<u64>, is_match: bool) -> io::Result<bool> {
        let number = number.unwrap_or(1);
        let bare = bytes.strip_suffix(b"\n");
        let (preview, is_cut) = text::cut(bare.unwrap_or(bytes), self.max_chars);
        let line = [preview, bare.map_or("", |_| "\n")].concat();
        if is_match && self.range.contains(&self.seen) {
            self.unfinished.push_back(SearchMatch {
                context: self.recent.iter().map(String::as_str).collect(),
                context_start_line: number - self.recent.len() as u64,
                ..SearchMatch::new(self.path.clone(), number, preview.into(), is_cut)
            });
        }
        self.seen += u64::from(is_match);
        self.unfinished.iter_mut().for_each(|found| found.context.push_str(&line));
        self.recent.push_back(line);
        if self.recent.len() > self.around {
            self.recent.pop_front();
        }
        let wants_more = self.hand_over(number.saturating_sub(self.around as u64))?;
        Ok(wants_more && (self.seen < self.range.end || !self.unfinished.is_empty()))
    }

    fn hand_over(&mut self, up_to_line: u64) -> io::Result<bool> {
        while let Some(found) =
            self.unfinished.pop_front_if(|found| found.line_number <= up_to_line)
        {
            if !(self.take)(found).map_err(io::Error::other)? {
                self.unfinished.clear();
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Sink for Render<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch) -> io::Result<bool> {
        self.line(found.bytes(), found.line_number(), true)
    }

    fn context(&mut self, _: &Searcher, near: &SinkContext) -> io::Result<bool> {
        self.line(near.bytes(), near.line_number(), false)
    }
}

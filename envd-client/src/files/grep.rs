//! Searching as `grep` does, and as far as the standard methods can where the extension is missing.

use eip_spec::Method;
use eip_spec::types::{
    FileSearch, GrepOutput, Line, LineRole, MatchedFile, SearchMatch, SearchMode, XFileGrep,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use regex::{Regex, RegexBuilder};
use regex_syntax::hir::{Hir, HirKind};

use super::pages::{Items, Pager, Pages};
use crate::{Error, Result, Session};

/// The most that `file.search` gives.
const MAX_STANDARD_CONTEXT: u32 = 20;

impl Session {
    /// Searches files of any size and encoding. A file with many lines to show comes in several parts.
    ///
    /// A daemon without the extension `x.file.grep` searches only UTF-8 files, and takes no `include` or
    /// `exclude`. To count, to match across lines or for over 20 lines of context, each file of up to
    /// 64 MiB that may match is then downloaded.
    pub fn grep(&self, params: XFileGrep) -> Pages<MatchedFile> {
        Pages::new(self, Method::XFileGrep, |pager, is_offered| match is_offered {
            true => pager.by_cursor(
                params,
                |it| (&mut it.cursor, &mut it.max_results),
                |page| (page.files, page.skipped, page.next_cursor),
            ),
            false => by_standard_methods(pager, params)
                .unwrap_or_else(|error| stream::iter([Err(error)]).boxed()),
        })
    }
}

fn by_standard_methods(pager: Pager, grep: XFileGrep) -> Result<Items<MatchedFile>> {
    if !grep.include.is_empty() || !grep.exclude.is_empty() {
        let why = "to search by lists of globs, the daemon needs the extension x.file.grep";
        return Err(Error::Invalid(why.into()));
    }
    let pattern = match grep.mode {
        SearchMode::Literal => regex::escape(&grep.query),
        SearchMode::Regex => grep.query.clone(),
    };
    // With this flag, `$` matches before CRLF.
    let query = format!("(?R){pattern}");
    let search = FileSearch {
        case_sensitive: grep.case_sensitive,
        max_results: grep.max_results,
        include_hidden: grep.include_hidden,
        include_pattern: grep.include_pattern.clone(),
        respect_git_ignore: grep.respect_git_ignore,
        max_matches_per_file: Some(1),
        ..FileSearch::new(grep.root.clone(), query, SearchMode::Regex, grep.max_line_length)
    };
    let session = pager.session.clone();
    let root = grep.root.clone();
    let name = move |found: &SearchMatch| {
        let below = found.path.as_str().strip_prefix(root.as_str()).unwrap_or(found.path.as_str());
        below.trim_start_matches('/').to_owned()
    };
    if grep.multiline
        || grep.output == GrepOutput::Counts
        || grep.context_lines > MAX_STANDARD_CONTEXT
    {
        let regex = RegexBuilder::new(&pattern)
            .case_insensitive(!grep.case_sensitive)
            .multi_line(true)
            .dot_matches_new_line(grep.multiline)
            .build()
            .map_err(|cause| {
                Error::Invalid(format!("invalid regex: {:.1000}", cause.to_string()))
            })?;
        let query = if grep.multiline { needed_in_one_line(&pattern) } else { search.query };
        let files =
            pager.matches_by_offset(FileSearch { query, ..search }).try_filter_map(move |found| {
                let search =
                    Download { regex: regex.clone(), grep: grep.clone(), name: name(&found) };
                let session = session.clone();
                async move { Ok(search.search(&session.read(found.path.as_str()).await?)) }
            });
        return Ok(files.boxed());
    }
    let has_lines = grep.output == GrepOutput::Lines;
    let matches = pager.matches_by_offset(FileSearch {
        context_lines: grep.context_lines,
        max_matches_per_file: (!has_lines).then_some(1),
        max_file_bytes: session.descriptor().limits.max_file_bytes,
        ..search
    });
    // A line after one match may be the next match, so each is held until the next is known.
    let parts = stream::try_unfold((matches.peekable(), 0), move |(mut matches, shown)| {
        let name = name.clone();
        async move {
            let Some(found) = matches.try_next().await? else { return Ok(None) };
            let next = std::pin::Pin::new(&mut matches).peek().await;
            let next =
                next.and_then(|next| next.as_ref().ok()).filter(|next| next.path == found.path);
            let end = next.map_or(u64::MAX, |next| next.line_number);
            let mut lines = lines_of(&found);
            lines.retain(|line| has_lines && shown < line.number && line.number < end);
            let shown = next.and(lines.last()).map_or(0, |line| line.number);
            Ok(Some((MatchedFile::new(name(&found), None, lines), (matches, shown))))
        }
    });
    Ok(parts.boxed())
}

fn lines_of(found: &SearchMatch) -> Vec<Line> {
    let numbered = found.context.lines().zip(found.context_start_line..=u64::MAX);
    let line = |(text, number): (&str, u64)| match number == found.line_number {
        true => Line::new(number, LineRole::Match, text.into(), false, found.preview_truncated),
        false => Line::new(number, LineRole::Context, text.into(), false, false),
    };
    numbered.map(line).collect()
}

/// The search of one file here.
struct Download {
    regex: Regex,
    grep: XFileGrep,
    name: String,
}

impl Download {
    fn search(self, content: &[u8]) -> Option<MatchedFile> {
        let text = String::from_utf8_lossy(content).replace("\r\n", "\n");
        let text = text.trim_start_matches('\u{feff}');
        let mut spans = self.spans(text).peekable();
        spans.peek()?;
        let (count, lines) = match self.grep.output {
            GrepOutput::Counts => (Some(spans.count() as u64), Vec::new()),
            GrepOutput::Lines => (None, self.lines(text, spans)),
            _ => (None, Vec::new()),
        };
        Some(MatchedFile::new(self.name.clone(), count, lines))
    }

    /// The numbers of the first and the last line of each match.
    fn spans<'a>(&'a self, text: &'a str) -> Box<dyn Iterator<Item = (u64, u64)> + 'a> {
        if !self.grep.multiline {
            let in_line =
                |(line, number)| self.regex.find_iter(line).map(move |_| (number, number));
            return Box::new(text.lines().zip(1..).flat_map(in_line));
        }
        let mut counted = 0;
        let mut number = 1;
        let mut line_at = move |offset: usize| {
            number += text.as_bytes()[counted..offset].iter().filter(|&&it| it == b'\n').count();
            counted = offset;
            number as u64
        };
        let in_text = |found: &regex::Match| found.start() < text.len() || !text.ends_with('\n');
        Box::new(self.regex.find_iter(text).filter(in_text).map(move |found| {
            (line_at(found.start()), line_at(found.end() - usize::from(!found.is_empty())))
        }))
    }

    fn lines(&self, text: &str, spans: impl Iterator<Item = (u64, u64)>) -> Vec<Line> {
        let around = u64::from(self.grep.context_lines);
        let max_chars = crate::size(self.grep.max_line_length);
        let mut spans = spans.peekable();
        let mut covered = 0;
        let mut lines = Vec::new();
        for (text, number) in text.lines().zip(1..) {
            let mut role = (number <= covered).then_some(LineRole::Continuation);
            while let Some((_, last)) = spans.next_if(|&(first, _)| first == number) {
                role.get_or_insert(LineRole::Match);
                covered = last;
            }
            let is_after = covered > 0 && number <= covered + around;
            if is_after || spans.peek().is_some_and(|&(first, _)| first <= number + around) {
                let end = text.char_indices().nth(max_chars).map_or(text.len(), |(at, _)| at);
                let role = role.unwrap_or(LineRole::Context);
                lines.push(Line::new(number, role, text[..end].into(), false, end < text.len()));
            }
        }
        lines
    }
}

/// An expression that some line of every matching file matches.
fn needed_in_one_line(pattern: &str) -> String {
    fn longest(hir: &Hir) -> &[u8] {
        let longest = match hir.kind() {
            HirKind::Literal(text) => {
                text.0.split(|&byte| byte == b'\n').max_by_key(|line| line.len())
            }
            HirKind::Capture(group) => Some(longest(&group.sub)),
            HirKind::Repetition(repeated) if repeated.min > 0 => Some(longest(&repeated.sub)),
            HirKind::Concat(parts) => parts.iter().map(longest).max_by_key(|text| text.len()),
            _ => None,
        };
        longest.unwrap_or_default()
    }
    let hir = regex_syntax::parse(pattern).unwrap_or_else(|_| Hir::empty());
    let needed = str::from_utf8(longest(&hir)).ok().filter(|text| !text.is_empty());
    needed.map_or("^".into(), regex::escape)
}

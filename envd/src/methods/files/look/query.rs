//! A query, compiled.

use std::fmt::Display;
use std::ops::Range;

use eip_spec::types::{FileSearch, SearchMode, XFileGrep};
use eip_spec::{Error, ErrorType};
use grep_matcher::{LineMatchKind, Matcher};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use regex_syntax::hir::{Class, Hir, HirKind};

use crate::base::Outcome;

const MAX_QUERY_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub(super) struct Query {
    matcher: RegexMatcher,
    pub(super) is_multiline: bool,
    /// It looks for a CR, so none may be taken out of the text.
    pub(super) names_cr: bool,
    /// It names a character that is spelled otherwise outside UTF-8.
    pub(super) goes_beyond_ascii: bool,
    /// A match can depend on what follows it, as with `$`.
    pub(super) looks_ahead: bool,
    /// The most bytes that a match can have.
    pub(super) longest: usize,
}

impl Query {
    pub(super) fn of_search(params: &FileSearch) -> Outcome<Self> {
        let hir = parse(&params.query, params.mode, true)?;
        let mut builder = builder(params.mode, params.case_sensitive);
        // Knowing that no match spans lines lets whole buffers be searched at once. A query that names
        // LF cannot promise that, and goes line by line.
        let matcher = (builder.line_terminator(Some(b'\n')).build(&params.query))
            .or_else(|_| builder.line_terminator(None).build(&params.query));
        Ok(Self::new(matcher.map_err(invalid)?, &params.query, &hir, false))
    }

    pub(super) fn of_grep(params: &XFileGrep) -> Outcome<Self> {
        let hir = parse(&params.query, params.mode, false)?;
        let matcher = builder(params.mode, params.case_sensitive)
            .dot_matches_new_line(params.multiline)
            .line_terminator((!params.multiline).then_some(b'\n'))
            .build(&params.query)
            .map_err(|cause| match cause.kind() {
                grep_regex::ErrorKind::NotAllowed(_) => {
                    invalid("it has a newline, which only a multiline search can match")
                }
                _ => invalid(cause),
            })?;
        Ok(Self::new(matcher, &params.query, &hir, params.multiline))
    }

    fn new(matcher: RegexMatcher, query: &str, hir: &Hir, is_multiline: bool) -> Self {
        let properties = hir.properties();
        Self {
            matcher,
            is_multiline,
            names_cr: names_cr(hir),
            goes_beyond_ascii: !query.is_ascii(),
            looks_ahead: !properties.look_set_suffix_any().is_empty(),
            // In another case, a character can take four times the bytes.
            longest: properties.maximum_len().map_or(usize::MAX, |len| len.saturating_mul(4)),
        }
    }

    /// The first match that starts at `from` or later. What comes before still counts for `^` and `\b`.
    pub(super) fn find(&self, text: &[u8], from: usize) -> Option<Range<usize>> {
        let found = (from <= text.len()).then(|| self.matcher.find_at(text, from))?.ok()??;
        Some(found.start()..found.end())
    }

    /// An offset in the first of `lines` that may match.
    pub(super) fn candidate(&self, lines: &[u8]) -> Option<usize> {
        if self.matcher.line_terminator().is_none() {
            return Some(0);
        }
        let (LineMatchKind::Candidate(offset) | LineMatchKind::Confirmed(offset)) =
            self.matcher.find_candidate_line(lines).ok()??;
        Some(offset)
    }
}

fn builder(mode: SearchMode, is_case_sensitive: bool) -> RegexMatcherBuilder {
    let mut builder = RegexMatcherBuilder::new();
    builder
        .fixed_strings(mode == SearchMode::Literal)
        .case_insensitive(!is_case_sensitive)
        .multi_line(true)
        .size_limit(10 << 20)
        .dfa_size_limit(2 << 20);
    builder
}

/// The library wraps a pattern in a group, which would make `a)(b` valid. So it is parsed here first.
fn parse(query: &str, mode: SearchMode, is_for_utf8: bool) -> Outcome<Hir> {
    match (query.len(), mode) {
        (0, _) => Err(refusal("empty_pattern", "must not be empty")),
        (len, _) if len > MAX_QUERY_BYTES => {
            Err(refusal("pattern_too_large", "must be at most 16 KiB"))
        }
        (_, SearchMode::Literal) => Ok(Hir::literal(query.as_bytes())),
        (_, SearchMode::Regex) => regex_syntax::ParserBuilder::new()
            .utf8(is_for_utf8)
            .build()
            .parse(query)
            .map_err(invalid),
    }
}

/// A class that has LF too, such as `\s` or `[\r\n]`, is after any line ending, and does not count.
fn names_cr(hir: &Hir) -> bool {
    match hir.kind() {
        HirKind::Literal(text) => text.0.contains(&b'\r'),
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().any(|range| range.start() == '\r' && range.end() == '\r')
                && !class.iter().any(|range| range.end() == '\n')
        }
        other => other.subs().iter().any(names_cr),
    }
}

fn invalid(cause: impl Display) -> Error {
    let cause = cause.to_string();
    refusal("invalid_regex", cause.lines().last().unwrap_or_default().trim_start_matches("error: "))
}

fn refusal(detail: &str, cause: &str) -> Error {
    Error::new(ErrorType::InvalidParams, format!("query: {cause}"))
        .with_field("query")
        .with_detail(detail)
}

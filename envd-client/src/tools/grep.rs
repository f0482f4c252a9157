//! `grep`.
//!
//! The daemon finds the lines. It cannot match across lines, or count matches within one, so for those
//! it finds the files, and they are searched here.

use std::collections::BTreeMap;
use std::num::NonZero;

use eip_spec::types::{FileKind, FilePath, FileSearch, SearchMode};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use ignore::overrides::{Override, OverrideBuilder};
use ignore::types::{Types, TypesBuilder};
use regex::{Regex, RegexBuilder};
use regex_syntax::hir::{Hir, HirKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;

use super::budget::{Head, MAX_BYTES, MAX_LINES, with_notes};
use super::find::{by_ending, check_glob};
use super::{Answer, Failure, Workbench};

const MAX_CHARS: usize = 500;
/// The most that `file.search` gives.
const MAX_DAEMON_CONTEXT: u32 = 20;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Grep {
    /// A regular expression.
    pattern: String,
    /// The file or folder to search.
    path: Option<String>,
    /// Matching lines, the names of files, or how many matches each file has.
    #[serde(default, alias = "output_mode")]
    output_mode: Mode,
    /// Search only the files that match this glob, or with a leading `!` the others.
    glob: Option<String>,
    /// Search only the files of this ripgrep type, such as `py` or `rust`.
    #[serde(rename = "type", alias = "file_type")]
    file_type: Option<String>,
    /// Ignore case.
    #[serde(default, alias = "ignore_case")]
    ignore_case: bool,
    /// Take the pattern as plain text.
    #[serde(default)]
    literal: bool,
    /// Let a match span lines, and `.` match a newline.
    #[serde(default)]
    multiline: bool,
    /// How many lines to show before and after each match.
    #[serde(default)]
    context: u32,
    /// How many matches to show, or files in the other modes.
    #[serde(default = "usual_limit")]
    limit: NonZero<usize>,
}

fn usual_limit() -> NonZero<usize> {
    const { NonZero::new(100).unwrap() }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    Content,
    FilesWithMatches,
    Count,
}

/// What counts once against the limit.
struct Hit {
    path: FilePath,
    /// In content mode: the match and its context, by the number of each row's first line.
    rows: Vec<(u64, String)>,
    count: usize,
    is_cut: bool,
}

impl Workbench {
    pub(super) async fn grep(&self, grep: Grep) -> Answer {
        let root = self.resolve(grep.path.as_deref().unwrap_or("."))?;
        let mut hits = self.hits(&grep, &root).await?;
        let (mut shown, limit) = (Vec::new(), grep.limit.get().min(MAX_LINES + 1));
        while shown.len() <= limit
            && let Some(hit) = hits.try_next().await?
        {
            shown.push(hit);
        }
        let has_more = shown.len() > limit;
        shown.truncate(limit);

        let mut head = Head::default();
        for file in shown.chunk_by(|one, other| one.path == other.path) {
            let name = self.relative(&file[0].path);
            match grep.output_mode {
                Mode::FilesWithMatches => _ = head.push(name),
                Mode::Count => _ = head.push(&format!("{name}:{}", file[0].count)),
                Mode::Content => {
                    let rows: BTreeMap<_, _> = file
                        .iter()
                        .flat_map(|hit| &hit.rows)
                        .map(|(at, text)| (*at, text))
                        .collect();
                    let mut next = 0;
                    for (number, text) in rows {
                        if grep.context > 0 && number > next && head.rows > 0 {
                            head.push("--");
                        }
                        if number >= next {
                            head.push(&format!("{name}:{number}:{text}"));
                            next = number + text.split('\n').count() as u64;
                        }
                    }
                }
            }
        }
        let unit = if grep.output_mode == Mode::Content { "matches" } else { "files" };
        let notes = [
            (has_more && !head.is_full)
                .then(|| format!("Showing first {limit} {unit}; more remain.")),
            head.is_full.then(|| {
                format!("Cut at {MAX_LINES} lines or {MAX_BYTES} bytes. Narrow the search.")
            }),
            (shown.iter().any(|hit| hit.is_cut)).then(|| {
                format!("Long lines are cut at {MAX_CHARS} characters. Use read to see them.")
            }),
        ];
        let body = if shown.is_empty() { "No matches." } else { &head.text };
        Ok(with_notes(
            format!("Search path: {}\n{body}", self.relative(&root)),
            notes.into_iter().flatten(),
        ))
    }

    async fn hits<'a>(
        &'a self,
        grep: &'a Grep,
        root: &'a FilePath,
    ) -> Answer<BoxStream<'a, Answer<Hit>>> {
        let (regex, choice) = (grep.regex()?, Choice::new(grep, root, self.relative(root))?);
        let is_file = self.look_at("path", root).await?.kind == FileKind::File;
        if is_file {
            self.refuse_binary(root).await?;
        }
        let mode = grep.output_mode;
        let is_searched_here =
            grep.multiline || mode == Mode::Count || grep.context > MAX_DAEMON_CONTEXT;
        let query =
            if grep.multiline { needed_in_one_line(regex.as_str()) } else { regex.as_str().into() };
        let search = FileSearch {
            case_sensitive: !grep.ignore_case,
            max_results: grep.limit.get().min(MAX_LINES).try_into().unwrap_or(1) + 1,
            include_hidden: true,
            include_pattern: if is_file { "*".into() } else { choice.ending.clone() },
            respect_git_ignore: true,
            context_lines: if is_searched_here { 0 } else { grep.context },
            max_matches_per_file: (is_searched_here || mode != Mode::Content).then_some(1),
            ..FileSearch::new(root.clone(), query, SearchMode::Regex, MAX_CHARS as u64)
        };
        let found = (self.session.search(search).map_err(Failure::from)).try_filter(move |found| {
            std::future::ready(is_file || choice.takes(&found.path, root))
        });
        if !is_searched_here {
            let hits = found.map_ok(move |found| Hit {
                rows: match grep.context {
                    0 => vec![(found.line_number, found.preview.trim_end_matches('\r').into())],
                    _ => (found.context_start_line..)
                        .zip(found.context.lines().map(Into::into))
                        .collect(),
                },
                path: found.path,
                count: 1,
                is_cut: found.preview_truncated && mode == Mode::Content,
            });
            return Ok(hits.boxed());
        }
        let files = found.map_ok(move |found| {
            let regex = regex.clone();
            async move {
                let content = self.session.read(found.path.as_str()).await?;
                let hits =
                    grep.search_text(&regex, &found.path, &String::from_utf8_lossy(&content));
                Ok(stream::iter(hits).map(Ok))
            }
        });
        Ok(files.try_buffered(2).try_flatten().boxed())
    }

    async fn refuse_binary(&self, path: &FilePath) -> Answer<()> {
        let mut start = Vec::new();
        AsyncReadExt::take(self.session.open_file(path.as_str()).await?, 4096)
            .read_to_end(&mut start)
            .await?;
        match start.contains(&0)
            || str::from_utf8(&start).is_err_and(|fault| fault.error_len().is_some())
        {
            true => Err(format!(
                "file is binary, or not UTF-8: `{}`. Use bash to search it.",
                path.as_str()
            )
            .into()),
            false => Ok(()),
        }
    }

    fn relative<'a>(&self, path: &'a FilePath) -> &'a str {
        let below = std::path::Path::new(path.as_str()).strip_prefix(self.directory.as_str());
        match below.ok().and_then(|below| below.to_str()) {
            Some("") => ".",
            below => below.unwrap_or(path.as_str()),
        }
    }
}

impl Grep {
    fn regex(&self) -> Answer<Regex> {
        if self.pattern.trim().is_empty() {
            return Err("pattern must not be blank".into());
        }
        let has_escaped_newline =
            !self.literal && self.pattern.replace(r"\\", "").replace(r"[^\n", "").contains(r"\n");
        if (self.pattern.contains('\n') || has_escaped_newline) && !self.multiline {
            return Err("the pattern has a newline, so set multiline".into());
        }
        let pattern =
            if self.literal { regex::escape(&self.pattern) } else { self.pattern.clone() };
        let mut regex = RegexBuilder::new(&pattern);
        regex
            .case_insensitive(self.ignore_case)
            .multi_line(true)
            .dot_matches_new_line(self.multiline);
        regex.build().map_err(|cause| format!("invalid regex: {:.1000}", cause.to_string()).into())
    }

    fn search_text(&self, regex: &Regex, path: &FilePath, text: &str) -> Vec<Hit> {
        let lines: Vec<_> = text.lines().collect();
        let ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        let line_of = |offset| ends.partition_point(|&end| end < offset);
        // The first and last line of each match.
        let spans: Box<dyn Iterator<Item = (usize, usize)>> = match self.multiline {
            true => Box::new(regex.find_iter(text).map(|found| {
                (line_of(found.start()), line_of(found.end().saturating_sub(1).max(found.start())))
            })),
            false => Box::new(
                lines
                    .iter()
                    .enumerate()
                    .flat_map(|(at, line)| regex.find_iter(line).map(move |_| (at, at))),
            ),
        };
        let spans = spans.filter(|&(_, last)| last < lines.len());
        if self.output_mode != Mode::Content {
            let hit =
                Hit { path: path.clone(), rows: Vec::new(), count: spans.count(), is_cut: false };
            return Vec::from_iter((hit.count > 0).then_some(hit));
        }
        let mut merged: Vec<(usize, usize)> = Vec::new();
        for (first, last) in spans {
            match merged.last_mut() {
                Some(before) if first <= before.1 => before.1 = last,
                _ => merged.push((first, last)),
            }
            if merged.len() > self.limit.get().min(MAX_LINES) {
                break;
            }
        }
        let around = (self.context as usize).min(MAX_LINES);
        let hit = |(at, &(first, last)): (usize, &(usize, usize))| {
            // Context stops short of the next match, and does not repeat the rows of the one before.
            let before = first
                .saturating_sub(around)
                .max(at.checked_sub(1).map_or(0, |at| merged[at].1 + 1))
                ..first;
            let after = last + 1
                ..(last + 1 + around).min(merged.get(at + 1).map_or(lines.len(), |next| next.0));
            let mut is_cut = false;
            let rows =
                (before.map(|at| (at, at)).chain([(first, last)]).chain(after.map(|at| (at, at))))
                    .map(|(first, last)| {
                        let row = lines[first..=last].join("\n");
                        let end = row.char_indices().nth(MAX_CHARS).map_or(row.len(), |(at, _)| at);
                        is_cut |= end < row.len();
                        (first as u64 + 1, row[..end].into())
                    });
            Hit { rows: rows.collect(), path: path.clone(), count: 1, is_cut }
        };
        merged.iter().enumerate().map(hit).collect()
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

/// Which files to search, by ripgrep's rules.
struct Choice {
    glob: Override,
    types: Types,
    ending: String,
}

impl Choice {
    fn new(grep: &Grep, root: &FilePath, shown_root: &str) -> Answer<Self> {
        let (mut glob, mut types) = (OverrideBuilder::new(root.as_str()), TypesBuilder::new());
        let mut ending = "*".into();
        if let Some(name) = &grep.file_type {
            let definitions = types.add_defaults().select(name).definitions();
            let known = definitions.iter().find(|known| known.name() == name);
            let known = known.ok_or_else(|| {
                format!("unknown file type {name:.64?}; use one of ripgrep's, or a glob")
            })?;
            ending = by_ending(known.globs().iter().map(String::as_str));
        }
        let invalid = |cause| format!("invalid glob: {cause}");
        if let Some(pattern) = &grep.glob {
            check_glob("glob", pattern)?;
            // It starts at `root`, unless it is spelled as the rows are.
            let below = pattern.strip_prefix(shown_root).filter(|below| below.starts_with('/'));
            glob.add(below.unwrap_or(pattern)).map_err(invalid)?;
            if !pattern.starts_with('!') {
                ending = by_ending([pattern.as_str()]);
            }
        }
        Ok(Self {
            glob: glob.build().map_err(invalid)?,
            types: types.build().map_err(invalid)?,
            ending,
        })
    }

    fn takes(&self, path: &FilePath, root: &FilePath) -> bool {
        let path = std::path::Path::new(path.as_str());
        let mut folders = path.ancestors().skip(1).take_while(|&folder| folder != root.as_str());
        !self.glob.matched(path, false).is_ignore()
            && !self.types.matched(path, false).is_ignore()
            && !folders.any(|folder| self.glob.matched(folder, true).is_ignore())
    }
}

//! `grep`.

use std::num::NonZero;
use std::path::Path;

use eip_spec::Method;
use eip_spec::types::{
    FileKind, FilePath, GrepOutput, Line, LineRole, MatchedFile, SearchMode, SkipReason, XFileGrep,
};
use ignore::overrides::{Override, OverrideBuilder};
use ignore::types::{Types, TypesBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::budget::{Head, MAX_LINES, with_notes};
use super::find::{by_ending, check_glob};
use super::{Answer, Workbench};

const MAX_CHARS: u64 = 500;
/// The most that `x.file.grep` gives. With it, one match fills a result.
const MAX_CONTEXT: u32 = 1000;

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

impl Workbench {
    pub(super) async fn grep(&self, grep: Grep) -> Answer {
        grep.check_pattern()?;
        let (root, glob) = self.root_and_glob(&grep).await?;
        let choice = Choice::new(glob.as_deref(), grep.file_type.as_deref())?;
        let limit = grep.limit.get().min(MAX_LINES + 1);
        let params = grep.params(root.clone(), limit);
        let context = params.context_lines.into();
        let mut narrowed = params.clone();
        choice.narrow(&mut narrowed, self.session.device().offers(Method::XFileGrep).await?);
        let mut files = self.session.grep(narrowed);
        let (info, mut first) = tokio::join!(self.look_at("path", &root), files.next());
        let is_file = info?.kind == FileKind::File;
        // A file that is named is searched whatever the glob and the type say.
        if is_file && (glob.is_some() || grep.file_type.is_some()) {
            files = self.session.grep(params);
            first = files.next().await;
        }
        let shown_root = self.relative(&root);
        let spell = |relative: &str| match (shown_root, relative) {
            (root, "") => root.to_owned(),
            (".", relative) => relative.to_owned(),
            (root, relative) => format!("{}/{relative}", root.trim_end_matches('/')),
        };

        let mut listing = Listing {
            head: Head::within(self.terms.max_result_bytes),
            ..Listing::new(limit, context)
        };
        let mut next = first?;
        while let Some(file) = next {
            if is_file || choice.takes(&file.relative_path) {
                listing.add(spell(&file.relative_path), file);
            }
            let is_done = listing.has_more || listing.head.is_full;
            next = if is_done { None } else { files.next().await? };
        }
        let skips = files.skips();
        if is_file && skips.count(SkipReason::Binary) > 0 {
            return Err(
                format!("file is binary: `{}`. Use bash to search it.", root.as_str()).into()
            );
        }

        let Listing { head, has_more, is_cut, .. } = listing;
        let unit = if grep.output_mode == Mode::Content { "matches" } else { "files" };
        let notes = [
            has_more.then(|| format!("Showing first {limit} {unit}; more remain.")),
            (head.is_full).then(|| {
                format!(
                    "Cut at {MAX_LINES} lines or {} bytes. Narrow the search.",
                    self.terms.max_result_bytes
                )
            }),
            is_cut.then(|| {
                format!(
                    "Long lines are cut to {MAX_CHARS} characters at each …. Use read to see them."
                )
            }),
        ];
        let body = if head.rows == 0 && !head.is_full { "No matches." } else { &head.text };
        let notes = notes.into_iter().flatten().chain(skips.sentences(spell));
        Ok(with_notes(format!("Search path: {shown_root}\n{body}"), notes))
    }

    /// Where the search starts, and the glob from there.
    async fn root_and_glob(&self, grep: &Grep) -> Answer<(FilePath, Option<String>)> {
        let root = self.locate(grep.path.as_deref().unwrap_or(".")).await?;
        let Some(glob) = &grep.glob else { return Ok((root, None)) };
        check_glob("glob", glob)?;
        let (sign, glob) = glob.split_at(usize::from(glob.starts_with('!')));
        // It starts at the root, unless it is spelled as the rows are.
        let below = glob.strip_prefix(self.relative(&root)).filter(|below| below.starts_with('/'));
        let (start, glob) = match below {
            Some(below) => self.start_of_glob(&root, &format!(".{below}")).await?,
            None => self.start_of_glob(&root, glob).await?,
        };
        if sign == "!" && start != root {
            return Err("a glob with `!` must stay inside path; spell it from there".into());
        }
        Ok((start, Some(format!("{sign}{glob}"))))
    }

    fn relative<'a>(&self, path: &'a FilePath) -> &'a str {
        let below = Path::new(path.as_str()).strip_prefix(self.directory.as_str());
        match below.ok().and_then(|below| below.to_str()) {
            Some("") => ".",
            below => below.unwrap_or(path.as_str()),
        }
    }
}

impl Grep {
    fn check_pattern(&self) -> Answer<()> {
        if self.pattern.trim().is_empty() {
            return Err("pattern must not be blank".into());
        }
        let has_escaped_newline =
            !self.literal && self.pattern.replace(r"\\", "").replace(r"[^\n", "").contains(r"\n");
        if (self.pattern.contains('\n') || has_escaped_newline) && !self.multiline {
            return Err("the pattern has a newline, so set multiline".into());
        }
        let parsed = regex_syntax::ParserBuilder::new().utf8(false).build().parse(&self.pattern);
        match parsed {
            Err(cause) if !self.literal => {
                Err(format!("invalid regex: {:.1000}", cause.to_string()).into())
            }
            _ => Ok(()),
        }
    }

    fn params(&self, root: FilePath, limit: usize) -> XFileGrep {
        let mut params = XFileGrep::new(root, self.pattern.clone());
        params.mode = if self.literal { SearchMode::Literal } else { SearchMode::Regex };
        params.case_sensitive = !self.ignore_case;
        params.multiline = self.multiline;
        params.output = match self.output_mode {
            Mode::Content => GrepOutput::Lines,
            Mode::FilesWithMatches => GrepOutput::Files,
            Mode::Count => GrepOutput::Counts,
        };
        if self.output_mode == Mode::Content {
            params.context_lines = self.context.min(MAX_CONTEXT);
        }
        params.max_line_length = MAX_CHARS;
        params.include_hidden = true;
        params.respect_git_ignore = true;
        // One more than is shown tells whether more remain.
        params.max_results = u32::try_from(limit + 1).unwrap_or(u32::MAX);
        params
    }
}

/// The rows of a result.
#[derive(Default)]
struct Listing {
    head: Head,
    /// How many more matches, or files, may be shown.
    room: usize,
    context: u64,
    /// The file of the last row, its line, and the last line of the last match.
    name: String,
    line: u64,
    matched_line: u64,
    has_more: bool,
    is_cut: bool,
}

impl Listing {
    fn new(room: usize, context: u64) -> Self {
        Self { room, context, ..Self::default() }
    }

    fn add(&mut self, name: String, file: MatchedFile) {
        if file.lines.is_empty() && self.take_room() {
            self.head.push(&file.count.map_or(name.clone(), |count| format!("{name}:{count}")));
        }
        for line in file.lines {
            if self.has_more || self.head.is_full {
                break;
            }
            self.add_line(&name, line);
        }
    }

    fn add_line(
        &mut self,
        name: &str,
        Line { number, role, text, cut_before, cut_after, .. }: Line,
    ) {
        let is_same_file = self.name == name;
        let trails_match = is_same_file && number <= self.matched_line.saturating_add(self.context);
        match role {
            LineRole::Match if !self.take_room() => return,
            // It leads up to a match that will not be shown.
            LineRole::Context if self.room == 0 && !trails_match => return,
            LineRole::Context => {}
            _ => self.matched_line = number,
        }
        let is_next = is_same_file && number.saturating_sub(1) == self.line;
        if self.context > 0 && self.head.rows > 0 && !is_next {
            self.head.push("--");
        }
        let [before, after] = [cut_before, cut_after].map(|is_cut| if is_cut { "…" } else { "" });
        let text = format!("{before}{}{after}", text.trim_end_matches('\r'));
        let row =
            if role == LineRole::Continuation { text } else { format!("{name}:{number}:{text}") };
        self.is_cut |= self.head.push(&row) && (cut_before || cut_after);
        name.clone_into(&mut self.name);
        self.line = number;
    }

    fn take_room(&mut self) -> bool {
        self.has_more = self.room == 0;
        self.room = self.room.saturating_sub(1);
        !self.has_more
    }
}

/// Which files to search, by ripgrep's rules.
struct Choice<'a> {
    spelled: Option<&'a str>,
    glob: Override,
    types: Types,
    ending: String,
}

impl<'a> Choice<'a> {
    fn new(spelled: Option<&'a str>, file_type: Option<&str>) -> Answer<Self> {
        let mut glob = OverrideBuilder::new(".");
        let mut types = TypesBuilder::new();
        let mut ending = by_ending(spelled.filter(|glob| !glob.starts_with('!')));
        if let Some(name) = file_type {
            let definitions = types.add_defaults().select(name).definitions();
            let known = definitions.iter().find(|known| known.name() == name);
            let known = known.ok_or_else(|| {
                format!("unknown file type {name:.64?}; use one of ripgrep's, or a glob")
            })?;
            ending = by_ending(known.globs().iter().map(String::as_str));
        }
        let invalid = |cause| format!("invalid glob: {cause}");
        if let Some(spelled) = spelled {
            glob.add(spelled).map_err(invalid)?;
        }
        Ok(Self {
            spelled,
            glob: glob.build().map_err(invalid)?,
            types: types.build().map_err(invalid)?,
            ending,
        })
    }

    /// Has the daemon search at least these files, and few others.
    fn narrow(&self, params: &mut XFileGrep, takes_filters: bool) {
        params.include_pattern = self.ending.clone();
        // A filter cannot say that only folders are meant.
        match self.spelled.filter(|glob| takes_filters && !glob.ends_with('/')) {
            Some(glob) if let Some(others) = glob.strip_prefix('!') => {
                params.exclude.push(others.into())
            }
            Some(glob) => params.include.push(glob.into()),
            None => {}
        }
    }

    fn takes(&self, relative: &str) -> bool {
        let mut folders = Path::new(relative).ancestors().skip(1).filter(|folder| *folder != "");
        !self.glob.matched(relative, false).is_ignore()
            && !self.types.matched(relative, false).is_ignore()
            && !folders.any(|folder| self.glob.matched(folder, true).is_ignore())
    }
}

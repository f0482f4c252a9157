//! Listings and searches that go on from a cursor.

use crate::types::{FileEntry, FileFind, FilePath, FileSearch, SearchMatch, SearchMode};

words! {
    /// What a search tells of each file that matches.
    #[non_exhaustive]
    enum GrepOutput {
        /// The lines that match, and their context.
        Lines,
        /// Its name alone.
        Files,
        /// How many matches it has. One line may have several.
        Counts,
    }

    #[non_exhaustive]
    enum LineRole {
        /// A match starts in it.
        Match,
        /// A match that started above reaches into it.
        Continuation,
        #[serde(other)]
        Context,
    }

    /// Why something was passed over, wholly or in part.
    #[non_exhaustive]
    enum SkipReason {
        /// It has a NUL near its start.
        Binary,
        /// It has a NUL or is not UTF-8, and the search takes only text.
        NotText,
        /// It is over `max_file_bytes`.
        TooLarge,
        Unreadable,
        NameNotUtf8,
        LinkToFolder,
        /// It was searched as bytes, so the part of the query that is not ASCII may have been missed.
        OtherEncoding,
        /// It was searched in overlapping parts, so a very long match may have been missed.
        SearchedInParts,
        /// A reason that this version does not know.
        #[serde(other)]
        Other,
    }
}

extension_params! {
    /// Like `file.find`, with a cursor.
    struct XFileFind {
        find: FileFind,
    } optional {
        /// Where to go on. With one, `offset` is ignored.
        cursor: Option<String> = None,
        /// Whether `respect_git_ignore` means all of Git's rules, and not `.gitignore` files alone.
        all_git_rules: bool = false,
        /// Whether a link to a regular file counts as that file.
        follow_file_links: bool = false,
    }

    /// Like `file.search`, with a cursor.
    struct XFileSearch {
        search: FileSearch,
    } optional {
        /// Where to go on. With one, `offset` is ignored.
        cursor: Option<String> = None,
    }

    /// Searches files of any size and encoding, in one file or below a folder.
    struct XFileGrep {
        root: FilePath,
        query: String,
    } optional {
        mode: SearchMode = SearchMode::Regex,
        case_sensitive: bool = true,
        /// Whether a match may span lines, and `.` matches LF.
        multiline: bool = false,
        output: GrepOutput = GrepOutput::Lines,
        context_lines: u32 [..=1000] = 0,
        /// In code points. A longer line is cut around its first match.
        max_line_length: u64 [1..] = 2000,
        include_hidden: bool = false,
        /// Whether to leave out what Git would, by all of its rules.
        respect_git_ignore: bool = false,
        /// A glob as in `file.search`, which each file must match.
        include_pattern: String = "**/*".to_owned(),
        /// Globs. If there are any, each file must also match one.
        include: Vec<String> [..=64] = vec![],
        /// Globs. What matches is not searched, and not entered.
        exclude: Vec<String> [..=64] = vec![],
        /// The most matching lines in a page, or the most files.
        max_results: u32 [1..] = 100,
        /// Where to go on.
        cursor: Option<String> = None,
    }
}

extension_results! {
    struct XFileFindResult {
        entries: Vec<FileEntry>,
        skipped: Vec<Skipped>,
        /// Null at the end.
        next_cursor: Option<String>,
    }

    struct XFileSearchResult {
        matches: Vec<SearchMatch>,
        skipped: Vec<Skipped>,
        /// Null at the end.
        next_cursor: Option<String>,
    }

    struct XFileGrepResult {
        files: Vec<MatchedFile>,
        skipped: Vec<Skipped>,
        /// Null at the end.
        next_cursor: Option<String>,
    }

    /// A file that matches. The next page may have more of its lines.
    struct MatchedFile {
        /// Empty if the root is the file.
        relative_path: String,
        /// Null unless the output is `counts`.
        count: Option<u64>,
        /// Empty unless the output is `lines`. Each line comes once.
        lines: Vec<Line>,
    }

    struct Line {
        /// From 1.
        number: u64,
        role: LineRole,
        /// Without its ending. Bytes that are not UTF-8 are shown as U+FFFD.
        text: String,
        /// The line starts before `text`.
        cut_before: bool,
        /// The line goes on after `text`.
        cut_after: bool,
    }

    struct Skipped {
        /// Empty for the root. Bytes that are not UTF-8 are shown as U+FFFD.
        relative_path: String,
        reason: SkipReason,
    }
}

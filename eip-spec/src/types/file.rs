//! Reading, searching and changing files.

use std::str::FromStr;

use super::Receipt;
use crate::{DevicePath, InvalidPath, Timestamp};

words! {
    /// FIFOs, sockets and devices are `other`, and are never opened.
    enum FileKind { File, Directory, Symlink, Other, } else Other

    enum WriteMode {
        /// The file must not exist.
        Create,
        /// The file must exist.
        Replace,
        /// The file may exist.
        Upsert,
        /// The file must exist, and keeps its bytes.
        Append,
    }

    enum SearchMode { Literal, Regex, }

    enum PatchFormat { UnifiedDiff, }
}

objects! {
    /// A path as the operand of a file method.
    struct FilePath {
        path: DevicePath,
    }

    struct FileInfo {
        /// As it was asked for, not resolved.
        path: FilePath,
        kind: FileKind,
    } optional {
        size_bytes: Option<u64> = None,
        modified_at: Option<Timestamp> = None,
        executable: Option<bool> = None,
    }

    /// Describes one path.
    struct FileStat {
        path: FilePath,
    } optional {
        follow_symlinks: bool = true,
    }

    struct FileStatResult {
        info: FileInfo,
    }

    /// Reads a page of lines from a UTF-8 file.
    struct FileReadText {
        path: FilePath,
        line_limit: u64 [1..],
        /// In code points. A longer line is cut.
        max_line_length: u64 [1..],
    } optional {
        /// How many lines to skip.
        line_offset: u64 = 0,
    }

    struct FileReadTextResult {
        info: FileInfo,
        text: String,
        line_offset: u64,
        lines_read: u64,
        has_more: bool,
    } optional {
        /// Line numbers in the file, from 1.
        truncated_lines: Vec<u64> = vec![],
    }

    /// Lists a page of a folder's children.
    struct FileList {
        path: FilePath,
    } optional {
        offset: u64 = 0,
        max_results: u32 [1..] = 100,
        include_hidden: bool = false,
    }

    /// Lists a page of the entries below a folder that match a glob.
    struct FileFind {
        root: FilePath,
        pattern: String,
    } optional {
        offset: u64 = 0,
        max_results: u32 [1..] = 100,
        recursive: bool = true,
        include_hidden: bool = false,
        /// Empty means every kind.
        kinds: Vec<FileKind> = vec![],
        respect_git_ignore: bool = false,
    }

    struct FileListResult {
        offset: u64,
        has_more: bool,
        /// How many names were left out because they are not UTF-8.
        omitted_unrepresentable_entries: u64,
    } optional {
        entries: Vec<FileEntry> = vec![],
    }

    struct FileEntry {
        relative_path: String,
        info: FileInfo,
    }

    /// Finds a page of the lines that match, in one file or below a folder.
    struct FileSearch {
        root: FilePath,
        query: String,
        mode: SearchMode,
        max_line_length: u64 [1..],
    } optional {
        case_sensitive: bool = true,
        offset: u64 = 0,
        max_results: u32 [1..] = 100,
        include_hidden: bool = false,
        include_pattern: String = "**/*".to_owned(),
        respect_git_ignore: bool = false,
        context_lines: u32 [..=20] = 0,
        max_matches_per_file: Option<u32> [1..] = None,
        /// More eligible files than this is an error, not a short result.
        max_files: Option<u32> [1..] = None,
        /// A larger file is skipped.
        max_file_bytes: u64 [1..] = 64 << 20,
    }

    struct FileSearchResult {
        offset: u64,
        has_more: bool,
        omitted_unrepresentable_entries: u64,
    } optional {
        matches: Vec<SearchMatch> = vec![],
    }

    struct SearchMatch {
        path: FilePath,
        line_number: u64 [1..],
        /// The line without its LF, cut to `max_line_length`.
        preview: String,
        preview_truncated: bool,
    } optional {
        /// The line and its neighbours, each cut likewise and with its LF.
        context: String = String::new(),
        context_start_line: u64 [1..] = 1,
    }

    /// Writes text to a file.
    struct FileWriteText {
        path: FilePath,
        mode: WriteMode,
        text: String,
    } optional {
        executable: Option<bool> = None,
    }

    struct FileWriteTextResult {
        info: FileInfo,
        bytes_written: u64,
        receipt: Receipt,
    }

    /// Applies a unified diff to one text file: every hunk or none.
    struct FilePatchText {
        path: FilePath,
        patch_format: PatchFormat,
        patch: String,
    }

    struct FilePatchTextResult {
        info: FileInfo,
        hunks_applied: u64,
        receipt: Receipt,
    }

    /// Makes a folder.
    struct FileMkdir {
        path: FilePath,
    } optional {
        parents: bool = false,
        exist_ok: bool = false,
    }

    struct FileMkdirResult {
        info: FileInfo,
        created_directories: u64,
        receipt: Receipt,
    }

    /// Copies a regular file.
    struct FileCopy {
        source: FilePath,
        destination: FilePath,
    } optional {
        replace: bool = false,
    }

    struct FileCopyResult {
        destination: FileInfo,
        bytes_copied: u64,
        receipt: Receipt,
    }

    /// Renames an entry within one filesystem.
    struct FileMove {
        source: FilePath,
        destination: FilePath,
    } optional {
        replace: bool = false,
    }

    struct FileMoveResult {
        destination: FileInfo,
        receipt: Receipt,
    }

    /// Removes an entry, or a tree.
    struct FileRemove {
        path: FilePath,
        expected_kind: FileKind,
    } optional {
        recursive: bool = false,
        /// A larger tree is left untouched. The root counts.
        max_entries: u64 = 1,
    }

    struct FileRemoveResult {
        removed_entries: u64,
        receipt: Receipt,
    }
}

impl FilePath {
    pub fn as_str(&self) -> &str {
        self.path.as_str()
    }
}

impl From<DevicePath> for FilePath {
    fn from(path: DevicePath) -> Self {
        Self { path }
    }
}

impl FromStr for FilePath {
    type Err = InvalidPath;

    fn from_str(path: &str) -> Result<Self, InvalidPath> {
        path.parse().map(Self::new)
    }
}

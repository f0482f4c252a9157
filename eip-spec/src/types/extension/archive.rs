//! Folders as archives.

use crate::types::{FileOpenReaderResult, FilePath};

extension_params! {
    /// Packs what is in a folder as a tar archive, for download.
    struct XArchiveOpenReader {
        path: FilePath,
    } optional {
        /// Globs. What matches is left out, with all that is in it.
        exclude: Vec<String> [..=64] = vec![],
        respect_git_ignore: bool = false,
        /// Whether a file with holes may be an entry of GNU's sparse kind.
        sparse: bool = false,
    }

    /// Opens an upload of a tar archive, whose commit unpacks it into a folder.
    struct XArchiveOpenWriter {
        path: FilePath,
    }
}

extension_results! {
    struct XArchiveOpenReaderResult {
        opened: FileOpenReaderResult,
        archive_bytes: u64,
        /// How many entries cannot be read, or are no file, folder or link.
        skipped_entries: u64,
        /// The first of those.
        #[serde(default)]
        skipped: Vec<SkippedEntry>,
    }

    /// An entry that an archive lacks.
    struct SkippedEntry {
        /// Bytes that are not UTF-8 are replaced.
        relative_path: String,
        /// For people.
        reason: String,
    }
}

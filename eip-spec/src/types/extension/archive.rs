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
        /// Entries that cannot be read, have names that are not UTF-8, or are no file, folder or link.
        skipped_entries: u64,
    }
}

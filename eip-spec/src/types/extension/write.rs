//! Other ways to change a file.

use crate::types::{ContentDigest, FileInfo, FilePath};

extension_params! {
    /// Opens an upload whose commit saves a file: it refuses what `>` would, and keeps what the file had.
    struct XFileOpenWriter {
        path: FilePath,
    } optional {
        /// The content that the file must still have.
        expected_digest: Option<ContentDigest> = None,
        /// The permission bits of a new file, less the umask.
        permissions: u32 [..=0o777] = 0o666,
        /// Whether each block of zeros is to be a hole.
        sparse: bool = false,
    }

    /// Saves a text, in one call.
    struct XFileSave {
        path: FilePath,
        text: String,
    } optional {
        /// The content that the file must still have.
        expected_digest: Option<ContentDigest> = None,
        /// Makes the folders that are missing.
        parents: bool = false,
        /// Refuses a file that has an encoding or line endings for the host to keep.
        only_over_plain_text: bool = false,
    }

    /// Saves a copy of a file, as `cp` does.
    struct XFileCopy {
        source: FilePath,
        destination: FilePath,
    }

    /// Tells what a copy of a file needs to know. It follows a link.
    struct XFileStat {
        path: FilePath,
    }
}

extension_results! {
    /// The file as it is after a save.
    struct XFileSaved {
        info: FileInfo,
    }

    struct XFileStatResult {
        info: FileInfo,
        /// The permission bits, without set-id bits.
        permissions: u32,
        /// Whether the file has holes.
        sparse: bool,
    }
}

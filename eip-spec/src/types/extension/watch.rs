//! Watches.

use crate::types::FilePath;

words! {
    #[non_exhaustive]
    enum ChangeKind { Created, Modified, Removed, } else Modified
}

extension_params! {
    /// Starts to record the changes to a file, or below a folder.
    struct XWatchOpen {
        path: FilePath,
    } optional {
        recursive: bool = true,
        /// Globs. If there are any, only what matches one is reported.
        include: Vec<String> [..=64] = vec![],
        /// Globs. What matches is not reported, and not entered.
        exclude: Vec<String> [..=64] = vec![],
    }

    /// Gives a watch's changes from a cursor on.
    struct XWatchRead {
        watch: String [1..],
        cursor: u64,
    } optional {
        /// How long to wait if there are none.
        wait_ms: u64 = 0,
    }

    /// Ends a watch.
    struct XWatchClose {
        watch: String [1..],
    }
}

extension_results! {
    struct XWatchOpenResult {
        watch: String,
    }

    struct XWatchReadResult {
        changes: Vec<Change>,
        next_cursor: u64,
        /// Changes before these were lost. Look at the folder anew.
        overflowed: bool,
    }

    struct Change {
        kind: ChangeKind,
        /// Empty for the watched file or folder itself.
        relative_path: String,
    }
}

//! Checkpoints of a folder, and syncing one.

use crate::types::{ChangeKind, FileKind, FilePath, Parcel, ParcelToSend, SkippedEntry};
use crate::{Sha256Digest, Timestamp};

words! {
    /// What long work is doing.
    #[non_exhaustive]
    enum Stage { Listing, Reading, Sending, Writing, } else Reading

    /// Whether a patch holds the content of binary files, or only names them.
    #[non_exhaustive]
    enum PatchKind { Whole, Text, }
}

extension_params! {
    /// Which entries of a folder are left out. By default none is.
    struct Sieve {} optional {
        /// Globs. What matches is left out, with all that is in it.
        exclude: Vec<String> [..=64] = vec![],
        /// Whether `.git` is left out, and all that Git would ignore.
        respect_git_ignore: bool = false,
        /// Relative paths that are taken in although Git would ignore them.
        include: Vec<String> = vec![],
        /// It does not hold in a `.git`, and nor does a glob that does not say `.git/`.
        max_file_bytes: Option<u64> = None,
    }

    /// Which paths a diff or a restore is about. By default that is all but `.git`.
    struct Selection {} optional {
        /// Files or folders, relative to the folder of the checkpoint.
        paths: Vec<String> [..=4096] = vec![],
        /// Globs. What matches is passed over, with all that is in it.
        exclude: Vec<String> [..=64] = vec![],
        /// Whether the `.git` of a repository that still exists counts too.
        git: bool = false,
    }

    /// Saves what is in a folder.
    struct XCheckpointCreate {
        path: FilePath,
    } optional {
        /// A checkpoint with a name is kept until it is deleted.
        name: Option<String> = None,
        /// Whether it takes the place of one that has the name.
        replace: bool = false,
        /// For people.
        note: Option<String> = None,
        sieve: Sieve = Sieve::new(),
        /// Whether every file is read, even if its size and times are as they were.
        verify: bool = false,
        /// Whether the folder may be `/` or a home folder.
        any_folder: bool = false,
    }

    /// Lists a folder's checkpoints, oldest first.
    struct XCheckpointList {
        path: FilePath,
    } optional {
        /// Only those with a higher id.
        after: u64 = 0,
    }

    /// Deletes checkpoints, and all that only they hold.
    struct XCheckpointDelete {
        path: FilePath,
        checkpoints: Vec<String> [1..],
    }

    /// Compares a checkpoint with a later one, or with the present.
    struct XCheckpointDiff {
        path: FilePath,
        /// A name, or an id.
        from: String,
    } optional {
        to: Option<String> = None,
        selection: Selection = Selection::new(),
        count_lines: bool = false,
        patch: Option<PatchKind> = None,
        /// The patch ends with the file that brings it to this size.
        patch_bytes: Option<u64> = None,
        verify: bool = false,
    }

    /// Saves the present, and then makes a folder as it was at a checkpoint.
    struct XCheckpointRestore {
        path: FilePath,
        checkpoint: String,
    } optional {
        selection: Selection = Selection::new(),
        /// A later checkpoint. Only what changed between the two is taken back.
        until: Option<String> = None,
        dry_run: bool = false,
        verify: bool = false,
    }

    /// Packs a checkpoint, with all that it holds.
    struct XCheckpointExport {
        path: FilePath,
        checkpoint: String,
    }

    /// Adds an exported checkpoint to those of a folder.
    struct XCheckpointImport {
        path: FilePath,
        bundle: ParcelToSend,
    } optional {
        /// In place of the name that it had.
        name: Option<String> = None,
        /// Whether the folder, which must be empty or missing, is then filled from it.
        fork: bool = false,
        any_folder: bool = false,
    }

    /// Tells how far a call about checkpoints or a sync has got.
    struct XCheckpointProgress {
        target_operation_id: String,
    }

    /// Lists a folder with its hashes, for a sync.
    struct XSyncList {
        path: FilePath,
    } optional {
        sieve: Sieve = Sieve::new(),
        /// Listings that the host has. What one of them holds is not sent again.
        known: Vec<Sha256Digest> [..=64] = vec![],
        any_folder: bool = false,
    }

    /// Packs some files of a folder, for a sync.
    struct XSyncFetch {
        path: FilePath,
        wanted: ParcelToSend,
    }

    /// Makes the changes that a sync has planned.
    struct XSyncApply {
        path: FilePath,
        order: ParcelToSend,
    }
}

extension_results! {
    /// A folder as it was at one time.
    struct Checkpoint {
        /// It grows with each checkpoint of the folder.
        id: u64,
        name: Option<String>,
        note: Option<String>,
        created_at: Timestamp,
        /// How many files, folders and links it has.
        entries: u64,
        /// The size of its files together.
        bytes: u64,
        /// How many paths it leaves out. A folder counts once.
        left_out: u64,
        /// It has only what a sync replaced, so to restore it removes nothing.
        partial: bool,
    }

    struct XCheckpointSaved {
        checkpoint: Checkpoint,
        /// The first of the paths that it leaves out.
        left_out: Vec<SkippedEntry>,
        /// How much the store has grown.
        stored_bytes: u64,
        /// How many old checkpoints without a name have gone to make room.
        evicted: u64,
        /// How many commands were running, and may have been writing.
        running_commands: u64,
    }

    struct XCheckpointListResult {
        checkpoints: Vec<Checkpoint>,
        has_more: bool,
    }

    struct XCheckpointDiffResult {
        /// A `ChangeReport`, as JSON.
        report: Parcel,
        patch: Option<Parcel>,
    }

    struct XReported {
        /// A `ChangeReport`, as JSON.
        report: Parcel,
    }

    struct XPacked {
        pack: Parcel,
    }

    struct XCheckpointProgressResult {
        /// Null unless that call is running.
        progress: Option<Progress>,
    }

    /// It counts entries while listing, and else bytes.
    struct Progress {
        stage: Stage,
        done: u64,
        /// It is 0 if unknown.
        total: u64,
    }

    /// What a diff has found, or what a restore or a sync has done.
    #[derive(Default)]
    struct ChangeReport {
        /// In the byte order of their paths.
        changes: Vec<PathChange>,
        /// What was left alone on purpose.
        passed_over: Vec<SkippedEntry>,
        /// What was asked for, and is not done.
        failed: Vec<SkippedEntry>,
        /// The id of the checkpoint that has what was replaced or removed.
        undo: Option<u64>,
    }

    struct PathChange {
        /// Bytes that are not UTF-8 are replaced.
        relative_path: String,
        kind: ChangeKind,
        before: Option<PathState>,
        after: Option<PathState>,
        /// Both are null unless lines were counted, and for a binary file.
        added_lines: Option<u64>,
        removed_lines: Option<u64>,
    }

    struct PathState {
        kind: FileKind,
        permissions: Option<u32>,
        size_bytes: Option<u64>,
    }
}

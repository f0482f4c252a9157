//! What goes beyond EIP 0.3. Unlike the standard messages, these may gain fields.

use super::{
    CommandEnvironment, CommandRequest, ContentDigest, FileOpenReaderResult, FilePath,
    ProcessStatus,
};
use crate::Data;

words! {
    /// What happens when a stream of output reaches `max_output_bytes_per_stream`.
    #[non_exhaustive]
    enum Overflow {
        /// The command is killed, as in EIP 0.3.
        Kill,
        /// The oldest bytes are dropped.
        KeepNewest,
        /// It never does: what has been read is dropped, and the command waits for its reader.
        Pace,
    }

    #[non_exhaustive]
    enum ChangeKind { Created, Modified, Removed, }
}

objects! {
    struct TerminalSize {
        columns: u16 [2..=1000],
        rows: u16 [2..=250],
    }
}

extension_params! {
    /// Names the daemon, its extension methods and what it promises beyond EIP 0.3.
    struct XDescribe {}

    /// Lists the parked Sessions.
    struct XSessionList {}

    /// Lets the Session outlive its connection, for the sake of its commands.
    struct XSessionPark {}

    /// Lists the commands that have a handle, oldest first.
    struct XProcessList {} optional {
        /// The last handle of the page before.
        after: Option<String> = None,
    }

    /// Like `process.start`, with a terminal, or another way to treat output and descendants.
    struct XProcessStart {
        request: CommandRequest,
    } optional {
        /// Runs it on a terminal, whose output is its stdout.
        terminal: Option<TerminalSize> = None,
        /// Gives it one pipe for stdout and stderr.
        merge_stderr: bool = false,
        /// Lets what its first process leaves behind run on.
        keep_descendants: bool = false,
        overflow: Overflow = Overflow::Kill,
    }

    /// Changes the size of a command's terminal.
    struct XTerminalResize {
        handle: String [1..],
        size: TerminalSize,
    }

    /// Gives what a command's terminal shows, as plain text.
    struct XTerminalScreen {
        handle: String [1..],
    } optional {
        /// First waits until the command has printed nothing for this long, or for ten times as long in all.
        quiet_ms: u64 [..=60_000] = 0,
    }

    /// Runs a script in a shell that lasts from call to call.
    struct XShellRun {
        /// The shell's. It is started if need be.
        name: String [1..=128],
        script: String,
    } optional {
        /// Counts only if this call starts the shell.
        environment: CommandEnvironment = CommandEnvironment::new(),
    }

    /// Ends a lasting shell, and all that it started.
    struct XShellClose {
        name: String [1..=128],
    }

    /// Starts to record the changes below a folder.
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

    /// Connects to a TCP port on the Device's loopback, and gives a transfer for each direction.
    struct XPortConnect {
        port: u16 [1..],
    }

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

    /// Opens an upload that replaces a file only if its content is still the one expected.
    struct XFileOpenWriter {
        path: FilePath,
        expected_digest: ContentDigest,
    }
}

extension_results! {
    /// The result of a method that has nothing to tell.
    struct XDone {}

    struct XDescribeResult {
        name: String,
        version: String,
        /// The `x.` methods that this daemon answers.
        methods: Vec<String>,
        /// A Session remembers this many ids of collected records, and refuses to run them again.
        remembered_operation_ids: u64,
    }

    struct XSessionListResult {
        session_ids: Vec<String>,
    }

    struct XProcessListResult {
        processes: Vec<ProcessSummary>,
        has_more: bool,
    }

    struct ProcessSummary {
        handle: String,
        /// For people to read: a script, or a program and its quoted arguments. A long one is cut.
        command_line: String,
        status: ProcessStatus,
    }

    struct Screen {
        /// One for each row, without the spaces at its end.
        lines: Vec<String>,
        /// From 0.
        cursor_row: u16,
        /// From 0.
        cursor_column: u16,
        size: TerminalSize,
    }

    struct XShellRunResult {
        /// Absent if the shell was killed.
        exit_code: Option<i32>,
        timed_out: bool,
        /// The shell ended during this call, or since the one before, and its state is gone.
        state_lost: bool,
        /// The shell's, unless it has ended.
        working_directory: Option<String>,
        stdout: OutputSlice,
        stderr: OutputSlice,
    }

    /// A part of a stream of output.
    struct OutputSlice {
        reference: String,
        /// The first offset that is still kept.
        start_offset: u64,
        end_offset: u64,
        /// How many bytes before that are lost.
        dropped_bytes: u64,
        /// The first bytes of the part.
        preview: Data,
    }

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
        /// Empty for the watched folder itself.
        relative_path: String,
    }

    struct XPortConnectResult {
        /// What the port sends.
        reader: String,
        /// What it is sent.
        writer: String,
    }

    struct XArchiveOpenReaderResult {
        opened: FileOpenReaderResult,
        archive_bytes: u64,
        /// Entries that cannot be read, have names that are not UTF-8, or are no file, folder or link.
        skipped_entries: u64,
    }
}

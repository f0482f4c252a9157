//! Other ways to start a command, terminals and lasting shells.

use crate::Data;
use crate::types::{CommandEnvironment, CommandRequest, FilePath, ProcessStatus, WaitCondition};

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
}

objects! {
    struct TerminalSize {
        columns: u16 [2..=1000],
        rows: u16 [2..=250],
    }
}

extension_params! {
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
        /// Has the daemon answer what the command asks its terminal, because no real one will.
        answer_queries: bool = false,
    }

    /// Like `process.wait`, and can be sent beside the call that starts the command.
    struct XProcessFollow {
        /// That call's operation id.
        started_by: String [1..],
        condition: WaitCondition,
    }

    /// Opens an upload that leads to a command's standard input.
    struct XProcessOpenStdin {
        handle: String [1..],
    }

    /// Opens a download of a stream of output, which goes on while the command prints.
    struct XOutputOpenReader {
        reference: String [1..],
        start_offset: u64,
    } optional {
        end_offset: Option<u64> = None,
    }

    /// Tells what a standard status cannot say of how a command ended.
    struct XProcessExplain {
        /// One of the command's two streams, which `shell.exec` and a lasting shell give too.
        reference: String [1..],
    }

    /// Copies a part of a stream to a private file on the Device, which goes with the Session.
    struct XOutputSave {
        reference: String [1..],
        start_offset: u64,
        end_offset: u64,
        /// The file is made somewhere below this folder.
        folder: FilePath,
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
        /// Where the shell starts, if this call starts it.
        cwd: Option<FilePath> = None,
        /// A script that runs first, if this call starts the shell.
        setup: String = String::new(),
    }

    /// Ends a lasting shell, and all that it started.
    struct XShellClose {
        name: String [1..=128],
    }
}

extension_results! {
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

    struct XProcessOpenStdinResult {
        writer: String,
    }

    struct XOutputOpenReaderResult {
        reader: String,
    }

    struct XProcessExplainResult {
        /// The signal that ended the first process.
        signal: Option<NumberedSignal>,
        /// Present if it was killed, or exited with 137, after the kernel had run out of memory.
        out_of_memory: Option<OutOfMemory>,
        /// For people to read: why the daemon gave the command up.
        failure: Option<String>,
    }

    struct NumberedSignal {
        /// As the Device's kernel counts.
        number: i32,
        /// Such as `SIGSEGV`.
        name: String,
    }

    struct OutOfMemory {
        /// The limit of the daemon's control group, if it has one.
        limit_bytes: Option<u64>,
    }

    struct XOutputSaveResult {
        path: FilePath,
        /// The offset of the file's first byte. It is later than was asked if the oldest are gone.
        start_offset: u64,
    }

    struct Screen {
        /// One for each row, without the spaces at its end.
        lines: Vec<String>,
        /// From 0.
        cursor_row: u16,
        /// From 0.
        cursor_column: u16,
        size: TerminalSize,
        /// The command's, at that moment. An older daemon leaves it out.
        #[serde(default)]
        status: Option<ProcessStatus>,
    }

    struct XShellRunResult {
        /// Absent if the script was interrupted, or the shell was killed.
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
}

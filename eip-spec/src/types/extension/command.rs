//! Other ways to start a command, terminals and lasting shells.

use crate::Data;
use crate::types::{CommandEnvironment, CommandRequest, ProcessStatus};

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
}

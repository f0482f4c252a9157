//! Commands, their input and their output.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FilePath, Receipt};
use crate::{Data, Timestamp};

words! {
    #[non_exhaustive]
    enum Phase { Starting, Running, Exited, Signaled, TimedOut, Cancelled, Failed, } + Unrecognized

    #[non_exhaustive]
    enum TerminationReason { Exit, Signal, Timeout, Cancelled, OutputLimit, BackendLost, } + Unrecognized

    /// The signals that a status can name.
    #[non_exhaustive]
    enum Signal { Interrupt, Terminate, Kill, } + Unrecognized

    /// The signals that `process.signal` can send.
    enum RequestedSignal { Interrupt, Terminate, }

    /// Whether the command's whole tree is gone and both streams are closed.
    #[non_exhaustive]
    enum Cleanup { Pending, Complete, ResidualConfined, Failed, } + Unrecognized

    enum WaitCondition {
        /// The first process has ended.
        InitialTerminal,
        /// And `cleanup` is no longer `pending`.
        TreeCleaned,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum CommandSpec {
    /// A program and its arguments, with no shell between.
    Argv {
        executable_spec: Executable,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        arguments: Vec<String>,
    },
    /// A script for one of the Session's shell profiles.
    Shell {
        profile_id: String,
        script: String,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        login: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Executable {
    /// Sought where the daemon is configured to look, not in the request's `PATH`.
    Name {
        name: String,
    },
    Path {
        path: FilePath,
    },
}

objects! {
    struct CommandRequest {
        command: CommandSpec,
    } optional {
        /// The Session's working directory, unless given.
        cwd: Option<FilePath> = None,
        environment: CommandEnvironment = CommandEnvironment::new(),
        limits: CommandLimits = CommandLimits::new(),
        initial_stdin: Option<Data> = None,
        keep_stdin_open: bool = false,
    }

    /// Changes to the environment that commands inherit. `set` wins over `unset`.
    struct CommandEnvironment {} optional {
        set: BTreeMap<String, String> = BTreeMap::new(),
        unset: Vec<String> = vec![],
    }

    struct CommandLimits {} optional {
        wall_time_ms: Option<u64> = None,
        /// Initial and later input together.
        stdin_bytes: Option<u64> = None,
        process_count: Option<u64> = None,
        memory_bytes: Option<u64> = None,
        cpu_time_ms: Option<u64> = None,
    }

    struct ProcessStatus {
        phase: Phase,
        cleanup: Cleanup,
    } optional {
        termination_reason: Option<TerminationReason> = None,
        exit_code: Option<i32> = None,
        signal: Option<Signal> = None,
        started_at: Option<Timestamp> = None,
        ended_at: Option<Timestamp> = None,
    }

    struct ProcessInfo {
        handle: String [1..],
        device_id: String [1..],
        session_id: String [1..],
        generation: u64 [1..],
        status: ProcessStatus,
        stdin_open: bool,
        output: ProcessOutput,
    }

    struct ProcessOutput {
        stdout: OutputInfo,
        stderr: OutputInfo,
    }

    struct OutputInfo {
        reference: String [1..],
        /// The stream has ended.
        producer_complete: bool,
        /// It has ended, and no byte was dropped.
        content_complete: bool,
        produced_bytes: u64,
        retained_bytes: u64,
        /// The first bytes of the stream.
        preview: Data,
    }

    /// Runs a command to its end.
    struct ShellExec {
        request: CommandRequest,
    }

    struct ShellExecResult {
        status: ProcessStatus,
        output: ProcessOutput,
        receipt: Receipt,
    }

    /// Starts a command, and gives a handle to it.
    struct ProcessStart {
        request: CommandRequest,
    }

    /// Ends a command's whole tree.
    struct ProcessKill {
        handle: String [1..],
    }

    struct ProcessChangeResult {
        process: ProcessInfo,
        receipt: Receipt,
    }

    /// Describes a command.
    struct ProcessInspect {
        handle: String [1..],
    }

    /// Waits for a command to end.
    struct ProcessWait {
        handle: String [1..],
        condition: WaitCondition,
    }

    struct ProcessResult {
        process: ProcessInfo,
    }

    /// Writes to a command's standard input.
    struct ProcessWriteStdin {
        handle: String [1..],
        data: Data,
    } optional {
        close_after_write: bool = false,
    }

    struct ProcessWriteStdinResult {
        /// Fewer than were sent if the command closed its end, or time ran out.
        accepted_bytes: u64,
        stdin_open: bool,
        receipt: Receipt,
    }

    /// Closes a command's standard input.
    struct ProcessCloseStdin {
        handle: String [1..],
    }

    struct ProcessCloseStdinResult {
        /// Always false.
        stdin_open: bool,
        receipt: Receipt,
    }

    /// Signals a command's process group, and does not wait.
    struct ProcessSignal {
        handle: String [1..],
        signal: RequestedSignal,
    }

    struct ProcessSignalResult {
        accepted: bool,
        process: ProcessInfo,
        receipt: Receipt,
    }

    /// Gives up the handle of a finished command. Its output stays readable.
    struct ProcessRelease {
        handle: String [1..],
    }

    /// Deletes one stream of output.
    struct OutputRelease {
        reference: String [1..],
    }

    struct ReleaseResult {
        released: bool,
        receipt: Receipt,
    }

    /// Reads a page of output, without consuming it.
    struct OutputRead {
        reference: String [1..],
        start_offset: u64,
    } optional {
        /// How long to wait at the end of an open stream.
        wait_ms: u64 = 0,
    }

    struct OutputReadResult {
        start_offset: u64,
        next_offset: u64,
        data: Data,
        output: OutputInfo,
    }
}

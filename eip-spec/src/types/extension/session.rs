//! What a daemon offers and holds, and Sessions that outlive their host.

use super::ProcessSummary;
use crate::{DevicePath, Timestamp};

extension_params! {
    /// Names the daemon, its extension methods and what it promises beyond EIP 0.3.
    struct XDescribe {}

    /// Reads the newest part of the daemon's own log.
    struct XLogRead {}

    /// Opens a Session whose commands and file calls run as another user.
    struct XSessionOpen {
        /// A name or a uid, and perhaps `:` and a group's name or gid.
        user: String [1..=512],
    } optional {
        working_directory: Option<DevicePath> = None,
        expected_device_id: Option<String> [1..] = None,
        expected_generation: Option<u64> [1..] = None,
    }

    /// Lists the parked Sessions.
    struct XSessionList {}

    /// Gives the limits of the daemon's own control group, such as a container's, and their use.
    struct XDeviceCgroup {}

    /// Lists the Sessions of every host, with the commands that run in them.
    struct XSessionSurvey {}

    /// Closes any host's Session, as `session.close` does.
    struct XSessionEnd {
        session_id: String [1..],
    }

    /// Lets the Session outlive its connection, for the sake of its commands.
    struct XSessionPark {}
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
        /// For people to read: each promise that this machine's kernel keeps the daemon from making.
        #[serde(default)]
        caveats: Vec<String>,
    }

    struct XLogReadResult {
        /// Whole lines, oldest first. Their form is the daemon's own.
        text: String,
    }

    struct XSessionListResult {
        session_ids: Vec<String>,
    }

    /// A limit that is not set, or a figure that cannot be read, is null.
    struct XDeviceCgroupResult {
        memory_limit_bytes: Option<u64>,
        /// Without the cache of files that the kernel would give up first.
        memory_used_bytes: Option<u64>,
        /// In processors, and so it may be a fraction.
        cpu_limit: Option<f64>,
        cpu_used_usec: Option<u64>,
        /// Of processes and threads.
        pids_limit: Option<u64>,
        pids_used: Option<u64>,
    }

    struct XSessionSurveyResult {
        /// Oldest first.
        sessions: Vec<SessionSummary>,
    }

    struct SessionSummary {
        session_id: String,
        opened_at: Timestamp,
        /// The name of the token that last used it.
        token: Option<String>,
        /// The address that that request came from.
        peer: Option<String>,
        /// What its `X-Forwarded-For` said, which anyone can write.
        forwarded_for: Option<String>,
        /// For people to read: attached, disconnected, parked or lasting.
        state: String,
        working_directory: DevicePath,
        /// Null if the Session did not answer in time.
        commands: Option<Vec<ProcessSummary>>,
    }

    struct XSessionEndResult {
        /// False if there was no such Session.
        was_open: bool,
    }
}

//! What goes beyond EIP 0.3. Unlike the standard messages, these may gain fields.

use super::ProcessStatus;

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
}

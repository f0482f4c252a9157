//! What a daemon offers, and Sessions that outlive their host.

extension_params! {
    /// Names the daemon, its extension methods and what it promises beyond EIP 0.3.
    struct XDescribe {}

    /// Reads the newest part of the daemon's own log.
    struct XLogRead {}

    /// Lists the parked Sessions.
    struct XSessionList {}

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
    }

    struct XLogReadResult {
        /// Whole lines, oldest first. Their form is the daemon's own.
        text: String,
    }

    struct XSessionListResult {
        session_ids: Vec<String>,
    }
}

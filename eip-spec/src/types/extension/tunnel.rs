//! Tunnels, listeners, and transfers that outlast a connection.

extension_params! {
    /// Connects to a TCP port on the Device's loopback, and gives a transfer for each direction.
    struct XPortConnect {
        port: u16 [1..],
    }

    /// Listens at a TCP port on the Device's loopback.
    struct XPortListen {
        port: u16 [1..],
    }

    /// Answers the Device's DNS queries with stand-in addresses, and listens at those.
    struct XPortCatch {
        /// For each stand-in.
        ports: Vec<u16> [1..=32],
    } optional {
        /// For `127.0.0.1`.
        loopback_ports: Vec<u16> [..=32] = vec![],
    }

    /// Tells of the attempts to connect that a listener of `x.port.catch` has not got.
    struct XPortMissed {
        listener: String [1..],
        /// 0, or an earlier `next_cursor`.
        cursor: u64,
    }

    /// Waits for a connection to a listener, and gives a transfer for each direction.
    struct XPortAccept {
        listener: String [1..],
        wait_ms: u64,
    }

    /// Stops listening. The connections that were accepted go on.
    struct XPortClose {
        listener: String [1..],
    }

    /// Tells what the Session's gateway has lately blocked, or failed to reach.
    struct XEgressNotices {
        /// 0, or an earlier `next_cursor`.
        cursor: u64,
    }

    /// Ends a transfer as RESET does. Unlike a frame, it can be sent until it is answered.
    struct XTransferEnd {
        handle: String [1..],
    }
}

extension_results! {
    struct XPortConnectResult {
        /// What the port sends.
        reader: String,
        /// What it is sent.
        writer: String,
    }

    struct XPortListenResult {
        listener: String,
    }

    struct XPortMissedResult {
        /// Those looked up since the cursor, to which no connection has come after that.
        names: Vec<String>,
        /// How many connections were refused on the Device since it began to listen.
        refused: u64,
        /// How often since then an address that has no route was dialled.
        unroutable: u64,
        next_cursor: u64,
    }

    struct XPortAcceptResult {
        /// Null if none came in time.
        connection: Option<Accepted>,
    }

    struct Accepted {
        reader: String,
        writer: String,
        /// The name whose stand-in was dialled, or null for the loopback.
        name: Option<String>,
        port: u16,
    }

    struct XEgressNoticesResult {
        /// For people to read, each with what would allow it. Oldest first.
        notices: Vec<String>,
        next_cursor: u64,
    }
}

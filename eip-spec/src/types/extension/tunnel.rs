//! Tunnels, and transfers that outlast a connection.

extension_params! {
    /// Connects to a TCP port on the Device's loopback, and gives a transfer for each direction.
    struct XPortConnect {
        port: u16 [1..],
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
}

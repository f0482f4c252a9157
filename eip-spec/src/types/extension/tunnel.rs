//! Tunnels.

extension_params! {
    /// Connects to a TCP port on the Device's loopback, and gives a transfer for each direction.
    struct XPortConnect {
        port: u16 [1..],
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

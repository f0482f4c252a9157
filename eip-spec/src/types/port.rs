//! TCP listeners on the Device.

use crate::Timestamp;

words! {
    enum PortProtocol { Tcp, }

    enum PortAddress { Loopback, Any, }

    enum PortStatus { Listening, NotListening, Unknown, } else Unknown

    enum DesiredPortStatus { Listening, NotListening, }
}

objects! {
    struct PortTarget {
        protocol: PortProtocol,
        address: PortAddress,
        port: u16 [1..],
    }

    /// Tells whether something listens on a port.
    struct PortInspect {
        target: PortTarget,
    }

    /// Waits until something listens on a port, or nothing does. It needs a `timeout_ms`.
    struct PortWait {
        target: PortTarget,
        desired_status: DesiredPortStatus,
    }

    struct PortResult {
        observation: PortObservation,
    }

    struct PortObservation {
        target: PortTarget,
        status: PortStatus,
        observed_at: Timestamp,
    } optional {
        managed_process: Option<String> [1..] = None,
    }
}

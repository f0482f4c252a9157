//! Devices and Sessions.

use super::{Boundary, EgressPolicy, EgressStatus};
use crate::DevicePath;

words! {
    enum PathStyle { Posix, Windows, }

    #[non_exhaustive]
    enum OperatingSystem { Linux, Macos, Windows, } + Unrecognized
}

objects! {
    /// Agrees on a protocol version, and describes the Device.
    struct Initialize {
        supported_protocol_versions: Vec<String> [1..],
        client: Software,
    } optional {
        expected_device_id: Option<String> [1..] = None,
    }

    struct InitializeResult {
        protocol_version: String,
        /// Its `name` is `a13n-envd` for every daemon: published clients accept no other.
        server: Software,
        descriptor: DeviceDescriptor,
    }

    struct Software {
        name: String,
        version: String,
    }

    /// Describes the Device.
    struct DeviceDescribe {}

    struct DeviceDescribeResult {
        descriptor: DeviceDescriptor,
    }

    struct DeviceDescriptor {
        device_id: String [1..],
        /// Random, and new at each start of the daemon.
        generation: u64 [1..],
        path_style: PathStyle,
        default_working_directory: DevicePath,
        directory_discovery: bool,
        limits: Limits,
        lifecycle: Lifecycle,
        boundary: Boundary,
    } optional {
        display_name: Option<String> [..=256] = None,
        description: Option<String> [..=4096] = None,
        available_methods: Vec<String> = vec![],
        system_info: Option<SystemInfo> = None,
    }

    struct SystemInfo {
        os: OperatingSystem,
    } optional {
        os_version: Option<String> [..=256] = None,
        kernel_version: Option<String> [..=256] = None,
        architecture: Option<String> [..=64] = None,
        cpu_model: Option<String> [..=256] = None,
    }

    /// The limits that a host must know. Counts are per Session.
    struct Limits {
        max_request_bytes: u64 [1..],
        max_response_bytes: u64 [1..],
        max_concurrent_operations: u64 [1..],
        max_processes: u64 [1..],
        max_operation_duration_ms: u64 [1..],
        max_output_preview_bytes: u64 [1..],
        max_output_bytes_per_stream: u64 [1..],
        max_transfer_frame_bytes: u64 [26..],
        max_concurrent_file_transfers: u64 [1..],
        max_file_transfer_bytes: u64 [1..],
        max_file_bytes: u64 [1..],
    }

    struct Lifecycle {
        /// A Session closes after this long without a request.
        idle_timeout_ms: u64 [1..],
        /// A Session closes after this long without its carrier.
        disconnect_grace_ms: u64 [1..],
    }

    /// Lists the folders in a folder, so that a host can choose a working directory.
    struct DirectoryList {
        expected_device_id: String [1..],
        expected_generation: u64 [1..],
        path: DevicePath,
        limit: u64 [1..],
    } optional {
        offset: u64 = 0,
    }

    struct DirectoryListResult {
        /// With symbolic links resolved.
        path: DevicePath,
    } optional {
        parent_path: Option<DevicePath> = None,
        entries: Vec<DirectoryEntry> = vec![],
        next_offset: Option<u64> = None,
    }

    struct DirectoryEntry {
        name: String,
        path: DevicePath,
    }

    /// Opens a Session, which owns commands, output, transfers and a ledger.
    struct SessionOpen {
        expected_device_id: String [1..],
        expected_generation: u64 [1..],
        protocol_version: String,
    } optional {
        working_directory: Option<DevicePath> = None,
        required_methods: Vec<String> = vec![],
        egress: Option<EgressPolicy> = None,
    }

    /// Moves a Session to this connection.
    struct SessionAttach {}

    /// Describes the Session.
    struct EnvironmentDescribe {}

    struct SessionResult {
        descriptor: SessionDescriptor,
    }

    struct SessionDescriptor {
        device_id: String [1..],
        generation: u64 [1..],
        session_id: String [1..],
        working_directory: DevicePath,
        limits: Limits,
        execution_features: ExecutionFeatures,
        lifecycle: Lifecycle,
        boundary: Boundary,
    } optional {
        available_methods: Vec<String> = vec![],
        shell_profiles: Vec<ShellProfile> = vec![],
        egress: Option<EgressStatus> = None,
    }

    struct ExecutionFeatures {
        process_count_limit: bool,
        memory_bytes_limit: bool,
        cpu_time_limit: bool,
        signal_interrupt: bool,
        signal_terminate: bool,
    }

    struct ShellProfile {
        profile_id: String [1..],
        display_name: String,
        supports_login_mode: bool,
        max_script_bytes: u64,
    }

    /// Confirms that the Session is usable. Ordinary methods wait for the first such call.
    struct EnvironmentReadiness {}

    struct EnvironmentReadinessResult {
        ready: bool,
        device_id: String [1..],
        generation: u64 [1..],
        session_id: String [1..],
    }

    /// Renews the Session's idle timeout.
    struct SessionKeepalive {}

    struct SessionKeepaliveResult {
        /// Always true.
        alive: bool,
    }

    /// Ends the Session and all that it owns.
    struct SessionClose {}

    struct SessionCloseResult {
        /// Always true.
        closed: bool,
    }
}

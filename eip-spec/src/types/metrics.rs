//! Samples of a Device's load. A figure that could not be read is absent, never zero.

use std::collections::BTreeMap;

use crate::Timestamp;

tagged! {
    enum CpuLimit by "kind" {
        Unlimited {},
        Limited { quota_usec: u64, period_usec: u64 },
    }

    enum MemoryLimit by "kind" {
        Unlimited {},
        Limited { bytes: u64 },
    }
}

objects! {
    /// Gives the latest sample of the Device's load.
    struct DeviceMetrics {
        expected_device_id: String [1..],
        expected_generation: u64 [1..],
    }

    struct DeviceMetricsResult {
        device_id: String [1..],
        generation: u64 [1..],
        sample_interval_ms: u64 [1000..=60000],
    } optional {
        sample: Option<MetricsSample> = None,
    }

    struct MetricsSample {
        sequence: u64 [1..],
        sampled_at: Timestamp,
        sample_age_ms: u64,
        collection_duration_ms: u64,
        system: SystemMetrics,
    } optional {
        cgroup_v2: Option<CgroupMetrics> = None,
        filesystems: BTreeMap<String, FilesystemObservation> = BTreeMap::new(),
        network: Option<NetworkMetrics> = None,
        disks: Option<DiskMetrics> = None,
        connections: Option<ConnectionMetrics> = None,
        daemon: Option<DaemonMetrics> = None,
        local_filesystems: Option<FilesystemInventory> = None,
    }

    struct SystemMetrics {} optional {
        cpu_busy_percent: Option<f64> = None,
        cpu_time_seconds: Option<CpuTimeSeconds> = None,
        logical_cpu_count: Option<u32> [1..] = None,
        pressure: Option<Pressures> = None,
        memory_total_bytes: Option<u64> = None,
        memory_available_bytes: Option<u64> = None,
        memory_wired_bytes: Option<u64> = None,
        memory_compressed_bytes: Option<u64> = None,
        memory_cache_bytes: Option<u64> = None,
        swap_used_bytes: Option<u64> = None,
        swap_total_bytes: Option<u64> = None,
        commit_total_bytes: Option<u64> = None,
        commit_limit_bytes: Option<u64> = None,
        process_count: Option<u64> = None,
        thread_count: Option<u64> = None,
        handle_count: Option<u64> = None,
    }

    struct CpuTimeSeconds {} optional {
        user: Option<f64> = None,
        nice: Option<f64> = None,
        system: Option<f64> = None,
        idle: Option<f64> = None,
        iowait: Option<f64> = None,
        irq: Option<f64> = None,
        softirq: Option<f64> = None,
        steal: Option<f64> = None,
    }

    struct Pressures {} optional {
        cpu: Option<Pressure> = None,
        memory: Option<Pressure> = None,
        io: Option<Pressure> = None,
    }

    struct Pressure {} optional {
        some: Option<PressureLevel> = None,
        full: Option<PressureLevel> = None,
    }

    struct PressureLevel {
        avg10_percent: f64,
        avg60_percent: f64,
        avg300_percent: f64,
        total_usec: u64,
    }

    struct CgroupMetrics {
        memory_events: MemoryEvents,
        pressure: Pressures,
    } optional {
        cpu_usage_usec: Option<u64> = None,
        cpu_user_usec: Option<u64> = None,
        cpu_system_usec: Option<u64> = None,
        cpu_periods_total: Option<u64> = None,
        cpu_throttled_periods_total: Option<u64> = None,
        cpu_throttled_usec: Option<u64> = None,
        cpu_max: Option<CpuLimit> = None,
        memory_current_bytes: Option<u64> = None,
        memory_max: Option<MemoryLimit> = None,
        pids_current: Option<u64> = None,
        pids_limit: Option<u64> = None,
        pids_unlimited: Option<bool> = None,
        io: Option<DiskMetrics> = None,
    }

    struct MemoryEvents {} optional {
        low: Option<u64> = None,
        high: Option<u64> = None,
        max: Option<u64> = None,
        oom: Option<u64> = None,
        oom_kill: Option<u64> = None,
        oom_group_kill: Option<u64> = None,
    }

    struct FilesystemInventory {
        truncated: bool,
    } optional {
        filesystems: BTreeMap<String, FilesystemObservation> = BTreeMap::new(),
    }

    struct FilesystemObservation {} optional {
        metrics: Option<FilesystemMetrics> = None,
    }

    struct FilesystemMetrics {
        total_bytes: u64,
        available_bytes: u64,
        free_bytes: u64,
    } optional {
        total_inodes: Option<u64> = None,
        free_inodes: Option<u64> = None,
        available_inodes: Option<u64> = None,
    }

    struct NetworkMetrics {
        truncated: bool,
    } optional {
        interfaces: BTreeMap<String, InterfaceMetrics> = BTreeMap::new(),
    }

    struct InterfaceMetrics {
        identity: String [..=128],
    } optional {
        received_bytes: Option<u64> = None,
        transmitted_bytes: Option<u64> = None,
        received_packets: Option<u64> = None,
        transmitted_packets: Option<u64> = None,
        receive_errors: Option<u64> = None,
        transmit_errors: Option<u64> = None,
        receive_drops: Option<u64> = None,
        transmit_drops: Option<u64> = None,
    }

    struct DiskMetrics {
        truncated: bool,
    } optional {
        devices: BTreeMap<String, DiskIoMetrics> = BTreeMap::new(),
    }

    struct DiskIoMetrics {
        identity: String [..=128],
    } optional {
        read_bytes: Option<u64> = None,
        written_bytes: Option<u64> = None,
        read_operations: Option<u64> = None,
        write_operations: Option<u64> = None,
        read_time_ms: Option<u64> = None,
        write_time_ms: Option<u64> = None,
        busy_time_ms: Option<u64> = None,
        weighted_time_ms: Option<u64> = None,
        in_progress: Option<u64> = None,
    }

    struct ConnectionMetrics {} optional {
        tcp_total: Option<u64> = None,
        tcp_states: BTreeMap<String, u64> = BTreeMap::new(),
        udp_sockets: Option<u64> = None,
    }

    struct DaemonMetrics {
        sessions: u64,
        connections: u64,
    } optional {
        processes: Option<u64> = None,
        transfers: Option<u64> = None,
        retained_output_bytes: Option<u64> = None,
    }
}

//! The machine's figures. What cannot be read is left out.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use eip_spec::types::*;
use procfs_core::net::{InterfaceDeviceStatus, TcpNetEntries, TcpState, UdpNetEntries};
use procfs_core::process::MountInfos;
use procfs_core::{DiskStats, ExplicitSystemInfo, FromRead, FromReadSI, KernelStats, Meminfo};

/// What the parsers need to know of this machine. No figure here depends on when it was booted.
fn machine() -> ExplicitSystemInfo {
    ExplicitSystemInfo {
        boot_time_secs: 0,
        ticks_per_second: rustix::param::clock_ticks_per_second(),
        page_size: rustix::param::page_size() as u64,
        is_little_endian: cfg!(target_endian = "little"),
    }
}

pub(crate) fn processor_and_memory(earlier: Option<&CpuTimeSeconds>) -> SystemMetrics {
    let machine = machine();
    let kernel = KernelStats::from_file("/proc/stat", &machine).ok();
    let memory = Meminfo::from_file("/proc/meminfo").ok();
    let seconds =
        |ticks: Option<u64>| ticks.map(|ticks| ticks as f64 / machine.ticks_per_second as f64);
    let times = kernel.as_ref().map(|KernelStats { total, .. }| CpuTimeSeconds {
        user: seconds(total.user.into()),
        nice: seconds(total.nice.into()),
        system: seconds(total.system.into()),
        idle: seconds(total.idle.into()),
        iowait: seconds(total.iowait),
        irq: seconds(total.irq),
        softirq: seconds(total.softirq),
        steal: seconds(total.steal),
    });
    let mut pressure =
        super::cgroup::pressures(|resource| Path::new("/proc/pressure").join(resource));
    // The kernel prints zeros there, which mean nothing for a whole machine.
    pressure.cpu.iter_mut().for_each(|cpu| cpu.full = None);
    SystemMetrics {
        cpu_busy_percent: earlier
            .zip(times.as_ref())
            .and_then(|(earlier, now)| busy_percent(earlier, now)),
        cpu_time_seconds: times,
        logical_cpu_count: kernel
            .and_then(|kernel| kernel.cpu_time.len().try_into().ok())
            .filter(|&count| count > 0),
        pressure: Some(pressure).filter(|pressure| *pressure != Pressures::new()),
        memory_total_bytes: memory.as_ref().map(|memory| memory.mem_total),
        memory_available_bytes: memory.as_ref().and_then(|memory| memory.mem_available),
        swap_total_bytes: memory.as_ref().map(|memory| memory.swap_total),
        swap_used_bytes: memory.map(|memory| memory.swap_total.saturating_sub(memory.swap_free)),
        ..SystemMetrics::new()
    }
}

fn busy_percent(earlier: &CpuTimeSeconds, now: &CpuTimeSeconds) -> Option<f64> {
    let busy = |at: &CpuTimeSeconds| {
        [at.user, at.nice, at.system, at.irq, at.softirq, at.steal]
            .into_iter()
            .flatten()
            .sum::<f64>()
    };
    let idle = |at: &CpuTimeSeconds| [at.idle, at.iowait].into_iter().flatten().sum::<f64>();
    let (busy, idle) = (busy(now) - busy(earlier), idle(now) - idle(earlier));
    (busy + idle > 0.0).then(|| (100.0 * busy / (busy + idle)).clamp(0.0, 100.0))
}

pub(crate) fn filesystem(path: &Path) -> FilesystemObservation {
    let metrics = rustix::fs::statvfs(path).ok().map(|volume| {
        let bytes = |blocks: u64| blocks.saturating_mul(volume.f_frsize);
        // A filesystem without an inode table says that it has none.
        let inodes = |count| (volume.f_files > 0).then_some(count);
        FilesystemMetrics {
            total_bytes: bytes(volume.f_blocks),
            available_bytes: bytes(volume.f_bavail),
            free_bytes: bytes(volume.f_bfree),
            total_inodes: inodes(volume.f_files),
            free_inodes: inodes(volume.f_ffree),
            available_inodes: inodes(volume.f_favail),
        }
    });
    FilesystemObservation { metrics }
}

/// The first `most`, and whether there were more.
pub(crate) fn capped<T>(
    most: usize,
    all: impl Iterator<Item = (String, T)>,
) -> (BTreeMap<String, T>, bool) {
    let all: BTreeMap<_, _> = all.collect();
    let is_truncated = all.len() > most;
    (all.into_iter().take(most).collect(), is_truncated)
}

pub(crate) fn local_filesystems() -> Option<FilesystemInventory> {
    const LOCAL: [&str; 12] = [
        "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "vfat", "exfat",
        "ntfs3", "overlay",
    ];
    let mounts = MountInfos::from_file("/proc/self/mountinfo").ok()?;
    let local = mounts.into_iter().filter(|mount| LOCAL.contains(&&*mount.fs_type));
    // Reversed, so that a volume's first mount stands for it.
    let (points, truncated) =
        capped(16, local.map(|mount| (mount.majmin, mount.mount_point)).rev());
    Some(FilesystemInventory {
        truncated,
        filesystems: points.into_iter().map(|(id, point)| (id, filesystem(&point))).collect(),
    })
}

pub(crate) fn network() -> Option<NetworkMetrics> {
    let InterfaceDeviceStatus(all) = FromRead::from_file("/proc/net/dev").ok()?;
    let interfaces = all.into_iter().map(|(name, counts)| {
        let index = fs::read_to_string(format!("/sys/class/net/{name}/ifindex"))
            .unwrap_or_else(|_| name.clone());
        let metrics = InterfaceMetrics {
            identity: index.trim().into(),
            received_bytes: Some(counts.recv_bytes),
            transmitted_bytes: Some(counts.sent_bytes),
            received_packets: Some(counts.recv_packets),
            transmitted_packets: Some(counts.sent_packets),
            receive_errors: Some(counts.recv_errs),
            transmit_errors: Some(counts.sent_errs),
            receive_drops: Some(counts.recv_drop),
            transmit_drops: Some(counts.sent_drop),
        };
        (name, metrics)
    });
    let (interfaces, truncated) = capped(64, interfaces);
    Some(NetworkMetrics { truncated, interfaces })
}

/// Whole disks that have been used. A partition would count its disk's work again.
pub(crate) fn disks() -> Option<DiskMetrics> {
    const SECTOR_BYTES: u64 = 512;
    let is_whole = |name: &str| !Path::new(&format!("/sys/class/block/{name}/partition")).exists();
    let DiskStats(all) = FromRead::from_file("/proc/diskstats").ok()?;
    let used =
        all.into_iter().filter(|disk| (disk.reads, disk.writes) != (0, 0) && is_whole(&disk.name));
    let devices = used.map(|disk| {
        let metrics = DiskIoMetrics {
            identity: format!("{}:{}", disk.major, disk.minor),
            read_bytes: disk.sectors_read.checked_mul(SECTOR_BYTES),
            written_bytes: disk.sectors_written.checked_mul(SECTOR_BYTES),
            read_operations: Some(disk.reads),
            write_operations: Some(disk.writes),
            read_time_ms: Some(disk.time_reading),
            write_time_ms: Some(disk.time_writing),
            busy_time_ms: Some(disk.time_in_progress),
            weighted_time_ms: Some(disk.weighted_time_in_progress),
            in_progress: Some(disk.in_progress),
        };
        (disk.name, metrics)
    });
    let (devices, truncated) = capped(64, devices);
    Some(DiskMetrics { truncated, devices })
}

pub(crate) fn sockets() -> Option<ConnectionMetrics> {
    let tcp = |path| TcpNetEntries::from_file(path, &machine()).ok().map(|all| all.0);
    let udp = |path| UdpNetEntries::from_file(path, &machine()).ok().map(|all| all.0.len() as u64);
    let mut tcp_states = BTreeMap::new();
    for socket in tcp("/proc/net/tcp")?.into_iter().chain(tcp("/proc/net/tcp6").unwrap_or_default())
    {
        let state = match socket.state {
            TcpState::Established => "established",
            TcpState::SynSent => "syn_sent",
            TcpState::SynRecv | TcpState::NewSynRecv => "syn_received",
            TcpState::FinWait1 => "fin_wait_1",
            TcpState::FinWait2 => "fin_wait_2",
            TcpState::TimeWait => "time_wait",
            TcpState::Close => "closed",
            TcpState::CloseWait => "close_wait",
            TcpState::LastAck => "last_ack",
            TcpState::Listen => "listen",
            TcpState::Closing => "closing",
        };
        *tcp_states.entry(state.to_owned()).or_default() += 1;
    }
    Some(ConnectionMetrics {
        tcp_total: Some(tcp_states.values().sum()),
        tcp_states,
        udp_sockets: udp("/proc/net/udp").map(|four| four + udp("/proc/net/udp6").unwrap_or(0)),
    })
}

//! The Device's load. One thread samples it, and a call only reads the latest sample.

#[cfg(feature = "otlp")]
pub(crate) mod otlp;
mod prometheus;
mod series;

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use eip_spec::types::*;
use parking_lot::Mutex;

use self::series::Series;
use crate::base::quota::Resource;
use crate::base::{Outcome, millis};
use crate::config::Monitoring;
use crate::server::device::Device;
use crate::sys::{cgroup, load, own_cgroup};

#[derive(Debug, Default)]
pub(crate) struct Metrics {
    /// With the moment at which its collection began.
    latest: Mutex<Option<(MetricsSample, Instant)>>,
    /// It is taken with each sample, which has no field for it.
    own_group: Mutex<Option<XDeviceCgroupResult>>,
    connections: Arc<()>,
    /// Dropping it ends the sampler.
    sampling: OnceLock<mpsc::Sender<()>>,
}

/// A connection counts while it holds this.
pub(crate) type Counted = Arc<()>;

impl Metrics {
    pub(crate) fn count_connection(&self) -> Counted {
        self.connections.clone()
    }

    pub(crate) fn start(device: &Arc<Device>) -> io::Result<()> {
        let Some(monitoring) = device.settings().monitoring.clone() else { return Ok(()) };
        let (sampling, stopped) = mpsc::channel();
        // A Device starts once.
        _ = device.metrics.sampling.set(sampling);
        // A filesystem that hangs must not keep the Device alive.
        let device = Arc::downgrade(device);
        let sample = move || {
            let mut times = None;
            for sequence in 1.. {
                let began = Instant::now();
                let mut sample = collect(&monitoring, sequence, times.take());
                let own_group = own_cgroup::figures();
                let Some(device) = device.upgrade() else { return };
                *device.metrics.own_group.lock() = Some(own_group);
                (sample.daemon, times) =
                    (Some(own_load(&device)), sample.system.cpu_time_seconds.clone());
                sample.collection_duration_ms = elapsed_ms(began);
                *device.metrics.latest.lock() = Some((sample, began));
                drop(device);
                let rest = millis(monitoring.sample_interval_ms).saturating_sub(began.elapsed());
                if stopped.recv_timeout(rest) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        };
        std::thread::Builder::new().name("envd-metrics".into()).spawn(sample).map(drop)
    }
}

fn collect(
    monitoring: &Monitoring,
    sequence: u64,
    earlier: Option<CpuTimeSeconds>,
) -> MetricsSample {
    let started = MetricsSample::new(
        sequence,
        crate::base::now(),
        0,
        0,
        load::processor_and_memory(earlier.as_ref()),
    );
    MetricsSample {
        cgroup_v2: monitoring.cgroup_v2_directory.as_deref().map(cgroup::read),
        filesystems: monitoring
            .filesystems
            .iter()
            .map(|(name, path)| (name.clone(), load::filesystem(path)))
            .collect(),
        local_filesystems: load::local_filesystems(),
        network: load::network(),
        disks: load::disks(),
        connections: load::sockets(),
        ..started
    }
}

fn own_load(device: &Device) -> DaemonMetrics {
    let used = |resource| Some(device.common.account.used(resource));
    let connections = Arc::strong_count(&device.metrics.connections) - 1;
    DaemonMetrics {
        sessions: device.sessions.count() as u64,
        connections: connections as u64,
        processes: used(Resource::Processes),
        transfers: used(Resource::Transfers),
        retained_output_bytes: used(Resource::SpoolBytes),
    }
}

pub(crate) fn latest(device: &Device, params: &DeviceMetrics) -> Outcome<DeviceMetricsResult> {
    device.common.expect(&params.expected_device_id, params.expected_generation)?;
    report(device).ok_or_else(|| crate::base::answer::unsupported(eip_spec::Method::DeviceMetrics))
}

/// The page for Prometheus. `None` if monitoring is off.
pub(crate) fn scrape(device: &Device) -> Option<String> {
    report(device).map(|report| prometheus::page(&report, &series(device, &report)))
}

fn series(device: &Device, report: &DeviceMetricsResult) -> Series {
    Series::of(report, device.metrics.own_group.lock().as_ref())
}

fn report(device: &Device) -> Option<DeviceMetricsResult> {
    let sample = device.metrics.latest.lock().clone();
    Some(DeviceMetricsResult {
        device_id: device.settings().device_id.clone(),
        generation: device.common.generation,
        sample_interval_ms: device.settings().monitoring.as_ref()?.sample_interval_ms,
        sample: sample
            .map(|(sample, began)| MetricsSample { sample_age_ms: elapsed_ms(began), ..sample }),
    })
}

fn elapsed_ms(since: Instant) -> u64 {
    since.elapsed().as_millis().try_into().unwrap_or(u64::MAX)
}

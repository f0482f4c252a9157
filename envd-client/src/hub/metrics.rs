//! The hub's page for Prometheus.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use eip_serving::prometheus::write;

use super::{Presence, Shared};

#[derive(Default)]
pub(super) struct Counts {
    pub(super) arrivals: AtomicU64,
    pub(super) calls: AtomicU64,
    pub(super) refusals: AtomicU64,
    /// An operator's connection counts while it holds this.
    pub(super) operators: Arc<()>,
}

impl Shared {
    pub(super) fn metrics(&self) -> String {
        let (devices, counts) = (self.roll.lock().listing().devices, &self.counts);
        let mut page = String::new();
        let by_presence = [Presence::Connected, Presence::Expected, Presence::Absent].map(|it| {
            let count = devices.iter().filter(|device| device.presence == it).count();
            ([("presence", it.name())], count as f64)
        });
        write(&mut page, "eip_hub_devices", by_presence);
        let each = devices.iter().map(|device| {
            ([("device", &*device.name)], f64::from(device.presence == Presence::Connected))
        });
        write(&mut page, "eip_hub_device_connected", each);
        for (name, value) in [
            ("copies", devices.iter().map(|device| device.copies.len() as u64).sum()),
            ("pairings", self.pairings.lock().count() as u64),
            ("operator_connections", Arc::strong_count(&counts.operators) as u64 - 1),
            ("arrivals_total", counts.arrivals.load(Relaxed)),
            ("calls_total", counts.calls.load(Relaxed)),
            ("refusals_total", counts.refusals.load(Relaxed)),
        ] {
            write(&mut page, &format!("eip_hub_{name}"), [([], value as f64)]);
        }
        page
    }
}

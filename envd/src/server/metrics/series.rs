//! A sample as named series, in seconds, bytes and ratios.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use eip_spec::types::{DeviceMetricsResult, XDeviceCgroupResult};
use serde_json::{Value, json};

type Labels<'a> = &'a [(&'a str, &'a str)];

/// Labels, and a value.
type Point = (Vec<(String, String)>, f64);

#[derive(Default)]
pub(super) struct Series {
    pub(super) families: BTreeMap<String, Vec<Point>>,
}

impl Series {
    pub(super) fn of(
        report: &DeviceMetricsResult,
        own_group: Option<&XDeviceCgroupResult>,
    ) -> Self {
        let mut series = Self::default();
        let fresh = report
            .sample
            .as_ref()
            .filter(|sample| sample.sample_age_ms <= 2 * report.sample_interval_ms);
        let status = json!({ "interval_ms": report.sample_interval_ms, "available": report.sample.is_some(), "fresh": fresh.is_some() });
        series.gauges("sample", &[], &status);
        if let Some(sample) = &report.sample {
            let timestamp =
                SystemTime::from(sample.sampled_at).duration_since(UNIX_EPOCH).unwrap_or_default();
            let status = json!({ "sequence": sample.sequence, "age_ms": sample.sample_age_ms, "timestamp_seconds": timestamp.as_secs_f64() });
            series.gauges("sample", &[], &status);
            series.add("collection_duration_ms", &[], &sample.collection_duration_ms.into());
        }
        if let Some(sample) = fresh {
            series.sample(&json!(sample));
            for (name, value) in fields(&json!(own_group)) {
                series.add(
                    &format!("container_{}", name.replace("_usec", "_usec_total")),
                    &[],
                    value,
                );
            }
        }
        series
    }

    fn sample(&mut self, sample: &Value) {
        let (system, sockets) = (&sample["system"], &sample["connections"]);
        for (name, value) in fields(system) {
            self.add(&format!("system_{}", name.replace("cpu_count", "cpus")), &[], value);
        }
        self.each("system_cpu_time_seconds_total", "mode", &system["cpu_time_seconds"]);
        self.pressure("system", &system["pressure"]);
        self.cgroup(&sample["cgroup_v2"]);
        self.devices("network", "interface", &sample["network"], "interfaces");
        self.devices("disk", "disk", &sample["disks"], "devices");
        self.add("tcp_connections", &[], &sockets["tcp_total"]);
        self.add("udp_sockets", &[], &sockets["udp_sockets"]);
        self.each("tcp_state_connections", "state", &sockets["tcp_states"]);
        self.gauges("daemon", &[], &sample["daemon"]);
        self.gauges("local_filesystems", &[], &sample["local_filesystems"]);
        for (name, seen) in fields(&sample["filesystems"])
            .chain(fields(&sample["local_filesystems"]["filesystems"]))
        {
            self.add(
                "filesystem_available",
                &[("filesystem", name)],
                &seen["metrics"].is_object().into(),
            );
            self.gauges("filesystem", &[("filesystem", name)], &seen["metrics"]);
        }
    }

    fn cgroup(&mut self, group: &Value) {
        for (name, value) in fields(group) {
            let total = if name.ends_with("_usec") { "_total" } else { "" };
            self.add(
                &format!(
                    "cgroup_{}{total}",
                    name.replace("pids_unlimited", "pids_limit_unlimited")
                ),
                &[],
                value,
            );
        }
        for (resource, limit) in [("cpu", &group["cpu_max"]), ("memory", &group["memory_max"])] {
            self.add(
                &format!("cgroup_{resource}_limit_unlimited"),
                &[],
                &json!(limit.get("kind").map(|kind| kind == "unlimited")),
            );
        }
        self.gauges("cgroup_cpu", &[], &group["cpu_max"]);
        self.gauges("cgroup_memory_limit", &[], &group["memory_max"]);
        self.each("cgroup_memory_events_total", "event", &group["memory_events"]);
        self.pressure("cgroup", &group["pressure"]);
        self.devices("cgroup_io", "disk", &group["io"], "devices");
    }

    fn pressure(&mut self, owner: &str, pressures: &Value) {
        for (resource, levels) in fields(pressures) {
            for (level, figures) in fields(levels) {
                let labels = [("resource", resource), ("level", level)];
                self.add(
                    &format!("{owner}_pressure_stall_usec_total"),
                    &labels,
                    &figures["total_usec"],
                );
                for window in ["10", "60", "300"] {
                    let labels = [&labels[..], &[("window", window)]].concat();
                    self.add(
                        &format!("{owner}_pressure_percent"),
                        &labels,
                        &figures[format!("avg{window}_percent")],
                    );
                }
            }
        }
    }

    fn devices(&mut self, prefix: &str, label: &str, listing: &Value, member: &str) {
        self.gauges(prefix, &[], listing);
        for (device, counts) in fields(&listing[member]) {
            let labels =
                [(label, device), ("identity", counts["identity"].as_str().unwrap_or_default())];
            for (name, value) in fields(counts) {
                let total = if name == "in_progress" { "" } else { "_total" };
                self.add(&format!("{prefix}_{name}{total}"), &labels, value);
            }
        }
    }

    fn gauges(&mut self, prefix: &str, labels: Labels, object: &Value) {
        fields(object)
            .for_each(|(name, value)| self.add(&format!("{prefix}_{name}"), labels, value));
    }

    fn each(&mut self, name: &str, label: &str, object: &Value) {
        fields(object).for_each(|(key, value)| self.add(name, &[(label, key)], value));
    }

    /// Converts the unit that `name` has. Anything but a number or a boolean is passed over.
    fn add(&mut self, name: &str, labels: Labels, value: &Value) {
        const UNITS: [(&str, &str, f64); 3] =
            [("_ms", "_seconds", 1e3), ("_usec", "_seconds", 1e6), ("_percent", "_ratio", 100.0)];
        let Some(value) = value.as_f64().or_else(|| value.as_bool().map(f64::from)) else { return };
        let unit =
            UNITS.into_iter().find(|(unit, ..)| name.trim_end_matches("_total").ends_with(unit));
        let (name, value) = unit.map_or((name.into(), value), |(from, to, divisor)| {
            (name.replace(from, to), value / divisor)
        });
        let labels = labels.iter().map(|&(label, text)| (label.into(), text.into())).collect();
        self.families.entry(format!("envd_{name}")).or_default().push((labels, value));
    }
}

fn fields(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    object.as_object().into_iter().flatten().map(|(key, value)| (&**key, value))
}

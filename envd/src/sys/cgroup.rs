//! One control group's figures, and the pressure files that it shares with the machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use eip_spec::types::*;

pub(crate) fn read(group: &Path) -> CgroupMetrics {
    let text = |name| fs::read_to_string(group.join(name)).ok();
    let number = |name| text(name)?.trim().parse().ok();
    let [cpu_max, memory_max, pids_max] = ["cpu.max", "memory.max", "pids.max"].map(text);
    let is_unlimited = |limit: &str| limit.starts_with("max");
    let (cpu, events) =
        (text("cpu.stat").unwrap_or_default(), text("memory.events").unwrap_or_default());
    let quota = |limit: &str| {
        let (quota, period) = limit.trim().split_once(' ')?;
        Some(CpuLimit::Limited {
            quota_usec: quota.parse().ok()?,
            period_usec: period.parse().ok()?,
        })
    };
    let row = |text: &str, name| field(text.lines(), ' ', name);
    CgroupMetrics {
        memory_events: MemoryEvents {
            low: row(&events, "low"),
            high: row(&events, "high"),
            max: row(&events, "max"),
            oom: row(&events, "oom"),
            oom_kill: row(&events, "oom_kill"),
            oom_group_kill: row(&events, "oom_group_kill"),
        },
        pressure: pressures(|resource| group.join(format!("{resource}.pressure"))),
        cpu_usage_usec: row(&cpu, "usage_usec"),
        cpu_user_usec: row(&cpu, "user_usec"),
        cpu_system_usec: row(&cpu, "system_usec"),
        cpu_periods_total: row(&cpu, "nr_periods"),
        cpu_throttled_periods_total: row(&cpu, "nr_throttled"),
        cpu_throttled_usec: row(&cpu, "throttled_usec"),
        cpu_max: cpu_max.and_then(|limit| match is_unlimited(&limit) {
            true => Some(CpuLimit::Unlimited {}),
            false => quota(&limit),
        }),
        memory_current_bytes: number("memory.current"),
        memory_max: memory_max.and_then(|limit| match is_unlimited(&limit) {
            true => Some(MemoryLimit::Unlimited {}),
            false => limit.trim().parse().ok().map(|bytes| MemoryLimit::Limited { bytes }),
        }),
        pids_current: number("pids.current"),
        pids_limit: pids_max.as_ref().and_then(|limit| limit.trim().parse().ok()),
        pids_unlimited: pids_max.as_deref().map(is_unlimited),
        io: text("io.stat").as_deref().map(disks),
    }
}

fn disks(table: &str) -> DiskMetrics {
    let devices = table.lines().filter_map(|line| {
        let (id, counts) = line.split_once(' ')?;
        let count = |name| field(counts.split(' '), '=', name);
        let metrics = DiskIoMetrics {
            read_bytes: count("rbytes"),
            written_bytes: count("wbytes"),
            read_operations: count("rios"),
            write_operations: count("wios"),
            ..DiskIoMetrics::new(id.into())
        };
        Some((id.into(), metrics))
    });
    let (devices, truncated) = super::load::capped(64, devices);
    DiskMetrics { truncated, devices }
}

pub(crate) fn pressures(file_of: impl Fn(&str) -> PathBuf) -> Pressures {
    let [cpu, memory, io] = ["cpu", "memory", "io"].map(|resource| {
        let text = fs::read_to_string(file_of(resource)).ok()?;
        let level = |name| {
            let words = text.lines().find_map(|line| line.strip_prefix(name))?.split(' ');
            let percent = |name| field(words.clone(), '=', name);
            Some(PressureLevel::new(
                percent("avg10")?,
                percent("avg60")?,
                percent("avg300")?,
                field(words, '=', "total")?,
            ))
        };
        Some(Pressure { some: level("some"), full: level("full") })
    });
    Pressures { cpu, memory, io }
}

pub(super) fn field<'a, T: FromStr>(
    mut pairs: impl Iterator<Item = &'a str>,
    separator: char,
    name: &str,
) -> Option<T> {
    pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix(separator)?.parse().ok())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_there_is_read_and_the_rest_is_absent() {
        let group = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("cpu.max", "25000 100000\n"),
            ("memory.max", "max\n"),
            ("memory.events", "oom_kill 2\noom 3\n"),
            ("pids.max", "junk\n"),
            ("io.stat", "8:16 rbytes=7 wios=9\n"),
            ("io.pressure", "some avg10=1.50 avg60=0.25 avg300=0.00 total=44\n"),
        ] {
            fs::write(group.path().join(name), text).unwrap();
        }
        let expected = json!({
            "cpu_max": { "kind": "limited", "quota_usec": 25000, "period_usec": 100_000 },
            "memory_max": { "kind": "unlimited" },
            "memory_events": { "oom": 3, "oom_kill": 2 },
            "pids_unlimited": false,
            "io": { "truncated": false, "devices": { "8:16": { "identity": "8:16", "read_bytes": 7, "write_operations": 9 } } },
            "pressure": { "io": { "some": { "avg10_percent": 1.5, "avg60_percent": 0.25, "avg300_percent": 0.0, "total_usec": 44 } } },
        });
        assert_eq!(json!(read(group.path())), expected);
    }
}

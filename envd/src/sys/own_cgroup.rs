//! This process's own control groups, of version 1 or 2.

use std::fs;
use std::path::{Path, PathBuf};

use eip_spec::types::XDeviceCgroupResult;

use super::cgroup::field;

/// Version 1 spells "no limit" as a number above this.
const LARGEST_LIMIT: u64 = 1 << 60;

/// One controller's group, and then those above it, whose limits hold too.
pub(crate) struct Groups(Vec<PathBuf>);

impl Groups {
    pub(crate) fn of(controller: &str) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::find(Path::new("/sys/fs/cgroup"), &memberships, controller)
    }

    fn find(mount: &Path, memberships: &str, controller: &str) -> Self {
        let group_with = |name: &str| {
            let mut rows =
                memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            rows.find(|(names, _)| names.split(',').any(|it| it == name)).map(|(_, group)| group)
        };
        let (top, group) = match group_with(controller) {
            Some(group) => (mount.join(controller), group),
            None => (mount.into(), group_with("").unwrap_or_default()),
        };
        // A container may have its own group mounted at the top, under its name on the host.
        let own = top.join(group.trim_start_matches('/'));
        Self(own.ancestors().take_while(|it| it.starts_with(&top)).map(Path::to_owned).collect())
    }

    /// The innermost file that has one of these names.
    pub(crate) fn file(&self, names: &[&str]) -> Option<PathBuf> {
        self.files(names).find(|file| file.exists())
    }

    pub(crate) fn memory_limit(&self) -> Option<u64> {
        self.limit(&["memory.max", "memory.limit_in_bytes"])
    }

    fn files(&self, names: &[&str]) -> impl Iterator<Item = PathBuf> {
        self.0.iter().flat_map(move |group| names.iter().map(|name| group.join(name)))
    }

    fn limit(&self, names: &[&str]) -> Option<u64> {
        self.files(names).filter_map(|file| number(&file)).filter(|&it| it < LARGEST_LIMIT).min()
    }

    fn figure(&self, names: &[&str]) -> Option<u64> {
        number(&self.file(names)?)
    }

    fn cpu_limit(&self) -> Option<f64> {
        let share = |group: &PathBuf| {
            let text = |name| fs::read_to_string(group.join(name)).ok();
            let both = text("cpu.max")
                .or_else(|| Some(text("cpu.cfs_quota_us")? + " " + &text("cpu.cfs_period_us")?))?;
            let mut numbers = both.split_whitespace().map(|word| word.parse::<u64>().ok());
            Some(numbers.next()?? as f64 / numbers.next()??.max(1) as f64)
        };
        self.0.iter().filter_map(share).min_by(f64::total_cmp)
    }
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// The number after `name`, in a file that has one name on each line.
pub(crate) fn row(file: &Path, name: &str) -> Option<u64> {
    field(fs::read_to_string(file).ok()?.lines(), ' ', name)
}

pub(crate) fn figures() -> XDeviceCgroupResult {
    figures_in(Groups::of)
}

fn figures_in(groups: impl Fn(&str) -> Groups) -> XDeviceCgroupResult {
    let [memory, cpu, accounts, pids] = ["memory", "cpu", "cpuacct", "pids"].map(groups);
    let cache = (memory.file(&["memory.stat"]))
        .and_then(|file| row(&file, "total_inactive_file").or_else(|| row(&file, "inactive_file")));
    let held = memory.figure(&["memory.current", "memory.usage_in_bytes"]);
    XDeviceCgroupResult::new(
        memory.memory_limit(),
        held.map(|bytes| bytes.saturating_sub(cache.unwrap_or(0))),
        cpu.cpu_limit(),
        (accounts.figure(&["cpuacct.usage"]).map(|nanoseconds| nanoseconds / 1000))
            .or_else(|| row(&cpu.file(&["cpu.stat"])?, "usage_usec")),
        pids.limit(&["pids.max"]),
        pids.figure(&["pids.current"]),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_give_their_figures_and_the_lowest_limit() {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("pod/memory.max", "4096\n"),
            ("pod/cpu.max", "50000 100000\n"),
            ("pod/box/memory.max", "max\n"),
            ("pod/box/memory.current", "900\n"),
            ("pod/box/memory.stat", "anon 5\ninactive_file 100\n"),
            ("pod/box/cpu.max", "max 100000\n"),
            ("pod/box/cpu.stat", "usage_usec 7\n"),
            ("pod/box/pids.max", "max\n"),
            ("pod/box/pids.current", "3\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.usage_in_bytes", "60\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 10\n"),
            ("cpu/cpu.cfs_quota_us", "200000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("cpuacct/cpuacct.usage", "9000\n"),
            ("pids/pids.max", "64\n"),
        ] {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let read = |memberships| figures_in(|name| Groups::find(mount.path(), memberships, name));
        let second =
            XDeviceCgroupResult::new(Some(4096), Some(800), Some(0.5), Some(7), None, Some(3));
        assert_eq!(read("0::/pod/box\n"), second);
        let first = XDeviceCgroupResult::new(None, Some(50), Some(2.0), Some(9), Some(64), None);
        assert_eq!(read("5:pids:/\n4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n0::/\n"), first);
    }
}

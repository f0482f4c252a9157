//! Whether the kernel has killed a process for lack of memory, and which limit was reached.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use eip_spec::types::OutOfMemory;

const CGROUPS: &str = "/sys/fs/cgroup";
/// Version 1 of control groups spells "no limit" as a number above this.
const LARGEST_LIMIT: u64 = 1 << 60;

/// Commands stay in the daemon's control group, so one place serves for all of them.
static OWN: LazyLock<Option<Source>> = LazyLock::new(|| {
    Source::find(Path::new(CGROUPS), &fs::read_to_string("/proc/self/cgroup").unwrap_or_default())
});

/// A count of kills, taken when a command started.
#[derive(Debug)]
pub(super) struct KillCount(Option<u64>);

impl KillCount {
    pub(super) fn now() -> Self {
        Self(OWN.as_ref().and_then(Source::kills))
    }

    /// The kernel does not say whom it killed. Ask only about a command that died as its victims do.
    pub(super) fn has_risen(&self) -> Option<OutOfMemory> {
        let source = OWN.as_ref()?;
        (source.kills()? > self.0?).then(|| OutOfMemory::new(source.limit()))
    }
}

struct Source {
    counter: PathBuf,
    limits: Vec<PathBuf>,
}

impl Source {
    fn find(mount: &Path, memberships: &str) -> Option<Self> {
        let groups = memberships.lines().filter_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let (top, counter, limit) = match controllers {
                "" => (mount.into(), "memory.events", "memory.max"),
                "memory" => (mount.join("memory"), "memory.oom_control", "memory.limit_in_bytes"),
                _ => return None,
            };
            // A container may have its own group mounted at the top, under its name on the host.
            let own = top.join(group.trim_start_matches('/'));
            let folders = || own.ancestors().take_while(|folder| folder.starts_with(&top));
            Some(Self {
                counter: folders().map(|folder| folder.join(counter)).find(|file| file.exists())?,
                limits: folders().map(|folder| folder.join(limit)).collect(),
            })
        });
        let machine = Self { counter: "/proc/vmstat".into(), limits: Vec::new() };
        groups.chain([machine]).find(|source| source.kills().is_some())
    }

    fn kills(&self) -> Option<u64> {
        let table = fs::read_to_string(&self.counter).ok()?;
        table.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }

    fn limit(&self) -> Option<u64> {
        let read = |file| fs::read_to_string(file).ok()?.trim().parse().ok();
        self.limits.iter().filter_map(read).filter(|&bytes| bytes < LARGEST_LIMIT).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_give_the_count_and_the_lowest_limit() {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("pod/memory.max", "4096\n"),
            ("pod/box/memory.max", "max\n"),
            ("pod/box/memory.events", "oom 3\noom_kill 2\noom_group_kill 0\n"),
            ("memory/memory.oom_control", "oom_kill_disable 0\noom_kill 7\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ] {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let read = |memberships| {
            let source = Source::find(mount.path(), memberships).unwrap();
            (source.kills(), source.limit())
        };
        assert_eq!(read("0::/pod/box\n"), (Some(2), Some(4096)));
        assert_eq!(read("5:pids:/\n4:memory:/docker/1f\n0::/\n"), (Some(7), None));
    }
}

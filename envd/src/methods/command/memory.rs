//! Whether the kernel has killed a process for lack of memory, and which limit was reached.

use std::path::PathBuf;
use std::sync::LazyLock;

use eip_spec::types::OutOfMemory;

use crate::sys::own_cgroup::{Groups, row};

/// Commands stay in the daemon's control group, so one counter serves for all of them.
static COUNTER: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let own = Groups::of("memory").file(&["memory.events", "memory.oom_control"]);
    own.into_iter().chain(["/proc/vmstat".into()]).find(|file| row(file, "oom_kill").is_some())
});

/// A count of kills, taken when a command started.
#[derive(Debug)]
pub(super) struct KillCount(Option<u64>);

impl KillCount {
    pub(super) fn now() -> Self {
        Self(COUNTER.as_ref().and_then(|counter| row(counter, "oom_kill")))
    }

    /// The kernel does not say whom it killed. Ask only about a command that died as its victims do.
    pub(super) fn has_risen(&self) -> Option<OutOfMemory> {
        (Self::now().0? > self.0?).then(|| OutOfMemory::new(Groups::of("memory").memory_limit()))
    }
}

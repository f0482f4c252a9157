//! Telling what one script of a lasting shell has started from what was there before it.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::strays::{self, Process};

/// Every process of a shell's tree is below a child of the shell, or of its keeper.
#[derive(Debug)]
pub(crate) struct Newcomers {
    shell: Pid,
    keeper: Pid,
    earlier: Vec<Pid>,
}

impl Newcomers {
    /// The signal that makes a shell drop its script. Scripts have no use of their own for it.
    pub(crate) const SIGNAL: Signal = Signal::SIGVTALRM;

    /// `None` where `/proc` cannot tell, or belongs to another PID namespace.
    pub(crate) fn from_now_on(shell: i32) -> Option<Self> {
        let own_pid = fs::read_link("/proc/self").ok()?.to_str()?.parse().ok();
        own_pid.filter(|&pid: &u32| pid == std::process::id())?;
        let status = fs::read_to_string(format!("/proc/{shell}/stat")).ok()?;
        let keeper = status.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        let shell = Pid::from_raw(shell);
        let keeper = Pid::from_raw(keeper);
        Some(Self { shell, keeper, earlier: topmost(shell, keeper) })
    }

    pub(crate) fn interrupt_shell(&self) {
        // A shell that has gone is noticed by whoever waits for its answer.
        _ = kill(self.shell, Self::SIGNAL);
    }

    /// Kills the topmost of them, so that none sees its children die and carries on. Those become
    /// the keeper's, for the next round. Tells whether any was still running.
    pub(crate) fn kill(&self) -> bool {
        let present = topmost(self.shell, self.keeper).into_iter();
        let new = present.filter(|pid| !self.earlier.contains(pid) && !is_zombie(*pid));
        new.filter(|&pid| kill(pid, Signal::SIGKILL).is_ok()).count() > 0
    }
}

fn topmost(shell: Pid, keeper: Pid) -> Vec<Pid> {
    if strays::has_subreapers()
        && let Some(lists) = children(shell).zip(children(keeper))
    {
        return [lists.0, lists.1].concat();
    }
    // Without subreapers, orphans go to the first process.
    let is_orphan = |it: &Process| it.session == shell && it.parent.as_raw() == 1;
    let is_topmost = |it: &Process| [shell, keeper].contains(&it.parent) || is_orphan(it);
    strays::running().into_iter().filter(is_topmost).map(|it| it.pid).collect()
}

/// Not every kernel has this list.
fn children(parent: Pid) -> Option<Vec<Pid>> {
    let pids = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children")).ok()?;
    Some(pids.split_ascii_whitespace().flat_map(str::parse).map(Pid::from_raw).collect())
}

/// An idle shell collects its children only with its next command.
fn is_zombie(pid: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    status.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('Z'))
}

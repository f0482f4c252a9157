//! Waiting for and killing the children of a subreaper.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpgid, getpgrp, getpid};

pub(crate) enum Reaped {
    /// With its wait status.
    Child(Pid, i32),
    /// Children remain, and all are running.
    Nothing,
    NoChildren,
}

/// Collects one child that has ended, or has changed as `flags` ask. It does not block.
pub(crate) fn reap(flags: i32) -> Reaped {
    let mut status = 0;
    // nix would turn death by a real-time signal into an error, and lose the child's pid.
    // SAFETY: `status` is a valid place for the result.
    match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::__WALL | flags) } {
        -1 => Reaped::NoChildren,
        0 => Reaped::Nothing,
        pid => Reaped::Child(Pid::from_raw(pid), status),
    }
}

/// Wakes for a child's exit. `SIGCHLD` must be blocked.
pub(super) struct Exits(SignalFd);

impl Exits {
    pub(super) fn new() -> nix::Result<Self> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags).map(Self)
    }

    /// Waits for an exit, for `socket`, or for `timeout`. Tells whether `socket` can be read.
    pub(super) fn wait(&self, socket: Option<BorrowedFd>, timeout: PollTimeout) -> bool {
        let mut watched = [self.0.as_fd(), socket.unwrap_or(self.0.as_fd())]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // The caller looks again, whatever ended the wait.
        _ = poll(&mut watched, timeout);
        let [exited, readable] = watched.map(|fd| fd.any() == Some(true));
        if exited {
            // This only clears it.
            _ = self.0.read_signal();
        }
        readable && socket.is_some()
    }
}

/// Kills each child that `is_doomed`, its whole group first, so that no shell sees its children die
/// and carries on. Their children become ours, for the next round. Tells whether there were any.
pub(super) fn kill_children(is_doomed: impl Fn(Pid) -> bool) -> bool {
    let doomed: Vec<Pid> = children().filter(|&child| is_doomed(child)).collect();
    for &child in &doomed {
        // A command leads its own session, so any group but ours is all its descendants.
        if let Some(group) = getpgid(Some(child)).ok().filter(|&group| group != getpgrp()) {
            // What survives is found by the next round.
            _ = killpg(group, Signal::SIGKILL);
        }
        // Likewise.
        _ = kill(child, Signal::SIGKILL);
    }
    !doomed.is_empty()
}

/// Sends SIGTERM once to the group of each child.
pub(super) fn terminate_children() {
    let groups: BTreeSet<_> = children().filter_map(|child| getpgid(Some(child)).ok()).collect();
    for group in groups.into_iter().filter(|&group| group != getpgrp()) {
        // The group may have ended. A stopped process acts on the signal only once it goes on.
        _ = killpg(group, Signal::SIGTERM).and(killpg(group, Signal::SIGCONT));
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let listed = fs::read_to_string(format!("/proc/self/task/{}/children", getpid()));
    let candidates: Vec<i32> = match listed {
        Ok(pids) => pids.split_ascii_whitespace().flat_map(str::parse).collect(),
        // Not every kernel has that file.
        Err(_) => (fs::read_dir("/proc").into_iter().flatten().flatten())
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect(),
    };
    // Only the kernel's word counts: /proc may belong to another PID namespace. And a child's pid
    // cannot be reused before we reap it.
    let peek =
        WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
    (candidates.into_iter().map(Pid::from_raw))
        .filter(move |&pid| waitid(Id::Pid(pid), peek) != Err(Errno::ECHILD))
}

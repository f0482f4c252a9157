//! A command's tree where the kernel has no subreapers, as gVisor had none before July 2023.
//!
//! Orphans then go to the first process, and are known only by their session. One that has left the
//! session, and has lost its parent before anyone looked, cannot be found.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getsid};

/// Whether a keeper inherits all that its command leaves behind.
pub(crate) fn has_subreapers() -> bool {
    nix::sys::prctl::get_child_subreaper().is_ok()
}

/// The sessions of one command. An id is dropped with its last member, before it can be used again.
pub(super) struct Strays(HashSet<Pid>);

pub(super) struct Process {
    pub(super) pid: Pid,
    pub(super) parent: Pid,
    pub(super) session: Pid,
}

impl Strays {
    /// `leader` has started a session.
    pub(super) fn of(leader: Pid) -> Self {
        Self([leader].into())
    }

    pub(super) fn remain(&mut self) -> bool {
        !self.find().is_empty()
    }

    pub(super) fn signal(&mut self, signal: Signal) {
        for pid in self.find() {
            // It may have exited.
            _ = kill(pid, signal);
        }
    }

    fn find(&mut self) -> HashSet<Pid> {
        let mut others = running();
        let mut found = HashSet::new();
        let mut sessions = HashSet::new();
        loop {
            let is_member = |it: &mut Process| {
                self.0.contains(&it.session)
                    || sessions.contains(&it.session)
                    || found.contains(&it.parent)
            };
            let members: Vec<_> = others.extract_if(.., is_member).collect();
            if members.is_empty() {
                self.0 = sessions;
                return found;
            }
            found.extend(members.iter().map(|it| it.pid));
            sessions.extend(members.iter().map(|it| it.session));
        }
    }
}

/// Without the zombies, which the first process may never collect.
///
/// To read hundreds of them for each look takes seconds under gVisor. So a look that follows another at
/// once passes over those that it found: no id is used again so soon.
pub(super) fn running() -> Vec<Process> {
    const AT_ONCE: Duration = Duration::from_secs(1);
    thread_local! {
        static LAST_LOOK: Cell<Option<(Instant, HashSet<Pid>)>> = const { Cell::new(None) };
    }
    let last = LAST_LOOK.take().filter(|(ended, _)| ended.elapsed() < AT_ONCE);
    let mut zombies = HashSet::new();
    let read = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        if last.as_ref().is_some_and(|(_, known)| known.contains(&pid)) {
            zombies.insert(pid);
            return None;
        }
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        if fields.next()? == "Z" {
            zombies.insert(pid);
            return None;
        }
        let parent = Pid::from_raw(fields.next()?.parse().ok()?);
        Some(Process { pid, parent, session: getsid(Some(pid)).ok()? })
    };
    let all = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect();
    LAST_LOOK.set(Some((Instant::now(), zombies)));
    all
}

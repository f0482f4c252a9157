//! The keepers' parent.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use nix::poll::PollTimeout;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork};

use super::children::{Exits, Reaped, kill_children, reap};
use super::{serve, wire};
use crate::sys::program::ORIGINAL_DESCRIPTOR_LIMIT;
use crate::sys::reexec::exit;

/// Serves the daemon on stdin. `spared` is a child that is no command's.
pub(in crate::sys) fn become_parent(spared: Option<Pid>) -> ! {
    become_clean_slate();
    exit(serve(spared).is_err().into())
}

pub(in crate::sys) fn oom_score() -> io::Result<File> {
    File::options().read(true).write(true).open("/proc/self/oom_score_adj")
}

/// When memory runs out, the kernel should take the workload and not the daemon.
pub(in crate::sys) fn raise_oom_score(score: io::Result<File>) {
    if let Ok(score) = score
        && let Some(own) =
            io::read_to_string(&score).ok().and_then(|text| text.trim().parse::<i32>().ok())
    {
        // Without it, the kernel only may choose the daemon before a command.
        _ = score.write_at((own + 500).min(1000).to_string().as_bytes(), 0);
    }
}

/// Takes on, once, the state that every command must inherit.
fn become_clean_slate() {
    // Out of reach of anything that a command sends, short of KILL.
    _ = SigSet::all().thread_block();
    for signal in 1..=libc::SIGRTMAX() {
        // The system call, because libc refuses to touch the two signals that `posix_spawn` ignores.
        let (default, mask_bytes) = ([0_u64; 4], 8_usize);
        // SAFETY: zeros are the kernel's `sigaction` for the default disposition, which runs no code.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0_usize, mask_bytes)
        };
    }
    // It only keeps us from holding a mount.
    _ = std::env::set_current_dir("/");
    // The name is only for `ps`.
    _ = prctl::set_name(c"envd-keeper");
    if let (Some(&soft), Ok((_, hard))) =
        (ORIGINAL_DESCRIPTOR_LIMIT.get(), getrlimit(Resource::RLIMIT_NOFILE))
    {
        // Commands then have the daemon's higher limit.
        _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
    }
}

fn serve(spared: Option<Pid>) -> nix::Result<()> {
    // Without it, what a killed keeper leaves is out of reach, apart from its command's group.
    _ = prctl::set_child_subreaper(true);
    let stdin = io::stdin();
    let exits = Exits::new()?;
    let mut daemon = Some(stdin.as_fd());
    let mut keepers = HashSet::<Pid>::from_iter(spared);
    // A keeper that is killed leaves us its command.
    let mut has_orphans = false;
    while daemon.is_some() || has_orphans || !keepers.is_empty() {
        let timeout = if has_orphans { PollTimeout::from(100_u8) } else { PollTimeout::NONE };
        if exits.wait(daemon, timeout) {
            match wire::receive_with(&stdin, &mut [0]) {
                Some(mut sockets) => keepers.extend(sockets.pop().and_then(fork_keeper)),
                None => daemon = None,
            }
        }
        while let Reaped::Child(pid, status) = reap(libc::WUNTRACED) {
            if libc::WIFSTOPPED(status) {
                // It may have exited.
                _ = kill(pid, Signal::SIGCONT);
            } else if keepers.remove(&pid) {
                has_orphans |= status != 0;
            }
        }
        has_orphans = has_orphans && kill_children(|child| !keepers.contains(&child));
    }
    Ok(())
}

/// If there can be no fork, the socket closes, and the daemon learns of it that way.
fn fork_keeper(socket: OwnedFd) -> Option<Pid> {
    // SAFETY: this process has one thread.
    match unsafe { fork() }.ok()? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => {
            // This drops the parent's socket, and keeps 0 to 2 taken for what comes later.
            let moved = dup2_stdin(&socket).and(dup2_stdout(&socket)).and(dup2_stderr(&socket));
            exit(moved.and_then(|()| serve::serve(socket.into())).is_err().into())
        }
    }
}

//! The keepers' parent.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};
use std::{fs, io};

use nix::poll::PollTimeout;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

use super::children::{Exits, Reaped, kill_children, reap};
use super::{serve, wire};

/// Set in the parent's environment alone. Its value is the descriptor limit for commands, if any.
pub(super) const MARKER: &str = "EIP_KEEPER_PARENT";

/// Lets any executable that links the engine be its helper, with no line in its own `main`.
// SAFETY: the loader calls the entries of this section as C functions, which this is.
#[unsafe(link_section = ".init_array")]
#[used]
pub(super) static BEFORE_MAIN: extern "C" fn() = take_over_if_marked;

extern "C" fn take_over_if_marked() {
    let Ok(descriptor_limit) = std::env::var(MARKER) else { return };
    // In a set-id program, the environment is the word of someone less privileged.
    // SAFETY: it only reads the auxiliary vector.
    if unsafe { libc::getauxval(libc::AT_SECURE) } == 0 {
        become_clean_slate(descriptor_limit.parse().ok());
        exit(serve());
    }
}

fn exit(result: nix::Result<()>) -> ! {
    // SAFETY: it ends the process, and runs none of the host's exit handlers.
    unsafe { libc::_exit(result.is_err().into()) }
}

/// Takes on, once, the state that every command must inherit.
fn become_clean_slate(descriptor_limit: Option<u64>) {
    // Out of reach of a signal to the daemon's group, and of anything a command sends short of KILL.
    _ = setsid();
    _ = SigSet::all().thread_block();
    for signal in 1..=libc::SIGRTMAX() {
        // The system call, because libc refuses to touch the two signals that `posix_spawn` ignores.
        let (default, mask_bytes) = ([0_u64; 4], 8_usize);
        // SAFETY: zeros are the kernel's `sigaction` for the default disposition, which runs no code.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0_usize, mask_bytes)
        };
    }
    close_inherited_descriptors();
    _ = std::env::set_current_dir("/");
    _ = prctl::set_name(c"envd-keeper");
    if let (Some(soft), Ok((_, hard))) = (descriptor_limit, getrlimit(Resource::RLIMIT_NOFILE)) {
        _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
    }
    // When memory runs out, the kernel should take the workload and not the daemon.
    const OOM_SCORE: &str = "/proc/self/oom_score_adj";
    if let Some(own) =
        fs::read_to_string(OOM_SCORE).ok().and_then(|text| text.trim().parse::<i32>().ok())
    {
        _ = fs::write(OOM_SCORE, (own + 500).min(1000).to_string());
    }
}

fn close_inherited_descriptors() {
    // SAFETY: nothing in this process owns a descriptor yet.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } == 0 {
        return;
    }
    let open: Vec<i32> = (fs::read_dir("/proc/self/fd").into_iter().flatten().flatten())
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: as above. The listing's own descriptor is closed already, which is harmless.
        unsafe { libc::close(descriptor) };
    }
}

fn serve() -> nix::Result<()> {
    prctl::set_child_subreaper(true)?;
    let (stdin, exits) = (io::stdin(), Exits::new()?);
    let mut daemon = Some(stdin.as_fd());
    let mut keepers = HashSet::new();
    // A keeper that is killed leaves us its command.
    let mut has_orphans = false;
    while daemon.is_some() || has_orphans || !keepers.is_empty() {
        let timeout = if has_orphans { PollTimeout::from(100_u8) } else { PollTimeout::NONE };
        if exits.wait(daemon, timeout) {
            match wire::receive_with(&stdin, &mut [0]) {
                Some(mut sockets) => {
                    keepers.extend(sockets.pop().and_then(|s| fork_keeper(s, &exits)))
                }
                None => daemon = None,
            }
        }
        while let Reaped::Child(pid, status) = reap(libc::WUNTRACED) {
            if libc::WIFSTOPPED(status) {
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
fn fork_keeper(socket: OwnedFd, exits: &Exits) -> Option<Pid> {
    // SAFETY: this process has one thread.
    match unsafe { fork() }.ok()? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => {
            // This drops the parent's socket, and keeps 0 to 2 taken for what comes later.
            let moved = dup2_stdin(&socket).and(dup2_stdout(&socket)).and(dup2_stderr(&socket));
            exit(moved.and_then(|()| serve::serve(socket.into(), exits)))
        }
    }
}

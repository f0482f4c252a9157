//! Starting a command at the price of a `vfork`.
//!
//! `posix_spawn` cannot set resource limits, and `fork` would copy page tables for nothing.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, chdir, fork, geteuid, getpid, setsid};

use super::wire::Launch;
use crate::sys::confine::OwnMaps;
use crate::sys::reexec::exit;

const SHELL: &CStr = c"/bin/sh";
/// Chooses the signal that a descriptor sends to its owner. The `libc` crate lacks it.
const F_SETSIG: c_int = 10;

/// Shared with the child, which runs in our memory until it calls `execve`.
struct Shared<'a> {
    launch: &'a Launch,
    stdio: &'a [OwnedFd; 3],
    lifeline: &'a OwnedFd,
    /// [`SHELL`], the arguments, and a null.
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    /// For a command whose processes are counted.
    maps: Option<OwnMaps>,
    failure: Option<Errno>,
}

/// Whether the kernel would hold a command to a process count. It exempts root, and before Linux 5.14
/// it counted all of a user's processes together.
pub(crate) fn can_limit_processes() -> bool {
    fn try_it(maps: &OwnMaps) -> bool {
        // SAFETY: the child makes only system calls, with what was allocated before, and then exits.
        match unsafe { fork() } {
            Ok(ForkResult::Parent { child }) => {
                waitpid(child, None) == Ok(WaitStatus::Exited(child, 0))
            }
            Ok(ForkResult::Child) => {
                let forks_within = |limit| {
                    // The fork that follows shows whether it holds.
                    _ = setrlimit(Resource::RLIMIT_NPROC, limit, limit);
                    // SAFETY: this process has one thread, and the new one exits at once.
                    match unsafe { fork() } {
                        Ok(ForkResult::Child) => exit(0),
                        Ok(ForkResult::Parent { child }) => waitpid(child, None).is_ok(),
                        Err(_) => false,
                    }
                };
                exit((maps.enter().is_err() || !forks_within(2) || forks_within(1)).into())
            }
            Err(_) => false,
        }
    }
    static ANSWER: LazyLock<bool> =
        LazyLock::new(|| !geteuid().is_root() && try_it(&OwnMaps::new()));
    *ANSWER
}

/// The caller must have one thread, and no signal handler.
pub(super) fn spawn(launch: &Launch, stdio: &[OwnedFd; 3], lifeline: &OwnedFd) -> nix::Result<Pid> {
    fn pointers(texts: &[CString]) -> impl Iterator<Item = *const c_char> {
        texts.iter().map(|text| text.as_ptr()).chain([ptr::null()])
    }
    let mut shared = Shared {
        launch,
        stdio,
        lifeline,
        arguments: [SHELL.as_ptr()].into_iter().chain(pointers(&launch.arguments)).collect(),
        environment: pointers(&launch.environment).collect(),
        maps: launch.process_count.map(|_| OwnMaps::new()),
        failure: None,
    };
    // `u128` gives the alignment that a stack needs.
    let mut stack = [const { MaybeUninit::<u128>::uninit() }; 2048];
    let top = stack.as_mut_ptr_range().end.cast();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: CLONE_VFORK suspends us until the child has called `execve` or exited, so it alone uses
    // `stack` and `shared` meanwhile. It allocates nothing and cannot unwind.
    let pid = unsafe { libc::clone(child, top, flags, (&raw mut shared).cast()) };
    let pid = Pid::from_raw(Errno::result(pid)?);
    // From here on, this keeper takes orders again. Clearing a flag cannot fail.
    _ = fcntl(lifeline, FcntlArg::F_SETFL(OFlag::empty()));
    match shared.failure {
        Some(errno) => waitpid(pid, None).and(Err(errno)),
        None => Ok(pid),
    }
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passed this pointer, and is suspended.
    let shared = unsafe { &mut *shared.cast::<Shared>() };
    shared.failure = Some(prepare(shared).err().unwrap_or_else(|| execute(shared)));
    127
}

/// Has the kernel kill this process when the other end of `lifeline` closes. A hung filesystem can
/// hold `chdir` or `execve` for ever, and the keeper is suspended meanwhile.
fn die_with(lifeline: &OwnedFd) -> nix::Result<()> {
    let pipe = lifeline.as_raw_fd();
    // SAFETY: these requests take numbers, and no pointer. Where a kernel lacks them, the command is
    // killed once it has started.
    unsafe {
        // Without it, only a start that hangs cannot be cut short.
        _ = libc::fcntl(pipe, F_SETSIG, libc::SIGKILL) == 0
            && libc::fcntl(pipe, libc::F_SETOWN, getpid().as_raw()) == 0
            && libc::fcntl(pipe, libc::F_SETFL, libc::O_ASYNC) == 0;
    }
    let mut watched = [PollFd::new(lifeline.as_fd(), PollFlags::POLLIN)];
    match poll(&mut watched, PollTimeout::ZERO)? {
        0 => Ok(()),
        _ => kill(getpid(), Signal::SIGKILL),
    }
}

fn prepare(Shared { launch, stdio, lifeline, maps, .. }: &Shared) -> nix::Result<()> {
    die_with(lifeline)?;
    setsid()?;
    for (target, source) in (0..).zip(*stdio) {
        // SAFETY: the child has its own descriptor table, and no use for what 0 to 2 were.
        Errno::result(unsafe { libc::dup2(source.as_raw_fd(), target) })?;
    }
    if launch.has_terminal {
        // SAFETY: this request takes a number, and no pointer.
        Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })?;
    }
    chdir(launch.directory.as_c_str())?;
    // The kernel counts a user's processes for each user namespace.
    maps.iter().try_for_each(OwnMaps::enter)?;
    let limits = [
        (Resource::RLIMIT_CPU, launch.cpu_seconds),
        (Resource::RLIMIT_DATA, launch.memory_bytes),
        (Resource::RLIMIT_NPROC, launch.process_count),
    ];
    for (resource, limit) in limits {
        if let Some(limit) = limit {
            // With no room between soft and hard, running out of CPU time is SIGKILL.
            let limit = limit.min(getrlimit(resource)?.1);
            setrlimit(resource, limit, limit)?;
        }
    }
    SigSet::empty().thread_set_mask()
}

/// Returns only if it fails.
fn execute(Shared { arguments, environment, .. }: &Shared) -> Errno {
    let (with_shell, environment) = (arguments.as_ptr(), environment.as_ptr());
    // SAFETY: both lists end with a null, and `arguments` has the shell and then the program.
    unsafe {
        libc::execve(*with_shell.add(1), with_shell.add(1), environment);
        // A text file with no `#!` line is a shell script.
        if Errno::last() == Errno::ENOEXEC {
            libc::execve(*with_shell, with_shell, environment);
        }
    }
    Errno::last()
}

//! Starting this executable again, as a helper that leaves for the engine before `main`.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::{SigHandler, Signal, signal};

/// Each is set in that helper's environment alone. Its value is the descriptor limit for commands, if any.
pub(super) const KEEPER: &str = "EIP_KEEPER_PARENT";
pub(crate) const WORKER: &str = "EIP_SESSION_WORKER";

/// Lets any executable that links the engine be its helper, with no line in its own `main`.
// SAFETY: the loader calls the entries of this section as C functions, which this is.
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = take_over_if_marked;

/// With no variable but the `marker`.
pub(crate) fn own_program(name: &str, marker: &str) -> Command {
    // Naming the hook keeps the linker from discarding it.
    std::hint::black_box(&BEFORE_MAIN);
    // It works even after an upgrade has replaced the file. Without /proc, try our own name.
    let mut program = PathBuf::from("/proc/self/exe");
    if !program.exists() {
        program = std::env::args_os().next().unwrap_or_default().into();
    }
    let descriptors = super::program::ORIGINAL_DESCRIPTOR_LIMIT.get();
    let mut command = Command::new(program);
    command.arg0(name).env_clear().env(marker, descriptors.map(u64::to_string).unwrap_or_default());
    command
}

extern "C" fn take_over_if_marked() {
    let Some((marker, limit)) =
        [KEEPER, WORKER].into_iter().find_map(|name| Some((name, std::env::var(name).ok()?)))
    else {
        return;
    };
    // In a set-id program, the environment is the word of someone less privileged.
    // SAFETY: it only reads the auxiliary vector.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return;
    }
    _ = limit.parse().map(|limit| super::program::ORIGINAL_DESCRIPTOR_LIMIT.set(limit));
    // Out of reach of a signal to the daemon's group, and of its terminal.
    _ = nix::unistd::setsid();
    close_inherited_descriptors();
    if marker == KEEPER {
        super::keeper::raise_oom_score(super::keeper::oom_score());
        super::keeper::become_parent(None);
    }
    for ignored in [Signal::SIGPIPE, Signal::SIGXFSZ] {
        // SAFETY: ignoring a signal runs no code.
        _ = unsafe { signal(ignored, SigHandler::SigIgn) };
    }
    exit(crate::worker::main().into())
}

pub(super) fn exit(code: i32) -> ! {
    // SAFETY: it ends the process, and runs none of the host's exit handlers.
    unsafe { libc::_exit(code) }
}

/// For a process that will not again use any descriptor above 2 that it has now.
pub(super) fn close_inherited_descriptors() {
    // SAFETY: its callers own no descriptor yet, or never return to the code that does.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } == 0 {
        return;
    }
    let open: Vec<i32> = (std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten())
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: as above. The listing's own descriptor is closed already, which is harmless.
        unsafe { libc::close(descriptor) };
    }
}

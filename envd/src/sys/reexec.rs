//! Starting this executable again, as a helper that leaves for the engine before `main`.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{SigHandler, Signal, signal};

/// Each is set in that helper's environment alone. Its value is the descriptor limit for commands, if any.
pub(super) const KEEPER: &str = "EIP_KEEPER_PARENT";
pub(crate) const WORKER: &str = "EIP_SESSION_WORKER";

/// Lets any executable that links the engine be its helper, with no line in its own `main`. It takes the
/// worker's `main`, which gives an exit code.
macro_rules! before_main {
    ($worker:path) => {
        // SAFETY: the loader calls the entries of this section as C functions, which this is.
        #[allow(unsafe_code)]
        #[unsafe(link_section = ".init_array")]
        #[used]
        static BEFORE_MAIN: extern "C" fn() = {
            extern "C" fn hook() {
                $crate::sys::take_over_if_marked($worker);
            }
            hook
        };
    };
}
pub(crate) use before_main;

/// With no variable but the `marker`. A `helper` is another executable that links the engine.
pub(crate) fn own_program(helper: Option<&Path>, name: &str, marker: &str) -> Command {
    // It works even after an upgrade has replaced the file. Without /proc, try our own name.
    let own = Some(Path::new("/proc/self/exe")).filter(|own| own.exists());
    let program = (helper.or(own).map(PathBuf::from))
        .unwrap_or_else(|| std::env::args_os().next().unwrap_or_default().into());
    let descriptors = super::program::ORIGINAL_DESCRIPTOR_LIMIT.get();
    let mut command = Command::new(program);
    command.arg0(name).env_clear().env(marker, descriptors.map(u64::to_string).unwrap_or_default());
    command
}

pub(crate) fn take_over_if_marked(worker: fn() -> u8) {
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
    // It is empty if the daemon never raised its limit.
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
    exit(worker().into())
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

//! Process-wide changes. The `envd` program makes them; the engine as a library never does.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::sync::OnceLock;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};

use super::keeper::{Reaped, reap};

/// The soft limit on descriptors that this process started with, if it has been raised.
pub(super) static ORIGINAL_DESCRIPTOR_LIMIT: OnceLock<u64> = OnceLock::new();

pub(crate) fn raise_descriptor_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok()
    {
        // Only the first value is the original.
        _ = ORIGINAL_DESCRIPTOR_LIMIT.set(soft);
    }
}

/// Keeps host look-ups to the two sources that are built into a static glibc. A static program
/// calls it before it starts a thread, since loading any other source can crash it.
pub fn resolve_hosts_without_plugins() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both strings end with NUL, and no other thread has started.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// The allocator keeps what has been freed, unless it is asked.
pub(crate) fn return_free_memory() {
    // SAFETY: it takes no pointer, and locks the heap itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Leaves the terminal and the process group of whoever started this process.
pub(crate) fn leave_session() {
    // It fails only in a process that leads a group already.
    _ = nix::unistd::setsid();
}

/// A write past `ulimit -f` then fails like any other, and does not end the daemon.
pub(crate) fn survive_file_size_limit() -> io::Result<()> {
    signal(SignalKind::from_raw(libc::SIGXFSZ)).map(drop)
}

/// As PID 1, collects every orphan. It takes no command's status: keepers wait for those.
pub(crate) async fn reap_orphans() -> io::Result<()> {
    let mut exits = signal(SignalKind::child())?;
    loop {
        while let Reaped::Child(..) = reap(0) {}
        exits.recv().await;
    }
}

/// Stdin, polled directly where it is a pipe or a socket. Anything else needs a thread.
pub(crate) fn stdin() -> io::Result<Box<dyn AsyncRead + Unpin>> {
    let file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let kind = file.metadata()?.file_type();
    Ok(if kind.is_fifo() {
        super::enlarge(&file, 1 << 20);
        Box::new(pipe::Receiver::from_file(file)?)
    } else if kind.is_socket() {
        Box::new(socket(file)?)
    } else {
        Box::new(tokio::io::stdin())
    })
}

/// Stdout, likewise.
pub(crate) fn stdout() -> io::Result<Box<dyn AsyncWrite + Unpin>> {
    let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let kind = file.metadata()?.file_type();
    Ok(if kind.is_fifo() {
        super::enlarge(&file, 1 << 20);
        Box::new(pipe::Sender::from_file(file)?)
    } else if kind.is_socket() {
        Box::new(socket(file)?)
    } else {
        Box::new(tokio::io::stdout())
    })
}

fn socket(file: File) -> io::Result<UnixStream> {
    super::set_nonblocking(&file)?;
    UnixStream::from_std(std::os::fd::OwnedFd::from(file).into())
}

/// The first word of the command line of each other process. Anyone may read those.
pub(crate) fn programs() -> impl Iterator<Item = std::path::PathBuf> {
    use std::os::unix::ffi::OsStrExt;
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        entry.file_name().to_str()?.parse().ok().filter(|&pid: &u32| pid != std::process::id())?;
        let line = std::fs::read(entry.path().join("cmdline")).ok()?;
        let first = line.split(|&byte| byte == 0).next().filter(|word| !word.is_empty())?;
        Some(std::ffi::OsStr::from_bytes(first).into())
    })
}

/// Sets a file's times to now, which anyone who may write to it can.
pub(crate) fn touch(file: &File) -> io::Result<()> {
    let now = rustix::fs::Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
    let times = rustix::fs::Timestamps { last_access: now, last_modification: now };
    Ok(rustix::fs::futimens(file, &times)?)
}

//! Pipes to and from commands.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// The reading and the writing end.
pub(crate) fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(nix::unistd::pipe2(OFlag::O_CLOEXEC)?)
}

pub(crate) fn set_nonblocking(pipe: impl AsFd) -> io::Result<()> {
    Ok(fcntl(pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop)?)
}

/// A larger pipe means fewer switches between its two ends. The kernel may decline.
pub(crate) fn enlarge(pipe: impl AsFd, bytes: i32) {
    // A smaller pipe is only slower.
    _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(bytes));
}

/// The most that can be waiting in a pipe.
pub(crate) fn capacity(pipe: impl AsFd) -> u64 {
    fcntl(pipe, FcntlArg::F_GETPIPE_SZ).map_or(1 << 20, |bytes| bytes.unsigned_abs().into())
}

/// How many bytes are waiting in a pipe.
pub(crate) fn waiting(pipe: impl AsFd) -> u64 {
    let mut len: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(pipe.as_fd().as_raw_fd(), libc::FIONREAD, &raw mut len) };
    len.unsigned_abs().into()
}

/// Whether a read would still have to wait after this long.
pub(crate) fn stays_silent(pipe: impl AsFd, time: Duration) -> io::Result<bool> {
    let patience = PollTimeout::try_from(time).unwrap_or(PollTimeout::MAX);
    Ok(poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], patience)? == 0)
}

/// Moves up to `len` bytes to `file` at `offset`, without a copy through this process.
pub(crate) fn splice_into(
    pipe: impl AsFd,
    file: &File,
    offset: u64,
    len: usize,
) -> io::Result<usize> {
    let mut offset = offset.cast_signed();
    Ok(splice(pipe, None, file, Some(&mut offset), len, SpliceFFlags::SPLICE_F_NONBLOCK)?)
}

pub(crate) fn read(pipe: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(nix::unistd::read(pipe, buffer)?)
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

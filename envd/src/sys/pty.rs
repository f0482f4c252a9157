//! A pseudo-terminal.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use eip_spec::types::TerminalSize;
use portable_pty::{MasterPty, PtySize, native_pty_system};

/// The daemon's side. While it is open, the terminal is not hung up.
pub(crate) struct Pty(Box<dyn MasterPty + Send>);

fn in_cells(size: &TerminalSize) -> PtySize {
    PtySize { rows: size.rows, cols: size.columns, pixel_width: 0, pixel_height: 0 }
}

impl Pty {
    /// Also gives a descriptor of this side that does not block, and the command's side.
    pub(crate) fn open(size: &TerminalSize) -> io::Result<(Self, OwnedFd, OwnedFd)> {
        let pair = native_pty_system().openpty(in_cells(size)).map_err(io::Error::other)?;
        let (ours, name) = pair
            .master
            .as_raw_fd()
            .zip(pair.master.tty_name())
            .ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: `pair` keeps the descriptor open for the length of this borrow.
        let ours = unsafe { BorrowedFd::borrow_raw(ours) }.try_clone_to_owned()?;
        super::set_nonblocking(&ours)?;
        // The library lends its other side only to commands that it starts itself.
        let flags =
            nix::fcntl::OFlag::O_RDWR | nix::fcntl::OFlag::O_NOCTTY | nix::fcntl::OFlag::O_CLOEXEC;
        let theirs = nix::fcntl::open(&name, flags, nix::sys::stat::Mode::empty())?;
        Ok((Self(pair.master), ours, theirs))
    }

    pub(crate) fn resize(&self, size: &TerminalSize) -> io::Result<()> {
        self.0.resize(in_cells(size)).map_err(io::Error::other)
    }
}

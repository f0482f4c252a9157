//! A pseudo-terminal.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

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
        // Without it, an erase takes back one byte of a character.
        let mut modes = rustix::termios::tcgetattr(&theirs)?;
        modes.input_modes |= rustix::termios::InputModes::IUTF8;
        rustix::termios::tcsetattr(&theirs, rustix::termios::OptionalActions::Now, &modes)?;
        Ok((Self(pair.master), ours, theirs))
    }

    /// Types the terminal's own reply. A program that has left its input full does not get it.
    pub(crate) fn answer(&self, reply: &[u8]) {
        if let Some(ours) = self.0.as_raw_fd() {
            // SAFETY: `self` keeps the descriptor open for the length of this borrow.
            _ = nix::unistd::write(unsafe { BorrowedFd::borrow_raw(ours) }, reply);
        }
    }

    /// While a terminal collects lines, the key that hands an unfinished one to the program.
    pub(crate) fn hand_over_key(ours: impl AsFd) -> Option<u8> {
        let mut modes = MaybeUninit::<libc::termios>::zeroed();
        // SAFETY: `tcgetattr` writes one `termios`, for which zeros are a valid value too.
        let modes = unsafe {
            libc::tcgetattr(ours.as_fd().as_raw_fd(), modes.as_mut_ptr());
            modes.assume_init()
        };
        Some(modes.c_cc[libc::VEOF]).filter(|&key| key != 0 && modes.c_lflag & libc::ICANON != 0)
    }

    pub(crate) fn resize(&self, size: &TerminalSize) -> io::Result<()> {
        self.0.resize(in_cells(size)).map_err(io::Error::other)
    }
}

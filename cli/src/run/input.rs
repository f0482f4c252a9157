//! Our standard input, read so that `eip` can run in the background of a terminal.

use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use tokio::sync::mpsc;

const PIECE_BYTES: usize = 64 << 10;
/// A shell's `fg` sends no signal to a job that is running, so the only way to know is to try.
const FOREGROUND_INTERVAL: Duration = Duration::from_millis(100);

/// What stdin holds right now, up to `most` bytes, and whether that is all. A terminal is left alone.
pub(super) fn at_hand(most: usize) -> (Vec<u8>, bool) {
    let stdin = io::stdin();
    let is_ready = || {
        let mut asked = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
        !stdin.is_terminal() && poll(&mut asked, PollTimeout::ZERO) == Ok(1)
    };
    let (mut bytes, mut len, mut is_all) = (vec![0; most.min(PIECE_BYTES)], 0, false);
    while !is_all && len < bytes.len() && is_ready() {
        // The next read meets the error again, and reports it.
        let Ok(more) = nix::unistd::read(&stdin, &mut bytes[len..]) else { break };
        (len, is_all) = (len + more, more == 0);
    }
    bytes.truncate(len);
    (bytes, is_all)
}

/// The pieces of stdin, until it ends. Its thread may be blocked for ever, and goes with the process.
pub(super) fn pieces() -> io::Result<mpsc::Receiver<io::Result<Vec<u8>>>> {
    let (sender, pieces) = mpsc::channel(1);
    std::thread::Builder::new().spawn(move || {
        // A read from the background then fails, and does not stop the process.
        _ = SigSet::from(Signal::SIGTTIN).thread_block();
        let mut buffer = vec![0; PIECE_BYTES];
        loop {
            let piece = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Ok(len) => Ok(buffer[..len].to_vec()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if is_in_the_background(&error) => {
                    std::thread::sleep(FOREGROUND_INTERVAL);
                    continue;
                }
                Err(error) => Err(error),
            };
            if sender.blocking_send(piece).is_err() {
                return;
            }
        }
    })?;
    Ok(pieces)
}

/// A terminal that has been hung up gives the same error, but is no longer a terminal.
fn is_in_the_background(error: &io::Error) -> bool {
    error.raw_os_error() == Some(Errno::EIO as i32) && io::stdin().is_terminal()
}

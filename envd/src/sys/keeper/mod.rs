//! Owning a command's whole tree, with no root and no cgroup.
//!
//! ```text
//! daemon ── parent ─┬─ keeper ── command ── descendants
//!    ╰──── socket ──┼────╯
//!                   ╰─ keeper (idle)
//! ```
//!
//! A keeper is a child subreaper, so whatever a command leaves behind becomes its child, and nobody
//! else's command can. It ends them all when told to, or when its socket closes because the daemon
//! died. The parent forks keepers, which is cheap because it is small, and clears up after one that
//! is killed. Output never passes through either.

mod children;
mod newcomers;
mod parent;
mod serve;
mod spawn;
mod strays;
mod wire;

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::Path;
use std::process::Child;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

pub(super) use self::children::{Reaped, reap};
pub(crate) use self::newcomers::Newcomers;
pub(super) use self::parent::{become_parent, oom_score, raise_oom_score};
pub(crate) use self::spawn::can_limit_processes;
pub(crate) use self::strays::has_subreapers;
pub(crate) use self::wire::{Launch, Order, Report, receive_with, send_with};
use super::reexec::{KEEPER, own_program};

/// The daemon's end of the keepers' parent.
#[derive(Debug)]
pub(crate) struct Parent {
    socket: UnixStream,
}

impl Parent {
    /// Starts this executable again, as the parent. The caller must wait for the child.
    pub(crate) fn start(
        helper: Option<&std::path::Path>,
        withheld: impl Fn(&OsStr) -> bool,
    ) -> io::Result<(Self, Child)> {
        let (near, far) = socket_pair()?;
        let child = own_program(helper, "envd-keeper", KEEPER)
            .envs(std::env::vars_os().filter(|(name, _)| !withheld(name)))
            .stdin(far.try_clone()?)
            .stdout(far.try_clone()?)
            .stderr(far)
            .spawn()?;
        Ok((Self { socket: near }, child))
    }

    /// One that is running already.
    pub(crate) fn adopt(socket: StdUnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UnixStream::from_std(socket)? })
    }

    /// Asks for a new keeper. Orders can be sent to it at once.
    pub(crate) async fn fork(&self) -> io::Result<Keeper> {
        let (near, far) = socket_pair()?;
        let send = || wire::send_with(&self.socket, &[0], &[far.as_raw_fd()]);
        self.socket.async_io(Interest::WRITABLE, send).await?;
        Ok(Keeper { socket: near, received: Vec::with_capacity(64) })
    }

    /// Tells the parent to leave once its keepers have.
    pub(crate) fn dismiss(&self) {
        // The parent may have gone.
        _ = nix::sys::socket::shutdown(self.socket.as_raw_fd(), nix::sys::socket::Shutdown::Write);
    }

    /// Waits until the parent has ended. It never writes, so only its end wakes this.
    pub(crate) async fn ended(&self) {
        let read = || Ok(nix::unistd::read(&self.socket, &mut [0; 256])?);
        while self.socket.async_io(Interest::READABLE, read).await.is_ok_and(|len| len > 0) {}
    }
}

fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (near, far) = StdUnixStream::pair()?;
    near.set_nonblocking(true)?;
    Ok((UnixStream::from_std(near)?, far.into()))
}

/// The daemon's end of one keeper. Dropping it ends the keeper and its command.
#[derive(Debug)]
pub(crate) struct Keeper {
    socket: UnixStream,
    received: Vec<u8>,
}

impl Keeper {
    /// Gives the command's lifeline. Until the keeper has reported, closing that kills the command,
    /// even in the middle of `execve`, where the keeper cannot take an order.
    pub(crate) async fn launch(
        &mut self,
        launch: &Launch,
        stdio: &[OwnedFd; 3],
    ) -> io::Result<OwnedFd> {
        let message = launch.encode()?;
        let (far, lifeline) = super::pipe()?;
        let [stdin, stdout, stderr] = stdio;
        let descriptors = [stdin, stdout, stderr, &far].map(AsRawFd::as_raw_fd);
        let send = || wire::send_with(&self.socket, &message, &descriptors);
        let sent = self.socket.async_io(Interest::WRITABLE, send).await?;
        self.socket.write_all(&message[sent..]).await?;
        Ok(lifeline)
    }

    /// Makes this the keeper's only task: to remove `folder` when its socket closes.
    pub(crate) async fn sweep_at_end(&mut self, folder: &Path) -> io::Result<()> {
        let path = folder.as_os_str().as_encoded_bytes();
        let len = path.len().try_into().map_err(|_| io::ErrorKind::InvalidFilename)?;
        self.socket.write_all(&[&Order::Sweep(len).encode(), path].concat()).await
    }

    /// A keeper that cannot take an order is dead, which [`Self::report`] will tell.
    pub(crate) async fn order(&mut self, order: Order) {
        // A keeper that has gone is found out by reading its report.
        _ = self.socket.write_all(&order.encode()).await;
    }

    /// Cancel-safe. `ConnectionReset` means that the keeper died before it had read its orders.
    pub(crate) async fn report(&mut self) -> io::Result<Report> {
        loop {
            if let Some(&packet) = self.received.first_chunk() {
                self.received.drain(..packet.len());
                return Report::decode(packet).ok_or_else(|| io::ErrorKind::InvalidData.into());
            }
            if self.socket.read_buf(&mut self.received).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}

/// All that the daemon itself can do about a command whose keeper is dead.
pub(crate) fn kill_group(leader: i32) {
    if leader > 1 {
        // The group may have ended.
        _ = killpg(Pid::from_raw(leader), Signal::SIGKILL);
    }
}

/// Such as `SIGSEGV`.
pub(crate) fn signal_name(number: i32) -> String {
    Signal::try_from(number)
        .map_or_else(|_| format!("SIG{number}"), |signal| signal.as_str().into())
}

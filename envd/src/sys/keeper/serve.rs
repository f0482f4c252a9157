//! A keeper: one command at a time, from its start until the last of its descendants is gone.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::children::{Exits, Reaped, kill_children, reap, terminate_children};
use super::spawn::spawn;
use super::strays::Strays;
use super::wire::{self, Launch, Order, Packet, Report};

/// What survives SIGKILL this long is another user's, or is stuck in the kernel.
const KILL_PATIENCE: Duration = Duration::from_secs(4);

/// Returns when the daemon has gone. An error leaves the parent to look for survivors.
pub(super) fn serve(socket: UnixStream) -> nix::Result<()> {
    let is_subreaper = nix::sys::prctl::set_child_subreaper(true).is_ok();
    // Not the parent's: gVisor ties a signalfd to the process that made it.
    let mut keeper = Keeper { socket, exits: Exits::new()?, first: None, strays: None };
    while let Some((order, descriptors)) = keeper.next_order() {
        let len = match order {
            Order::Launch(len) => len,
            Order::Sweep(len) => return keeper.sweep_at_end(len),
            // It was for a command that has ended since.
            Order::Signal(_) | Order::Terminate | Order::End => continue,
        };
        match keeper.launch(len, descriptors) {
            Ok(pid) => {
                keeper.first = Some(pid);
                keeper.strays = (!is_subreaper).then(|| Strays::of(pid));
                keeper.report(Report::Started { pid: pid.as_raw() });
                keeper.watch()?;
            }
            Err(errno) => keeper.report(Report::NotStarted { errno: errno as i32 }),
        }
    }
    Ok(())
}

struct Keeper {
    socket: UnixStream,
    exits: Exits,
    /// The command's first process, until it is reaped. After that, its pid may be anyone's.
    first: Option<Pid>,
    /// Present where orphans do not become our children.
    strays: Option<Strays>,
}

impl Keeper {
    fn next_order(&self) -> Option<(Order, Vec<OwnedFd>)> {
        let mut packet = Packet::default();
        let descriptors = wire::receive_with(&self.socket, &mut packet)?;
        Some((Order::decode(packet)?, descriptors))
    }

    fn report(&self, report: Report) {
        // A daemon that has gone is found out by reading its next order.
        _ = (&self.socket).write_all(&report.encode());
    }

    fn read_body(&mut self, len: i32) -> nix::Result<Vec<u8>> {
        let mut body = vec![0; len.unsigned_abs() as usize];
        self.socket.read_exact(&mut body).map_err(|_| Errno::EPIPE)?;
        Ok(body)
    }

    fn launch(&mut self, len: i32, descriptors: Vec<OwnedFd>) -> nix::Result<Pid> {
        let body = self.read_body(len)?;
        let [stdin, stdout, stderr, lifeline] =
            descriptors.try_into().map_err(|_| Errno::EMFILE)?;
        spawn(&Launch::decode(&body).ok_or(Errno::EINVAL)?, &[stdin, stdout, stderr], &lifeline)
    }

    fn sweep_at_end(&mut self, len: i32) -> nix::Result<()> {
        let folder = self.read_body(len)?;
        while self.next_order().is_some() {}
        // A daemon that lives has removed it already.
        _ = crate::sys::remove_tree(OsStr::from_bytes(&folder).as_ref());
        Ok(())
    }

    fn watch(&mut self) -> nix::Result<()> {
        loop {
            // No signal tells of a stray's exit.
            let has_only_strays = self.first.is_none() && self.strays.is_some();
            let timeout =
                if has_only_strays { PollTimeout::from(100_u8) } else { PollTimeout::NONE };
            if self.exits.wait(Some(self.socket.as_fd()), timeout) {
                match self.next_order() {
                    Some((Order::Signal(signal), _)) => self.signal_group(signal.try_into()?),
                    Some((Order::Terminate, _)) => match &mut self.strays {
                        Some(strays) => strays.signal(Signal::SIGTERM),
                        None => terminate_children(),
                    },
                    _ => return self.end_tree(),
                }
            }
            if self.reap_all() {
                return Ok(());
            }
        }
    }

    fn signal_group(&self, signal: Signal) {
        if let Some(first) = self.first {
            // The group may have ended.
            _ = killpg(first, signal);
        }
    }

    fn end_tree(&mut self) -> nix::Result<()> {
        // A stray in another session is known only for as long as its parent lives.
        self.strays.as_mut().map(Strays::remain);
        self.signal_group(Signal::SIGKILL);
        let give_up = Instant::now() + KILL_PATIENCE;
        while !self.reap_all() {
            if Instant::now() > give_up {
                self.report(Report::Stuck);
                return Err(Errno::ETIMEDOUT);
            }
            kill_children(|_| true);
            self.strays.iter_mut().for_each(|strays| strays.signal(Signal::SIGKILL));
            // An orphan can become ours with no signal to say so.
            self.exits.wait(None, PollTimeout::from(20_u8));
        }
        Ok(())
    }

    /// Collects and reports what has ended. Tells whether the whole tree has.
    fn reap_all(&mut self) -> bool {
        let mut exit = None;
        let last = loop {
            match reap(0) {
                Reaped::Child(pid, status) if self.first == Some(pid) => {
                    (self.first, exit) = (None, Some(status));
                }
                Reaped::Child(..) => {}
                Reaped::Nothing => break false,
                Reaped::NoChildren => break !self.strays.as_mut().is_some_and(Strays::remain),
            }
        };
        match exit {
            Some(status) => self.report(Report::Exited { status, last }),
            None if last => self.report(Report::Clean),
            None => {}
        }
        last
    }
}

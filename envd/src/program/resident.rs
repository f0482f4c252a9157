//! The daemon behind `envd attach`. It stays for as long as it has a connection or a Session.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener as StdListener;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use super::folders::Folder;
use crate::Engine;
use crate::base::millis;

/// One of the daemon's folders, and its socket there if it has one.
struct Door {
    folder: Folder,
    socket: Option<Socket>,
}

struct Socket {
    listener: UnixListener,
    /// The same, to ask the kernel without waiting for the runtime to notice a connection.
    direct: StdListener,
    inode: Option<u64>,
    _held: Option<File>,
}

/// The listener in the first of `folders` comes as stdin.
pub(super) async fn serve(
    engine: &Engine,
    folders: impl Iterator<Item = Folder>,
) -> io::Result<()> {
    let mut doors: Vec<_> = folders.map(|folder| Door { folder, socket: None }).collect();
    if let Some(first) = doors.first_mut() {
        first.open(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    }
    let device = &engine.device;
    let linger = 2 * millis(device.settings().lifecycle.disconnect_grace_ms);
    let mut connections = JoinSet::new();
    let mut closings = device.sessions.closings();
    loop {
        let is_unused = connections.is_empty() && device.sessions.count() == 0;
        // Only work is worth being found for. A command that removes a folder is seen when its host leaves.
        if !is_unused {
            mend(&mut doors);
        }
        let accepted = tokio::select! {
            accepted = accept(&doors) => accepted,
            Some(_) = connections.join_next() => continue,
            _ = closings.changed() => continue,
            () = device.sessions.stopping.cancelled() => {
                // So that the next daemon starts only once this one has let go of everything.
                if let Some(turns) = take_turns(&doors) {
                    leave(&doors, turns);
                }
                device.sessions.drain().await;
                return Ok(());
            }
            () = tokio::time::sleep(linger), if is_unused => {
                let Some(turns) = take_turns(&doors) else { continue };
                let Some((latecomer, _)) = sockets(&doors).find_map(|socket| socket.direct.accept().ok()) else {
                    leave(&doors, turns);
                    return Ok(());
                };
                latecomer.set_nonblocking(true).and_then(|()| UnixStream::from_std(latecomer))
            }
        };
        match accepted {
            Ok(socket) => {
                let (input, output) = socket.into_split();
                connections.spawn(engine.serve_pipe(input, output).map(drop).boxed());
            }
            // Descriptors are short. The connection waits in the backlog.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

impl Door {
    fn open(&mut self, direct: StdListener) -> io::Result<()> {
        direct.set_nonblocking(true)?;
        let listener = UnixListener::from_std(direct.try_clone()?)?;
        self.socket =
            Some(Socket { listener, direct, inode: self.inode(), _held: self.folder.hold().ok() });
        Ok(())
    }

    fn inode(&self) -> Option<u64> {
        fs::symlink_metadata(self.folder.socket()).ok().map(|info| info.ino())
    }
}

fn sockets(doors: &[Door]) -> impl Iterator<Item = &Socket> {
    doors.iter().filter_map(|door| door.socket.as_ref())
}

async fn accept(doors: &[Door]) -> io::Result<UnixStream> {
    std::future::poll_fn(|cx| {
        let mut polled = sockets(doors).map(|socket| socket.listener.poll_accept(cx));
        polled.find(Poll::is_ready).unwrap_or(Poll::Pending).map_ok(|(stream, _)| stream)
    })
    .await
}

/// Listens in each folder that has no socket.
fn mend(doors: &mut [Door]) {
    for door in doors.iter_mut().filter(|door| door.inode().is_none()) {
        // A folder that is full or closed is tried again the next time.
        _ = door.folder.turn().and_then(|_| door.folder.bind()).and_then(|bound| door.open(bound));
    }
}

/// `None` while an `attach` holds one. Nobody comes by a folder that has no socket.
fn take_turns(doors: &[Door]) -> Option<Vec<File>> {
    let open = doors.iter().filter(|door| door.inode().is_some());
    let turns = open.filter_map(|door| door.folder.turn().ok());
    turns.map(|turn| turn.try_lock().ok().map(|()| turn)).collect()
}

/// The turns are kept until this process exits.
fn leave(doors: &[Door], turns: Vec<File>) {
    for door in doors {
        if door.socket.as_ref().is_some_and(|socket| socket.inode == door.inode()) {
            // The next `attach` removes a socket that nobody listens on.
            _ = fs::remove_file(door.folder.socket());
            door.folder.remove_if_spare();
        }
    }
    std::mem::forget(turns);
}

//! The daemon behind `envd attach`. It stays for as long as it has a connection or a Session.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener as StdListener;
use std::path::Path;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::task::JoinSet;

use crate::{Engine, millis};

pub(super) const SOCKET: &str = "socket";

/// Whoever holds a lock on this may connect, start a daemon, or leave.
pub(super) fn turn(folder: &Path) -> io::Result<File> {
    File::create(folder.join("lock"))
}

/// The listener comes as stdin.
pub(super) async fn serve(engine: &Engine, folder: &Path) -> io::Result<()> {
    let listener = StdListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let incoming = UnixListener::from_std(listener.try_clone()?)?;
    let (device, mut connections) = (&engine.device, JoinSet::new());
    let linger = 2 * millis(device.settings.lifecycle.disconnect_grace_ms);
    let mut closings = device.session_closed.subscribe();
    loop {
        let is_unused = connections.is_empty() && device.sessions.lock().is_empty();
        let accepted = tokio::select! {
            accepted = incoming.accept() => accepted.map(|(socket, _)| socket),
            Some(_) = connections.join_next() => continue,
            _ = closings.changed() => continue,
            () = device.stopping.cancelled() => {
                // So that the next daemon starts only once this one has let go of everything.
                if let Ok(turn) = turn(folder) && turn.try_lock().is_ok() {
                    leave(folder, turn);
                }
                device.drain().await;
                return Ok(());
            }
            () = tokio::time::sleep(linger), if is_unused => {
                // Without its folder, nobody can reach it.
                let Ok(turn) = turn(folder) else { return Ok(()) };
                if turn.try_lock().is_err() {
                    continue;
                }
                let Ok((latecomer, _)) = listener.accept() else {
                    leave(folder, turn);
                    return Ok(());
                };
                latecomer.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(latecomer))
            }
        };
        match accepted {
            Ok(socket) => {
                let (input, output) = socket.into_split();
                connections.spawn(engine.serve_pipe(input, output));
            }
            // Descriptors are short. The connection waits in the backlog.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// The turn is kept until this process exits.
fn leave(folder: &Path, turn: File) {
    _ = fs::remove_file(folder.join(SOCKET));
    std::mem::forget(turn);
}

//! The way in to a sandbox that is running, for an `eip forward` in another process.
//!
//! Each has a Unix socket in the state folder, which no sandbox can be granted. A caller sends a port's
//! number, and gets one byte if something listens there. From then on the socket is that connection.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use envd_client::{Forward, Session};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::Local;
use super::local::real;
use crate::Store;

/// The sockets of the sandboxes that work in one folder.
struct Hatches {
    folder: File,
    prefix: String,
}

impl Hatches {
    fn of(local: &Local) -> io::Result<Self> {
        let folder = Store::for_user().map_err(io::Error::other)?.sandboxes();
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let here = real(local.here()).map_err(io::Error::other)?;
        let prefix = format!("{:.16}-", crate::sha256_hex(here.as_os_str().as_encoded_bytes()));
        Ok(Self { folder: File::open(folder)?, prefix })
    }

    /// A socket's own path may be too long for an address.
    fn short_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.folder.as_raw_fd()).into()
    }

    async fn connect(&self, port: u16) -> io::Result<UnixStream> {
        let entries = fs::read_dir(self.short_path())?.flatten();
        let own = entries.filter(|it| it.file_name().to_string_lossy().starts_with(&self.prefix));
        for path in Vec::from_iter(own.map(|entry| entry.path())) {
            match UnixStream::connect(&path).await {
                Ok(mut hatch) => {
                    if hatch.write_u16(port).await.is_ok() && hatch.read_u8().await.is_ok() {
                        return Ok(hatch);
                    }
                }
                // Its `eip` was killed. If it stays, it is tried again.
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                    _ = fs::remove_file(path)
                }
                Err(_) => {}
            }
        }
        Err(io::Error::other(format!("no sandbox of this folder listens on port {port}")))
    }
}

/// Dropping it closes it.
pub(super) struct Hatch {
    path: PathBuf,
    _hatches: Hatches,
    _serving: AbortOnDropHandle<()>,
}

impl Drop for Hatch {
    fn drop(&mut self) {
        // Whoever finds it dead removes it.
        _ = fs::remove_file(&self.path);
    }
}

/// A sandbox works without one.
pub(super) fn open(local: &Local, session: &Session) -> Option<Hatch> {
    let open = || {
        let hatches = Hatches::of(local)?;
        let path = hatches.short_path().join(hatches.prefix.clone() + &crate::random_name());
        let serving = tokio::spawn(serve(UnixListener::bind(&path)?, session.queueing()));
        io::Result::Ok(Hatch { path, _hatches: hatches, _serving: AbortOnDropHandle::new(serving) })
    };
    open()
        .inspect_err(|cause| tracing::debug!(%cause, "`eip forward` cannot reach this sandbox"))
        .ok()
}

async fn serve(listener: UnixListener, session: Session) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        let Ok((mut caller, _)) = listener.accept().await else {
            // There are no descriptors left.
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            continue;
        };
        let session = session.clone();
        // The caller learns of a failure from the end of its socket.
        connections.spawn(async move {
            let mut tunnel = session.connect(caller.read_u16().await?).await?;
            caller.write_u8(1).await?;
            tokio::io::copy_bidirectional(&mut caller, &mut tunnel).await
        });
    }
}

/// Leads `port` here to `remote` in whichever sandbox of that folder listens there.
pub(super) async fn forward(local: &Local, port: u16, remote: u16) -> envd_client::Result<Forward> {
    let failed = |cause: io::Error| envd_client::Error::Local(cause.to_string(), None);
    let hatches = std::sync::Arc::new(Hatches::of(local).map_err(failed)?);
    Forward::new(port, move || {
        let hatches = hatches.clone();
        async move { hatches.connect(remote).await.map_err(failed) }
    })
    .await
}

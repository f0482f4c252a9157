//! The folders in which a resident daemon is found.
//!
//! It listens in the folder that `attach` was given, and in a spare one on each of two other
//! filesystems. So it is still found when one of them has been removed, and can still start when one
//! is full. Each holds a socket and a lock. Whoever holds all the locks may start a daemon, or leave.

use std::fs::{self, File};
use std::io::{self, Write as _};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::base::runtime_dir::{check_private, own_path, private_folder};

const SOCKET: &str = "socket";
const LOCK: &str = "lock";
const LOG: &str = "log";
/// Holds all of a user's spare folders on one filesystem.
const SPARES: &str = ".envd-spares";
/// A new daemon holds its folders well within this time.
const START_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub(super) struct Folder(pub(super) PathBuf);

impl Folder {
    /// A daemon keeps the settings that it started with, so other `keys` get another.
    pub(super) fn usual(parent: &Path, keys: &str) -> io::Result<Self> {
        own_path(parent, &format!(".envd-resident-{:.8x}", Sha256::digest(keys))).map(Self)
    }

    pub(super) fn spares(&self) -> impl Iterator<Item = Self> + use<> {
        let identity = |path: &Path| fs::metadata(path).map(|info| (info.dev(), info.ino())).ok();
        // Containers may share `/dev/shm`, and each mean another folder by one path.
        let view = ["/", "/proc/self/ns/mnt"].map(|path| identity(path.as_ref()));
        let name = format!("{:.16x}", Sha256::digest(format!("{view:?}{:?}", self.0)));
        let mut parents = vec![std::env::temp_dir(), "/dev/shm".into()];
        // To lock one folder twice would be to wait for ever.
        parents.dedup_by_key(|parent| identity(parent));
        parents.retain(|parent| parent.is_dir());
        let shelves = parents.into_iter().filter_map(|parent| own_path(&parent, SPARES).ok());
        shelves.map(move |shelf| Self(shelf.join(&name)))
    }

    /// The folder of spares that this is in, if it is one.
    fn shelf(&self) -> Option<&Path> {
        let is_shelf = |parent: &&Path| {
            parent
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(SPARES.as_bytes()))
        };
        self.0.parent().filter(is_shelf)
    }

    /// Makes the folder if need be, and opens its lock.
    pub(super) fn turn(&self) -> io::Result<File> {
        for folder in self.shelf().into_iter().chain([&*self.0]) {
            private_folder().recursive(true).create(folder)?;
            check_private(folder)?;
        }
        File::create(self.0.join(LOCK))
    }

    /// Keeps it from being swept, by us and by systemd, for as long as the file is open.
    pub(super) fn hold(&self) -> io::Result<File> {
        let folder = File::open(&self.0)?;
        folder.try_lock_shared()?;
        Ok(folder)
    }

    /// Removes the spare folders beside this one that killed daemons have left.
    pub(super) fn sweep_beside(&self) {
        let siblings = self.shelf().and_then(|shelf| fs::read_dir(shelf).ok());
        for sibling in siblings.into_iter().flatten().flatten() {
            let age = sibling
                .metadata()
                .and_then(|info| info.modified())
                .ok()
                .and_then(|at| at.elapsed().ok());
            let is_unheld =
                || File::open(sibling.path()).is_ok_and(|folder| folder.try_lock().is_ok());
            if sibling.path() != self.0 && age > Some(START_TIME) && is_unheld() {
                Self(sibling.path()).remove_if_spare();
            }
        }
    }

    pub(super) fn connect(&self) -> io::Result<UnixStream> {
        self.at_socket(|path| UnixStream::connect(path))
    }

    pub(super) fn bind(&self) -> io::Result<UnixListener> {
        self.at_socket(|path| UnixListener::bind(path))
    }

    fn at_socket<T>(&self, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        // A socket's path may have only 107 bytes.
        if self.socket().as_os_str().len() <= 107 {
            return act(&self.socket());
        }
        let held = File::open(&self.0)?;
        act(&crate::sys::path_of(&held).join(SOCKET))
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.0.join(SOCKET)
    }

    pub(super) fn log(&self) -> PathBuf {
        self.0.join(LOG)
    }

    /// Fails unless the disk has room for the few folders and files that a daemon starts with.
    pub(super) fn check_room(&self) -> io::Result<()> {
        let mut log = self.open_log()?;
        let len = log.metadata()?.len();
        let written = log.write_all(&[0; 32 << 10]);
        log.set_len(len).and(written)
    }

    /// An earlier daemon's lines stay, since they may say why it ended.
    pub(super) fn open_log(&self) -> io::Result<File> {
        File::options().append(true).create(true).open(self.log())
    }

    /// The usual folder stays, because it holds the Device's id.
    pub(super) fn remove_if_spare(&self) {
        if self.shelf().is_some() {
            // Whatever stays is swept at a later start.
            _ = fs::remove_dir_all(&self.0);
        }
    }
}

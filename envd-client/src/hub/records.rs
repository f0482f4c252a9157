//! A hub's folder. All of this blocks.
//!
//! ```text
//! devices/NAME.json     a Device's id, its labels and the hash of its token
//! operators/NAME.json   the hash of an operator's token
//! sightings.json        when each Device was last seen, and as what
//! lock, socket          those of the hub that is running
//! ```
//!
//! A file is replaced whole, and is on the disk before anyone is told of its content.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write as _};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use eip_spec::{Cause, Sha256Digest, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;

use super::Labels;
use crate::{Error, Result};

const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 64 << 20;
const SIGHTINGS: &str = "sightings.json";
const SOCKET: &str = "socket";
/// Starts the name of a file that is being written.
const DRAFT: &str = ".draft-";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct DeviceRecord {
    pub(super) device_id: String,
    pub(super) token_sha256: Sha256Digest,
    pub(super) labels: Labels,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct OperatorRecord {
    pub(super) token_sha256: Sha256Digest,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Sighting {
    pub(super) time: Timestamp,
    pub(super) version: String,
    pub(super) address: String,
    pub(super) generation: u64,
    /// Whether another daemon had its identity too.
    pub(super) had_copy: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Sightings {
    devices: BTreeMap<String, Sighting>,
}

/// All that a folder holds, by name.
pub(super) struct Stored {
    pub(super) devices: Vec<(String, DeviceRecord)>,
    pub(super) operators: Vec<(String, OperatorRecord)>,
    pub(super) sightings: BTreeMap<String, Sighting>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    hub_version: u64,
    #[serde(flatten)]
    content: T,
}

#[derive(Clone, Copy)]
pub(super) enum Shelf {
    Devices,
    Operators,
}

/// Whoever has this has the folder.
pub(super) struct Records {
    folder: PathBuf,
    _lock: File,
}

impl Records {
    /// Gives nothing while another process has the folder.
    pub(super) fn open(folder: PathBuf) -> Result<Option<(Self, Stored)>> {
        let lock = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            // Whoever can reach the socket is an operator.
            fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
            let lock = File::create(folder.join("lock"))?;
            match lock.try_lock() {
                Ok(()) => Ok(Some(lock)),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(cause)) => Err(cause),
            }
        };
        let Some(lock) = lock().map_err(failed("use", &folder))? else { return Ok(None) };
        let this = Self { folder, _lock: lock };
        sweep(&this.folder)?;
        let sightings: Sightings = read(&this.folder.join(SIGHTINGS))?.unwrap_or_default();
        let (devices, operators) = (this.all(Shelf::Devices)?, this.all(Shelf::Operators)?);
        Ok(Some((this, Stored { devices, operators, sightings: sightings.devices })))
    }

    pub(super) fn save(&self, shelf: Shelf, name: &str, record: &impl Serialize) -> Result<()> {
        write(&self.shelf(shelf), &format!("{name}.json"), record)
    }

    pub(super) fn remove(&self, shelf: Shelf, name: &str) -> Result<()> {
        let (folder, path) = (self.shelf(shelf), self.shelf(shelf).join(format!("{name}.json")));
        match fs::remove_file(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| File::open(folder)?.sync_all()),
        }
        .map_err(failed("remove", &path))
    }

    pub(super) fn save_sightings(&self, devices: BTreeMap<String, Sighting>) -> Result<()> {
        write(&self.folder, SIGHTINGS, &Sightings { devices })
    }

    pub(super) fn listen(&self) -> Result<UnixListener> {
        let bind = || {
            let socket = SocketPath::in_folder(&self.folder)?;
            // It is the last hub's, or not there.
            _ = fs::remove_file(&socket.path);
            UnixListener::bind(&socket.path)
        };
        bind().map_err(failed("listen in", &self.folder))
    }

    fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.folder.join(match shelf {
            Shelf::Devices => "devices",
            Shelf::Operators => "operators",
        })
    }

    fn all<T: DeserializeOwned>(&self, shelf: Shelf) -> Result<Vec<(String, T)>> {
        let folder = self.shelf(shelf);
        fs::create_dir_all(&folder).map_err(failed("make", &folder))?;
        let mut records = Vec::new();
        for file in sweep(&folder)? {
            if let Some(name) = file.strip_suffix(".json").filter(|it| !it.starts_with('.')) {
                records.extend(read(&folder.join(&file))?.map(|record| (name.into(), record)));
            }
        }
        Ok(records)
    }
}

/// A path of a hub's socket that is short enough to bind or connect.
#[derive(Debug)]
pub(super) struct SocketPath {
    pub(super) path: PathBuf,
    _folder: File,
}

impl SocketPath {
    pub(super) fn in_folder(folder: &Path) -> io::Result<Self> {
        let (held, mut path) = (File::open(folder)?, folder.join(SOCKET));
        if path.as_os_str().len() > 100 {
            path = format!("/proc/self/fd/{}/{SOCKET}", held.as_raw_fd()).into();
        }
        Ok(Self { path, _folder: held })
    }
}

/// Removes the drafts that a kill has left, and gives the other names.
fn sweep(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(failed("read", folder))? {
        let entry = entry.map_err(failed("read", folder))?;
        match entry.file_name().into_string() {
            // One that stays does no harm.
            Ok(name) if name.starts_with(DRAFT) => _ = fs::remove_file(entry.path()),
            name => names.extend(name.ok()),
        }
    }
    Ok(names)
}

/// A damaged file must not keep a whole fleet out, so it is named and passed over.
fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = match eip_settings::read_text(path, MAX_FILE_BYTES) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => String::new(),
        text => text.map_err(failed("read", path))?,
    };
    if let Ok(Versioned { hub_version, content: Any {} }) = serde_json::from_str(&text)
        && hub_version != VERSION
    {
        return Err(Error::Local(
            format!(
                "{path:?} has format {hub_version}, and this release reads {VERSION}; use a later one"
            ),
            None,
        ));
    }
    let record = serde_json::from_str(&text).ok().map(|Versioned { content, .. }| content);
    if record.is_none() {
        tracing::warn!(?path, "a record is damaged, and is passed over");
    }
    Ok(record)
}

#[derive(Deserialize)]
struct Any {}

fn write(folder: &Path, name: &str, content: &impl Serialize) -> Result<()> {
    let path = folder.join(name);
    let save = || {
        let mut text = serde_json::to_vec(&Versioned { hub_version: VERSION, content })?;
        text.push(b'\n');
        let mut draft = tempfile::Builder::new().prefix(DRAFT).tempfile_in(folder)?;
        draft.write_all(&text)?;
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
        File::open(folder)?.sync_all()
    };
    save().map_err(failed("write", &path))
}

fn failed(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        let why = format!("cannot {verb} {path:?}: {}", eip_settings::in_words(&cause));
        Error::Local(why, Cause::of(&cause))
    }
}

//! The folder that holds a running daemon's spool, and what a killed one left behind.

mod leftovers;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

pub(crate) use self::leftovers::{AppendRecord, sweep_worker};
use crate::sys::random_name;
use crate::{Error, sys};

const SPOOL: &str = "envd-spool";
const JOURNAL: &str = "envd-staged";
const STAGED_PREFIX: &str = eip_files::HIDDEN_PREFIX;
/// Holds any path, and the NUL that ends it.
const JOURNAL_SLOT_BYTES: u64 = 4096;

#[derive(Debug)]
pub(crate) struct RuntimeDir {
    path: PathBuf,
    is_temporary: bool,
    is_cleared: AtomicBool,
    /// The names that staged files have in users' folders, for the next start to remove.
    journal: File,
    slots: Mutex<Slots>,
    /// The folder itself, locked for as long as it is open.
    _lock: File,
}

#[derive(Debug, Default)]
struct Slots {
    free: Vec<u64>,
    total: u64,
}

impl RuntimeDir {
    pub(crate) fn open(path: Option<&Path>) -> Result<Self, Error> {
        let Some(path) = path else {
            let parent = usual_parent();
            return Self::temporary(&parent).map_err(Error::during(format_args!(
                "cannot make a runtime directory in {parent:?} (TMPDIR chooses the place)"
            )));
        };
        let claim = || {
            if !path.is_absolute() {
                return Err(io::Error::other("it must be an absolute path"));
            }
            // gVisor refuses to make a worker's, which is a name in /proc, although it is there.
            if !path.is_dir() {
                private_folder().recursive(true).create(path)?;
            }
            Self::claim(path.into(), false)
        };
        claim().map_err(Error::during(format_args!("runtime directory {path:?}")))
    }

    /// Makes a new folder in `parent`, and clears away those of daemons that were killed.
    fn temporary(parent: &Path) -> io::Result<Self> {
        let mut parent = std::path::absolute(parent)?;
        let mut _turn = None;
        // Anyone can take a predictable name first. Then do without it.
        if let Ok(own) = own_folder(&parent, ".envd") {
            // A folder that another daemon has made, and not yet locked, must not look abandoned.
            _turn.insert(File::open(&own)?).lock()?;
            for sibling in fs::read_dir(&own)?.flatten() {
                drop(Self::claim(sibling.path(), true));
            }
            parent = own;
        }
        let path = parent.join(format!("envd-{}", random_name()));
        private_folder().create(&path)?;
        Self::claim(path, true)
    }

    fn claim(path: PathBuf, is_temporary: bool) -> io::Result<Self> {
        let lock = File::open(&path)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another daemon is using it"),
            TryLockError::Error(error) => error,
        })?;
        remove_leftovers(&path)?;
        private_folder().create(path.join(SPOOL))?;
        let journal = private_file().open(path.join(JOURNAL))?;
        Ok(Self {
            path,
            is_temporary,
            is_cleared: false.into(),
            journal,
            slots: Mutex::default(),
            _lock: lock,
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn spool_path(&self, name: &str) -> PathBuf {
        self.path.join(SPOOL).join(name)
    }

    /// Makes a file in the spool, and the spool itself if a command has cleared it away.
    pub(crate) fn create_spool_file(path: &Path) -> io::Result<File> {
        private_file().open(path).or_else(|cause| match path.parent() {
            Some(spool) if cause.kind() == io::ErrorKind::NotFound => {
                private_folder().recursive(true).create(spool)?;
                private_file().open(path)
            }
            _ => Err(cause),
        })
    }

    /// A fresh hidden name in `folder`. Whatever has it is removed on drop, or at the next start.
    pub(crate) fn staged_name(self: &Arc<Self>, folder: &Path) -> StagedName {
        let path = sys::hidden_name_in(folder);
        let slot = {
            let mut slots = self.slots.lock();
            slots.free.pop().unwrap_or_else(|| {
                slots.total += 1;
                slots.total - 1
            })
        };
        // A full runtime disk must not stop writes to other disks.
        let lasting =
            folder.starts_with("/proc/self").then(|| fs::canonicalize(folder).ok()).flatten();
        let lasting = lasting.zip(path.file_name()).map(|(folder, name)| folder.join(name));
        let record = [lasting.as_ref().unwrap_or(&path).as_os_str().as_bytes(), b"\0"].concat();
        // Without its record, a staged file is only not swept after a crash.
        _ = self.journal.write_all_at(&record, slot * JOURNAL_SLOT_BYTES);
        StagedName { path, slot, runtime: self.clone() }
    }

    /// Removes all that this daemon keeps here.
    pub(crate) fn clear(&self) -> io::Result<()> {
        // By a second time, the folder may be another daemon's.
        if self.is_cleared.swap(true, Relaxed) {
            return Ok(());
        }
        remove_leftovers(&self.path)?;
        if self.is_temporary {
            unless_missing(fs::remove_dir(&self.path))?;
        }
        Ok(())
    }
}

impl Drop for RuntimeDir {
    fn drop(&mut self) {
        // The next start removes what stays.
        _ = self.clear();
    }
}

#[derive(Debug)]
pub(crate) struct StagedName {
    pub(crate) path: PathBuf,
    slot: u64,
    runtime: Arc<RuntimeDir>,
}

impl Drop for StagedName {
    fn drop(&mut self) {
        // It is usually gone, by its rename.
        _ = fs::remove_file(&self.path);
        self.runtime.slots.lock().free.push(self.slot);
    }
}

/// Where a runtime directory goes if none is named. The spool may hold gigabytes, so a disk is preferred.
pub(crate) fn usual_parent() -> PathBuf {
    let is_disk =
        |path: &Path| path.is_dir() && sys::may_create(path).is_ok() && !sys::is_in_memory(path);
    let (usual, lasting) = (std::env::temp_dir(), Path::new("/var/tmp"));
    let is_chosen = std::env::var_os("TMPDIR").is_some();
    if is_chosen || is_disk(&usual) || !is_disk(lasting) { usual } else { lasting.into() }
}

/// This user's private folder in a shared one. It is hidden, so that `rm -r /tmp/*` spares it.
pub(crate) fn own_folder(parent: &Path, name: &str) -> io::Result<PathBuf> {
    let path = own_path(parent, name)?;
    private_folder().recursive(true).create(&path)?;
    check_private(&path).map(|()| path)
}

/// Where [`own_folder`] is.
pub(crate) fn own_path(parent: &Path, name: &str) -> io::Result<PathBuf> {
    Ok(std::path::absolute(parent)?.join(format!("{name}-{}", sys::identity().uid)))
}

pub(crate) fn check_private(folder: &Path) -> io::Result<()> {
    let info = fs::symlink_metadata(folder)?;
    if !info.is_dir() || info.uid() != sys::identity().uid || info.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!("{folder:?} is not a private folder of this user")));
    }
    Ok(())
}

fn remove_leftovers(runtime: &Path) -> io::Result<()> {
    leftovers::sweep(runtime);
    unless_missing(fs::remove_file(runtime.join(JOURNAL)))?;
    unless_missing(sys::remove_tree(&runtime.join(SPOOL)))
}

fn unless_missing(removal: io::Result<()>) -> io::Result<()> {
    removal
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub(crate) fn private_folder() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.mode(0o700);
    builder
}

/// Options that make a new file, which only its owner can read.
pub(crate) fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).create_new(true).mode(0o600);
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_removes_what_a_killed_daemon_left_and_nothing_else() {
        let [first, second, user] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let killed = Arc::new(RuntimeDir::open(Some(first.path())).unwrap());
        let staged = killed.staged_name(user.path());
        fs::write(&staged.path, "half").unwrap();
        let tree = killed.staged_name(user.path());
        fs::create_dir_all(tree.path.join("old")).unwrap();
        fs::copy(first.path().join(JOURNAL), second.path().join(JOURNAL)).unwrap();
        fs::write(second.path().join("notes"), "mine").unwrap();

        RuntimeDir::open(Some(second.path())).unwrap();
        assert!(!staged.path.exists() && !tree.path.exists());
        assert!(second.path().join("notes").exists());
        let refusal = RuntimeDir::open(Some(first.path())).unwrap_err().to_string();
        assert!(refusal.contains("another daemon is using it"), "{refusal}");
    }

    #[test]
    fn temporary_folders_go_unless_their_daemon_lives() {
        let parent = tempfile::tempdir().unwrap();
        let live = RuntimeDir::temporary(parent.path()).unwrap();
        let abandoned = live.path.with_file_name("envd-abandoned");
        fs::create_dir_all(abandoned.join(SPOOL)).unwrap();
        let path = RuntimeDir::temporary(parent.path()).unwrap().path.clone();
        assert!(live.path.join(SPOOL).exists() && !abandoned.exists() && !path.exists());
    }
}

//! Something to mount on, where a guarded path does not exist.
//!
//! Only what exists can be made read-only, so a placeholder stands in the real folder while a sandbox
//! is open. Git sees no difference. Each sandbox that relies on one holds a shared lock on it, and the
//! last to leave removes it. A placeholder is known by its text, so one that a crash left is taken over.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use crate::sys::{hidden_name_in, rename_new};

/// What stands in for a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Blank {
    /// A folder that holds only a `.gitignore`, which ignores itself.
    Folder,
    /// A configuration file of Git's that sets nothing.
    Config,
    /// A `commondir` file that names the folder that it is in.
    CommonDir,
}

impl Blank {
    fn text(self) -> &'static str {
        match self {
            Self::Folder => "# An open sandbox keeps this folder read-only, and removes it.\n*\n",
            Self::Config => "# An open sandbox keeps this file read-only, and removes it.\n",
            // Without the slash, libgit2 would take it to be the current folder.
            Self::CommonDir => "./\n",
        }
    }

    /// The file that holds the text and the lock.
    fn marker(self, path: &Path) -> PathBuf {
        if self == Self::Folder { path.join(".gitignore") } else { path.into() }
    }

    fn open(self, path: &Path) -> Option<File> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = File::options().read(true).custom_flags(flags).open(self.marker(path)).ok()?;
        let mut text = String::new();
        (&file).take(256).read_to_string(&mut text).ok()?;
        (text == self.text()).then_some(file)
    }

    /// Nobody sees it half made. It belongs to the folder's owner, who can thus remove it.
    fn make(self, path: &Path) -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        let owner = fs::metadata(folder)?;
        let draft = hidden_name_in(folder);
        let marker = self.marker(&draft);
        let publish = || {
            if self == Self::Folder {
                fs::create_dir(&draft)?;
            }
            File::create_new(&marker).and_then(|mut file| {
                io::Write::write_all(&mut file, self.text().as_bytes())?;
                // Git refuses a repository whose files it cannot read. Some filesystems have no modes.
                _ = file.set_permissions(fs::Permissions::from_mode(0o644));
                Ok(())
            })?;
            for made in [&marker, &draft] {
                // Only root can give a file away, and only root needs to.
                _ = lchown(made, Some(owner.uid()), Some(owner.gid()));
            }
            rename_new(&draft, path)
        };
        publish().or_else(|cause| {
            self.remove(&draft);
            if cause.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) }
        })
    }

    /// What stays is harmless, and a folder with the user's files in it must stay.
    fn remove(self, path: &Path) {
        // It may have no marker.
        _ = fs::remove_file(self.marker(path));
        // It may be a file, or hold the user's.
        _ = fs::remove_dir(path);
    }
}

/// Whether this folder is a placeholder in which the user has put nothing.
pub(crate) fn is_blank_folder(path: &Path) -> bool {
    Blank::Folder.open(path).is_some() && fs::read_dir(path).is_ok_and(|all| all.count() == 1)
}

/// One sandbox's share in a placeholder. The path must be no mount point when this is dropped.
pub(super) struct Placeholder {
    pub(super) path: PathBuf,
    blank: Blank,
    lock: File,
    is_kept: bool,
}

impl Placeholder {
    /// Gives `None` if the real thing is there.
    pub(super) fn hold(path: &Path, blank: Blank) -> io::Result<Option<Self>> {
        let exists = || fs::symlink_metadata(path).is_ok();
        // Another turn is needed only when another sandbox has just removed it.
        for _ in 0..100 {
            if !exists() {
                blank.make(path)?;
            }
            match blank.open(path) {
                Some(lock) => {
                    lock.lock_shared()?;
                    let held = Self { path: path.into(), blank, lock, is_kept: false };
                    if held.is_in_place() {
                        return Ok(Some(held));
                    }
                }
                None if exists() && blank.open(path).is_none() => return Ok(None),
                None => {}
            }
        }
        Err(io::Error::other("it keeps being removed"))
    }

    pub(super) fn keep(&mut self) {
        self.is_kept = true;
    }

    fn is_in_place(&self) -> bool {
        let id = |file: &File| file.metadata().ok().map(|found| (found.dev(), found.ino()));
        self.blank.open(&self.path).is_some_and(|now| id(&now) == id(&self.lock))
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        let is_last = self.lock.unlock().is_ok() && self.lock.try_lock().is_ok();
        if self.is_kept || !is_last || !self.is_in_place() {
            return;
        }
        // A folder leaves in one step, or a sandbox that opens now would take it for a real one.
        let aside = hidden_name_in(self.path.parent().unwrap_or(&self.path));
        let is_aside = is_blank_folder(&self.path) && rename_new(&self.path, &aside).is_ok();
        self.blank.remove(if is_aside { &aside } else { &self.path });
    }
}

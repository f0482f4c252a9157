//! A name in an open folder.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Access, AtFlags, Mode, OFlags, accessat, open, openat};

/// Where a file is, or is to be. No operation follows a link that has this name.
#[derive(Clone, Debug)]
pub struct Spot {
    pub(crate) folder: Arc<Folder>,
    pub(crate) name: OsString,
}

#[derive(Debug)]
pub(crate) struct Folder {
    pub(crate) file: File,
    /// Only for telling a [`Caller`](crate::Caller) where a hidden name is.
    pub(crate) path: PathBuf,
}

impl Spot {
    /// Opens the folder that `path` is in.
    pub fn at(path: &Path) -> io::Result<Self> {
        let name = path.file_name().ok_or(rustix::io::Errno::ISDIR)?.into();
        let path = path.parent().filter(|path| *path != "").unwrap_or(".".as_ref());
        let file = open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { folder: Folder { file: file.into(), path: path.into() }.into(), name })
    }

    /// The name `name` in a folder that is open, and is at `path`.
    pub fn within(folder: File, path: PathBuf, name: OsString) -> Self {
        Self { folder: Folder { file: folder, path }.into(), name }
    }

    pub(crate) fn sibling(&self, name: OsString) -> Self {
        Self { folder: self.folder.clone(), name }
    }

    /// It does not block on a FIFO, or take a terminal.
    pub(crate) fn open(&self, flags: OFlags, bits: u32) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(openat(&self.folder.file, &self.name, flags, Mode::from_raw_mode(bits))?.into())
    }

    pub(crate) fn open_folder(&self) -> io::Result<File> {
        open_folder(&self.folder.file, self.name.as_ref()).map(File::from)
    }

    /// Describes what has the name, if anything does.
    pub fn metadata(&self) -> io::Result<Option<Metadata>> {
        match self.open(OFlags::PATH, 0) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            entry => entry?.metadata().map(Some),
        }
    }

    /// The regular file that is here, if there is one. It fails if the user may not write to that.
    pub(crate) fn writable_file(&self) -> io::Result<Option<Metadata>> {
        let file = self.metadata()?.filter(Metadata::is_file);
        if file.is_some() {
            accessat(&self.folder.file, &self.name, Access::WRITE_OK, AtFlags::empty())?;
        }
        Ok(file)
    }
}

/// Opens the folder `name` in `parent` for reading, and fails if that is a link.
pub fn open_folder(parent: impl AsFd, name: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    // In two steps: without `O_PATH`, gVisor lets `O_DIRECTORY` override `O_NOFOLLOW`.
    let place = openat(parent, name, flags | OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
    Ok(openat(place, c".", flags, Mode::empty())?)
}

//! An open folder. Each operation takes one name in it, and follows no link.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat, renameat};
use nix::sys::stat::{Mode, UtimensatFlags, mkdirat, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{UnlinkatFlags, symlinkat, unlinkat};

#[derive(Debug)]
pub(crate) struct Folder(pub(crate) File);

impl Folder {
    /// Makes it first, if need be.
    pub(crate) fn enter(&self, name: &OsStr) -> io::Result<Self> {
        match mkdirat(&self.0, name, Mode::from_bits_truncate(0o777)) {
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        Ok(Self(openat(&self.0, name, flags, Mode::empty())?.into()))
    }

    pub(crate) fn create_file(&self, name: &OsStr) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        Ok(openat(&self.0, name, flags, Mode::from_bits_truncate(0o600))?.into())
    }

    pub(crate) fn create_link(&self, name: &OsStr, target: &Path, modified: i64) -> io::Result<()> {
        symlinkat(target, &self.0, name)?;
        Ok(utimensat(
            &self.0,
            name,
            &TimeSpec::UTIME_OMIT,
            &TimeSpec::new(modified, 0),
            UtimensatFlags::NoFollowSymlink,
        )?)
    }

    pub(crate) fn rename(&self, from: &OsStr, to: &OsStr) -> io::Result<()> {
        Ok(renameat(&self.0, from, &self.0, to)?)
    }

    pub(crate) fn remove(&self, name: &OsStr) {
        _ = unlinkat(&self.0, name, UnlinkatFlags::NoRemoveDir);
    }
}

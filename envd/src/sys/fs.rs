//! File operations that the standard library lacks.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, FcntlArg, RenameFlags, fcntl, renameat2};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs, statfs};

/// Holds on to what `path` leads to, without opening it. Gives a path that means just that thing, for
/// as long as the descriptor is open.
pub(crate) fn pin(path: &Path) -> io::Result<(File, PathBuf)> {
    let anchor = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let path = path_of(&anchor);
    Ok((anchor, path))
}

pub(crate) fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Renames, unless the new name is taken.
pub(crate) fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    match renameat2(AT_FDCWD, from, AT_FDCWD, to, RenameFlags::RENAME_NOREPLACE) {
        // NFS and some FUSE filesystems take no flags.
        Err(Errno::EINVAL | Errno::ENOSYS) => match fs::symlink_metadata(to) {
            Ok(_) => Err(Errno::EEXIST.into()),
            Err(_) => fs::rename(from, to),
        },
        renamed => Ok(renamed?),
    }
}

/// Swaps two entries in one step.
pub(crate) fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    Ok(renameat2(AT_FDCWD, one, AT_FDCWD, other, RenameFlags::RENAME_EXCHANGE)?)
}

/// Options for a path that was a regular file a moment ago, and must not block if it is one no more.
pub(crate) fn without_blocking() -> fs::OpenOptions {
    let mut options = File::options();
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    options
}

/// Likewise, and fails if it has become a link.
pub(crate) fn without_following() -> fs::OpenOptions {
    let mut options = File::options();
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY | libc::O_NOFOLLOW);
    options
}

/// Starts writing a file's new pages to disk, so that a later sync has little left to wait for.
pub(crate) fn start_writeback(file: &File) {
    // SAFETY: the descriptor is open, and the call takes no pointer.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Fails unless this user may write to what `path` leads to.
pub(crate) fn may_write(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::access(path, rustix::fs::Access::WRITE_OK)?)
}

pub(crate) fn is_on_overlay(path: &Path) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == OVERLAYFS_SUPER_MAGIC)
}

/// A lock on one byte of an open file or folder, which no program's own locks are in the way of.
///
/// Only a shared lock can be had on a folder. So each contender takes that, and then looks for another's.
pub(crate) struct Claim {
    file: File,
    byte: i64,
}

impl Claim {
    /// It is not taken yet.
    pub(crate) fn new(file: File, number: i64) -> Self {
        // Far beyond any content, where programs lock no range of their own.
        Self { file, byte: number | 1 << 62 }
    }

    /// Fails only if another has it. On a filesystem without locks, everyone has it.
    pub(crate) fn try_take(&self) -> bool {
        let mut other = self.range(libc::F_WRLCK);
        let is_contested = fcntl(&self.file, FcntlArg::F_OFD_SETLK(&self.range(libc::F_RDLCK)))
            .and_then(|_| fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut other)))
            .is_ok_and(|_| i32::from(other.l_type) != libc::F_UNLCK && other.l_start == self.byte);
        if is_contested {
            self.release();
        }
        !is_contested
    }

    fn release(&self) {
        // Closing the file releases it too, unless a child that is about to `exec` shares it.
        _ = fcntl(&self.file, FcntlArg::F_OFD_SETLK(&self.range(libc::F_UNLCK)));
    }

    fn range(&self, kind: i32) -> libc::flock {
        let l_type = kind.try_into().expect("each kind of lock is a small number");
        libc::flock { l_type, l_whence: 0, l_start: self.byte, l_len: 1, l_pid: 0 }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}

/// While this lasts, no process has the file open to write. One that tries is held back.
pub(crate) struct Lease<'a>(&'a File);

pub(crate) enum NoLease {
    OpenToWrite,
    /// The file is another user's, or its filesystem gives none.
    Unavailable,
}

impl<'a> Lease<'a> {
    pub(crate) fn take(file: &'a File) -> Result<Self, NoLease> {
        const F_SETSIG: i32 = 10;
        // A holder is told of a writer with SIGIO, which would end it. SIGURG is ignored.
        let taken = control(file, F_SETSIG, libc::SIGURG)
            .and_then(|_| control(file, libc::F_SETLEASE, libc::F_RDLCK));
        match taken {
            Ok(_) => Ok(Self(file)),
            Err(Errno::EAGAIN) if !is_remote(file) => Err(NoLease::OpenToWrite),
            Err(_) => Err(NoLease::Unavailable),
        }
    }

    /// Whether a process is waiting to write.
    pub(crate) fn is_wanted(&self) -> bool {
        control(self.0, libc::F_GETLEASE, 0) != Ok(libc::F_RDLCK)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        // It fails only if the kernel has taken the lease away.
        _ = control(self.0, libc::F_SETLEASE, libc::F_UNLCK);
    }
}

/// NFS and SMB refuse a lease whenever their server has given none.
fn is_remote(file: &File) -> bool {
    const KINDS: [i128; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    fstatfs(file).is_ok_and(|found| KINDS.contains(&found.filesystem_type().0.into()))
}

fn control(file: &File, command: i32, argument: i32) -> nix::Result<i32> {
    // SAFETY: the descriptor is open, and each command that is passed here takes an integer.
    Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })
}

/// With every link followed, also for what has yet to be made.
pub(crate) fn real_path(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let (there, mut real) =
        path.ancestors().find_map(|there| Some((there, there.canonicalize().ok()?)))?;
    real.extend(path.strip_prefix(there).ok()?);
    Some(real)
}

pub(crate) fn is_executable_file(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|info| info.is_file() && info.mode() & 0o111 != 0)
}

/// Whether this process may write `path`, or else the nearest folder above it that exists.
pub(crate) fn may_create(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let there = path.ancestors().find(|there| there.exists()).unwrap_or(&path);
    Ok(rustix::fs::access(there, rustix::fs::Access::WRITE_OK)?)
}

pub(crate) fn is_in_memory(path: &Path) -> bool {
    nix::sys::statfs::statfs(path)
        .is_ok_and(|it| it.filesystem_type() == nix::sys::statfs::TMPFS_MAGIC)
}

/// A file that has no name, and needs no disk.
pub(crate) fn memory_file() -> io::Result<std::fs::File> {
    Ok(rustix::fs::memfd_create("envd", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

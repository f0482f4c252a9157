//! File operations that the standard library lacks.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, RenameFlags, renameat2};

/// Makes a file in `folder` that has no name, and so vanishes with this process. `None` where the
/// filesystem cannot, or where the file could not be given a name later.
pub(crate) fn create_unnamed(folder: &Path, mode: u32) -> io::Result<Option<File>> {
    static CAN_LINK: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/self/fd").is_dir());
    if !*CAN_LINK {
        return Ok(None);
    }
    match File::options().write(true).custom_flags(libc::O_TMPFILE).mode(mode).open(folder) {
        Ok(file) => Ok(Some(file)),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EISDIR)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Names a file from [`create_unnamed`]. It fails if the name is taken.
pub(crate) fn link(file: &File, name: &Path) -> io::Result<()> {
    let follow = AtFlags::AT_SYMLINK_FOLLOW;
    Ok(nix::unistd::linkat(AT_FDCWD, &path_of(file), AT_FDCWD, name, follow)?)
}

/// Holds on to what `path` leads to, without opening it. Gives a path that means just that thing, for
/// as long as the descriptor is open.
pub(crate) fn pin(path: &Path) -> io::Result<(File, std::path::PathBuf)> {
    let anchor = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let path = path_of(&anchor);
    Ok((anchor, path))
}

pub(crate) fn path_of(file: &File) -> std::path::PathBuf {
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

/// Copies ACLs, labels and user attributes, as far as permitted. File capabilities are dropped, like
/// set-id bits: they were granted to the old content.
pub(crate) fn copy_extended_attributes(from: &Path, to: &File) {
    const KERNEL_MAX: usize = 65_536;
    _ = nix::NixPath::with_nix_path(from, |from| {
        // SAFETY: `from` ends with NUL, and a length of 0 only asks for the size.
        let len = unsafe { libc::llistxattr(from.as_ptr(), std::ptr::null_mut(), 0) };
        let Ok(len @ 1..) = usize::try_from(len) else { return };
        let (mut names, mut value) = (vec![0_u8; len], vec![0_u8; KERNEL_MAX]);
        // SAFETY: `names` has room for `len` bytes.
        unsafe { libc::llistxattr(from.as_ptr(), names.as_mut_ptr().cast(), len) };
        let names = names.split_inclusive(|&byte| byte == 0).flat_map(CStr::from_bytes_with_nul);
        for name in names.filter(|&name| name != c"security.capability") {
            let (name, buffer) = (name.as_ptr(), value.as_mut_ptr().cast());
            // SAFETY: both strings end with NUL, and `buffer` has room for `KERNEL_MAX` bytes.
            let len = unsafe { libc::lgetxattr(from.as_ptr(), name, buffer, KERNEL_MAX) };
            if let Ok(len) = usize::try_from(len) {
                // SAFETY: the kernel has just put `len` bytes in `buffer`.
                unsafe { libc::fsetxattr(to.as_raw_fd(), name, buffer, len, 0) };
            }
        }
    });
}

//! What the kernel can tell of a path with no wait.

use std::fs::{File, Metadata};
use std::path::Path;
use std::sync::LazyLock;

use nix::sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC, statfs};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

/// These answer from memory about a file that is open. An overlay may have a server behind it.
static IS_ROOT_LOCAL: LazyLock<bool> = LazyLock::new(|| {
    let local = [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC];
    statfs("/").is_ok_and(|root| local.contains(&root.filesystem_type()))
});

/// Answers only if the whole way to `path` is in the kernel's cache, and on a local root filesystem. So it
/// cannot hang. `None` says nothing about the path.
pub(crate) fn cached_metadata(path: &Path, follows: bool) -> Option<Metadata> {
    if !path.is_absolute() || !*IS_ROOT_LOCAL {
        return None;
    }
    let mut flags = OFlags::PATH | OFlags::CLOEXEC;
    flags.set(OFlags::NOFOLLOW, !follows);
    let resolve = ResolveFlags::CACHED | ResolveFlags::NO_XDEV;
    File::from(openat2(CWD, path, flags, Mode::empty(), resolve).ok()?).metadata().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_mount_is_asked_even_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("link");
        std::os::unix::fs::symlink("/proc/version", &link).unwrap();
        assert!(link.is_file());
        assert!(cached_metadata("/proc/version".as_ref(), true).is_none());
        assert!(cached_metadata(&link, true).is_none());
        assert!(cached_metadata(&link, false).is_none_or(|found| found.is_symlink()));
    }
}

//! Removing a tree that a sandbox's commands made. It may be of any depth, and have any modes.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, chmodat, open, openat, renameat, unlinkat};
use rustix::io::Errno;

/// A folder below this depth is moved to the top, which bounds the stack and the descriptors.
const MAX_DEPTH: usize = 16;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub(crate) fn remove_tree(path: &Path) -> io::Result<()> {
    let top = open(path, FOLDER, Mode::empty())?;
    while empty(&top, &top, 0)? {}
    std::fs::remove_dir(path)
}

/// Tells whether it has moved anything to the `top`.
fn empty(folder: &OwnedFd, top: &OwnedFd, depth: usize) -> io::Result<bool> {
    let mut has_moved = false;
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match unlinkat(folder, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            Ok(()) | Err(Errno::NOENT) => continue,
            Err(cause) => return Err(cause.into()),
        }
        // Root needs none, and must not follow a link that has been swapped in.
        if super::identity().uid != 0 {
            chmodat(folder, name, Mode::RWXU, AtFlags::empty())?;
        }
        if depth == MAX_DEPTH {
            renameat(folder, name, top, crate::sys::random_name())?;
            has_moved = true;
        } else {
            has_moved |= empty(&openat(folder, name, FOLDER, Mode::empty())?, top, depth + 1)?;
            unlinkat(folder, name, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(has_moved)
}

//! Removing a tree that a sandbox's commands made. It may be of any depth, and have any modes.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use eip_files::open_folder;
use rustix::fs::{AtFlags, CWD, Dir, Mode, chmodat, renameat, unlinkat};
use rustix::io::Errno;

/// A folder below this depth is moved to the top, which bounds the stack and the descriptors.
const MAX_DEPTH: usize = 16;

pub(crate) fn remove_tree(path: &Path) -> io::Result<()> {
    let top = open_folder(CWD, path)?;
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
            has_moved |= empty(
                &open_folder(folder, OsStr::from_bytes(name.to_bytes()).as_ref())?,
                top,
                depth + 1,
            )?;
            unlinkat(folder, name, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(has_moved)
}

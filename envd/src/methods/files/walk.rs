//! Walks within a Session's fence.

use std::io;
use std::path::{Path, PathBuf};

use eip_spec::types::FileKind;
use eip_walk::{Entry, Ignore, Kind, Options, Place, Reached, Unreadable, Walk};

use super::{Fence, Operand};
use crate::base::Outcome;
use crate::methods::Op;
use crate::sys;

pub(in crate::methods) struct Fenced {
    fence: Fence,
    scratch_folder: PathBuf,
    /// Its path may name a descriptor, which must stay open.
    _root: Option<Operand>,
}

impl Fenced {
    pub(in crate::methods) fn of(op: &Op) -> Self {
        let scratch_folder = op.common().runtime.spool_path("");
        Self { fence: op.fence().clone(), scratch_folder, _root: None }
    }
}

impl Place for Fenced {
    fn reach(&self, path: &Path) -> io::Result<Reached> {
        Ok(Box::new(self.fence.target(path)?))
    }

    fn scratch_folder(&self) -> PathBuf {
        self.scratch_folder.clone()
    }
}

pub(super) fn open(op: &Op, root: &Operand, options: Options) -> Outcome<Walk> {
    let place = Fenced { _root: Some(root.clone()), ..Fenced::of(op) };
    Walk::new(root.path(), options, place).map_err(|cause| root.failed(cause))
}

/// The next entry, or folder that cannot be read.
pub(super) fn step(
    op: &Op,
    root: &Operand,
    walk: &mut Walk,
) -> Outcome<Option<Result<Entry, Unreadable>>> {
    op.check()?;
    match walk.next() {
        // That is no fault of the folder's, and passing over it would hide results.
        Some(Err(Unreadable { cause, .. })) if sys::is_out_of_descriptors(&cause) => {
            Err(root.failed(cause))
        }
        step => Ok(step),
    }
}

/// What `respect_git_ignore` means to a standard method.
pub(super) fn ignore_files(respect_git_ignore: bool) -> Ignore {
    if respect_git_ignore { Ignore::IgnoreFiles } else { Ignore::Nothing }
}

pub(super) fn file_kind(kind: Kind) -> FileKind {
    match kind {
        Kind::File => FileKind::File,
        Kind::Folder => FileKind::Directory,
        Kind::Link => FileKind::Symlink,
        Kind::Other => FileKind::Other,
    }
}

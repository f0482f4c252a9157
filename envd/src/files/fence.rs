//! Keeps file calls within the allowed folders.
//!
//! A path is opened first and judged after, by where the kernel says the open thing is. All further
//! work goes through that descriptor, so no link that is swapped in meanwhile can lead out.

use std::fs::{self, File};
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eip_spec::types::{Access, Grant};
use eip_spec::{Error, ErrorType};

use crate::sys;

/// The default allows everything, and costs nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fence(Option<Arc<[(PathBuf, Access)]>>);

/// A path that has been judged, and that cannot come to mean another place.
#[derive(Clone, Debug)]
pub(crate) struct Pinned {
    path: PathBuf,
    anchor: Option<Arc<File>>,
}

impl Pinned {
    pub(super) fn is_anchored(&self) -> bool {
        self.anchor.is_some()
    }
}

impl Deref for Pinned {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl Fence {
    pub(crate) fn new(grants: Option<&[Grant]>) -> Result<Self, String> {
        let root = |grant: &Grant| {
            let folder = Path::new(grant.path.as_str()).join("");
            let real = sys::pin(&folder).and_then(|(_anchor, path)| fs::read_link(path));
            real.map(|real| (real, grant.access))
                .map_err(|cause| format!("{}: {cause}", grant.path))
        };
        grants.map(|grants| grants.iter().map(root).collect()).transpose().map(Self)
    }

    fn is_open(&self) -> bool {
        self.0.is_none()
    }

    /// What `path` leads to, for reading.
    pub(crate) fn target(&self, path: &Path) -> io::Result<Pinned> {
        self.pin(path, None, Access::ReadOnly)
    }

    /// The entry that `path` names. A link in its last part must not be followed.
    pub(crate) fn entry(&self, path: &Path, access: Access) -> io::Result<Pinned> {
        match path.parent().zip(path.file_name()).filter(|_| !self.is_open()) {
            Some((folder, name)) => self.pin(folder, Some(name.as_ref()), access),
            None => self.pin(path, None, access),
        }
    }

    /// The folder that `path` leads to, if entries may be made in it.
    pub(super) fn folder_to_fill(&self, path: &Path) -> io::Result<Pinned> {
        let folder = self.target(path)?;
        self.entry(&crate::runtime_dir::hidden_name_in(&folder), Access::ReadWrite).map(|_| folder)
    }

    /// Likewise for one that is open: a writable folder may hold a read-only one.
    pub(super) fn admits_folder(&self, folder: &File) -> io::Result<()> {
        if self.is_open() { Ok(()) } else { self.folder_to_fill(&sys::path_of(folder)).map(drop) }
    }

    fn pin(&self, path: &Path, name: Option<&Path>, access: Access) -> io::Result<Pinned> {
        let Some(roots) = &self.0 else { return Ok(Pinned { path: path.into(), anchor: None }) };
        let (anchor, mut path) = sys::pin(path)?;
        let mut real = fs::read_link(&path)?;
        real.extend(name);
        path.extend(name);
        let innermost = (roots.iter().filter(|(root, _)| real.starts_with(root)))
            .max_by_key(|(root, _)| root.as_os_str().len());
        let refuse = |kind, why| Err(io::Error::other(Error::new(kind, why)));
        match (innermost, access) {
            (None, _) => {
                refuse(ErrorType::NotFoundOrDenied, "the path leads outside the allowed folders")
            }
            (Some((_, Access::ReadOnly)), Access::ReadWrite) => {
                refuse(ErrorType::Denied, "the folder is read-only")
            }
            (_, Access::ReadWrite) if roots.iter().any(|(root, _)| root.starts_with(&real)) => {
                refuse(ErrorType::Denied, "an allowed folder itself cannot be changed")
            }
            _ => Ok(Pinned { path, anchor: Some(anchor.into()) }),
        }
    }
}

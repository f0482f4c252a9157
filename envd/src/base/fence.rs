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
use eip_spec::{Cause, Error, ErrorType};
use serde::{Deserialize, Serialize};

use crate::sys;

/// The default allows everything, and costs nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fence(Option<Arc<FenceRules>>);

/// Every path here is a real one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FenceRules {
    pub(crate) roots: Vec<(PathBuf, Access)>,
    pub(crate) hidden: Vec<PathBuf>,
    /// Whether a link may not lead from one root into another.
    pub(crate) keeps_roots_apart: bool,
}

impl From<Option<FenceRules>> for Fence {
    fn from(rules: Option<FenceRules>) -> Self {
        Self(rules.map(Arc::new))
    }
}

/// A path that has been judged, and that cannot come to mean another place.
#[derive(Clone, Debug)]
pub(crate) struct Pinned {
    path: PathBuf,
    anchor: Option<Arc<File>>,
}

impl Pinned {
    pub(crate) fn is_anchored(&self) -> bool {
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
        let roots =
            grants.map(|grants| grants.iter().map(root).collect::<Result<_, _>>()).transpose()?;
        Ok(roots
            .map(|roots| FenceRules { roots, hidden: Vec::new(), keeps_roots_apart: false })
            .into())
    }

    /// The same, with these real paths out of reach.
    pub(crate) fn hiding(&self, paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut rules = self.rules().cloned().unwrap_or_else(|| FenceRules {
            roots: vec![("/".into(), Access::ReadWrite)],
            hidden: Vec::new(),
            keeps_roots_apart: false,
        });
        rules.hidden.extend(paths);
        Some(rules).into()
    }

    pub(crate) fn rules(&self) -> Option<&FenceRules> {
        self.0.as_deref()
    }

    pub(crate) fn is_open(&self) -> bool {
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
    pub(crate) fn folder_to_fill(&self, path: &Path) -> io::Result<Pinned> {
        let folder = self.target(path)?;
        self.entry(&crate::sys::hidden_name_in(&folder), Access::ReadWrite).map(|_| folder)
    }

    /// Likewise for one that is open: a writable folder may hold a read-only one.
    pub(crate) fn admits_folder(&self, folder: &File) -> io::Result<()> {
        if self.is_open() { Ok(()) } else { self.folder_to_fill(&sys::path_of(folder)).map(drop) }
    }

    fn pin(&self, path: &Path, name: Option<&Path>, access: Access) -> io::Result<Pinned> {
        let Some(FenceRules { roots, hidden, keeps_roots_apart }) = self.rules() else {
            return Ok(Pinned { path: path.into(), anchor: None });
        };
        let own_root = roots
            .iter()
            .map(|(root, _)| root)
            .find(|root| *keeps_roots_apart && path.starts_with(root));
        // Whether a name exists beyond a link that leads out is not to be told.
        let (anchor, mut path) = sys::pin(path).map_err(|cause| {
            let there =
                own_root.and_then(|_| path.ancestors().skip(1).find(|there| there.exists()));
            there.and_then(|there| self.target(there).err()).unwrap_or(cause)
        })?;
        let mut real = fs::read_link(&path)?;
        real.extend(name);
        path.extend(name);
        let innermost = (roots.iter().filter(|(root, _)| real.starts_with(root)))
            .max_by_key(|(root, _)| root.as_os_str().len());
        let refuse = |kind, cause: Cause, why| {
            Err(io::Error::other(Error::new(kind, why).with_cause(cause)))
        };
        let deny = |why| refuse(ErrorType::Denied, Cause::PermissionDenied, why);
        let has_left = own_root.is_some_and(|root| !real.starts_with(root));
        let holds_hidden =
            access == Access::ReadWrite && hidden.iter().any(|path| path.starts_with(&real));
        match (innermost, access) {
            _ if has_left => deny("a link leads out of the mount"),
            _ if holds_hidden || hidden.iter().any(|path| real.starts_with(path)) => {
                deny("the daemon's own files are there")
            }
            (None, _) => refuse(
                ErrorType::NotFoundOrDenied,
                Cause::NotFound,
                "the path leads outside the allowed folders",
            ),
            (Some((_, Access::ReadOnly)), Access::ReadWrite) => {
                refuse(ErrorType::Denied, Cause::ReadOnlyFilesystem, "the folder is read-only")
            }
            (_, Access::ReadWrite) if roots.iter().any(|(root, _)| root.starts_with(&real)) => {
                deny("an allowed folder itself cannot be changed")
            }
            _ => Ok(Pinned { path, anchor: Some(anchor.into()) }),
        }
    }
}

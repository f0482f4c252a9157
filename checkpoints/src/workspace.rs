//! A folder, and where its checkpoints are.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eip_spec::Sha256Digest;
use rustix::fs::{Mode, mkdirat};

use crate::listing::{Entry, Id, Listing, Reason, ancestors, names, way_to};
use crate::store::Store;
use crate::store::catalog::{Catalog, Record};
use crate::{Overseer, cursor, damaged, is_damage};

/// A folder that has checkpoints, or may get some. It need not exist.
pub struct Workspace<'a> {
    pub(crate) real: PathBuf,
    pub(crate) overseer: &'a dyn Overseer,
    /// Relative to the folder.
    hidden: Vec<Vec<u8>>,
    stores: PathBuf,
    budget: u64,
}

/// Where this user's stores are, by `XDG_STATE_HOME` or else by `HOME`.
pub fn usual_stores() -> Option<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let state = absolute("XDG_STATE_HOME").or_else(|| Some(absolute("HOME")?.join(".local/state")));
    Some(state?.join("eip/.checkpoints"))
}

impl<'a> Workspace<'a> {
    /// How many bytes one folder's checkpoints usually may take.
    pub const BUDGET: u64 = 10 << 30;

    /// `real` is absolute, and has no link in it. Its store is a folder in `stores`.
    pub fn new(real: PathBuf, stores: PathBuf, budget: u64, overseer: &'a dyn Overseer) -> Self {
        let relative =
            |path: PathBuf| Some(path.strip_prefix(&real).ok()?.as_os_str().as_bytes().into());
        let hidden = overseer.hidden().into_iter().filter_map(relative).collect();
        Self { real, overseer, hidden, stores, budget }
    }

    fn store_folder(&self) -> PathBuf {
        let digest = Sha256Digest::from(Id::of(self.real.as_os_str().as_bytes()));
        self.stores.join(&digest.to_string()[..32])
    }

    pub(crate) fn store(&self) -> io::Result<Store> {
        Store::open(self.store_folder(), &self.real, self.budget, self.overseer)
    }

    /// Like [`Self::store`], for a call that is about a checkpoint. It makes none.
    pub(crate) fn store_with(&self, checkpoint: &str) -> io::Result<(Store, Record)> {
        if !self.store_folder().exists() {
            let why = format!("has no checkpoint `{checkpoint:.100}`, nor any other");
            return Err(io::Error::new(ErrorKind::NotFound, why));
        }
        let store = self.store()?;
        store.catalog.find(checkpoint).cloned().map(|record| (store, record))
    }

    /// It waits for nobody.
    pub(crate) fn catalog(&self) -> io::Result<Option<Catalog>> {
        Catalog::read(&self.store_folder())
    }

    /// The device and the inode of the folder of all stores, which may lie in this one.
    pub(crate) fn stores_identity(&self) -> io::Result<(u64, u64)> {
        self.stores.metadata().map(|it| (it.dev(), it.ino()))
    }

    /// A checkpoint's listing, without what is hidden now.
    pub(crate) fn listing(&self, store: &Store, record: &Record) -> io::Result<Listing> {
        let mut entries: Vec<Entry> =
            store.list(record.listing).map_err(|cause| match is_damage(&cause) {
                true => {
                    damaged(format_args!("checkpoint `{}` cannot be read: {cause}", record.title()))
                }
                false => cause,
            })?;
        if !self.hidden.is_empty() {
            entries.retain(|entry| !ancestors(&entry.path).any(|it| self.is_hidden(it)));
            for entry in entries.iter_mut().filter(|entry| self.is_hidden(&entry.path)) {
                *entry = Entry::left_out(entry.path.clone(), Reason::Hidden);
            }
        }
        Ok(Listing(entries))
    }

    pub(crate) fn is_hidden(&self, path: &[u8]) -> bool {
        self.hidden.iter().any(|hidden| way_to(path).any(|step| step == hidden))
    }

    pub(crate) fn leads_to_hidden(&self, path: &[u8]) -> bool {
        self.hidden.iter().any(|hidden| ancestors(hidden).any(|step| step == path))
    }

    /// The folder itself, if it is there.
    pub(crate) fn root(&self) -> io::Result<Option<File>> {
        match self.descend(|_, _| Err(ErrorKind::NotFound.into())) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            root => root.map(Some),
        }
    }

    pub(crate) fn existing_root(&self) -> io::Result<File> {
        self.root()?.ok_or_else(|| rustix::io::Errno::NOENT.into())
    }

    pub(crate) fn make_root(&self) -> io::Result<File> {
        self.descend(|parent, name| {
            self.overseer.admit(parent)?;
            Ok(mkdirat(parent, name, Mode::from_raw_mode(0o777))?)
        })
    }

    /// Name by name, so that a link that has been put on the way since it was judged leads nowhere.
    fn descend(&self, make: impl Fn(&File, &[u8]) -> io::Result<()>) -> io::Result<File> {
        let mut way = names(self.real.as_os_str().as_bytes()).filter(|name| !name.is_empty());
        way.try_fold(File::open(Path::new("/"))?, |parent, name| {
            match cursor::step(&parent, name) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => {
                    make(&parent, name).and_then(|()| cursor::step(&parent, name))
                }
                folder => folder,
            }
        })
    }
}

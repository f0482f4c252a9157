//! One folder's checkpoints on disk: packs that never change, and a catalog that is replaced whole.
//!
//! A pack is synced and named before a catalog speaks of it, and removed only after none does. So the
//! store is sound wherever a process is killed.

pub(crate) mod catalog;
mod collect;
mod intake;
pub(crate) mod pack;
pub(crate) mod pages;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use self::catalog::Catalog;
pub(crate) use self::intake::{Care, Intake, MAX_SMALL_BYTES};
use self::pack::{Home, Objects};
use self::pages::{MAX_PAGE_BYTES, Row};
use crate::listing::Id;
use crate::{Overseer, is_damage};

const DRAFT: &str = "new";
const PACK: &str = "pack";
/// The coarsest clock of a filesystem ticks this often.
const SLOWEST_TICK: Duration = Duration::from_secs(2);

/// Only one is open for a folder at a time, in any process.
pub(crate) struct Store {
    folder: PathBuf,
    lock: File,
    budget: u64,
    pub(crate) catalog: Catalog,
    /// What the disk has, if anything.
    written: Option<Catalog>,
    pub(crate) objects: Objects,
    next_pack: AtomicU64,
}

impl Store {
    /// Makes it if need be, and waits its turn. It has the checkpoints of `workspace`.
    pub(crate) fn open(
        folder: PathBuf,
        workspace: &Path,
        budget: u64,
        overseer: &dyn Overseer,
    ) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let lock = File::options().create(true).append(true).open(folder.join("lock"))?;
        while let Err(refusal) = lock.try_lock() {
            let TryLockError::WouldBlock = refusal else { return Err(refusal.into()) };
            overseer.proceed()?;
            std::thread::sleep(Duration::from_millis(5));
        }
        let written = Catalog::read(&folder)?;
        let catalog = written.clone().map_or_else(|| Catalog::new(workspace), Ok)?;
        let (objects, next_pack) = Default::default();
        let mut store = Self { folder, lock, budget, catalog, written, objects, next_pack };
        store.load_packs().map(|()| store)
    }

    fn load_packs(&mut self) -> io::Result<()> {
        let mut packs = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            let number = path.file_stem().and_then(|stem| stem.to_str()?.parse::<u32>().ok());
            match (path.extension().and_then(|it| it.to_str()), number) {
                (Some(DRAFT), _) => fs::remove_file(&path)?,
                (Some(PACK), Some(number)) => packs.push((number, path)),
                _ => {}
            }
        }
        packs.sort();
        self.next_pack = packs.last().map_or(1, |&(number, _)| u64::from(number) + 1).into();
        self.objects = Objects::default();
        for (_, path) in packs {
            match self.objects.add(Home::At(path)) {
                // Whatever needs its objects says that they are missing.
                Err(cause) if is_damage(&cause) => tracing::debug!(%cause, "a pack is passed over"),
                added => drop(added?),
            }
        }
        Ok(())
    }

    pub(crate) fn budget(&self) -> u64 {
        self.budget
    }

    /// A time that no later change on the filesystem `device` can be stamped before.
    pub(crate) fn clock(&self, device: u64) -> SystemTime {
        let now = rustix::fs::Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
        let touch = rustix::fs::Timestamps { last_access: now, last_modification: now };
        let touched = rustix::fs::futimens(&self.lock, &touch).ok();
        let lock = touched.and_then(|()| self.lock.metadata().ok()).filter(|it| it.dev() == device);
        lock.and_then(|it| it.modified().ok()).unwrap_or_else(|| SystemTime::now() - SLOWEST_TICK)
    }

    pub(crate) fn page(&self, id: Id) -> io::Result<Vec<u8>> {
        self.objects.read(id, MAX_PAGE_BYTES)
    }

    pub(crate) fn list<R: Row>(&self, root: impl Into<Id>) -> io::Result<Vec<R>> {
        pages::read(root.into(), &|id| self.page(id))
    }

    /// Makes an intake's packs its own, and gives their size.
    pub(crate) fn take(&mut self, drafts: Vec<intake::Draft>) -> io::Result<u64> {
        let before = self.objects.bytes();
        for draft in &drafts {
            File::open(&draft.0)?.sync_data()?;
            let path = draft.0.with_extension(PACK);
            fs::rename(&draft.0, &path)?;
            self.objects.add(Home::At(path))?;
        }
        if !drafts.is_empty() {
            sync_folder(&self.folder)?;
        }
        Ok(self.objects.bytes() - before)
    }

    fn write_catalog(&mut self) -> io::Result<()> {
        if self.written.as_ref() != Some(&self.catalog) {
            self.catalog.write(&self.folder)?;
            self.written = Some(self.catalog.clone());
        }
        Ok(())
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some filesystems sync no folders.
        Err(cause) if cause.kind() == ErrorKind::InvalidInput => Ok(()),
        synced => synced,
    }
}

//! Syncing a folder of the host's with one on a Device.

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eip_checkpoints::{Direction, Overseer, Plan, SyncRules, Workspace};
use eip_files::Caller;
use eip_spec::Sha256Digest;
use eip_spec::types::*;
use parking_lot::Mutex;

use super::courier::{Courier, Listener};
use crate::files::here::{Here, at, changing};
use crate::{Error, Result, Session};

/// Makes one folder like another, and sends only what differs.
///
/// It remembers, on the host, what the two last had in common. So a path that only the destination has
/// changed stays, and is in the report's `passed_over`. One that both have changed stays too, and is in
/// `failed`. It deletes only what an earlier sync has put there. What it replaces or deletes is first saved
/// at the destination, as the checkpoint `undo`.
#[derive(Clone)]
pub struct FolderSync {
    pub(super) courier: Courier,
    pub(super) rules: SyncRules,
    is_dry_run: bool,
    takes_any_folder: bool,
    stores: Option<PathBuf>,
}

impl Session {
    /// Prepares to sync a folder, either way. It needs the extension `x.sync.*`.
    pub fn folder_sync(&self) -> FolderSync {
        FolderSync {
            courier: Courier { session: self.clone(), listener: None },
            rules: SyncRules::default(),
            is_dry_run: false,
            takes_any_folder: false,
            stores: eip_checkpoints::usual_stores(),
        }
    }
}

impl FolderSync {
    /// What both sides leave out.
    pub fn sieve(&mut self, sieve: Sieve) -> &mut Self {
        self.rules.sieve = sieve;
        self
    }

    /// Also deletes what the source has deleted since the last sync, although no sync put it there.
    pub fn delete(&mut self, deletes: bool) -> &mut Self {
        self.rules.deletes = deletes;
        self
    }

    /// Lets the source win where the destination has changed.
    pub fn force(&mut self, forces: bool) -> &mut Self {
        self.rules.forces = forces;
        self
    }

    /// Lets a pull take `.git`, whose hooks and settings Git would then run on the host.
    pub fn pull_git(&mut self, pulls: bool) -> &mut Self {
        self.rules.pulls_git = pulls;
        self
    }

    /// Only tells what it would do.
    pub fn dry_run(&mut self, is_dry_run: bool) -> &mut Self {
        self.is_dry_run = is_dry_run;
        self
    }

    /// Lets the Device's folder be `/` or a home folder.
    pub fn any_folder(&mut self, takes_any: bool) -> &mut Self {
        self.takes_any_folder = takes_any;
        self
    }

    /// Where the host keeps its records. By default that is `eip/.checkpoints` in `XDG_STATE_HOME`.
    pub fn records_in(&mut self, folder: impl Into<PathBuf>) -> &mut Self {
        self.stores = Some(folder.into());
        self
    }

    /// Has `listener` told how far long work has got.
    pub fn on_progress(
        &mut self,
        listener: impl Fn(&Progress) + Send + Sync + 'static,
    ) -> &mut Self {
        self.courier.listener = Some(Arc::new(listener));
        self
    }

    /// Makes the Device's folder like the host's.
    pub async fn push(&self, from: impl AsRef<Path>, to: impl AsRef<str>) -> Result<ChangeReport> {
        self.pair(from.as_ref(), to.as_ref(), Direction::Push).await?.sync().await
    }

    /// Makes the host's folder like the Device's. No entry can land outside it.
    pub async fn pull(&self, from: impl AsRef<str>, to: impl AsRef<Path>) -> Result<ChangeReport> {
        self.pair(to.as_ref(), from.as_ref(), Direction::Pull).await?.sync().await
    }

    pub(super) async fn pair(
        &self,
        here: &Path,
        there: &str,
        direction: Direction,
    ) -> Result<Pair> {
        let no_place = "a sync needs a place for its records; set XDG_STATE_HOME or HOME";
        let stores = self.stores.clone().ok_or_else(|| Error::Invalid(no_place.into()))?;
        let real = match here.join("").canonicalize() {
            Err(cause) if cause.kind() == ErrorKind::NotFound && direction == Direction::Pull => {
                real_path(here)
            }
            real => real,
        };
        let there = self.courier.session.locate(there).await?;
        Ok(Pair { sync: self.clone(), here: real.map_err(at(here))?, there, stores, direction })
    }
}

/// For a folder that is yet to be made.
fn real_path(missing: &Path) -> io::Result<PathBuf> {
    let missing = std::path::absolute(missing)?;
    let (parent, name) = missing.parent().zip(missing.file_name()).ok_or(ErrorKind::NotFound)?;
    parent.canonicalize().or_else(|_| real_path(parent)).map(|parent| parent.join(name))
}

/// Two folders, and which way they are synced.
pub(super) struct Pair {
    pub(super) sync: FolderSync,
    pub(super) here: PathBuf,
    pub(super) there: FilePath,
    stores: PathBuf,
    pub(super) direction: Direction,
}

impl Pair {
    pub(super) async fn sync(&self) -> Result<ChangeReport> {
        let mut sieve = self.sync.rules.sieve.clone();
        let mut plan = self.plan(&sieve).await?;
        if !plan.overlooked().is_empty() {
            sieve.include.extend_from_slice(plan.overlooked());
            plan = self.plan(&sieve).await?;
        }
        if self.sync.is_dry_run {
            return Ok(plan.forecast());
        }
        let (plan, done) = match self.direction {
            _ if plan.is_empty() => (plan, ChangeReport::default()),
            Direction::Push => self.push(plan).await?,
            Direction::Pull => self.pull(plan).await?,
        };
        self.work(|workspace| workspace.settle(plan, done)).await
    }

    async fn plan(&self, sieve: &Sieve) -> Result<Plan> {
        let (direction, own) = (self.direction, sieve.clone());
        let known = self.work(|workspace| workspace.known()).await?;
        let surveying = self.work(move |workspace| workspace.survey(&own));
        let (survey, described) = tokio::try_join!(surveying, self.ask(sieve, known.clone()))?;
        let survey = Arc::new(survey);
        let plan = |described| {
            let (survey, rules) = (survey.clone(), self.sync.rules.clone());
            self.work(move |workspace| Ok(workspace.plan(&survey, described, direction, &rules)))
        };
        let plan = match plan(described).await? {
            // The host has lost a part of a listing that it said it had.
            Err(cause) if cause.kind() == ErrorKind::InvalidData && !known.is_empty() => {
                plan(self.ask(sieve, Vec::new()).await?).await?
            }
            plan => plan,
        };
        plan.map_err(at(&self.here))
    }

    async fn ask(&self, sieve: &Sieve, known: Vec<Sha256Digest>) -> Result<File> {
        let mut list = XSyncList::new(self.there.clone());
        (list.sieve, list.known) = (sieve.clone(), known);
        list.any_folder = self.sync.takes_any_folder;
        self.receive(self.sync.courier.call(list).await?.pack).await
    }

    async fn push(&self, plan: Plan) -> Result<(Plan, ChangeReport)> {
        let (courier, mut spool) = (&self.sync.courier, self.spool()?);
        let packing = self.work(move |workspace| {
            workspace.pack_order(&plan, &mut BufWriter::with_capacity(256 << 10, &spool))?;
            let len = spool.stream_position()?;
            spool.rewind().map(|()| (plan, spool, len))
        });
        let (plan, spool, len) = packing.await?;
        let order = courier.send(tokio::fs::File::from(spool), len).await?;
        let applied = courier.call(XSyncApply::new(self.there.clone(), order)).await?;
        Ok((plan, courier.report(applied.report).await?))
    }

    async fn pull(&self, plan: Plan) -> Result<(Plan, ChangeReport)> {
        let (courier, mut gathered) = (&self.sync.courier, None);
        if let Some(wanted) = plan.wanted() {
            let fetch = XSyncFetch::new(self.there.clone(), courier.send(&wanted[..], 0).await?);
            gathered = Some(self.receive(courier.call(fetch).await?.pack).await?);
        }
        self.work(|workspace| workspace.carry_out(&plan, gathered).map(|done| (plan, done))).await
    }

    async fn receive(&self, parcel: Parcel) -> Result<File> {
        let mut spool = tokio::fs::File::from(self.spool()?);
        self.sync.courier.receive(parcel, &mut spool, at(&self.stores)).await?;
        Ok(spool.into_std().await)
    }

    /// A file with no name. The temporary folder, which may be memory, is the last choice.
    fn spool(&self) -> Result<File> {
        tempfile::tempfile_in(&self.stores)
            .or_else(|_| tempfile::tempfile())
            .map_err(at(&self.stores))
    }

    async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Workspace) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (real, stores) = (self.here.clone(), self.stores.clone());
        let listener = self.sync.courier.listener.clone();
        let working = changing(move |here| {
            let host = Host { here, listener, progress: None.into() };
            work(&Workspace::new(real, stores, Workspace::BUDGET, &host))
        });
        working.await.map_err(at(&self.here))
    }
}

struct Host<'a> {
    here: &'a Here,
    listener: Option<Listener>,
    progress: Mutex<Option<Progress>>,
}

impl Caller for Host<'_> {
    fn proceed(&self) -> io::Result<()> {
        self.here.proceed()
    }

    fn spare_file(&self) -> io::Result<File> {
        self.here.spare_file()
    }
}

impl Overseer for Host<'_> {
    fn begin(&self, stage: Stage, total: u64) {
        *self.progress.lock() = Some(Progress::new(stage, 0, total));
    }

    fn advance(&self, amount: u64) {
        if let Some(listener) = &self.listener
            && let Some(progress) = &mut *self.progress.lock()
        {
            progress.done = progress.done.saturating_add(amount);
            listener(progress);
        }
    }
}

impl fmt::Debug for FolderSync {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("FolderSync").field("rules", &self.rules).finish_non_exhaustive()
    }
}

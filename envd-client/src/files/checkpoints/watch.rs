//! Syncing again whenever the source changes.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use eip_checkpoints::Direction;
use eip_spec::types::{ChangeReport, XWatchOpen};
use notify::{Config, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::sync::{FolderSync, Pair};
use crate::{Result, Watch};

/// A save or a checkout is many changes.
const SETTLING: Duration = Duration::from_millis(100);
/// A watch misses some changes, such as those that another machine makes.
const WITH_A_WATCH: Duration = Duration::from_secs(30);
const WITHOUT_ONE: Duration = Duration::from_secs(2);

/// A sync that keeps going, for as long as [`next`](Self::next) is called.
pub struct SyncWatch {
    pair: Pair,
    alarm: Alarm,
    last: Option<ChangeReport>,
}

enum Alarm {
    Here {
        _watcher: RecommendedWatcher,
        changed: Arc<Notify>,
    },
    There(Watch),
    /// The system's limit on watches is reached, or the daemon has none.
    Absent,
}

impl FolderSync {
    /// Like [`push`](Self::push), again and again.
    pub async fn keep_pushing(
        &self,
        from: impl AsRef<Path>,
        to: impl AsRef<str>,
    ) -> Result<SyncWatch> {
        let pair = self.pair(from.as_ref(), to.as_ref(), Direction::Push).await?;
        let (folder, excluded) = (pair.here.clone(), self.rules.sieve.exclude.clone());
        // Not `tasks::blocking`, which passes a panic on. The sync can do without a watcher.
        let alarm = tokio::task::spawn_blocking(move || watch_here(&folder, &excluded)).await;
        Ok(SyncWatch { pair, alarm: alarm.ok().flatten().unwrap_or(Alarm::Absent), last: None })
    }

    /// Like [`pull`](Self::pull), again and again.
    pub async fn keep_pulling(
        &self,
        from: impl AsRef<str>,
        to: impl AsRef<Path>,
    ) -> Result<SyncWatch> {
        let pair = self.pair(to.as_ref(), from.as_ref(), Direction::Pull).await?;
        let mut open = XWatchOpen::new(pair.there.clone());
        open.exclude = self.rules.sieve.exclude.clone();
        let alarm = self.courier.session.watch(open).await.map_or(Alarm::Absent, Alarm::There);
        Ok(SyncWatch { pair, alarm, last: None })
    }
}

fn watch_here(folder: &Path, excluded: &[String]) -> Option<Alarm> {
    let changed = Arc::new(Notify::new());
    let (ring, root, excluded) =
        (changed.clone(), folder.to_owned(), eip_walk::globs(excluded).ok()?);
    let is_excluded = move |path: &Path| {
        path.strip_prefix(&root).is_ok_and(|path| path.ancestors().any(|it| excluded.is_match(it)))
    };
    let hear = move |event: notify::Result<notify::Event>| {
        // A sync reads the folder too.
        let is_idle = |it: notify::Event| {
            it.kind.is_access() || !it.paths.is_empty() && it.paths.iter().all(|it| is_excluded(it))
        };
        if !event.is_ok_and(is_idle) {
            ring.notify_one();
        }
    };
    let mut watcher =
        RecommendedWatcher::new(hear, Config::default().with_follow_symlinks(false)).ok()?;
    watcher.watch(folder, RecursiveMode::Recursive).ok()?;
    Some(Alarm::Here { _watcher: watcher, changed })
}

impl SyncWatch {
    /// The first call syncs at once. A later one waits for a sync that has something new to report.
    pub async fn next(&mut self) -> Result<ChangeReport> {
        loop {
            if self.last.is_some() {
                self.alarm.wait().await;
            }
            let report = self.pair.sync().await?;
            let is_old = |last: &ChangeReport| {
                report.changes.is_empty()
                    && (&last.failed, &last.passed_over) == (&report.failed, &report.passed_over)
            };
            if !self.last.as_ref().is_some_and(is_old) {
                return Ok(self.last.insert(report).clone());
            }
        }
    }
}

impl Alarm {
    async fn wait(&mut self) {
        match self {
            // Either is a reason to look.
            Self::Here { changed, .. } => _ = timeout(WITH_A_WATCH, changed.notified()).await,
            Self::There(watch) => {
                if let Ok(Err(error)) = timeout(WITH_A_WATCH, watch.next()).await {
                    tracing::debug!(%error, "the watch has ended");
                    *self = Self::Absent;
                }
            }
            Self::Absent => sleep(WITHOUT_ONE).await,
        }
        sleep(SETTLING).await;
    }
}

impl fmt::Debug for SyncWatch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("SyncWatch").field("sync", &self.pair.sync).finish_non_exhaustive()
    }
}

//! What all Sessions share, and the methods that need no Session.

mod describe;
mod sessions;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::types::{DirectoryList, DirectoryListResult};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::command::Keepers;
use crate::config::Settings;
use crate::dialect::Mounted;
use crate::metrics::Metrics;
use crate::quota::Account;
use crate::runtime_dir::RuntimeDir;
use crate::session::{self, Session};
use crate::sys::Shared;
use crate::worker::{self, Worker};
use crate::{Outcome, files};

#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) settings: Settings,
    pub(crate) generation: u64,
    pub(crate) account: Arc<Account>,
    pub(crate) runtime: Arc<RuntimeDir>,
    pub(crate) keepers: Keepers,
    pub(crate) write_locks: files::WriteLocks,
    pub(crate) sessions: Mutex<HashMap<String, Arc<Session>>>,
    pub(crate) session_closed: watch::Sender<()>,
    pub(crate) stopping: CancellationToken,
    /// Every Session, and every call that belongs to none.
    pub(crate) tasks: TaskTracker,
    /// Set when something outlived the Session that owned it.
    pub(crate) cleanup_failed: AtomicBool,
    /// The real paths of the daemon's own files.
    pub(crate) private_files: Vec<PathBuf>,
    pub(crate) metrics: Metrics,
    pub(crate) mounted: Mounted,
    /// In a worker: the account of its one Session.
    pub(crate) assigned: Option<Arc<Account>>,
    serial: AtomicU64,
}

/// What makes a worker's Device a part of the daemon's.
pub(crate) struct Share {
    pub(crate) generation: u64,
    pub(crate) first_serial: u64,
    pub(crate) device_counters: Shared,
    pub(crate) session_counters: Shared,
}

impl Device {
    pub(crate) fn start(settings: Settings) -> Result<Arc<Self>, crate::Error> {
        let counters = settings.confined.as_ref().map(|_| Shared::new()).transpose();
        let mut device =
            Self::new(settings, counters.map_err(crate::Error::during("cannot share memory"))?)?;
        let private = device
            .settings
            .private_files
            .iter()
            .map(PathBuf::as_path)
            .chain([device.runtime.path()]);
        device.private_files = private.filter_map(real_path).collect();
        if let Some(confined) = &mut device.settings.confined {
            confined.hide(&device.private_files, &device.settings.private_files)?;
            worker::probe(&device)?;
        }
        let device = Arc::new(device);
        Metrics::start(&device).map_err(crate::Error::during("cannot start sampling"))?;
        Ok(device)
    }

    pub(crate) fn for_worker(settings: Settings, share: Share) -> Result<Self, crate::Error> {
        let device = Self::new(settings, Some(share.device_counters))?;
        Ok(Self {
            generation: share.generation,
            serial: share.first_serial.into(),
            assigned: Some(Account::for_session(&device.account, Some(share.session_counters))),
            ..device
        })
    }

    fn new(settings: Settings, counters: Option<Shared>) -> Result<Self, crate::Error> {
        Ok(Self {
            generation: u64::from_ne_bytes(crate::random()).max(1),
            account: Account::for_device(settings.limits.clone(), counters),
            runtime: RuntimeDir::open(settings.runtime_dir.as_deref())?.into(),
            keepers: Keepers::default(),
            write_locks: files::WriteLocks::default(),
            sessions: Mutex::default(),
            session_closed: watch::Sender::new(()),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
            cleanup_failed: AtomicBool::new(false),
            private_files: Vec::new(),
            metrics: Metrics::default(),
            mounted: Mounted::default(),
            assigned: None,
            serial: AtomicU64::new(1),
            settings,
        })
    }

    /// A number for a handle. No two Sessions share one, so a sibling's handle is unknown.
    pub(crate) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    pub(crate) async fn list_directories(
        self: Arc<Self>,
        params: DirectoryList,
    ) -> Outcome<DirectoryListResult> {
        if self.settings.confined.is_none() {
            return files::list_directories(self, params).await;
        }
        Worker::start(&self, self.settings.fence.clone()).await?.call(None, params).await
    }

    /// Closes every Session, and waits for that and for the answers to calls in flight.
    pub(crate) async fn drain(&self) {
        self.stopping.cancel();
        self.tasks.close();
        let patience = session::CLOSE_PATIENCE + Duration::from_millis(250);
        if tokio::time::timeout(patience, self.tasks.wait()).await.is_err() {
            self.cleanup_failed.store(true, Relaxed);
        }
    }

    pub(crate) async fn shutdown(&self) -> Result<(), crate::Error> {
        self.drain().await;
        self.keepers.dismiss().await;
        self.runtime.clear().map_err(crate::Error::during("cannot clear the runtime directory"))?;
        if self.cleanup_failed.load(Relaxed) {
            return Err(crate::Error("a command or a call could not be ended".into()));
        }
        Ok(())
    }
}

/// Also of what has yet to be made.
pub(crate) fn real_path(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let (there, mut real) =
        path.ancestors().find_map(|there| Some((there, there.canonicalize().ok()?)))?;
    real.extend(path.strip_prefix(there).ok()?);
    Some(real)
}

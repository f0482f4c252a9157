//! All the Sessions of a Device: opening them, finding room for them, and ending them together.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::types::{DirectoryList, DirectoryListResult, XSessionListResult};
use eip_spec::{DevicePath, Error, ErrorType};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::Session;
use super::backend::{self, Backend};
use super::life::Life;
use crate::base::fence::Fence;
use crate::base::quota::Resource;
use crate::base::{Origin, Outcome};
use crate::config::Settings;
use crate::methods::{CLOSE_PATIENCE, Common};
use crate::sys;

#[derive(Debug)]
pub(crate) struct Sessions {
    pub(crate) common: Arc<Common>,
    pub(crate) stopping: CancellationToken,
    /// Every Session, and every call that belongs to none.
    pub(crate) tasks: TaskTracker,
    open: Mutex<HashMap<String, Arc<Session>>>,
    closings: watch::Sender<()>,
    /// Set when something outlived the Session that owned it.
    cleanup_failed: AtomicBool,
}

impl Sessions {
    pub(crate) fn start(settings: Settings) -> Result<Arc<Self>, crate::Error> {
        Ok(Arc::new(Self {
            common: backend::prepare(settings)?.into(),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
            open: Mutex::default(),
            closings: watch::Sender::new(()),
            cleanup_failed: AtomicBool::new(false),
        }))
    }

    pub(crate) fn get(&self, id: &str) -> Option<Arc<Session>> {
        self.open.lock().get(id).filter(|session| !session.closing.is_cancelled()).cloned()
    }

    pub(crate) fn count(&self) -> usize {
        self.open.lock().len()
    }

    pub(crate) fn has_unparked(&self) -> bool {
        self.open.lock().values().any(|session| !session.is_parked())
    }

    /// It changes whenever a Session has closed.
    pub(crate) fn closings(&self) -> watch::Receiver<()> {
        self.closings.subscribe()
    }

    /// Without an `origin`, the Session is any connection's, and lasts as long as the Device.
    pub(crate) async fn open(
        self: Arc<Self>,
        origin: Option<Origin>,
        directory: Option<DevicePath>,
        fence: Fence,
    ) -> Outcome<Arc<Session>> {
        self.check_room(&self.open.lock())?;
        let id = format!("s-{}", sys::random_name());
        let directory = directory.unwrap_or_else(|| self.common.settings.working_directory.clone());
        let closing = self.stopping.child_token();
        let common = self.common.clone();
        let backend =
            Backend::open(common, &self.tasks, id.clone(), directory, fence, closing.clone())
                .await?;
        let mut open = self.open.lock();
        self.check_room(&open)?;
        let session = Arc::new(Session {
            id: id.clone(),
            closing,
            siblings: self.clone(),
            backend,
            life: Life::new(origin, Instant::now()).into(),
            life_changed: Notify::new(),
            closed: CancellationToken::new(),
            is_clean: AtomicBool::new(false),
        });
        open.insert(id, session.clone());
        let span = tracing::debug_span!(parent: None, "session", id = &session.id[..10]);
        tracing::debug!(parent: &span, directory = session.backend.working_directory().as_str(), "opened");
        self.tasks.spawn(session.clone().live().instrument(span));
        Ok(session)
    }

    pub(super) fn remove(&self, id: &str, is_clean: bool) {
        self.cleanup_failed.fetch_or(!is_clean, Relaxed);
        self.open.lock().remove(id);
        self.closings.send_replace(());
    }

    pub(crate) async fn list_directories(
        self: Arc<Self>,
        params: DirectoryList,
    ) -> Outcome<DirectoryListResult> {
        backend::list_directories(self.common.clone(), &self.tasks, params).await
    }

    /// Closes every Session, and waits for that and for the answers to calls in flight.
    pub(crate) async fn drain(&self) {
        self.stopping.cancel();
        self.tasks.close();
        if timeout(CLOSE_PATIENCE + Duration::from_millis(250), self.tasks.wait()).await.is_err() {
            self.cleanup_failed.store(true, Relaxed);
        }
    }

    pub(crate) async fn shutdown(&self) -> Result<(), crate::Error> {
        self.drain().await;
        self.common.clear().await?;
        if self.cleanup_failed.load(Relaxed) {
            return Err(crate::Error("a command or a call could not be ended".into()));
        }
        Ok(())
    }

    fn check_room(&self, sessions: &HashMap<String, Arc<Session>>) -> Outcome<()> {
        let limit = self.common.settings.limits.max_sessions;
        if sessions.len() as u64 >= limit
            && sessions.values().filter(|session| !session.is_parked()).count() as u64 >= limit
        {
            let why = format!("the Device is at its limit of {limit} Sessions (max_sessions)");
            return Err(Error::new(ErrorType::Busy, why));
        }
        Ok(())
    }

    /// Parked Sessions have a count of their own, so that they can always be reached and ended.
    pub(super) fn make_room_to_park(&self) -> Outcome<()> {
        let sessions = self.open.lock();
        let limit = self.common.settings.limits.max_sessions;
        let parked = || sessions.values().filter(|session| stays_parked(session));
        if (parked().count() as u64) < limit {
            return Ok(());
        }
        let oldest = longest_finished(parked()).ok_or_else(|| {
            Error::new(
                ErrorType::Busy,
                format!("{limit} parked Sessions are running commands already (max_sessions)"),
            )
        });
        oldest.map(|session| session.closing.cancel())
    }

    /// Before the spool is full, a parked Session that has only finished work goes.
    pub(super) fn relieve_spool(&self) {
        if self.common.account.used(Resource::SpoolBytes)
            <= self.common.settings.limits.max_device_spool_bytes / 2
        {
            return;
        }
        let sessions = self.open.lock();
        let holders = sessions.values().filter(|session| session.holds(Resource::SpoolBytes));
        if let Some(oldest) = longest_finished(holders) {
            oldest.closing.cancel();
        }
    }

    pub(crate) fn parked(&self) -> XSessionListResult {
        let sessions = self.open.lock();
        let parked = sessions.values().filter(|session| stays_parked(session));
        XSessionListResult::new(parked.map(|session| session.id.clone()).collect())
    }
}

fn stays_parked(session: &Session) -> bool {
    session.is_parked() && !session.closing.is_cancelled()
}

fn longest_finished<'a>(
    sessions: impl Iterator<Item = &'a Arc<Session>>,
) -> Option<&'a Arc<Session>> {
    let finished = sessions.filter_map(|session| Some((session.finished_since()?, session)));
    finished.min_by_key(|&(since, _)| since).map(|(_, session)| session)
}

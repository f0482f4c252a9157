//! All the Sessions of a Device: opening them, finding room for them, and ending them together.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use eip_spec::types::{
    DirectoryList, DirectoryListResult, XSessionEnd, XSessionEndResult, XSessionListResult,
    XSessionSurveyResult,
};
use eip_spec::{DevicePath, Error, ErrorType};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Session;
use super::backend::{self, Backend, Own};
use super::life::Life;
use crate::base::fence::Fence;
use crate::base::quota::Resource;
use crate::base::tasks::Tasks;
use crate::base::{Caller, Origin, Outcome, millis};
use crate::config::Settings;
use crate::methods::{CLOSE_PATIENCE, Common};
use crate::sys;

/// How long hosts get to fetch the last output of commands that a stop has ended.
const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Sessions {
    pub(crate) common: Arc<Common>,
    /// The Device is about to stop, or stops.
    pub(crate) draining: CancellationToken,
    pub(crate) stopping: CancellationToken,
    /// Every Session, and every call that belongs to none.
    pub(crate) tasks: Tasks,
    open: Mutex<HashMap<String, Arc<Session>>>,
    closings: watch::Sender<()>,
    /// Set when something outlived the Session that owned it.
    cleanup_failed: AtomicBool,
}

impl Sessions {
    pub(crate) fn start(settings: Settings) -> Result<Arc<Self>, crate::Error> {
        let stopping = CancellationToken::new();
        Ok(Arc::new(Self {
            common: backend::prepare(settings)?.into(),
            draining: stopping.child_token(),
            stopping,
            tasks: Tasks::default(),
            open: Mutex::default(),
            closings: watch::Sender::new(()),
            cleanup_failed: AtomicBool::new(false),
        }))
    }

    pub(crate) fn get(&self, id: &str) -> Option<Arc<Session>> {
        self.open.lock().get(id).filter(|session| !session.closing.is_cancelled()).cloned()
    }

    /// For a request that has no connection of its own.
    pub(crate) fn get_stateless(&self, id: &str, caller: &Caller) -> Option<Arc<Session>> {
        self.get(id).filter(|it| it.is_attached_to(&Origin::STATELESS) && it.is_open_to(caller))
    }

    fn all(&self) -> Vec<Arc<Session>> {
        self.open.lock().values().cloned().collect()
    }

    pub(crate) async fn survey(self: Arc<Self>) -> Outcome<XSessionSurveyResult> {
        let mut all = self.all();
        all.sort_by_key(|session| session.opened_at);
        Ok(XSessionSurveyResult::new(join_all(all.iter().map(|session| session.summary())).await))
    }

    pub(crate) async fn end(self: Arc<Self>, params: XSessionEnd) -> Outcome<XSessionEndResult> {
        let Some(session) = self.open.lock().get(&params.session_id).cloned() else {
            return Ok(XSessionEndResult::new(false));
        };
        session.closing.cancel();
        session.report_close().await.map(|_| XSessionEndResult::new(true))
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
        opener: Caller,
        directory: Option<DevicePath>,
        fence: Fence,
        own: Own,
    ) -> Outcome<Arc<Session>> {
        self.check_room(&self.open.lock())?;
        let id = format!("s-{}", sys::random_name());
        let directory = directory.unwrap_or_else(|| self.common.settings.working_directory.clone());
        let closing = self.stopping.child_token();
        let common = self.common.clone();
        let backend =
            Backend::open(common, &self.tasks, id.clone(), directory, fence, own, closing.clone())
                .await?;
        let mut open = self.open.lock();
        self.check_room(&open)?;
        let session = Arc::new(Session {
            id: id.clone(),
            closing,
            reader: opener.token.clone().filter(|_| opener.is_read_only),
            user: opener.into(),
            opened_at: SystemTime::now(),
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
        self.common.endings.forget_session(id);
        self.open.lock().remove(id);
        self.closings.send_replace(());
    }

    pub(crate) async fn list_directories(
        self: Arc<Self>,
        params: DirectoryList,
    ) -> Outcome<DirectoryListResult> {
        backend::list_directories(self.common.clone(), &self.tasks, params).await
    }

    /// Sends SIGTERM to every command, and goes on serving while they end, within the shutdown grace.
    pub(crate) async fn wind_down(&self) {
        self.draining.cancel();
        let mut busy = self.all();
        busy.iter().for_each(|session| session.backend.terminate());
        busy.retain(|session| session.holds(Resource::Processes));
        if busy.is_empty() {
            return;
        }
        let grace = millis(self.common.settings.keys.shutdown_grace_ms.unwrap_or(5000));
        tracing::info!(sessions = busy.len(), ?grace, "stopping: commands have had SIGTERM");
        let ending = async {
            while busy.iter().any(|session| session.holds(Resource::Processes)) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        if timeout(grace, ending).await.is_err() {
            return tracing::warn!("commands still run after the shutdown grace, and are killed");
        }
        let hosted = busy.iter().filter(|session| !session.is_parked());
        // A host that has not left by then is not reading.
        _ = timeout(LAST_WORDS, join_all(hosted.map(|session| session.closed.cancelled()))).await;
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
        if self.draining.is_cancelled() {
            return Err(Error::new(ErrorType::ProviderUnavailable, "the daemon is stopping"));
        }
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

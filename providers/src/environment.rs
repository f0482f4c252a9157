//! One use of one environment.
//!
//! ```text
//! Environment ── enter ──▶ Entered ── close ──▶ (gone; the target stays)
//!      └──────── destroy ──▶ (gone; so is the target)
//! ```

use std::convert::Infallible;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use eip_spec::Method;
use eip_spec::types::{EnvironmentReadiness, XEgressNotices};
use envd_client::{Cause, Device, ErrorType, Session};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::backoff::Backoff;
use crate::provider::{AsRoot, Outside};
use crate::{
    Arrival, Category, Certainty, Connection, Error, Options, Place, Recovery, Result, Site, State,
    Status,
};

const NOTICE_PATIENCE: Duration = Duration::from_secs(5);

/// An environment that has not been entered.
pub struct Environment {
    provider_key: String,
    place: Box<dyn Place>,
    options: Options,
}

impl Environment {
    pub(crate) fn new(provider_key: &str, place: Box<dyn Place>, options: Options) -> Self {
        Self { provider_key: provider_key.into(), place, options }
    }

    /// A copy of the state, to save. It does no I/O.
    pub fn state(&self) -> Option<State> {
        self.options.state.get()
    }

    /// Finds, creates or resumes the target, and opens a Session that is ready.
    pub async fn enter(self) -> Result<Entered> {
        let connection = self.connect().await?;
        Ok(self.entered(connection))
    }

    pub(crate) async fn connect(&self) -> Result<Connection> {
        tracing::debug!(provider = self.provider_key, "entering");
        let patience = self.options.start_timeout.unwrap_or(Duration::MAX);
        let connected =
            tokio::time::timeout(patience, self.place.connect()).await.unwrap_or_else(|_| {
                let late = Error::timeout(format_args!("it was not ready within {patience:?}"));
                Err(late.with_certainty(Certainty::Unknown).with_recovery(Recovery::Reconcile))
            });
        self.noted("enter", connected)
    }

    pub(crate) fn entered(self, connection: Connection) -> Entered {
        let (session, arrival) = (connection.session.clone(), connection.arrival);
        if !connection.has_variables {
            self.options.variables.iter().for_each(|(name, value)| session.set_env(name, value));
        }
        connection.outside.iter().for_each(|outside| outside.introduce(&session));
        Entered {
            outside: connection.outside.clone(),
            told: 0.into(),
            shares_log: connection.shares_log,
            environment: self,
            session,
            arrival,
            loss: connection.loss.clone(),
            root: connection.as_root.clone().map(|reach| (reach, OnceCell::new())),
            connection: Some(connection).into(),
        }
    }

    /// Looks for the target, and records it in the state. It changes nothing else.
    pub async fn reconcile(&self) -> Result<Status> {
        self.noted("reconcile", self.place.reconcile().await)
    }

    /// Stops the target. The next entry resumes it.
    pub async fn stop(&self) -> Result<()> {
        self.noted("stop", self.place.stop().await)
    }

    /// Makes the target last for at least `span` from now. Gives its expiry, if it has one.
    pub async fn keep_alive(&self, span: Duration) -> Result<Option<SystemTime>> {
        self.noted("keepalive", self.place.keep_alive(span).await)
    }

    /// Removes the target and all that is in it, after checking that it is this environment's. An
    /// absent target is success. On failure the state is kept.
    pub async fn destroy(self) -> Result<()> {
        self.remove().await
    }

    pub(crate) async fn remove(&self) -> Result<()> {
        self.noted("destroy", self.place.destroy().await)
    }

    /// Its backend, if that can list what we have created there.
    pub async fn site(&self) -> Result<Option<Arc<dyn Site>>> {
        self.noted("site", self.place.site().await)
    }

    fn noted<T>(&self, action: &'static str, result: Result<T>) -> Result<T> {
        let Self { provider_key: provider, options, .. } = self;
        let outcome = result.as_ref().map_or_else(Error::code, |_| "ok");
        tracing::debug!(provider, environment_id = options.environment_id, outcome, "{action}");
        result.map_err(|error| error.during(&self.provider_key, action))
    }
}

/// An environment with an open Session. Dropping it closes it in the background.
pub struct Entered {
    environment: Environment,
    session: Session,
    arrival: Arrival,
    loss: Option<String>,
    /// The way to root's daemon, and that daemon once it has been needed.
    root: Option<(AsRoot, OnceCell<Device>)>,
    outside: Option<Arc<dyn Outside>>,
    /// The cursor of the notices that have been given.
    told: AtomicU64,
    shares_log: bool,
    /// The lock only makes this `Sync`.
    connection: Mutex<Option<Connection>>,
}

impl Entered {
    /// Files and commands.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Opens another Session, whose commands and file calls are those of `user`, as `docker exec --user`
    /// takes it. That needs a daemon that runs as root, or a Docker container, where one is started.
    pub async fn session_as(&self, user: &str) -> envd_client::Result<Session> {
        let session = match (self.session.device().open_session_as(user).await, &self.root) {
            (Err(error), Some((reach, root))) if error.cause() == Some(Cause::PermissionDenied) => {
                let root = root.get_or_try_init(|| reach()).await;
                let root =
                    root.map_err(|error| envd_client::Error::Connection(error.to_string()))?;
                root.open_session_as(user).await?
            }
            (opened, _) => opened?,
        };
        self.options.variables.iter().for_each(|(name, value)| session.set_env(name, value));
        self.outside.iter().for_each(|outside| outside.introduce(&session));
        Ok(session)
    }

    /// What a gateway has blocked or failed to reach since the last call, each with what would allow it.
    ///
    /// Each is also a warning in the log. That of a daemon elsewhere becomes one only by this call.
    pub async fn notices(&self) -> Vec<String> {
        let cursor = self.told.load(Relaxed);
        let asking = async {
            if let Some(outside) = &self.outside {
                return Some(outside.notices(cursor).await);
            }
            self.session.descriptor().egress.as_ref()?;
            // The daemon may lack the extension, and its loss is told by the next call.
            let told = self.session.call(XEgressNotices::new(cursor)).await.ok()?;
            if !self.shares_log {
                for notice in &told.notices {
                    tracing::warn!("{:.1000}", notice.replace(char::is_control, " "));
                }
            }
            Some((told.notices, told.next_cursor))
        };
        // What is late is given by the next call.
        let Ok(Some((notices, next))) = tokio::time::timeout(NOTICE_PATIENCE, asking).await else {
            return Vec::new();
        };
        self.told.fetch_max(next, Relaxed);
        notices
    }

    /// Whether the target was found, resumed, created or replaced.
    pub fn arrival(&self) -> Arrival {
        self.arrival
    }

    /// If it arrived as [`Arrival::Replaced`], what happened and what that has cost.
    pub fn loss(&self) -> Option<&str> {
        let usual = "it was gone, and has been made anew, without its files";
        (self.arrival == Arrival::Replaced).then(|| self.loss.as_deref().unwrap_or(usual))
    }

    /// Asks the Session whether it is still usable. It repairs nothing.
    pub async fn check_ready(&self) -> Result<()> {
        let ready = match self.session.call(EnvironmentReadiness {}).await {
            Ok(answer) if answer.ready => Ok(()),
            Ok(_) => Err(Error::unavailable("the daemon says that the Session is not ready")),
            Err(error) => Err(error.into()),
        };
        self.noted("check_ready", ready)
    }

    /// Keeps a target that expires alive, for as long as this is polled. It renews that at half of its
    /// life, and ends only if a renewal cannot be had before the expiry.
    pub async fn stay_alive(&self) -> Result<Infallible> {
        // Or else the shortest that a spec can have.
        let life = self.place.lifetime().unwrap_or(Duration::from_secs(30));
        let mut backoff = Backoff::new(life / 2);
        loop {
            match self.keep_alive(life * 3 / 4).await {
                Ok(Some(expiry)) => {
                    let left = expiry.duration_since(SystemTime::now()).unwrap_or_default();
                    tokio::time::sleep(left.saturating_sub(life / 2).max(life / 6)).await;
                    backoff = Backoff::new(life / 2);
                }
                Ok(None) => return std::future::pending().await,
                Err(error) => {
                    let can_pass = error.certainty() != Certainty::Known
                        && matches!(
                            error.category(),
                            Category::Unavailable | Category::Timeout | Category::UnknownOutcome
                        );
                    if !(can_pass && backoff.pause().await) {
                        return Err(error);
                    }
                }
            }
        }
    }

    /// Lets go of the target, and never destroys it. In a container or a sandbox, commands that are
    /// still running go on; elsewhere they end, unless the Session was parked.
    pub async fn close(self) -> Result<()> {
        self.close_shared().await
    }

    /// For one that a task shares.
    pub(crate) async fn close_shared(&self) -> Result<()> {
        let Some(connection) = self.connection.lock().take() else { return Ok(()) };
        // A caller that leaves must not cost the commands.
        let closed = tokio::spawn(close(connection)).await;
        if let Some(root) = self.root.as_ref().and_then(|(_, root)| root.get()) {
            root.close().await;
        }
        self.noted("close", closed.unwrap_or_else(|cause| Err(Error::failure(cause))))
    }
}

async fn close(connection: Connection) -> Result<()> {
    let Connection { session, parks, shares_device, wind_up, outside, .. } = connection;
    if let Some(outside) = outside {
        outside.close().await;
    }
    let leave = async || {
        if session.is_detached() {
            return Ok(());
        }
        let parks = parks && session.device().offers(Method::XSessionPark).await?;
        match parks && session.has_live_commands().await? {
            true => session.park().await,
            false => session.close().await,
        }
    };
    let left = match leave().await {
        Err(error) if error.error_type() == Some(ErrorType::NotInitialized) => Ok(()),
        left => left.map_err(Error::from),
    };
    session.detach();
    if !shares_device {
        session.device().close().await;
    }
    match wind_up {
        Some(wind_up) => left.and(wind_up.await),
        None => left,
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some((connection, runtime)) =
            self.connection.get_mut().take().zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(close(connection));
        }
    }
}

impl Deref for Entered {
    type Target = Environment;

    fn deref(&self) -> &Environment {
        &self.environment
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Environment")
            .field("provider_key", &self.provider_key)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Entered {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Entered").field("environment", &self.environment).finish_non_exhaustive()
    }
}

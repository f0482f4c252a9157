//! A Session that is opened again when it has been lost.

use std::fmt;
use std::sync::Arc;

use eip_spec::ErrorType;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::{Device, Error, Result, Session};

type Enter = dyn Fn() -> BoxFuture<'static, Result<Entry>> + Send + Sync;

/// A way to keep working in one place, though its Session expires or its daemon restarts.
///
/// A [`Session`] follows its daemon through lost connections, and never beyond its own end. This opens
/// the next one, and says what went with the last. It repeats no call: only the caller knows whether
/// its work is still right in a Session that has no commands and no shell. Clones share it.
///
/// ```
/// use envd_client::MendingSession;
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let engine = eip_envd::Engine::start(eip_envd::Config::default())?;
/// # let session = envd_client::Device::connect(envd_client::Endpoint::pipe(engine.connect())).await?.open_session().await?;
///
/// let mending = MendingSession::from(session);
/// if mending.session().stat("notes.txt").await.is_err()
///     && let Some(loss) = mending.mend().await?
/// {
///     eprintln!("{loss}");
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MendingSession {
    session: Arc<Mutex<Session>>,
    enter: Option<Arc<Enter>>,
    /// One caller enters, and the others wait their turn to find it done.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// A new Session in the same place.
#[derive(Debug)]
pub struct Entry {
    /// It takes on the variables and the timeout that were set for the last one.
    pub session: Session,
    /// The place itself was gone, and has been made anew.
    pub has_lost_files: bool,
}

/// What went with a Session.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// Why it ended.
    pub cause: String,
    /// Whether the files went too.
    pub has_lost_files: bool,
}

/// It comes back by the way that its [`Device`] came, if that can be taken twice.
impl From<Session> for MendingSession {
    fn from(session: Session) -> Self {
        Self { session: Arc::new(session.into()), enter: None, turn: Arc::default() }
    }
}

impl From<&Session> for MendingSession {
    fn from(session: &Session) -> Self {
        session.clone().into()
    }
}

impl MendingSession {
    /// Calls `enter` when the daemon itself is gone, as to start a container that has stopped. It is
    /// not called for a daemon that dials in.
    #[must_use]
    pub fn entering_with<F>(mut self, enter: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Entry>> + Send + 'static,
    {
        self.enter = Some(Arc::new(move || enter().boxed()));
        self
    }

    /// The latest Session.
    pub fn session(&self) -> Session {
        self.session.lock().clone()
    }

    /// Opens another Session if the latest is lost. One caller is given the loss; the others, and any
    /// who ask while the Session is well or after it was closed here, get `None`.
    pub async fn mend(&self) -> Result<Option<Loss>> {
        let _turn = self.turn.lock().await;
        let last = self.session();
        match last.probe().await {
            Err(_) if last.is_detached() => Ok(None),
            Err(fault) => self.replace(&last, &fault).await.map(Some),
            Ok(()) => Ok(None),
        }
    }

    /// Opens another Session, and makes sure that nothing of the last still runs. That is the way on
    /// after an unknown outcome: what the call did can then be looked at, and will not change.
    pub async fn start_afresh(&self) -> Result<Loss> {
        let _turn = self.turn.lock().await;
        let last = self.session();
        if let Err(fault) = last.probe().await {
            return self.replace(&last, &fault).await;
        }
        let session = open_like(&last, last.device()).await?;
        last.close().await?;
        *self.session.lock() = session.succeeding(&last);
        Ok(Loss { cause: "a call's outcome was unknown".into(), has_lost_files: false })
    }

    async fn replace(&self, last: &Session, fault: &Error) -> Result<Loss> {
        let has_ended = fault.is(ErrorType::NotInitialized);
        if has_ended && let Ok(session) = open_like(last, last.device()).await {
            *self.session.lock() = session.succeeding(last);
            return Ok(Loss { cause: "its Session had ended".into(), has_lost_files: false });
        }
        let Entry { session, has_lost_files } = match &self.enter {
            Some(enter) if !last.device().dials_in() => enter().await?,
            _ => {
                let session = open_like(last, &last.device().connect_anew().await?).await?;
                Entry { session, has_lost_files: false }
            }
        };
        let session = match last.user() {
            Some(user) if session.user() != Some(user) => open_like(last, session.device()).await?,
            _ => session,
        };
        let [now, before] = [&session, last].map(|session| session.descriptor().generation);
        let cause = if now == before { "the connection was lost" } else { "it has restarted" };
        if now == before && !has_ended {
            end(session.device(), last.id()).await?;
        }
        last.detach();
        *self.session.lock() = session.succeeding(last);
        Ok(Loss { cause: cause.into(), has_lost_files })
    }
}

/// As the same user. It is in the same folder, or at the root if a command has removed that.
async fn open_like(last: &Session, device: &Device) -> Result<Session> {
    let open_in = |directory: String| async move {
        match last.user() {
            Some(user) => device.open_session_as_in(user, directory).await,
            None => device.open_session_in(directory).await,
        }
    };
    match open_in(last.descriptor().working_directory.to_string()).await {
        Err(error) if error.is(ErrorType::NotFoundOrDenied) => open_in("/".into()).await,
        opened => opened,
    }
}

async fn end(device: &Device, session: &str) -> Result<()> {
    match device.attach_session(session).await {
        Err(error) if error.is_session_over() => Ok(()),
        attached => attached?.close().await,
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "The environment was entered again, because {}. ", self.cause)?;
        f.write_str(match self.has_lost_files {
            true => "It had to be made anew: its files, running commands and shell state are gone",
            false => "Running commands and shell state are gone; files were not touched",
        })
    }
}

impl fmt::Debug for MendingSession {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("MendingSession").field(&self.session()).finish()
    }
}

//! A target, from its entry to its end.

use std::sync::{Arc, OnceLock};

use eip_providers::Target;
use envd_client::spec::types::ComputerObserve;
use envd_client::tools::Toolbox;
use envd_client::{Error, ErrorType, Forward, Loss, MendingSession, Session};
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde_json::{Map, Value, json};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::call::Call;
use crate::checkpoints::{self, Gauge};
use crate::failure::{Failure, Result};
use crate::request::Request;
use crate::runtime::{Owned, Runtime};
use crate::{command, files, from_json, openenv, tools};

#[pyclass(frozen, module = "eip._native")]
pub(crate) struct Place {
    stay: Owned<Stay>,
    /// Whose calls these are, if not the target's own user's.
    user: Option<String>,
}

/// Dropping it closes the target in the background.
pub(crate) struct Stay {
    pub(crate) target: Arc<Target>,
    session: OnceLock<MendingSession>,
    /// With the id of the Session that followed it.
    last_loss: Mutex<Option<(String, Loss)>>,
    /// What `execute` uses.
    pub(crate) toolbox: tokio::sync::OnceCell<Toolbox>,
    closing: DropGuard,
    closed: CancellationToken,
}

impl Stay {
    pub(crate) fn session(&self) -> Result<&MendingSession> {
        let session = self.session.get().filter(|_| !self.closing.token().is_cancelled());
        session.ok_or_else(closed)
    }

    /// Runs `work`, and again in a new Session if the last was lost before anything was done.
    async fn persist<T, F>(&self, work: impl FnOnce(Session) -> F + Clone) -> Result<T>
    where
        F: Future<Output = envd_client::Result<T>>,
    {
        let mending = self.session()?;
        let first = mending.session();
        let error = match work.clone()(first.queueing()).await {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        let was_unsent = matches!(error, Error::Connection(_))
            || error.error_type() == Some(ErrorType::NotInitialized);
        if !was_unsent {
            return Err(error.into());
        }
        if let Some(loss) = self.session()?.mend().await? {
            tracing::warn!(target: "eip", "{loss}");
            *self.last_loss.lock() = Some((mending.session().id().into(), loss));
        }
        // Another call may have mended it.
        let (next, last_loss) = (mending.session(), self.last_loss.lock().clone());
        match last_loss.filter(|(id, _)| id == next.id() && id != first.id()) {
            Some((_, loss)) if loss.has_lost_files => Err(Failure::lost(&loss)),
            Some(_) => Ok(work(next.queueing()).await?),
            None => Err(error.into()),
        }
    }

    fn has_left(&self) -> bool {
        self.session.get().is_none_or(|mending| mending.session().is_detached())
    }

    async fn close(&self) {
        self.closing.token().cancel();
        self.closed.cancelled().await;
    }
}

fn closed() -> Failure {
    Failure::unavailable("the environment has been closed; enter it again")
}

/// What becomes of another user's Session after the call that it was opened for.
#[derive(Clone, Copy)]
pub(crate) enum Then {
    LetGo,
    Keep,
}

impl Place {
    /// A call that needs a Session.
    pub(crate) fn call<T, F>(
        &self,
        work: impl FnOnce(Session) -> F + Clone + Send + Sync + 'static,
    ) -> Result<Call>
    where
        F: Future<Output = envd_client::Result<T>> + Send + 'static,
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Ok(Call::new(self.perform(Then::LetGo, work)?))
    }

    /// As [`Place::call`], and also gives what a gateway has blocked by its end.
    pub(crate) fn call_with_notices<T, F>(
        &self,
        work: impl FnOnce(Session) -> F + Clone + Send + Sync + 'static,
    ) -> Result<Call>
    where
        F: Future<Output = envd_client::Result<T>> + Send + 'static,
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let (working, target) =
            (self.perform(Then::LetGo, work)?, self.stay.share()?.target.clone());
        Ok(Call::new(async move { Ok((working.await?, target.notices().await)) }))
    }

    pub(crate) fn perform<T, F, W>(
        &self,
        then: Then,
        work: W,
    ) -> Result<impl Future<Output = Result<T>> + Send + use<T, F, W>>
    where
        W: FnOnce(Session) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = envd_client::Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        let (stay, user) = (self.stay.share()?, self.user.clone());
        Ok(async move {
            let Some(user) = user else { return stay.persist(work).await };
            let target = stay.target.clone();
            let session =
                stay.persist(move |_| async move { target.session_as(&user).await }).await?;
            let done = work(session.queueing()).await;
            match (then, &done) {
                (Then::Keep, Ok(_)) => stay.target.keep(session).await,
                _ => stay.target.let_go(session).await,
            }
            Ok(done?)
        })
    }

    /// A step of the lifecycle, which goes on if its caller leaves, and which the exit waits for.
    fn end<F>(&self, step: impl FnOnce(Arc<Target>) -> F + Send + 'static) -> Result<Call>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (stay, runtime) = (self.stay.share()?, Runtime::get()?);
        let ending = async move {
            let ended = step(stay.target.clone()).await;
            // A refusal changes nothing.
            if ended.is_ok() || stay.has_left() {
                stay.close().await;
            }
            ended
        };
        let task = runtime.closings.spawn_on(ending, &runtime.handle);
        Ok(Call::new(async { task.await.map_err(Failure::other)? }))
    }
}

#[pymethods]
impl Place {
    #[new]
    fn new(request: &str) -> Result<Self> {
        let (target, runtime) =
            (Arc::new(from_json::<Request>(request)?.target()?), Runtime::get()?);
        let (closing, closed) = (runtime.until_exit(), CancellationToken::new());
        let close = {
            let (target, closing, closed) = (target.clone(), closing.clone(), closed.clone());
            async move {
                let _closed = closed.drop_guard();
                closing.cancelled().await;
                target.close().await;
            }
        };
        runtime.closings.spawn_on(close, &runtime.handle);
        let stay = Stay {
            target,
            session: OnceLock::new(),
            last_loss: Mutex::default(),
            toolbox: Default::default(),
            closing: closing.drop_guard(),
            closed,
        };
        Ok(Self { stay: Owned::new(stay)?, user: None })
    }

    /// Gives the working directory, and the Device's description.
    fn enter(&self) -> Result<Call> {
        let stay = self.stay.share()?;
        Ok(Call::new(async move {
            let entering = stay.closing.token().run_until_cancelled(stay.target.enter());
            let mending = entering.await.ok_or_else(closed)??;
            let session = stay.session.get_or_init(|| mending).session();
            Ok((
                session.descriptor().working_directory.as_str().to_owned(),
                session.device().id().to_owned(),
            ))
        }))
    }

    fn as_user(&self, user: Option<String>) -> Self {
        Self { stay: self.stay.another(), user }
    }

    fn is_ours(&self) -> bool {
        self.stay.share().is_ok()
    }

    fn state(&self) -> Result<String> {
        Ok(json!(self.stay.share()?.target.state()).to_string())
    }

    fn notices(&self) -> Result<Call> {
        let target = self.stay.share()?.target.clone();
        Ok(Call::new(async move { Ok(target.notices().await) }))
    }

    fn close(&self, keeps_commands: bool) -> Result<Call> {
        self.end(move |target| async move {
            if keeps_commands && let Err(error) = target.park().await {
                target.leave().await;
                return Err(error.into());
            }
            Ok(())
        })
    }

    fn stop(&self) -> Result<Call> {
        self.end(|target| async move { Ok(target.stop().await?) })
    }

    fn destroy(&self) -> Result<Call> {
        self.end(|target| async move { Ok(target.destroy().await?) })
    }

    fn request(&self, method: String, params: &str) -> Result<Call> {
        let params: Map<String, Value> = from_json(params)?;
        self.call(
            |session| async move { Ok(session.call_json(&method, params).await?.to_string()) },
        )
    }

    fn screenshot(&self, params: &str) -> Result<Call> {
        let params: ComputerObserve = from_json(params)?;
        self.call(|session| async move { Ok(session.screenshot(params).await?.jpeg) })
    }

    fn forward(&self, local: u16, remote: u16) -> Result<Call> {
        let opening = self.perform(Then::Keep, move |session| async move {
            session.forward(local, remote).await
        })?;
        Ok(Call::new(async {
            let forward = opening.await?;
            Ok(Tunnel {
                port: forward.address().port(),
                forward: Owned::new(Some(forward).into())?,
            })
        }))
    }

    fn run(&self, command: &str, input: Option<&[u8]>) -> Result<Call> {
        command::run(self, from_json(command)?, input)
    }

    fn start(&self, command: &str) -> Result<Call> {
        command::start(self, from_json(command)?)
    }

    fn run_in_shell(
        &self,
        name: String,
        cwd: String,
        script: String,
        timeout: Option<f64>,
    ) -> Result<Call> {
        command::run_in_shell(self, name, cwd, script, timeout)
    }

    fn read(&self, path: String, limit: Option<u64>) -> Result<Call> {
        self.call(move |session| files::read(session, path, limit.unwrap_or(u64::MAX)))
    }

    fn write(&self, path: String, content: &[u8]) -> Result<Call> {
        let content = bytes::Bytes::copy_from_slice(content);
        self.call(|session| async move { session.save(path, content).await.map(drop) })
    }

    fn copy(&self, from: String, to: String) -> Result<Call> {
        self.call(|session| async move { session.save_copy(from, to).await.map(drop) })
    }

    fn list(&self, params: &str, limit: Option<usize>) -> Result<Call> {
        let params = from_json(params)?;
        self.call(move |session: Session| files::gather(session.list(params), limit))
    }

    fn find(&self, params: &str, limit: Option<usize>) -> Result<Call> {
        let params = from_json(params)?;
        self.call(move |session: Session| files::gather(session.find_with(params), limit))
    }

    fn grep(&self, params: &str, limit: Option<usize>) -> Result<Call> {
        let params = from_json(params)?;
        self.call(move |session| files::grep(session, params, limit))
    }

    fn transfer(&self, transfer: &str) -> Result<Call> {
        let transfer: files::Transfer = from_json(transfer)?;
        self.call(|session| transfer.run(session))
    }

    fn checkpoints(&self, folder: String, step: &str, gauge: &Gauge) -> Result<Call> {
        checkpoints::step(self, folder, step, gauge)
    }

    fn fork(
        &self,
        folder: String,
        checkpoint: String,
        other: &Self,
        into: String,
        gauge: &Gauge,
    ) -> Result<Call> {
        checkpoints::fork((self, folder), checkpoint, (other, into), gauge)
    }

    fn sync(&self, request: &str, gauge: &Gauge) -> Result<Call> {
        checkpoints::sync(self, request, gauge)
    }

    fn keep_syncing(&self, request: &str, gauge: &Gauge) -> Result<Call> {
        checkpoints::keep_syncing(self, request, gauge)
    }

    fn execute(&self, request: &str) -> Result<Call> {
        Ok(Call::new(tools::execute(self.stay.share()?, from_json(request)?)))
    }

    fn serve_openenv(&self, choice: &str) -> Result<Call> {
        Ok(Call::new(openenv::serve(self.stay.share()?, from_json(choice)?)))
    }

    fn tools(&self, choice: &str) -> Result<Call> {
        Ok(Call::new(tools::open(self.stay.share()?, from_json(choice)?)))
    }
}

#[pyclass(frozen, module = "eip._native")]
pub(crate) struct Tunnel {
    #[pyo3(get)]
    port: u16,
    forward: Owned<Mutex<Option<Forward>>>,
}

#[pymethods]
impl Tunnel {
    fn close(&self) -> Result<Call> {
        let forward = self.forward.share()?;
        Ok(Call::new(async move {
            let forward = forward.lock().take();
            if let Some(forward) = forward {
                forward.close().await;
            }
            Ok(())
        }))
    }
}

//! A Session: calls, keepalive, and following the Device from connection to connection.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use eip_spec::types::*;
use eip_spec::{Call, Class, ErrorType, Method, envelope};
use parking_lot::Mutex;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::carrier::{Fault, Link};
use crate::connection::device::{decode, resolve};
use crate::connection::line::Line;
use crate::connection::retry::Exchange;
use crate::connection::transfer::Route;
use crate::{Device, Error, Result, tasks};

/// A keepalive is also how a daemon that has fallen silent is noticed.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A workspace on a Device, which owns commands, their output and transfers.
///
/// It is kept alive in the background. Clones share it. It closes, and its commands are killed, when
/// the last clone and the last thing made from it are dropped; [`Session::close`] waits for that.
#[derive(Clone)]
pub struct Session {
    owner: Arc<Owner>,
    waits_for_room: bool,
}

/// Closes the Session on drop. The keepalive task shares the binding, but not this.
struct Owner {
    binding: Arc<Binding>,
    descriptor: SessionDescriptor,
    /// The user that it was opened as, if that was asked for.
    user: Option<String>,
    defaults: Mutex<Defaults>,
    line: Line,
    /// A relay leaves that to its host.
    closes: bool,
}

/// What this client gives the Session's commands, unless they say otherwise.
#[derive(Clone)]
pub(crate) struct Defaults {
    pub(crate) environment: CommandEnvironment,
    pub(crate) timeout: Option<Duration>,
    /// What [`Session::furnish`] has put in place, by path.
    pub(crate) files: Vec<(String, Vec<u8>)>,
}

impl Defaults {
    fn none() -> Self {
        Self { environment: CommandEnvironment::new(), timeout: None, files: Vec::new() }
    }
}

/// A Session's place on its Device's current connection.
pub(crate) struct Binding {
    device: Device,
    id: String,
    attached_to: Mutex<Weak<Link>>,
    calls: AtomicU64,
    /// Keeps operation ids apart from those of an earlier owner of the Session.
    nonce: u64,
    /// The Session has been closed or detached.
    released: CancellationToken,
    ends_with_host: AtomicBool,
}

impl Session {
    pub(crate) async fn open(
        device: Device,
        open: impl Call<Result = SessionResult>,
        user: Option<String>,
    ) -> Result<Self> {
        let asked = device.clone();
        // Nearly all work needs to know the extensions, and asks again if this fails.
        tasks::in_background(async move { asked.extensions().await.map(drop) });
        tasks::uninterrupted(async move {
            let (result, link) = Exchange::typed(&device, None, &open).run().await?;
            let SessionResult { descriptor } = decode(&result)?;
            let binding =
                Binding::new(device, descriptor.session_id.clone(), Arc::downgrade(&link));
            // From here on, a failure closes it.
            let session = Self::owning(binding, descriptor, user);
            session.owner.binding.check_ready().await.map(|()| session.kept_alive())
        })
        .await
    }

    pub(crate) async fn attach(device: Device, id: String) -> Result<Self> {
        let binding = Binding::new(device, id, Weak::new());
        let SessionResult { descriptor } = decode(&binding.send(None, &SessionAttach {}).await?)?;
        // Until it is handed over, a failure leaves the Session and its commands alone.
        binding.check_ready().await?;
        let identity = descriptor.boundary.identity.as_ref();
        let other =
            identity.filter(|_| identity != binding.device.descriptor().boundary.identity.as_ref());
        let user = other.map(|Identity { uid, gid }| format!("{uid}:{gid}"));
        Ok(Self::owning(binding, descriptor, user).kept_alive())
    }

    /// One that a relay has opened for its host, who must make it ready, keep it alive and close it.
    pub(crate) fn unattended(
        device: Device,
        descriptor: SessionDescriptor,
        link: &Arc<Link>,
    ) -> Self {
        let binding = Binding::new(device, descriptor.session_id.clone(), Arc::downgrade(link));
        Self::unowned(binding, descriptor)
    }

    pub(crate) async fn attach_unattended(device: Device, id: String) -> Result<Self> {
        let binding = Binding::new(device, id, Weak::new());
        let SessionResult { descriptor } = decode(&binding.send(None, &SessionAttach {}).await?)?;
        Ok(Self::unowned(binding, descriptor))
    }

    /// The daemon sees this process as present for as long as the Session is held here.
    fn unowned(binding: Arc<Binding>, descriptor: SessionDescriptor) -> Self {
        let is_http = binding.device.last_link().is_ok_and(|link| matches!(*link, Link::Http(_)));
        let session = Self::with_owner(binding, descriptor, None, false);
        if is_http {
            session.end_with_host();
        }
        session
    }

    fn owning(binding: Arc<Binding>, descriptor: SessionDescriptor, user: Option<String>) -> Self {
        Self::with_owner(binding, descriptor, user, true)
    }

    fn with_owner(
        binding: Arc<Binding>,
        descriptor: SessionDescriptor,
        user: Option<String>,
        closes: bool,
    ) -> Self {
        let (defaults, line) = (Defaults::none().into(), Line::default());
        let owner = Owner { binding, descriptor, user, defaults, line, closes };
        Self { owner: Arc::new(owner), waits_for_room: false }
    }

    /// Takes on all that this client has set for the Session whose place it takes.
    pub(crate) fn succeeding(self, earlier: &Self) -> Self {
        *self.defaults() = earlier.defaults().clone();
        if earlier.owner.binding.ends_with_host.load(Relaxed) {
            self.end_with_host();
        }
        Self { waits_for_room: earlier.waits_for_room, ..self }
    }

    fn kept_alive(self) -> Self {
        let interval = Duration::from_millis(self.descriptor().lifecycle.idle_timeout_ms) / 3;
        let kept = self.owner.binding.clone();
        tasks::spawn(
            async move { kept.released.run_until_cancelled(kept.keep_alive(interval)).await },
        );
        self
    }

    /// The id, for [`Device::attach_session`].
    pub fn id(&self) -> &str {
        self.owner.binding.id()
    }

    /// The Device that the Session is on.
    pub fn device(&self) -> &Device {
        &self.owner.binding.device
    }

    /// The Session's directory, methods, limits and shells.
    pub fn descriptor(&self) -> &SessionDescriptor {
        &self.owner.descriptor
    }

    pub(crate) fn user(&self) -> Option<&str> {
        self.owner.user.as_deref()
    }

    pub(crate) fn defaults(&self) -> parking_lot::MutexGuard<'_, Defaults> {
        self.owner.defaults.lock()
    }

    /// The same Session, whose calls wait their turn when the daemon is too busy to admit them. So do
    /// those of all that is made from it.
    #[must_use]
    pub fn queueing(&self) -> Self {
        Self { owner: self.owner.clone(), waits_for_room: true }
    }

    /// Where its commands wait for room, if it is [`queueing`](Self::queueing).
    pub(crate) fn line(&self) -> Option<&Line> {
        self.waits_for_room.then_some(&self.owner.line)
    }

    /// Has the daemon end the Session within its disconnect grace if this process is killed.
    ///
    /// That is always so on a pipe or a WebSocket. Over HTTP, a Session otherwise lasts until its idle
    /// timeout, as it still does on a daemon that is not `envd`. A parked Session is not affected.
    pub fn end_with_host(&self) {
        let binding = self.owner.binding.clone();
        if !binding.ends_with_host.swap(true, Relaxed) {
            tasks::spawn(async move { binding.released.run_until_cancelled(binding.hold()).await });
        }
    }

    /// Asks once whether the Session is still there.
    pub(crate) async fn probe(&self) -> Result<()> {
        let keepalive = Exchange::typed(self.device(), None, &SessionKeepalive {});
        keepalive.within(&self.owner.binding).once().await
    }

    pub(crate) async fn run(&self, exchange: Exchange<'_>) -> Result<(Box<RawValue>, Arc<Link>)> {
        exchange.within(&self.owner.binding).waiting_for_room(self.waits_for_room).run().await
    }

    /// Makes a path absolute, from the Session's working directory. It folds `..` by the spelling alone, as
    /// `cd` does; for a path that a user gave, see [`locate`](Self::locate).
    pub fn resolve(&self, path: impl AsRef<str>) -> Result<FilePath> {
        resolve(&self.descriptor().working_directory, path.as_ref()).map(FilePath::new)
    }

    /// Calls any Session method, under a fresh operation id.
    ///
    /// ```
    /// use envd_client::spec::types::{FileReadText, FileWriteText, WriteMode};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let engine = eip_envd::Engine::start(eip_envd::Config::default().working_directory(folder.path()))?;
    /// # let session = envd_client::Device::connect(envd_client::Endpoint::pipe(engine.connect())).await?.open_session().await?;
    ///
    /// let path = session.resolve("poem.txt")?;
    /// session.call(FileWriteText::new(path.clone(), WriteMode::Create, "one\ntwo\n".into())).await?;
    /// let page = session.call(FileReadText { line_offset: 1, ..FileReadText::new(path, 10, 80) }).await?;
    /// assert_eq!(page.text, "two\n");
    /// # Ok(()) }
    /// ```
    pub async fn call<P: Call>(&self, params: P) -> Result<P::Result> {
        self.call_with(self.context(), params).await
    }

    /// A context with a fresh operation id, and no timeout.
    pub fn context(&self) -> Context {
        self.owner.binding.context()
    }

    /// Calls a method under an operation id and a timeout of your choosing. The same id and params
    /// get a mutation's first answer again. A method that takes no context ignores this one.
    pub async fn call_with<P: Call>(&self, context: Context, params: P) -> Result<P::Result> {
        let mut unfinished = CancelOnDrop::for_method(P::METHOD, &self.owner.binding, &context);
        let context = (P::METHOD.class() != Class::Exempt).then_some(&context);
        let result = self.run(Exchange::typed(self.device(), context, &params)).await;
        unfinished.0 = None;
        decode(&result?.0)
    }

    /// Calls a method by name, with params that are not checked here. A `context` is added to them if
    /// the method needs one and they have none.
    pub async fn call_json(
        &self,
        method: &str,
        mut params: serde_json::Map<String, Value>,
    ) -> Result<Value> {
        let context = match params.remove("context") {
            Some(given) => Some(
                serde_json::from_value(given)
                    .map_err(|cause| Error::Invalid(format!("context: {cause}")))?,
            ),
            None => Method::from_name(method)
                .is_none_or(|method| method.class() != Class::Exempt)
                .then(|| self.context()),
        };
        let exchange = Exchange::untyped(self.device(), method, context.as_ref(), &params);
        decode(&self.run(exchange).await?.0)
    }

    /// Calls a method that opens a transfer, and gives the connection that the transfer belongs to.
    pub(crate) async fn open_transfer<P: Call>(&self, params: P) -> Result<(P::Result, Route)> {
        let is_resumable = self.device().offers(Method::XTransferEnd).await?;
        let context = self.context();
        let (result, link) =
            self.run(Exchange::typed(self.device(), Some(&context), &params)).await?;
        Ok((decode(&result)?, Route { session: self.clone(), link, is_resumable }))
    }

    /// For a transfer that was opened by `link`.
    pub(crate) async fn route(&self, link: Arc<Link>) -> Result<Route> {
        let is_resumable = self.device().offers(Method::XTransferEnd).await?;
        Ok(Route { session: self.clone(), link, is_resumable })
    }

    /// A live connection that has this Session. It makes one attempt to get one, if need be.
    pub(crate) async fn attached_link(&self) -> Result<Arc<Link>, Fault> {
        let link = self.device().link().await?;
        self.owner.binding.attach_to(&link).await.map(|()| link)
    }

    /// Kills the Session's commands, deletes its output, and waits until that is done. Closing a
    /// Session that is gone already succeeds.
    pub async fn close(&self) -> Result<()> {
        tasks::uninterrupted(self.owner.binding.clone().close()).await
    }

    /// Lets the Session outlive this client. It lasts while a command of it runs, and then for as long
    /// as the daemon keeps records; [`Device::parked_sessions`] finds it again. It stays usable here.
    pub async fn park(&self) -> Result<()> {
        self.call(XSessionPark::new()).await?;
        self.detach();
        Ok(())
    }

    /// Stops keeping the Session alive, and leaves it open when dropped. It lasts until its idle
    /// timeout, or for the disconnect grace once its pipe or WebSocket is gone.
    pub fn detach(&self) {
        self.owner.binding.released.cancel();
    }

    /// Whether it has been closed, parked or detached, so that dropping it does nothing.
    pub fn is_detached(&self) -> bool {
        self.owner.binding.released.is_cancelled()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let binding = self.binding.clone();
        let closes = self.closes && !binding.released.is_cancelled();
        binding.released.cancel();
        if closes {
            // Not `close`: a Session that another connection has taken over is no longer ours.
            tasks::in_background(async move { binding.send(None, &SessionClose {}).await });
        }
    }
}

impl Binding {
    fn new(device: Device, id: String, link: Weak<Link>) -> Arc<Self> {
        let nonce = getrandom::u64().expect("the system supplies random bytes");
        Arc::new(Self {
            device,
            id,
            attached_to: link.into(),
            calls: 0.into(),
            nonce,
            released: CancellationToken::new(),
            ends_with_host: AtomicBool::new(false),
        })
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    /// Gives a number that grows with every call.
    pub(crate) fn count_call(&self) -> u64 {
        self.calls.fetch_add(1, Relaxed)
    }

    pub(crate) fn context(&self) -> Context {
        Context::new(format!("{:016x}-{}", self.nonce, self.count_call()))
    }

    async fn send<P: Call>(&self, context: Option<&Context>, params: &P) -> Result<Box<RawValue>> {
        Ok(Exchange::typed(&self.device, context, params).within(self).run().await?.0)
    }

    async fn check_ready(&self) -> Result<()> {
        let result = self.send(Some(&self.context()), &EnvironmentReadiness {}).await?;
        match decode::<EnvironmentReadinessResult>(&result)?.ready {
            true => Ok(()),
            false => Err(Error::Connection("the daemon says that the Session is not ready".into())),
        }
    }

    pub(crate) async fn attach_to(&self, link: &Arc<Link>) -> Result<(), Fault> {
        if self.attached_to.lock().as_ptr() != Arc::as_ptr(link) {
            let params = envelope::params(None, &SessionAttach {});
            link.request(SessionAttach::METHOD.name(), Some(&self.id), &params, u64::MAX).await?;
            *self.attached_to.lock() = Arc::downgrade(link);
        }
        Ok(())
    }

    /// Also reattaches at once when the connection is lost, because the daemon's grace is short.
    async fn keep_alive(&self, interval: Duration) {
        while let Ok(link) = self.device.last_link() {
            // Either is a reason to look again.
            _ = timeout(interval.min(PROBE_INTERVAL), link.lost()).await;
            drop(link);
            match self.send(None, &SessionKeepalive {}).await {
                Ok(_) => {}
                Err(error) if error.is(ErrorType::NotInitialized) => return,
                Err(_) if matches!(self.device.link().await, Err(Fault::Refused(_))) => return,
                Err(_) => sleep(RETRY_INTERVAL.min(interval)).await,
            }
        }
    }

    async fn hold(&self) {
        loop {
            match async { self.device.link().await?.hold(&self.id).await }.await {
                Ok(()) => {}
                Err(Fault::Refused(_)) => return,
                Err(Fault::Unsent(_) | Fault::Unanswered(_)) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    async fn close(self: Arc<Self>) -> Result<()> {
        self.released.cancel();
        // "Not attached here" and "gone" are one error, and only attaching tells them apart.
        for _ in 0..2 {
            match self.send(None, &SessionClose {}).await {
                Err(error) if error.is(ErrorType::NotInitialized) => {
                    *self.attached_to.lock() = Weak::new()
                }
                closed => return closed.map(drop),
            }
        }
        Ok(())
    }
}

/// Cancels a call that may run for long, if its caller leaves.
struct CancelOnDrop(Option<(Arc<Binding>, OperationCancel)>);

impl CancelOnDrop {
    fn for_method(method: Method, binding: &Arc<Binding>, context: &Context) -> Self {
        use Method as M;
        let is_long = matches!(
            method,
            M::ShellExec
                | M::ProcessWait
                | M::XProcessFollow
                | M::OutputRead
                | M::PortWait
                | M::FileFind
                | M::FileSearch
                | M::XFileFind
                | M::XFileSearch
                | M::XFileGrep
                | M::XCheckpointCreate
                | M::XCheckpointDiff
                | M::XCheckpointExport
                | M::XSyncList
                | M::XShellRun
                | M::XWatchRead
        );
        Self(is_long.then(|| (binding.clone(), OperationCancel::new(context.operation_id.clone()))))
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        let Some((binding, cancel)) = self.0.take() else { return };
        tasks::in_background(async move {
            // Over HTTP, the cancel can overtake its target.
            for pause in [100, 1000, 0].map(Duration::from_millis) {
                let result = binding
                    .send(Some(&binding.context()), &cancel)
                    .await
                    .and_then(|result| decode(&result));
                if !matches!(result, Ok(OperationCancelResult { status: CancelStatus::NotFound })) {
                    return;
                }
                sleep(pause).await;
            }
        });
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Session").field("device", self.device()).finish_non_exhaustive()
    }
}

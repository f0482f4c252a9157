//! One start of one daemon, across however many connections.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::types::*;
use eip_spec::{Call, DevicePath, ErrorType, Method, PROTOCOL_VERSION, envelope};
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use crate::carrier::{Fault, Link};
use crate::connection::retry::Exchange;
use crate::endpoint::Redial;
use crate::{Endpoint, Error, Host, Result, Session};

const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a first connection may be cut before its `initialize` is answered.
const FIRST_CUTS: usize = 3;

/// A connection to a daemon. Clones share it, and it closes when the last clone and Session are gone.
///
/// It stands for one start of that daemon. After a restart, connect again.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    descriptor: DeviceDescriptor,
    /// The latest connection, or why there will be no other.
    link: watch::Sender<Result<Arc<Link>>>,
    recovery: Recovery,
    reconnect_timeout: Duration,
    extensions: OnceCell<Option<XDescribeResult>>,
}

/// Where the next connection comes from.
pub(crate) enum Recovery {
    Nowhere,
    /// One caller dials, and the others wait their turn to find it done.
    Redial(tokio::sync::Mutex<Redial>),
    /// The daemon dials the host, which calls [`Device::adopt`].
    DialIn(Host),
}

pub(crate) fn decode<T: DeserializeOwned>(result: &RawValue) -> Result<T> {
    eip_spec::read_tolerantly(result.get()).map_err(Error::protocol)
}

pub(crate) async fn initialize(
    link: &Link,
    expected_device_id: Option<String>,
) -> Result<DeviceDescriptor, Fault> {
    introduce(link, expected_device_id).await.map(|result| result.descriptor)
}

/// Like [`initialize`], and gives the whole answer.
pub(crate) async fn introduce(
    link: &Link,
    expected_device_id: Option<String>,
) -> Result<InitializeResult, Fault> {
    let client = Software::new(env!("CARGO_PKG_NAME").into(), env!("CARGO_PKG_VERSION").into());
    let params = Initialize {
        supported_protocol_versions: vec![PROTOCOL_VERSION.into()],
        client,
        expected_device_id,
    };
    let encoded = envelope::params(None, &params);
    let answer =
        timeout(INITIALIZE_TIMEOUT, link.request("initialize", None, &encoded, u64::MAX)).await;
    let answer = answer.map_err(|_| {
        Fault::Unsent(Error::Connection("the daemon did not answer within 30 seconds".into()))
    })?;
    let result: InitializeResult = decode(&answer?).map_err(Fault::Refused)?;
    if result.protocol_version != PROTOCOL_VERSION
        || params.expected_device_id.is_some_and(|id| id != result.descriptor.device_id)
    {
        let why = "it has another version or id than the one asked for";
        return Err(Fault::Refused(Error::protocol(why)));
    }
    Ok(result)
}

impl Device {
    /// Connects and initializes. It waits for no daemon that is not there, but tries again if the
    /// connection is cut.
    pub async fn connect(endpoint: Endpoint) -> Result<Self> {
        let (device_id, reconnect_timeout) =
            (endpoint.device_id.clone(), endpoint.reconnect_timeout);
        let (mut link, redial) = endpoint.open().await?;
        let mut cuts = 0;
        let descriptor = loop {
            match (initialize(&link, device_id.clone()).await, &redial) {
                (Err(Fault::Unanswered(Error::Connection(_))), Some(redial))
                    if cuts < FIRST_CUTS =>
                {
                    cuts += 1;
                    link = redial().await?;
                }
                (answer, _) => break answer?,
            }
        };
        let recovery = redial.map_or(Recovery::Nowhere, |redial| Recovery::Redial(redial.into()));
        Ok(Self::new(link.into(), descriptor, recovery, reconnect_timeout))
    }

    pub(crate) fn new(
        link: Arc<Link>,
        descriptor: DeviceDescriptor,
        recovery: Recovery,
        reconnect_timeout: Duration,
    ) -> Self {
        let (link, extensions) = (watch::Sender::new(Ok(link)), OnceCell::new());
        Self(Arc::new(Shared { descriptor, link, recovery, reconnect_timeout, extensions }))
    }

    /// The Device's id, which outlasts restarts.
    pub fn id(&self) -> &str {
        &self.0.descriptor.device_id
    }

    /// What the daemon said of itself when it was first reached.
    pub fn descriptor(&self) -> &DeviceDescriptor {
        &self.0.descriptor
    }

    /// Whether there is a connection right now. Over HTTP, which keeps none, it is true until the
    /// daemon has fallen silent.
    pub fn is_connected(&self) -> bool {
        is_live(&self.0.link.borrow())
    }

    /// Opens a Session in the Device's default working directory.
    pub async fn open_session(&self) -> Result<Session> {
        self.open_session_with(|_| {}).await
    }

    /// Opens a Session in `directory`. A relative one starts at the Device's default.
    pub async fn open_session_in(&self, directory: impl AsRef<str>) -> Result<Session> {
        let directory = resolve(&self.descriptor().default_working_directory, directory.as_ref())?;
        self.open_session_with(|open| open.working_directory = Some(directory)).await
    }

    /// Opens a Session, with required methods or an egress policy that `adjust` adds.
    pub async fn open_session_with(
        &self,
        adjust: impl FnOnce(&mut SessionOpen),
    ) -> Result<Session> {
        let mut open = SessionOpen::new(
            self.id().into(),
            self.descriptor().generation,
            PROTOCOL_VERSION.into(),
        );
        adjust(&mut open);
        Session::open(self.clone(), open, None).await
    }

    /// Opens a Session whose commands and file calls run as `user`: a name or a uid, perhaps with `:` and
    /// a group. It needs the extension `x.session.open`, and for another user a daemon that is root.
    pub async fn open_session_as(&self, user: &str) -> Result<Session> {
        self.open_session_as_in(user, self.descriptor().default_working_directory.as_str()).await
    }

    /// Like [`open_session_as`](Self::open_session_as), in `directory`.
    pub(crate) async fn open_session_as_in(
        &self,
        user: &str,
        directory: impl AsRef<str>,
    ) -> Result<Session> {
        let descriptor = self.descriptor();
        let mut open = XSessionOpen::new(user.into());
        open.working_directory =
            Some(resolve(&descriptor.default_working_directory, directory.as_ref())?);
        open.expected_device_id = Some(self.id().into());
        open.expected_generation = Some(descriptor.generation);
        Session::open(self.clone(), open, Some(user.into())).await
    }

    /// The Sessions that were left with [`Session::park`]. Dropping one leaves it parked.
    pub async fn parked_sessions(&self) -> Result<Vec<Session>> {
        if !self.offers(Method::XSessionList).await? {
            return Ok(Vec::new());
        }
        let ids = self.call(XSessionList::new()).await?.session_ids;
        let attach = async |id| match Session::attach(self.clone(), id).await {
            // It has ended since it was listed.
            Err(error) if error.is_session_over() => Ok(None),
            session => session.inspect(Session::detach).map(Some),
        };
        let sessions = futures_util::stream::iter(ids).map(attach).buffered(16);
        sessions.try_filter_map(async |session| Ok(session)).try_collect().await
    }

    /// Whether the daemon answers `method`, be it standard or an extension.
    pub async fn offers(&self, method: Method) -> Result<bool> {
        let offered = match method.is_extension() {
            true => self.extensions().await?.map(|extensions| &extensions.methods),
            false => Some(&self.descriptor().available_methods),
        };
        Ok(offered.into_iter().flatten().any(|name| name == method.name()))
    }

    /// Takes over a Session that is still open, such as one left with [`Session::detach`].
    pub async fn attach_session(&self, id: impl Into<String>) -> Result<Session> {
        Session::attach(self.clone(), id.into()).await
    }

    /// Calls a Device method.
    pub async fn call<P: Call>(&self, params: P) -> Result<P::Result> {
        decode(&Exchange::typed(self, None, &params).run().await?.0)
    }

    /// Calls a Device method by name, with params that are not checked here.
    pub async fn call_json(
        &self,
        method: &str,
        params: serde_json::Map<String, Value>,
    ) -> Result<Value> {
        decode(&Exchange::untyped(self, method, None, &params).run().await?.0)
    }

    /// What the daemon offers beyond EIP 0.3, or `None` if it knows no extensions.
    pub async fn extensions(&self) -> Result<Option<&XDescribeResult>> {
        let ask = async || match Box::pin(self.call(XDescribe::new())).await {
            Err(error) if error.is(ErrorType::MethodNotFound) => Ok(None),
            result => result.map(Some),
        };
        self.0.extensions.get_or_try_init(ask).await.map(Option::as_ref)
    }

    /// Closes the connection for all clones, and waits for a daemon that we started to exit.
    /// Close Sessions first: a daemon that lives on keeps them until they expire.
    pub async fn close(&self) {
        if let Some(link) = self.retire("the connection was closed") {
            link.finished().await;
        }
    }

    pub(crate) fn reconnect_timeout(&self) -> Duration {
        self.0.reconnect_timeout
    }

    /// Whether the daemon dials us, so that there is no other way to it.
    pub(crate) fn dials_in(&self) -> bool {
        matches!(self.0.recovery, Recovery::DialIn(_))
    }

    /// Whatever daemon now has this Device's id, by the same way. It may have restarted.
    pub(crate) async fn connect_anew(&self) -> Result<Self> {
        let gone = |why: &str| Error::Connection(why.into());
        match &self.0.recovery {
            Recovery::Nowhere => {
                let loss = self.last_link().map_or_else(Some, |link| link.loss());
                Err(loss.unwrap_or_else(|| gone("there is no way to connect again")))
            }
            Recovery::Redial(redial) => {
                let endpoint = Endpoint::redialling(redial.lock().await.clone());
                let endpoint = endpoint.reconnect_timeout(self.reconnect_timeout());
                Self::connect(endpoint.expect_device(self.id())).await
            }
            Recovery::DialIn(host) => timeout(self.reconnect_timeout(), host.wait_for(self.id()))
                .await
                .map_err(|_| gone("the daemon has not dialled again")),
        }
    }

    /// Ends the connection for good.
    pub(crate) fn retire(&self, cause: &str) -> Option<Arc<Link>> {
        let last = self.0.link.send_replace(Err(Error::Connection(cause.into()))).ok();
        last.inspect(|link| link.abandon(cause))
    }

    /// Takes a new connection in place of the last. Tells whether the Device is still in use.
    pub(crate) fn adopt(&self, link: &Arc<Link>) -> bool {
        self.0.link.send_if_modified(|current| {
            let Ok(current) = current else { return false };
            std::mem::replace(current, link.clone()).abandon("the daemon has connected again");
            true
        })
    }

    /// Waits until `link` is no longer its latest connection.
    pub(crate) async fn moved_on_from(&self, link: &Arc<Link>) {
        let is_other =
            |last: &Result<Arc<Link>>| !last.as_ref().is_ok_and(|it| Arc::ptr_eq(it, link));
        // The sender is ours, so this cannot fail.
        _ = self.0.link.subscribe().wait_for(is_other).await;
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn last_link(&self) -> Result<Arc<Link>> {
        self.0.link.borrow().clone()
    }

    /// A live connection. It makes one attempt to get one, if need be.
    pub(crate) async fn link(&self) -> Result<Arc<Link>, Fault> {
        let link = self.last_link().map_err(Fault::Refused)?;
        let Some(loss) = link.loss() else { return Ok(link) };
        match &self.0.recovery {
            Recovery::Nowhere => return Err(Fault::Refused(loss)),
            Recovery::Redial(redial) => {
                let dialling = async {
                    let redial = redial.lock().await;
                    if self.last_link().is_ok_and(|last| last.loss().is_some()) {
                        self.resume_on(redial().await?).await?;
                    }
                    Ok(())
                };
                timeout(INITIALIZE_TIMEOUT, dialling).await.unwrap_or(Err(Fault::Unsent(loss)))?;
            }
            Recovery::DialIn(_) => {
                let mut link = self.0.link.subscribe();
                let changed = link.wait_for(|link| link.is_err() || is_live(link));
                timeout(Duration::from_secs(1), changed)
                    .await
                    .map(drop)
                    .map_err(|_| Fault::Unsent(loss))?;
            }
        }
        self.last_link().map_err(Fault::Refused)
    }

    async fn resume_on(&self, link: Link) -> Result<(), Fault> {
        match initialize(&link, Some(self.id().into())).await.map_err(Error::from) {
            Ok(descriptor) if descriptor.generation == self.descriptor().generation => {
                self.adopt(&link.into());
            }
            Ok(_) => _ = self.retire(RESTARTED),
            Err(error) if error.is(ErrorType::ProtocolIncompatible) => {
                self.retire(&format!("another daemon has taken its place: {error}"));
            }
            Err(error @ (Error::Connection(_) | Error::Unauthorized)) => {
                return Err(Fault::Unsent(error));
            }
            Err(error) => return Err(Fault::Refused(error)),
        }
        Ok(())
    }
}

pub(crate) const RESTARTED: &str = "the daemon has restarted, and its Sessions are gone";

fn is_live(link: &Result<Arc<Link>>) -> bool {
    link.as_ref().is_ok_and(|link| link.loss().is_none())
}

pub(crate) fn resolve(base: &DevicePath, path: &str) -> Result<DevicePath> {
    if path.is_empty() {
        return Err(Error::Invalid("a path must not be empty".into()));
    }
    base.join(path).map_err(|cause| Error::Invalid(format!("{path:?}: {cause}")))
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Device").field("id", &self.id()).finish_non_exhaustive()
    }
}

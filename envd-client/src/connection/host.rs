//! The host's side of reverse WebSocket.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{self, WebSocket, WebSocketUpgrade};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use eip_spec::frame::{Frame, Message};
use eip_spec::types::{DeviceDescribe, DeviceDescriptor};
use eip_spec::{Call, Token, envelope};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Sink, SinkExt, Stream, StreamExt};
use tokio::sync::watch;

use crate::carrier::framed::Framed;
use crate::carrier::{Fault, Link, MAX_MESSAGE_BYTES};
use crate::connection::device::{RESTARTED, Recovery, initialize};
use crate::endpoint::DEFAULT_RECONNECT_TIMEOUT;
use crate::{Device, Error, Result};

/// A daemon pings every 20 seconds.
const SILENCE: Duration = Duration::from_secs(65);
/// How long a daemon that has dialled again waits for its own last connection to answer.
const REDIAL_PATIENCE: Duration = Duration::from_secs(3);

/// What `envd` gives as the reason for its last close.
const STOPPED: &str = "the daemon was stopped";

type Authenticate = dyn Fn(HeaderMap) -> BoxFuture<'static, Admit> + Send + Sync;

/// Accepts daemons that dial in, and knows which are connected. It opens no listener: mount
/// [`Host::route`] in a router of your own.
///
/// A daemon that dials again keeps its [`Device`] and its Sessions. One that has restarted is a new
/// `Device` under the same id. No daemon takes the place of one that still answers: it waits until
/// that one has gone, and its disconnect grace is over.
///
/// ```
/// use axum::serve::ListenerExt;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let token: envd_client::Token = "a-long-random-secret".parse()?;
/// let host = envd_client::Host::new(token.clone());
/// let app = axum::Router::new().route("/devices", host.route());
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let url = format!("ws://{}/devices", listener.local_addr()?);
/// // Without this, small messages wait some 40 ms each.
/// let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
/// tokio::spawn(async { axum::serve(listener, app).await });
/// # let engine = eip_envd::Engine::start(eip_envd::Config::default().device_id("build-7"))?;
/// # tokio::spawn(engine.dial(eip_envd::Dial::new(&url, token)?));
///
/// let device = host.wait_for("build-7").await;
/// assert!(device.is_connected());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Host {
    authenticate: Arc<Authenticate>,
    /// By id. A Device stays through its disconnect grace.
    devices: watch::Sender<HashMap<String, Device>>,
}

/// The verdict on a daemon that dials in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Admit {
    /// It may be whichever Device it says, unless that one is connected.
    AnyDevice,
    /// It must be the Device with this id.
    Device(String),
    /// Refused with 401. The daemon gives up, unless it has been admitted before.
    Never,
    /// Refused with 503. The daemon tries again.
    Later,
}

impl Host {
    /// Admits every daemon that has `token`.
    pub fn new(token: Token) -> Self {
        Self::with_authenticator(move |headers| {
            let is_valid = headers
                .get(header::AUTHORIZATION)
                .is_some_and(|value| token.authorizes(value.as_bytes()));
            std::future::ready(if is_valid { Admit::AnyDevice } else { Admit::Never })
        })
    }

    /// Asks `authenticate` about the headers of each daemon that dials in. Use it to rotate tokens,
    /// or to give each Device its own; [`Token::authorizes`] compares one safely.
    pub fn with_authenticator<F>(
        authenticate: impl Fn(HeaderMap) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Admit> + Send + 'static,
    {
        let authenticate = Arc::new(move |headers| authenticate(headers).boxed());
        Self { authenticate, devices: watch::Sender::default() }
    }

    /// The endpoint that daemons dial. Mount it at any path.
    pub fn route<S: Clone + Send + Sync + 'static>(&self) -> MethodRouter<S> {
        let host = self.clone();
        get(move |headers, upgrade| host.clone().admit(headers, upgrade))
    }

    /// The Devices that are connected now.
    pub fn devices(&self) -> Vec<Device> {
        self.devices.borrow().values().filter(|device| device.is_connected()).cloned().collect()
    }

    /// The Device with this id, if it is connected now.
    pub fn device(&self, id: &str) -> Option<Device> {
        self.devices.borrow().get(id).cloned().filter(Device::is_connected)
    }

    /// Waits until the Device with this id is connected.
    pub async fn wait_for(&self, id: &str) -> Device {
        self.wait(|| self.device(id)).await
    }

    /// Waits until any Device is connected.
    pub async fn wait_for_any(&self) -> Device {
        self.wait(|| self.devices().pop()).await
    }

    async fn wait(&self, find: impl Fn() -> Option<Device>) -> Device {
        let mut changes = self.devices.subscribe();
        loop {
            if let Some(device) = find() {
                return device;
            }
            // The sender lives as long as the host does.
            _ = changes.changed().await;
        }
    }

    async fn admit(
        self,
        headers: HeaderMap,
        upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
    ) -> Response {
        let expected_id = match (self.authenticate)(headers).await {
            Admit::AnyDevice => None,
            Admit::Device(id) => Some(id),
            Admit::Never => return StatusCode::UNAUTHORIZED.into_response(),
            Admit::Later => return StatusCode::SERVICE_UNAVAILABLE.into_response(),
        };
        match upgrade.map(|upgrade| upgrade.protocols(["eip.v1"])) {
            Ok(upgrade) if upgrade.selected_protocol().is_some() => upgrade
                .max_message_size(MAX_MESSAGE_BYTES)
                .max_frame_size(MAX_MESSAGE_BYTES)
                .on_upgrade(move |socket| self.serve(socket, expected_id)),
            _ => (StatusCode::BAD_REQUEST, "expected a WebSocket with the subprotocol eip.v1")
                .into_response(),
        }
    }

    async fn serve(self, socket: WebSocket, expected_id: Option<String>) {
        let link = Arc::new(Link::Framed(framed(socket)));
        let descriptor = match initialize(&link, expected_id).await {
            Ok(descriptor) => descriptor,
            Err(fault) => {
                let cause = Error::from(fault);
                return tracing::warn!(%cause, "a daemon dialled in, and could not be initialized");
            }
        };
        let id = &descriptor.device_id;
        let warn = || {
            tracing::warn!(device_id = id, "two daemons have one Device id; the later one waits")
        };
        let device = tokio::select! {
            biased;
            device = self.claim(&link, &descriptor, warn) => device,
            () = link.lost() => return,
        };
        link.lost().await;
        self.outlast(&device, &link).await;
    }

    /// Waits until no other connection that answers has the id, and then takes it. It calls `on_wait` if
    /// there is one.
    pub(crate) async fn claim(
        &self,
        link: &Arc<Link>,
        descriptor: &DeviceDescriptor,
        mut on_wait: impl FnMut(),
    ) -> Device {
        let id = &descriptor.device_id;
        loop {
            if let Some(holder) = self.device(id)
                && still_answers(&holder, descriptor.generation).await
            {
                on_wait();
                let mut devices = self.devices.subscribe();
                // The sender is ours, so this cannot fail.
                _ = devices.wait_for(|devices| !devices.contains_key(id)).await;
            }
            if let Some(device) = self.register(link, descriptor) {
                return device;
            }
        }
    }

    /// Gives nothing if another connection has come first.
    fn register(&self, link: &Arc<Link>, descriptor: &DeviceDescriptor) -> Option<Device> {
        let mut registered = None;
        self.devices.send_if_modified(|devices| {
            match devices.get(&descriptor.device_id) {
                Some(known) if known.is_connected() => return false,
                Some(known)
                    if known.descriptor().generation == descriptor.generation
                        && known.adopt(link) =>
                {
                    registered = Some(known.clone());
                    return true;
                }
                Some(known) => drop(known.retire(RESTARTED)),
                None => {}
            }
            let recovery = Recovery::DialIn(self.clone());
            let device =
                Device::new(link.clone(), descriptor.clone(), recovery, DEFAULT_RECONNECT_TIMEOUT);
            devices.insert(device.id().into(), registered.insert(device).clone());
            true
        });
        registered
    }

    /// Keeps a Device that has lost `link` through its disconnect grace, unless it connects again.
    pub(crate) async fn outlast(&self, device: &Device, link: &Arc<Link>) {
        let waited = tokio::time::timeout(grace(device.descriptor()), device.moved_on_from(link));
        if waited.await.is_err() || device.last_link().is_err() {
            self.forget(
                device,
                link,
                "the daemon did not connect again within its disconnect grace",
            );
        }
    }

    /// Ends a Device, unless it has a later connection than `link`.
    pub(crate) fn forget(&self, device: &Device, link: &Arc<Link>, cause: &str) {
        self.devices.send_if_modified(|devices| {
            match device.last_link() {
                Ok(last) if Arc::ptr_eq(&last, link) => drop(device.retire(cause)),
                Ok(_) => return false,
                Err(_) => {}
            }
            let is_listed = devices.get(device.id()).is_some_and(|listed| listed.is(device));
            is_listed && devices.remove(device.id()).is_some()
        });
    }
}

pub(crate) fn grace(descriptor: &DeviceDescriptor) -> Duration {
    Duration::from_millis(descriptor.lifecycle.disconnect_grace_ms).min(Duration::from_secs(86_400))
}

/// Asking also makes a machine that has restarted reset the connection. If the holder does not answer,
/// its connection is over when this returns.
async fn still_answers(holder: &Device, claimed_generation: u64) -> bool {
    let Ok(link) = holder.last_link() else { return false };
    // Only a claim that knows the holder's random generation is spared the whole wait.
    let is_redial = claimed_generation == holder.descriptor().generation;
    let patience = if is_redial { REDIAL_PATIENCE } else { Duration::MAX };
    let params = envelope::params(None, &DeviceDescribe {});
    let describe = link.request(DeviceDescribe::METHOD.name(), None, &params, u64::MAX);
    let answer = tokio::time::timeout(patience, describe).await;
    let answers = matches!(answer, Ok(Ok(_) | Err(Fault::Refused(_))));
    if !answers {
        link.abandon("the daemon has connected again");
    }
    answers
}

pub(crate) fn framed(socket: WebSocket) -> Framed {
    let (incoming, sink) = messages(socket, "the daemon");
    Framed::over_messages(incoming, sink)
}

/// Both directions of a WebSocket that `peer` has dialled.
pub(crate) fn messages(
    socket: WebSocket,
    peer: &'static str,
) -> (impl Stream<Item = Result<Message>>, impl Sink<Message, Error = axum::Error>) {
    let broken = |cause: axum::Error| Error::Connection(format!("the connection broke: {cause}"));
    let (sink, stream) = socket.split();
    let incoming = futures_util::stream::try_unfold(stream, move |mut stream| async move {
        loop {
            // One read may hold thousands of small messages, and other connections must have their turn.
            tokio::task::consume_budget().await;
            let next = tokio::time::timeout(SILENCE, stream.next()).await;
            let next = next.map_err(|_| Error::Connection(format!("{peer} has fallen silent")))?;
            let message = match next.transpose().map_err(broken)? {
                Some(ws::Message::Text(text)) => Message::Control(text.as_str().into()),
                Some(ws::Message::Binary(bytes)) => {
                    Message::Data(Frame::decode(bytes).map_err(Error::protocol)?)
                }
                Some(ws::Message::Ping(_) | ws::Message::Pong(_)) => continue,
                Some(ws::Message::Close(Some(frame))) if frame.reason == STOPPED => {
                    return Err(Error::Connection(STOPPED.into()));
                }
                Some(ws::Message::Close(_)) | None => return Ok(None),
            };
            return Ok(Some((message, stream)));
        }
    });
    let sink = sink.with(|message| {
        std::future::ready(Ok::<_, axum::Error>(match message {
            Message::Control(text) => ws::Message::Text(text.into()),
            Message::Data(frame) => ws::Message::Binary(frame.encode()),
        }))
    });
    (incoming, sink)
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Host").field("devices", &self.devices()).finish_non_exhaustive()
    }
}

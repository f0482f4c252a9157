//! One Device, offered to other hosts as if it were a daemon of its own.
//!
//! ```text
//! host ─┐
//! host ─┼─ downstream ─▶ Relay ─ upstream ─▶ Device
//! host ─┘
//! ```
//!
//! `downstream` serves one host's connection. It hands each request to `calls` and each data frame to
//! `transfers` or `resumed`, and all answer through the `outbox`. `sessions` knows which connection has which Session.

mod calls;
mod downstream;
mod outbox;
mod resumed;
mod sessions;
mod terms;
mod transfers;

use std::fmt::{self, Display};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::frame::Message;
use futures_util::{Sink, SinkExt, Stream};
use tokio::io::{AsyncRead, AsyncWrite};

use self::calls::Budget;
#[cfg(feature = "hub")]
pub(crate) use self::calls::Conclude;
pub(crate) use self::calls::Witness;
use self::downstream::Downstream;
use self::sessions::Sessions;
use self::terms::Terms;
use crate::carrier::{Link, pipe};
use crate::{Device, Error, Result, Session, size};

/// How long a host that has stopped sending gets to read its last replies.
const FAREWELL: Duration = Duration::from_secs(2);

/// Serves EIP to any number of hosts, from one [`Device`] on any carrier. Clones share it.
///
/// A host does not see the Device's connection break. Its calls are sent again where that is safe, and
/// otherwise fail with `unknown_outcome`; its transfers go on. A Session belongs to the connection that
/// opened or last attached it.
///
/// ```
/// use envd_client::{Device, Endpoint, Relay};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let engine = eip_envd::Engine::start(eip_envd::Config::default())?;
/// # let device = Device::connect(Endpoint::pipe(engine.connect())).await?;
/// let relay = Relay::new(device.clone());
/// let (near, far) = tokio::io::duplex(64 << 10);
/// let (input, output) = tokio::io::split(far);
/// tokio::spawn(async move { relay.serve_pipe(input, output).await });
///
/// assert_eq!(Device::connect(Endpoint::pipe(near)).await?.id(), device.id());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Relay(Arc<Shared>);

struct Shared {
    device: Device,
    terms: Terms,
    sessions: Sessions,
    budget: Budget,
}

/// What becomes of a connection's Sessions when it ends.
#[derive(Clone, Copy, PartialEq)]
enum AtEnd {
    /// Another connection may come for them, within the Device's disconnect grace.
    Wait,
    Close,
}

impl Relay {
    /// Offers the Device as it is.
    pub fn new(device: Device) -> Self {
        Self::with_terms(device, Terms::default())
    }

    /// Offers the Device of `model`. Sessions start in its folder, with its furnished files. Their commands
    /// get its variables and its timeout, unless a host says otherwise. It fails if `model` has secrets,
    /// or a list of destinations.
    pub fn like(model: &Session) -> Result<Self> {
        Ok(Self::with_terms(model.device().clone(), Terms::of(model)?))
    }

    fn with_terms(device: Device, terms: Terms) -> Self {
        let sessions = Sessions::new(device.clone());
        Self(Arc::new(Shared { device, terms, sessions, budget: Budget::new() }))
    }

    /// The Device that it offers.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Serves one connection, until the host ends it or the Device is gone for good. Its Sessions
    /// then wait out the disconnect grace.
    ///
    /// Unless the Device is reached by HTTP, the host may resume its transfers on a later connection, even
    /// to another relay. For that, a cut of the Device's connection under such a transfer ends the host's.
    /// So does an attach while a daemon that dials in is away.
    pub async fn serve(
        &self,
        incoming: impl Stream<Item = Result<Message>>,
        sink: impl Sink<Message, Error: Display>,
    ) -> Result<()> {
        self.serve_witnessed(incoming, sink, None).await
    }

    pub(crate) async fn serve_witnessed(
        &self,
        incoming: impl Stream<Item = Result<Message>>,
        sink: impl Sink<Message, Error: Display>,
        witness: Option<Witness>,
    ) -> Result<()> {
        self.converse(incoming, sink, AtEnd::Wait, witness).await
    }

    /// Like [`Self::serve`] in the stdio framing, for a host that cannot come again. Its Sessions are
    /// closed when this returns.
    pub async fn serve_pipe(&self, input: impl AsyncRead, output: impl AsyncWrite) -> Result<()> {
        let limits = &self.device().descriptor().limits;
        let most = [limits.max_request_bytes, limits.max_transfer_frame_bytes].map(size);
        self.converse(pipe::read_from_host(input, most), pipe::write(output), AtEnd::Close, None)
            .await
    }

    /// Closes every host's Sessions, except those that are parked.
    pub async fn close(&self) {
        self.0.sessions.close(|_| true).await;
    }

    async fn converse(
        &self,
        incoming: impl Stream<Item = Result<Message>>,
        sink: impl Sink<Message, Error: Display>,
        at_end: AtEnd,
        witness: Option<Witness>,
    ) -> Result<()> {
        let (outbox, outgoing) = outbox::outbox();
        let is_framed =
            self.device().last_link().is_ok_and(|link| matches!(*link, Link::Framed(_)));
        let may_resume = at_end == AtEnd::Wait && is_framed;
        let downstream = Downstream::new(self.0.clone(), outbox, may_resume, witness);
        let mut sink = pin!(sink);
        let mut writing = pin!(async {
            let failed = |cause| Error::Connection(format!("cannot write to the host: {cause}"));
            sink.send_all(&mut outgoing.into_stream()).await.map_err(failed)?;
            sink.close().await.map_err(failed)
        });
        let (result, is_heard) = tokio::select! {
            result = downstream.serve(incoming) => (result, true),
            result = &mut writing => (result, false),
        };
        if at_end == AtEnd::Close {
            downstream.close_sessions().await;
        }
        drop(downstream);
        if is_heard {
            // Writing ends by itself once the last call has been answered. The host may have gone.
            _ = tokio::time::timeout(FAREWELL, writing).await;
        }
        result
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Relay").field(self.device()).finish()
    }
}

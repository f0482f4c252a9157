//! One host's connection.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::envelope::{self, Malformed, Request};
use eip_spec::frame::{Frame, Kind, Message, Reset};
use eip_spec::types::{Initialize, InitializeResult, Software};
use eip_spec::{ErrorType, Method, PROTOCOL_VERSION};
use futures_util::future::{OptionFuture, join_all};
use futures_util::{Stream, TryStreamExt};

use super::Shared;
use super::calls::{Calls, Witness, raw};
use super::outbox::Outbox;
use super::resumed::Resumed;
use super::sessions::Holder;
use super::transfers::Transfers;
use crate::carrier::{Fault, Link};
use crate::{Error, Result, tasks};

const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);
const REDIAL_PAUSE: Duration = Duration::from_millis(250);

/// Dropping it ends its transfers, and starts the disconnect grace of its Sessions.
pub(super) struct Downstream {
    relay: Arc<Shared>,
    holder: Holder,
    outbox: Outbox,
    transfers: Arc<Transfers>,
    resumed: Resumed,
    calls: Arc<Calls>,
}

impl Downstream {
    pub(super) fn new(
        relay: Arc<Shared>,
        outbox: Outbox,
        may_resume: bool,
        witness: Option<Witness>,
    ) -> Self {
        let (holder, transfers) = (Holder::new(), Arc::new(Transfers::new(outbox.clone())));
        let calls = Arc::new(Calls {
            relay: relay.clone(),
            holder,
            outbox: outbox.clone(),
            transfers: Arc::downgrade(&transfers),
            may_resume,
            witness,
            running: Default::default(),
        });
        Self { relay, holder, resumed: Resumed::new(outbox.clone()), outbox, transfers, calls }
    }

    pub(super) async fn serve(&self, incoming: impl Stream<Item = Result<Message>>) -> Result<()> {
        tokio::select! {
            ended = self.read(incoming) => ended,
            cause = self.follow_device() => Err(cause),
            () = self.resumed.cut.cancelled() => {
                Err(Error::Connection("the Device's connection broke under a transfer".into()))
            }
        }
    }

    pub(super) async fn close_sessions(&self) {
        self.relay.sessions.close(|holder| holder == self.holder).await;
    }

    async fn read(&self, incoming: impl Stream<Item = Result<Message>>) -> Result<()> {
        let mut incoming = pin!(incoming);
        let first = tokio::time::timeout(INITIALIZE_TIMEOUT, incoming.try_next()).await;
        let late = |_| Error::Connection("the host sent no `initialize` within 30 s".into());
        let Some(first) = first.map_err(late)?? else { return Ok(()) };
        if !self.greet(first).await {
            let why = "the host's first message was not a successful `initialize`";
            return Err(Error::Connection(why.into()));
        }
        while let Some(message) = incoming.try_next().await? {
            match message {
                Message::Control(text) => {
                    if let Some(request) = self.parse(&text).await {
                        self.receive_request(request).await?;
                    }
                }
                Message::Data(frame) => self.receive_frame(frame).await,
            }
            // A host that does not read gets no more of its requests read either.
            self.outbox.has_room().await;
        }
        Ok(())
    }

    /// An attach does not wait for a daemon to dial again. Its host may meanwhile have come back by another
    /// connection, and would lose the Session to this dead one.
    async fn receive_request(&self, request: Request<'_>) -> Result<()> {
        let device = &self.relay.device;
        let is_attach = request.method == Method::SessionAttach.name();
        let may_go_stale = is_attach && self.calls.may_resume && device.dials_in();
        let link = may_go_stale.then(|| device.last_link()).transpose()?;
        tokio::select! {
            biased;
            Some(_) = OptionFuture::from(link.as_deref().map(Link::lost)) => {
                Err(Error::Connection("the Device's connection broke under an attach".into()))
            }
            () = self.calls.receive(request) => Ok(()),
        }
    }

    async fn receive_frame(&self, frame: Frame) {
        let Some(session) = self.relay.sessions.peek(frame.address.session(), self.holder) else {
            let reset = frame.address.frame(0, Kind::Reset(Reset::Protocol));
            return self.outbox.send(Message::Data(reset)).await;
        };
        if frame.kind == Kind::Resume
            && self.calls.may_resume
            && self.transfers.give_up(&frame.address)
        {
            self.resumed.open(&session, &frame.address).await;
        }
        // What follows a RESUME that could not be passed on must not be refused.
        if !self.resumed.cut.is_cancelled()
            && let Some(frame) = self.resumed.pass_up(frame)
        {
            self.transfers.receive(frame).await;
        }
    }

    /// Answers what is no request.
    async fn parse<'a>(&self, text: &'a str) -> Option<Request<'a>> {
        let Malformed { id, error, .. } = match Request::parse(text) {
            Ok(request) => return Some(request),
            Err(malformed) => malformed,
        };
        self.outbox.send(Message::Control(envelope::reply(id.as_ref(), None, Err(&error)))).await;
        None
    }

    /// Tells whether the first message was a successful `initialize`.
    async fn greet(&self, first: Message) -> bool {
        let Message::Control(text) = first else { return false };
        let Some(request) = self.parse(&text).await else { return false };
        let outcome = self.initialize(&request).map(|result| raw(&result));
        let reply =
            envelope::reply(Some(&request.id), request.session.as_deref(), outcome.as_deref());
        self.outbox.send(Message::Control(reply)).await;
        outcome.is_ok()
    }

    fn initialize(&self, request: &Request) -> Result<InitializeResult, eip_spec::Error> {
        let refuse = |kind, why: &str| Err(eip_spec::Error::new(kind, why));
        if request.method != Method::Initialize.name() {
            return refuse(ErrorType::NotInitialized, "the first request must be `initialize`");
        }
        if request.session.is_some() {
            return refuse(ErrorType::InvalidRequest, "`initialize` takes no `eip_session`");
        }
        let incompatible = |field, why| {
            refuse(ErrorType::ProtocolIncompatible, why).map_err(|error| error.with_field(field))
        };
        let other_version = || {
            let why = "this relay speaks only EIP 0.3; for Python, install a13n-envd-client>=0.5";
            incompatible("supported_protocol_versions", why)
        };
        let params = match request.params::<Initialize>() {
            Ok((_, params)) => params,
            Err(_) if request.params.get().contains("\"expected_environment_id\"") => {
                return other_version();
            }
            Err(error) => return Err(error),
        };
        let descriptor = self.relay.terms.describe(self.relay.device.descriptor().clone());
        if !params.supported_protocol_versions.iter().any(|version| version == PROTOCOL_VERSION) {
            return other_version();
        }
        if params.expected_device_id.is_some_and(|id| id != descriptor.device_id) {
            return incompatible("expected_device_id", "this is another Device");
        }
        // The published client accepts no other name.
        let server = Software::new("a13n-envd".into(), env!("CARGO_PKG_VERSION").into());
        Ok(InitializeResult { protocol_version: PROTOCOL_VERSION.into(), server, descriptor })
    }

    /// Takes the Sessions to each new connection at once, because the daemon's grace is short. Returns
    /// when there will be no other.
    async fn follow_device(&self) -> Error {
        let device = &self.relay.device;
        loop {
            match device.link().await {
                Ok(link) => {
                    let sessions = self.relay.sessions.of(self.holder);
                    // The host learns of a Session that has ended at its next call.
                    join_all(sessions.iter().map(|session| session.attached_link())).await;
                    drop(sessions);
                    link.lost().await;
                }
                Err(Fault::Refused(cause)) => return cause,
                Err(Fault::Unsent(_) | Fault::Unanswered(_)) => {
                    tokio::time::sleep(REDIAL_PAUSE).await;
                }
            }
        }
    }
}

impl Drop for Downstream {
    fn drop(&mut self) {
        let (relay, holder) = (self.relay.clone(), self.holder);
        let has_calls = Arc::strong_count(&self.calls) > 1;
        if !has_calls && relay.sessions.of(holder).is_empty() {
            return;
        }
        let grace = Duration::from_millis(relay.device.descriptor().lifecycle.disconnect_grace_ms);
        tasks::in_background(async move {
            tokio::time::sleep(grace).await;
            relay.sessions.close(|it| it == holder).await;
        });
    }
}

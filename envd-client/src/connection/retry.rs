//! One call, seen through lost connections. This is the only place that sends a call twice.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::types::{Context, EnvironmentReadiness, ReceiptGet};
use eip_spec::{Call, ErrorType, Method, Pace, Repeat, envelope};
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

use crate::carrier::pulse::Watch;
use crate::carrier::{Fault, Link};
use crate::connection::session::Binding;
use crate::{Device, Error, Result};

pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(10);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A message that is too large for a slow link would break it every time.
const FRESH_STARTS: u8 = 3;
/// How long a record must be seen to last, before a resend counts on it.
const LEAST_RETENTION: Duration = Duration::from_secs(1);
/// The least time that a daemon gets for what it can answer at once, beyond that for reconnecting.
const SILENCE: Duration = Duration::from_secs(30);

pub(crate) struct Exchange<'a> {
    device: &'a Device,
    session: Option<&'a Binding>,
    method: &'a str,
    operation_id: Option<&'a str>,
    params: Box<RawValue>,
    waits_for_room: bool,
}

impl<'a> Exchange<'a> {
    pub(crate) fn typed<P: Call>(
        device: &'a Device,
        context: Option<&'a Context>,
        params: &P,
    ) -> Self {
        Self::untyped(device, P::METHOD.name(), context, params)
    }

    pub(crate) fn untyped(
        device: &'a Device,
        method: &'a str,
        context: Option<&'a Context>,
        params: &impl Serialize,
    ) -> Self {
        let operation_id = context.map(|context| &*context.operation_id);
        Self::raw(device, method, operation_id, envelope::params(context, params))
    }

    /// `params` have their context already.
    pub(crate) fn raw(
        device: &'a Device,
        method: &'a str,
        operation_id: Option<&'a str>,
        params: Box<RawValue>,
    ) -> Self {
        Self { device, session: None, method, operation_id, params, waits_for_room: false }
    }

    pub(crate) fn within(self, session: &'a Binding) -> Self {
        Self { session: Some(session), ..self }
    }

    /// Asks again, for as long as it takes, while the daemon is too busy to admit the call.
    pub(crate) fn waiting_for_room(self, waits_for_room: bool) -> Self {
        Self { waits_for_room, ..self }
    }

    fn repeat(&self) -> Repeat {
        Method::from_name(self.method).map_or(Repeat::Unsafe, Method::repeat)
    }

    fn pace(&self) -> Pace {
        Method::from_name(self.method).map_or(Pace::Works, Method::pace)
    }

    /// Gives the result, and the connection that it came by.
    ///
    /// Without the box, every call would hold all of this in its own future.
    pub(crate) fn run(self) -> BoxFuture<'a, Result<(Box<RawValue>, Arc<Link>)>> {
        Box::pin(self.run_and_log())
    }

    async fn run_and_log(self) -> Result<(Box<RawValue>, Arc<Link>)> {
        let began = Instant::now();
        let result = match self.pace() {
            Pace::Prompt => self.unless_silent(self.persist()).await,
            Pace::Works | Pace::Waits => self.persist().await,
        };
        // An error's text may quote what was sent.
        tracing::debug!(
            method = self.method,
            ms = began.elapsed().as_micros() as f64 / 1000.0,
            outcome = match result.as_ref().map_err(Error::error_type) {
                Ok(_) => "ok".into(),
                Err(kind) => kind.map_or("unreached".into(), |kind| kind.to_string()),
            },
            "called"
        );
        result
    }

    /// Like [`Self::run`] for a prompt call, with one attempt.
    pub(crate) async fn once(self) -> Result<()> {
        self.unless_silent(async { Ok(self.attempt(None).await?) }).await.map(drop)
    }

    async fn unless_silent<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        const CAUSE: &str = "the daemon has stopped answering";
        let patience = self.device.reconnect_timeout().max(SILENCE).saturating_add(SILENCE);
        let mut watch = self.device.last_link().ok().and_then(|link| link.watch());
        let mut work = pin!(work);
        loop {
            match tokio::time::timeout(patience, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) if watch.as_mut().is_some_and(Watch::is_in_a_queue) => {}
                Err(_) => break,
            }
        }
        // Any other call might be held up alone. This one tells of the whole connection.
        if self.method == Method::SessionKeepalive.name() {
            self.device.last_link().iter().for_each(|link| link.abandon(CAUSE));
        }
        Err(Error::Connection(CAUSE.into()))
    }

    async fn persist(&self) -> Result<(Box<RawValue>, Arc<Link>)> {
        let (repeat, patience) = (self.repeat(), self.device.reconnect_timeout());
        let ordinal = self.session.map_or(0, Binding::count_call);
        // Whether an attempt may have reached the daemon.
        let mut in_doubt = false;
        let (mut outage_began, mut pause, mut fresh_starts) = (None, FIRST_PAUSE, 0);
        let cause = loop {
            let began = Instant::now();
            let needs_ledger = in_doubt && repeat == Repeat::Replayed;
            let cause = match self.attempt(needs_ledger.then_some(ordinal)).await {
                Ok(answer) => return Ok(answer),
                // The first attempt is still running. Ask until it has an answer.
                Err(Fault::Refused(error))
                    if in_doubt && error.is(ErrorType::OperationInProgress) =>
                {
                    outage_began = None;
                    None
                }
                // That is the stored answer to the first attempt, or a fresh one to this.
                Err(Fault::Refused(Error::Remote(error))) if error.data.receipt.is_some() => {
                    return Err(error.into());
                }
                Err(Fault::Refused(error)) if self.waits_for_room && error.is(ErrorType::Busy) => {
                    outage_began = None;
                    None
                }
                Err(Fault::Refused(error)) if in_doubt && error.is(ErrorType::Busy) => Some(error),
                Err(Fault::Refused(error))
                    if error.is(ErrorType::MethodNotFound)
                        && Method::from_name(self.method).is_some_and(Method::is_extension) =>
                {
                    let why =
                        format!("this daemon lacks the extension `{}`; `envd` has it", self.method);
                    return Err(eip_spec::Error::new(ErrorType::MethodNotFound, why).into());
                }
                Err(Fault::Refused(error)) => break error,
                Err(Fault::Unsent(error)) => Some(error),
                Err(Fault::Unanswered(error)) => {
                    in_doubt = true;
                    if repeat == Repeat::Unsafe || matches!(error, Error::Protocol(_)) {
                        break error;
                    }
                    // A connection that held for a good while has ended the outage before it.
                    if began.elapsed() > patience
                        && (self.pace() == Pace::Waits || fresh_starts < FRESH_STARTS)
                    {
                        (outage_began, fresh_starts) = (None, fresh_starts.saturating_add(1));
                    }
                    Some(error)
                }
            };
            if let Some(Error::Connection(cause)) = &cause {
                tracing::debug!(method = self.method, in_doubt, cause, "an attempt has failed");
            }
            if let Some(cause) = cause
                && outage_began.get_or_insert_with(Instant::now).elapsed() >= patience
            {
                break cause;
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        };
        if !in_doubt || matches!(repeat, Repeat::Harmless | Repeat::Opens) {
            return Err(cause);
        }
        let operation_id = self.operation_id.unwrap_or("without an id").into();
        Err(Error::UnknownOutcome { method: self.method.into(), operation_id, cause: cause.into() })
    }

    /// `resent` is the call's ordinal in its Session, if the ledger must vouch for this attempt.
    async fn attempt(&self, resent: Option<u64>) -> Result<(Box<RawValue>, Arc<Link>), Fault> {
        let link = self.device.link().await?;
        if let Some(session) = self.session {
            session.attach_to(&link).await.map_err(as_preparation)?;
            if let Some(ordinal) = resent {
                self.consult_ledger(&link, session, ordinal).await.map_err(as_preparation)?;
            }
        }
        let (session, limit) =
            (self.session.map(Binding::id), self.device.descriptor().limits.max_request_bytes);
        Ok((link.request(self.method, session, &self.params, limit).await?, link))
    }

    /// Succeeds only if the daemon cannot run the operation a second time.
    async fn consult_ledger(
        &self,
        link: &Link,
        session: &Binding,
        ordinal: u64,
    ) -> Result<(), Fault> {
        // A daemon that remembers collected ids refuses them itself. Half of its memory is margin for
        // the calls that were in flight beside this one.
        let extensions = self.device.extensions().await.map_err(Fault::Unsent)?;
        let remembered = extensions.map_or(0, |extensions| extensions.remembered_operation_ids);
        if session.count_call() - ordinal < remembered / 2 {
            return Ok(());
        }
        // Any other daemon states no retention, so measure one that is far longer than a resend takes.
        // Each look is a use of the record, from which its retention counts anew.
        let began = Instant::now();
        self.find_record(link, session).await?;
        tokio::time::sleep(LEAST_RETENTION + began.elapsed() * 10).await;
        self.find_record(link, session).await
    }

    async fn find_record(&self, link: &Link, session: &Binding) -> Result<(), Fault> {
        let id = self.operation_id.unwrap_or_default();
        let ask = async |method: Method, params: Box<RawValue>| {
            link.request(method.name(), Some(session.id()), &params, u64::MAX).await
        };
        let look = envelope::params(Some(&session.context()), &ReceiptGet::new(id.into()));
        match ask(Method::ReceiptGet, look).await {
            Err(Fault::Refused(error)) if error.is(ErrorType::NotFoundOrDenied) => {}
            found => return found.map(drop),
        }
        // A harmless call under the id conflicts if the operation is still running.
        let clash = envelope::params(Some(&Context::new(id.into())), &EnvironmentReadiness {});
        Err(match ask(Method::EnvironmentReadiness, clash).await {
            Err(Fault::Refused(error)) if error.is(ErrorType::Conflict) => {
                let running = eip_spec::Error::new(ErrorType::OperationInProgress, "it still runs");
                Fault::Refused(running.into())
            }
            Err(fault) => fault,
            Ok(_) => {
                let why = "the connection broke, and the daemon has no record: it never arrived, or was collected";
                Fault::Refused(Error::Connection(why.into()))
            }
        })
    }
}

/// Losing a preparatory request puts nothing in doubt.
fn as_preparation(fault: Fault) -> Fault {
    match fault {
        Fault::Unanswered(error) => Fault::Unsent(error),
        fault => fault,
    }
}

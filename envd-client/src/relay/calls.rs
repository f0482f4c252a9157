//! One host's requests, on their way to the daemon and back.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use eip_spec::envelope::{self, Id, Request};
use eip_spec::frame::Message;
use eip_spec::types::*;
use eip_spec::{DispatchStage, ErrorType, Method, Repeat, Scope, WhenFull};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Shared;
use super::outbox::Outbox;
use super::sessions::Holder;
use super::transfers::Transfers;
use crate::carrier::Link;
use crate::connection::device::decode;
use crate::connection::retry::Exchange;
use crate::{Error, Result, Session};

/// The requests that all hosts together may have in flight to one Device.
const BUDGET_BYTES: u32 = 64 << 20;
/// What a small request is charged, so that their number is bounded too.
const LEAST_BYTES: u32 = 16 << 10;
const CANCEL_PAUSE: Duration = Duration::from_millis(20);

/// Bounds what a Device that does not answer can make a relay hold.
pub(super) struct Budget {
    ordinary: Arc<Semaphore>,
    /// For the calls that give capacity back.
    reserve: Arc<Semaphore>,
}

impl Budget {
    pub(super) fn new() -> Self {
        let [ordinary, reserve] =
            [BUDGET_BYTES, BUDGET_BYTES / 8].map(|bytes| Semaphore::new(bytes as usize).into());
        Self { ordinary, reserve }
    }

    fn charge(&self, method: Option<Method>, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX).clamp(LEAST_BYTES, BUDGET_BYTES);
        let take = |from: &Arc<Semaphore>| from.clone().try_acquire_many_owned(bytes).ok();
        let passes = method.is_some_and(|method| method.when_full() == WhenFull::Passes);
        (take(&self.ordinary).or_else(|| passes.then(|| take(&self.reserve))?)).ok_or_else(|| {
            refusal(ErrorType::Busy, "too many calls are on their way to the Device")
        })
    }
}

/// Sees each request before it is sent on, and may refuse it.
pub(crate) type Witness =
    Box<dyn Fn(Method, &Request) -> Result<Option<Conclude>, eip_spec::Error> + Send + Sync>;
/// Sees its answer.
pub(crate) type Conclude = Box<dyn FnOnce(Result<&RawValue, &eip_spec::Error>) + Send>;

pub(super) struct Calls {
    pub(super) relay: Arc<Shared>,
    pub(super) holder: Holder,
    pub(super) outbox: Outbox,
    /// Gone with the connection, which a call may outlive.
    pub(super) transfers: Weak<Transfers>,
    /// Whether the host may resume its transfers. If not, the relay does that for it.
    pub(super) may_resume: bool,
    pub(super) witness: Option<Witness>,
    /// The unanswered operations, by Session and id. A call holds the other end.
    pub(super) running: Mutex<HashMap<(String, String), Weak<()>>>,
}

/// A request that owns its parts.
struct Call {
    name: String,
    method: Option<Method>,
    session: Option<Session>,
    ids: OperationIds,
    params: Box<RawValue>,
}

/// All that a relay reads of a request's params.
#[derive(Default, Deserialize)]
struct OperationIds {
    context: Option<OwnId>,
    target_operation_id: Option<String>,
}

#[derive(Deserialize)]
struct OwnId {
    operation_id: String,
}

/// The transfers that a result names.
#[derive(Deserialize)]
struct Handles {
    reader: Option<String>,
    writer: Option<String>,
    /// The results for an archive and for an accepted connection have them here.
    #[serde(alias = "connection")]
    opened: Option<Box<Handles>>,
}

impl Calls {
    /// Returns once the request is on its way, so that the daemon gets requests in the host's order.
    pub(super) async fn receive(self: &Arc<Self>, request: Request<'_>) {
        let (id, session) = (request.id.clone(), request.session.as_deref().map(String::from));
        let method = Method::from_name(&request.method);
        let admitting = async {
            let charge = self.relay.budget.charge(method, request.params.get().len())?;
            let call = self.admit(method, &request).await?;
            let witnessed = self.witness.as_ref().zip(method).map(|(see, it)| see(it, &request));
            Ok((charge, call, witnessed.transpose()?.flatten()))
        };
        let (charge, call, conclude) = match admitting.await {
            Ok(admitted) => admitted,
            Err(refusal) => return self.answer(&id, session.as_deref(), Err(refusal), None).await,
        };
        let this = self.clone();
        let mut calling: BoxFuture<()> = Box::pin(async move {
            let _charge = charge;
            this.answer(&id, session.as_deref(), this.forward(call).await, conclude).await;
        });
        // A task could start after a later one.
        if (&mut calling).now_or_never().is_none() {
            tokio::spawn(calling);
        }
    }

    async fn admit(&self, method: Option<Method>, request: &Request<'_>) -> Result<Call> {
        let Shared { device, sessions, terms, .. } = &*self.relay;
        let invalid =
            |why| refusal(ErrorType::InvalidRequest, format!("`{}` {why}", request.method));
        let session = match (method, request.session.as_deref()) {
            (Some(method), Some(_)) if method.scope() == Scope::Device => {
                return Err(invalid("takes no `eip_session`"));
            }
            (Some(Method::Initialize), None) => {
                let why = "this connection is initialized already";
                return Err(refusal(ErrorType::AlreadyInitialized, why));
            }
            (Some(Method::SessionAttach), Some(id)) => {
                request.params::<SessionAttach>()?;
                let session = Session::attach_unattended(device.clone(), id.into()).await?;
                sessions.insert(session.clone(), Some(self.holder));
                Some(session)
            }
            (_, Some(id)) => Some(sessions.find(id, self.holder).await?),
            (_, None) => None,
        };
        let ids = serde_json::from_str(request.params.get()).unwrap_or_default();
        let (name, params) = (request.method.clone().into(), terms.params(method, request));
        Ok(Call { name, method, session, ids, params })
    }

    async fn forward(&self, call: Call) -> Result<Box<RawValue>> {
        let Call { name, method, session, ids, params } = call;
        let operation_id = ids.context.as_ref().map(|context| &*context.operation_id);
        let exchange = |params| Exchange::raw(&self.relay.device, &name, operation_id, params);
        let Some(session) = session else {
            let (result, link) = exchange(params).run().await?;
            return self.after_device_call(method, result, &link);
        };
        let key = |operation: &str| (session.id().to_owned(), operation.to_owned());
        if let (Some(Method::OperationCancel), Some(target)) = (method, ids.target_operation_id) {
            let target = self.running.lock().get(&key(&target)).cloned().unwrap_or_default();
            // Over HTTP, or after a cut, the cancel can overtake its target.
            loop {
                let (result, _) = session.run(exchange(params.clone())).await?;
                let OperationCancelResult { status } = decode(&result)?;
                if status != CancelStatus::NotFound || target.strong_count() == 0 {
                    return Ok(result);
                }
                tokio::time::sleep(CANCEL_PAUSE).await;
            }
        }
        let running = operation_id.map(|id| Running::new(self, key(id)));
        let outcome = session.run(exchange(params)).await;
        drop(running);
        let (result, link) = outcome?;
        self.after_session_call(method, session, &result, link).await.map(|()| result)
    }

    fn after_device_call(
        &self,
        method: Option<Method>,
        result: Box<RawValue>,
        link: &Arc<Link>,
    ) -> Result<Box<RawValue>> {
        let Shared { device, sessions, terms, .. } = &*self.relay;
        Ok(match method {
            Some(Method::SessionOpen | Method::XSessionOpen) => {
                let SessionResult { descriptor } = decode(&result)?;
                let session = Session::unattended(device.clone(), descriptor, link);
                sessions.insert(session, Some(self.holder));
                result
            }
            Some(Method::DeviceDescribe) => {
                let DeviceDescribeResult { descriptor } = decode(&result)?;
                raw(&DeviceDescribeResult::new(terms.describe(descriptor)))
            }
            Some(Method::XDescribe) if !self.may_resume => {
                let mut extensions: XDescribeResult = decode(&result)?;
                // It would tell the host to resume its transfers.
                extensions.methods.retain(|name| name != Method::XTransferEnd.name());
                raw(&extensions)
            }
            _ => result,
        })
    }

    async fn after_session_call(
        &self,
        method: Option<Method>,
        session: Session,
        result: &RawValue,
        link: Arc<Link>,
    ) -> Result<()> {
        match method {
            Some(Method::EnvironmentReadiness) => {
                self.relay.terms.furnish(&session).boxed().await?
            }
            Some(Method::SessionClose) => self.relay.sessions.forget(session.id()),
            Some(Method::XSessionPark) => self.relay.sessions.insert(session, None),
            Some(method)
                if method.repeat() == Repeat::Opens
                    || matches!(method, Method::XPortConnect | Method::XPortAccept) =>
            {
                let mut handles: Handles = decode(result)?;
                let Handles { reader, writer, .. } =
                    handles.opened.take().map_or(handles, |it| *it);
                let route = session.route(link).await?;
                let [reader, writer] =
                    [reader, writer].map(|handle| handle.map(|it| route.to(&it)).transpose());
                if let Some(transfers) = self.transfers.upgrade() {
                    transfers.expect(reader?, writer?);
                }
            }
            _ => {}
        }
        Ok(())
    }

    async fn answer(
        &self,
        id: &Id,
        session: Option<&str>,
        outcome: Result<Box<RawValue>>,
        conclude: Option<Conclude>,
    ) {
        let outcome = outcome.map_err(on_the_wire);
        if let Some(conclude) = conclude {
            conclude(outcome.as_deref());
        }
        let reply = envelope::reply(Some(id), session, outcome.as_deref());
        drop(outcome);
        self.outbox.send(Message::Control(reply)).await;
    }
}

/// An operation's entry in [`Calls::running`]. Calls under one id share it.
struct Running<'a> {
    calls: &'a Calls,
    key: (String, String),
    mark: Arc<()>,
}

impl<'a> Running<'a> {
    fn new(calls: &'a Calls, key: (String, String)) -> Self {
        let mut running = calls.running.lock();
        let mark = running.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        running.insert(key.clone(), Arc::downgrade(&mark));
        Self { calls, key, mark }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut running = self.calls.running.lock();
        if Arc::into_inner(std::mem::take(&mut self.mark)).is_some() {
            running.remove(&self.key);
        }
    }
}

/// What the daemon said, or else the protocol's word for why it said nothing.
fn on_the_wire(error: Error) -> eip_spec::Error {
    let said = |kind| eip_spec::Error::new(kind, error.to_string());
    match &error {
        Error::Remote(error) => error.clone(),
        Error::UnknownOutcome { operation_id, .. } => {
            let mut doubt = said(ErrorType::UnknownOutcome);
            doubt.data.operation_id = Some(operation_id.clone());
            doubt
        }
        Error::Connection(_) | Error::Unauthorized => said(ErrorType::ProviderUnavailable),
        Error::Invalid(_) => said(ErrorType::InvalidRequest),
        _ => {
            let mut fault = said(ErrorType::InternalError);
            fault.data.dispatch_stage = DispatchStage::Unknown;
            fault
        }
    }
}

fn refusal(kind: ErrorType, why: impl Into<String>) -> Error {
    eip_spec::Error::new(kind, why).into()
}

pub(super) fn raw(result: &impl Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(result).expect("wire types have string keys")
}

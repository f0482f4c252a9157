//! From the text of a request to the text of its reply.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use eip_spec::envelope::{self, Id, Request};
use eip_spec::types::*;
use eip_spec::{Call, Class, DispatchStage, Error, ErrorType, Method, Scope};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::carrier::Origin;
use crate::device::Device;
use crate::quota::{self, Charge, Resource};
use crate::{Outcome, metrics};

/// A result as JSON, or an error. It is shared between a reply and the ledger.
pub(crate) type Answer = Outcome<Arc<Box<RawValue>>>;

pub(crate) fn answer(result: impl Serialize) -> Answer {
    serde_json::value::to_raw_value(&result)
        .map(Arc::new)
        .map_err(|cause| Error::new(ErrorType::InternalError, cause.to_string()))
}

/// The verdict on a request, reached before the next one is read. So a cancel that is sent right
/// behind its target finds it.
pub(crate) enum Admission {
    Answered(Answer),
    Accepted(Work),
}

/// A call that runs to its end, whatever becomes of the connection that it came by.
pub(crate) struct Work {
    pub(crate) future: BoxFuture<'static, Answer>,
    /// Whoever must wait for the reply before shutting down.
    pub(crate) tracker: tokio_util::task::TaskTracker,
}

impl Admission {
    /// Work that belongs to the Device.
    pub(crate) fn of_device<T: Serialize>(
        device: &Device,
        slot: Option<Charge>,
        work: impl Future<Output = Outcome<T>> + Send + 'static,
    ) -> Self {
        let future = contain(async move {
            let _slot = slot;
            work.await.and_then(answer)
        });
        Self::Accepted(Work { future: future.boxed(), tracker: device.tasks.clone() })
    }
}

/// Keeps a handler's panic to its own request.
pub(crate) async fn contain(work: impl Future<Output = Answer>) -> Answer {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(panicked()))
}

pub(crate) fn panicked() -> Error {
    Error::new(ErrorType::InternalError, "the daemon failed while it handled this request")
}

pub(crate) struct Reply {
    pub(crate) text: String,
    pub(crate) is_overloaded: bool,
}

/// Where a connection stands with `initialize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handshake {
    /// HTTP keeps no state for a connection.
    Optional,
    Awaited,
    Done,
}

/// Calls `respond` exactly once, now or later, with what comes of `admission`.
pub(crate) fn conclude(
    device: &Device,
    request: &Request,
    admission: Outcome<Admission>,
    respond: impl FnOnce(Reply) + Send + 'static,
) {
    let to = Recipient {
        id: request.id.clone(),
        session: request.session.as_deref().map(String::from),
        has_effect: Method::from_name(&request.method)
            .is_some_and(|method| method.class() == Class::Replayed),
        max_bytes: device.settings.limits.max_response_bytes,
    };
    match admission.unwrap_or_else(|refusal| Admission::Answered(Err(refusal))) {
        Admission::Answered(answer) => respond(to.reply(&answer)),
        Admission::Accepted(Work { future, tracker }) => {
            tracker.spawn(async move { respond(to.reply(&future.await)) });
        }
    }
}

pub(crate) fn admit(
    device: &Arc<Device>,
    origin: &Origin,
    handshake: &mut Handshake,
    request: &Request,
) -> Outcome<Admission> {
    let method = Method::from_name(&request.method);
    if *handshake == Handshake::Awaited && method != Some(Method::Initialize) {
        return Err(Error::new(
            ErrorType::NotInitialized,
            "the first request must be `initialize`",
        ));
    }
    let method = method.ok_or_else(|| unknown_method(&request.method))?;
    let invalid = |why| Err(Error::new(ErrorType::InvalidRequest, format!("`{method}` {why}")));
    match (method.scope(), &request.session) {
        (Scope::Device, Some(_)) => invalid("takes no `eip_session`"),
        (Scope::Session, None) => invalid("needs an `eip_session`"),
        (Scope::Device, None) => admit_to_device(device, origin, handshake, method, request),
        (Scope::Session, Some(id)) => match device.session(id) {
            Some(session) => session.admit(origin, method, request),
            None => {
                Err(Error::new(ErrorType::NotInitialized, "no such Session: it may have expired"))
            }
        },
    }
}

fn admit_to_device(
    device: &Arc<Device>,
    origin: &Origin,
    handshake: &mut Handshake,
    method: Method,
    request: &Request,
) -> Outcome<Admission> {
    if !device.offers(method) {
        return Err(unsupported(method));
    }
    let answered = |answer| Ok(Admission::Answered(answer));
    match method {
        Method::Initialize if *handshake == Handshake::Done => {
            Err(Error::new(ErrorType::AlreadyInitialized, "this connection is initialized already"))
        }
        Method::Initialize => {
            let result = device.initialize(&params(request)?)?;
            if *handshake == Handshake::Awaited {
                *handshake = Handshake::Done;
            }
            answered(answer(result))
        }
        Method::DeviceDescribe => {
            let DeviceDescribe {} = params(request)?;
            answered(answer(DeviceDescribeResult::new(device.descriptor())))
        }
        Method::XDescribe => {
            params::<XDescribe>(request)?;
            answered(answer(device.describe_extensions()))
        }
        Method::XSessionList => {
            params::<XSessionList>(request)?;
            answered(answer(device.parked_sessions()))
        }
        Method::SessionOpen => {
            in_slot(device, device.clone().open_session(origin.clone(), params(request)?))
        }
        Method::DirectoryList => in_slot(device, device.clone().list_directories(params(request)?)),
        Method::DeviceMetrics => answered(answer(metrics::latest(device, &params(request)?)?)),
        _ => Err(unsupported(method)),
    }
}

fn in_slot<T: Serialize>(
    device: &Device,
    work: impl Future<Output = Outcome<T>> + Send + 'static,
) -> Outcome<Admission> {
    let slot = match device.assigned {
        // The daemon holds one for this call already.
        Some(_) => None,
        None => Some(device.account.charge(Resource::Operations, 1)?),
    };
    Ok(Admission::of_device(device, slot, work))
}

/// The params of a method that has no `context`.
pub(crate) fn params<P: Call>(request: &Request) -> Outcome<P> {
    request.params().map(|(_, params)| params)
}

pub(crate) fn unsupported(method: Method) -> Error {
    let remedy = if matches!(method, Method::ShellExec | Method::ProcessStart) {
        " (full_control)"
    } else {
        ""
    };
    Error::new(ErrorType::Unsupported, format!("this Device does not offer `{method}`{remedy}"))
}

pub(crate) fn unknown_method(name: &str) -> Error {
    let unknown = crate::config::unknown(name, Method::ALL.iter().map(|method| method.name()));
    Error::new(ErrorType::MethodNotFound, format!("method `{name:.64}` is {unknown}"))
}

struct Recipient {
    id: Id,
    session: Option<String>,
    has_effect: bool,
    max_bytes: u64,
}

impl Recipient {
    fn reply(&self, answer: &Answer) -> Reply {
        let write = |outcome| envelope::reply(Some(&self.id), self.session.as_deref(), outcome);
        let mut text = write(answer.as_ref().map(|result| &***result));
        if text.len() as u64 > self.max_bytes {
            let why =
                format!("the reply is over the limit of {} (max_response_bytes)", self.max_bytes);
            let mut error = Error::new(ErrorType::OutputLimitExceeded, why);
            error.data.dispatch_stage = match answer {
                Err(original) => original.data.dispatch_stage,
                Ok(_) if self.has_effect => DispatchStage::Completed,
                Ok(_) => DispatchStage::PreDispatch,
            };
            text = envelope::reply(Some(&self.id), self.session.as_deref(), Err(&error));
        }
        Reply { text, is_overloaded: answer.as_ref().is_err_and(quota::is_overload) }
    }
}

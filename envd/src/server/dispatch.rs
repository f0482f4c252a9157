//! From the text of a request to the text of its reply.

use std::sync::Arc;

use crate::base::answer::{Admission, Answer, Work, answer, read, unsupported};
use eip_spec::envelope::{self, Id, Request};
use eip_spec::types::*;
use eip_spec::{Cause, Class, DispatchStage, Effect, Error, ErrorType, Method, Scope};
use serde::Serialize;
use tracing::Instrument;

use super::log;
use crate::base::quota::Resource;
use crate::base::threads::blocking;
use crate::base::{Caller, Origin, Outcome, quota};
use crate::server::device::Device;
use crate::server::metrics;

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
    let method = Method::from_name(&request.method);
    let call = log::Call::begin(method, request.session.as_deref());
    let to = Recipient {
        id: request.id.clone(),
        session: request.session.as_deref().map(String::from),
        has_effect: method.is_some_and(|method| method.class() == Class::Replayed),
        max_bytes: device.settings().limits.max_response_bytes,
    };
    match admission {
        Err(refusal) => {
            call.refuse(&refusal);
            respond(to.reply(&Err(refusal)));
        }
        Ok(Admission::Answered(answer)) => {
            call.end(&answer);
            respond(to.reply(&answer));
        }
        Ok(Admission::Accepted(Work { future, tracker })) => {
            tracker.spawn(async move {
                let answer = future.instrument(call.span.clone()).await;
                call.end(&answer);
                respond(to.reply(&answer));
            });
        }
    }
}

pub(crate) fn admit(
    device: &Arc<Device>,
    origin: &Origin,
    caller: &Caller,
    handshake: &mut Handshake,
    request: &Request,
) -> Outcome<Admission> {
    let method = Method::from_name(&request.method);
    let mut route = || route(device, origin, caller, handshake, method, request);
    match device.audit.as_ref().zip(method) {
        Some((audit, method)) => {
            super::audit::witness(audit, &device.sessions, caller, method, request, route)
        }
        None => route(),
    }
}

fn route(
    device: &Arc<Device>,
    origin: &Origin,
    caller: &Caller,
    handshake: &mut Handshake,
    method: Option<Method>,
    request: &Request,
) -> Outcome<Admission> {
    if *handshake == Handshake::Awaited && method != Some(Method::Initialize) {
        return Err(Error::new(
            ErrorType::NotInitialized,
            "the first request must be `initialize`",
        ));
    }
    let method = method.ok_or_else(|| unknown_method(&request.method))?;
    let denied = |why| {
        Err(Error::new(ErrorType::Denied, format!("this token is read-only, {why}"))
            .with_field("token")
            .with_cause(Cause::PermissionDenied))
    };
    if caller.is_read_only && matches!(method.effect(), Effect::Changes | Effect::Starts) {
        return denied(format!("and may not call `{method}`"));
    }
    let invalid = |why| Err(Error::new(ErrorType::InvalidRequest, format!("`{method}` {why}")));
    match (method.scope(), &request.session) {
        (Scope::Device, Some(_)) => invalid("takes no `eip_session`"),
        (Scope::Session, None) => invalid("needs an `eip_session`"),
        (Scope::Device, None) => {
            admit_to_device(device, origin, caller, handshake, method, request)
        }
        (Scope::Session, Some(id)) => match device.sessions.get(id) {
            Some(session) if !session.is_open_to(caller) => {
                denied("and that is another's Session".into())
            }
            Some(session) => {
                session.note_use_by(caller);
                session.admit(origin, method, request.params)
            }
            None => {
                Err(Error::new(ErrorType::NotInitialized, "no such Session: it may have expired"))
            }
        },
    }
}

fn admit_to_device(
    device: &Arc<Device>,
    origin: &Origin,
    caller: &Caller,
    handshake: &mut Handshake,
    method: Method,
    request: &Request,
) -> Outcome<Admission> {
    if !device.common.offers(method) {
        return Err(unsupported(method));
    }
    let answered = |answer| Ok(Admission::Answered(answer));
    match method {
        Method::Initialize if *handshake == Handshake::Done => {
            Err(Error::new(ErrorType::AlreadyInitialized, "this connection is initialized already"))
        }
        Method::Initialize => {
            let result = device.common.initialize(&read(request.params)?)?;
            if *handshake == Handshake::Awaited {
                *handshake = Handshake::Done;
            }
            answered(answer(result))
        }
        Method::DeviceDescribe => {
            let DeviceDescribe {} = read(request.params)?;
            answered(answer(DeviceDescribeResult::new(device.common.descriptor())))
        }
        Method::XDescribe => {
            read::<XDescribe>(request.params)?;
            answered(answer(device.common.describe_extensions()))
        }
        Method::XLogRead => {
            read::<XLogRead>(request.params)?;
            in_slot(device, log::read(device.settings().log_file.clone()))
        }
        Method::XSessionList => {
            read::<XSessionList>(request.params)?;
            answered(answer(device.sessions.parked()))
        }
        Method::XSessionSurvey => {
            read::<XSessionSurvey>(request.params)?;
            Ok(Admission::of(&device.sessions.tasks, device.sessions.clone().survey()))
        }
        Method::XSessionEnd => {
            let ending = device.sessions.clone().end(read(request.params)?);
            Ok(Admission::of(&device.sessions.tasks, ending))
        }
        Method::XDeviceCgroup => {
            read::<XDeviceCgroup>(request.params)?;
            in_slot(device, blocking(|| Ok(crate::sys::own_cgroup::figures())))
        }
        Method::SessionOpen => in_slot(
            device,
            device.clone().open_session(origin.clone(), caller.clone(), read(request.params)?),
        ),
        Method::XSessionOpen => in_slot(
            device,
            device.clone().open_session_as(origin.clone(), caller.clone(), read(request.params)?),
        ),
        Method::DirectoryList => {
            in_slot(device, device.sessions.clone().list_directories(read(request.params)?))
        }
        Method::DeviceMetrics => answered(answer(metrics::latest(device, &read(request.params)?)?)),
        _ => Err(unsupported(method)),
    }
}

fn in_slot<T: Serialize>(
    device: &Device,
    work: impl Future<Output = Outcome<T>> + Send + 'static,
) -> Outcome<Admission> {
    let slot = device.common.account.charge(Resource::Operations, 1)?;
    Ok(Admission::of(&device.sessions.tasks, async move {
        let _slot = slot;
        work.await
    }))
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

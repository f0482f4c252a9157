//! The audit log is written here in the daemon, and not in a worker, where a command could reach it.

use std::sync::Arc;

use eip_serving::audit::{Audit, Call, Entry, REMEMBERED_CALLS};
use eip_spec::Method;
use eip_spec::envelope::Request;
use futures_util::FutureExt;

use crate::base::answer::{Admission, Answer, Work};
use crate::base::{Caller, Outcome};
use crate::methods::{Awaited, REMEMBERED_IDS};
use crate::session::Sessions;

const _: () = assert!(REMEMBERED_CALLS < REMEMBERED_IDS);

/// Calls `admit`, unless the call could not be recorded, and records what comes of it.
pub(super) fn witness(
    audit: &Arc<Audit>,
    sessions: &Arc<Sessions>,
    caller: &Caller,
    method: Method,
    request: &Request,
    admit: impl FnOnce() -> Outcome<Admission>,
) -> Outcome<Admission> {
    let Some(call) = audit.begin(Entry::of(caller), caller.is_read_only, method, request) else {
        return admit();
    };
    let end = (request.session.as_deref().zip(call.starts()))
        .map(|(session, operation)| sessions.common.endings.expect(session, operation));
    let admission = call.permit().and_then(|()| admit());
    match admission {
        Ok(Admission::Accepted(Work { future, tracker })) => {
            let sessions = sessions.clone();
            let future = future.inspect(move |answer| conclude(call, answer, end, &sessions));
            return Ok(Admission::Accepted(Work { future: future.boxed(), tracker }));
        }
        Ok(Admission::Answered(ref answer)) => conclude(call, answer, end, sessions),
        Err(ref refusal) => conclude(call, &Err(refusal.clone()), end, sessions),
    }
    admission
}

/// `end` is that of a command which outlasts the call.
fn conclude(call: Call, answer: &Answer, end: Option<Awaited>, sessions: &Sessions) {
    let started = call.conclude(answer.as_ref().map(|result| &***result));
    if let Some((started, end)) = started.zip(end) {
        sessions.tasks.spawn(async move { started.end(end.await.ok().as_ref()) });
    }
}

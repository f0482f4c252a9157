//! What comes of a request, before it is put in an envelope.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use eip_spec::{Call, Error, ErrorType, Method, Needs, envelope};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::value::RawValue;

use super::Outcome;
use super::tasks::Tasks;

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
    pub(crate) tracker: Tasks,
}

impl Admission {
    /// Work that no Session's ledger knows of.
    pub(crate) fn of<T: Serialize>(
        tracker: &Tasks,
        work: impl Future<Output = Outcome<T>> + Send + 'static,
    ) -> Self {
        let future = contain(Box::pin(async move { work.await.and_then(answer) }));
        Self::Accepted(Work { future: future.boxed(), tracker: tracker.clone() })
    }
}

/// Keeps a handler's panic to its own request.
pub(crate) async fn contain(work: BoxFuture<'_, Answer>) -> Answer {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(panicked()))
}

pub(crate) fn panicked() -> Error {
    Error::new(ErrorType::InternalError, "the daemon failed while it handled this request")
}

/// The params of a method that has no `context`.
pub(crate) fn read<P: Call>(params: &RawValue) -> Outcome<P> {
    envelope::read_params(params).map(|(_, params)| params)
}

pub(crate) fn unsupported(method: Method) -> Error {
    let remedy = match method.needs() {
        Needs::Commands => " (full_control)",
        Needs::Users => "; it needs full_control, and no boundary or fixed user",
        Needs::Desktop => " (computer_use)",
        _ => "",
    };
    Error::new(ErrorType::Unsupported, format!("this Device does not offer `{method}`{remedy}"))
}

//! What the server logs of each request, and `x.log.read`.
//!
//! A message may quote a peer's text, such as a pattern or a value in the wrong place. So only the kind of
//! an error is logged, unless its kind never does that.

use std::path::PathBuf;
use std::time::Instant;

use eip_spec::types::XLogReadResult;
use eip_spec::{Error, ErrorType, Method};
use tracing::{Level, Span};

use crate::base::Outcome;
use crate::base::answer::Answer;
use crate::base::threads::blocking;

/// A call in flight. It costs nothing unless calls are logged.
pub(super) struct Call {
    pub(super) span: Span,
    began: Option<Instant>,
}

impl Call {
    pub(super) fn begin(method: Option<Method>, session: Option<&str>) -> Self {
        let is_routine = method == Some(Method::SessionKeepalive);
        if !tracing::enabled!(Level::DEBUG) || is_routine && !tracing::enabled!(Level::TRACE) {
            return Self { span: Span::none(), began: None };
        }
        let method = method.map_or("unknown", Method::name);
        let span = tracing::debug_span!("call", method, session = session.map(short));
        Self { span, began: Some(Instant::now()) }
    }

    pub(super) fn end(&self, answer: &Answer) {
        let Some(began) = self.began else { return };
        let _entered = self.span.enter();
        let ms = began.elapsed().as_micros() as f64 / 1000.0;
        match answer {
            Ok(_) => tracing::debug!(ms, outcome = "ok", "answered"),
            Err(error) => {
                tracing::debug!(ms, outcome = %error.kind(), reason = reason(error), "failed")
            }
        }
    }

    pub(super) fn refuse(&self, error: &Error) {
        let _entered = self.span.enter();
        tracing::debug!(outcome = %error.kind(), reason = reason(error), "refused");
    }
}

/// Enough of a Session's id to tell it from the others.
fn short(id: &str) -> &str {
    &id[..id.floor_char_boundary(10)]
}

fn reason(error: &Error) -> &str {
    match error.kind() {
        ErrorType::InvalidParams | ErrorType::InvalidRequest | ErrorType::ParseError => {
            "the request is not valid"
        }
        ErrorType::MethodNotFound => "there is no such method",
        ErrorType::AlreadyInitialized
        | ErrorType::Busy
        | ErrorType::Cancelled
        | ErrorType::ExecutionIsolationFailed
        | ErrorType::InternalError
        | ErrorType::NotInitialized
        | ErrorType::ProtocolIncompatible
        | ErrorType::ProviderUnavailable
        | ErrorType::Timeout => &error.message,
        _ => error.data.field.as_deref().unwrap_or("the reply says why"),
    }
}

pub(super) async fn read(file: Option<PathBuf>) -> Outcome<XLogReadResult> {
    blocking(move || {
        let most = 2 * eip_log::BoundedFile::MAX_BYTES;
        let bytes = eip_settings::read_bytes(&file.unwrap_or_default(), most).map_err(|cause| {
            let why = format!("cannot read the log: {}", eip_settings::in_words(cause));
            Error::new(ErrorType::NotFoundOrDenied, why)
        })?;
        Ok(XLogReadResult::new(String::from_utf8_lossy(&bytes).into()))
    })
    .await
}

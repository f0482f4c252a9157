//! What a failed request carries.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize, Serializer};

use crate::Cause;
use crate::types::{ProcessInfo, ProcessOutput, ProcessStatus, Receipt};

words! {
    /// The cause of an [`Error`]. Match on this, not on the message.
    #[non_exhaustive]
    enum ErrorType {
        ParseError, InvalidRequest, MethodNotFound, InvalidParams, InternalError,
        NotInitialized, AlreadyInitialized, ProtocolIncompatible,
        Denied, NotFoundOrDenied, Unsupported, StaleGeneration, InvalidHandle,
        Busy, QuotaExceeded, OutputLimitExceeded,
        Timeout, Cancelled, UnknownOutcome, OperationInProgress,
        ProviderUnavailable, ExecutionIsolationFailed, CleanupFailed, CommandStartFailed,
        Conflict, IntegrityMismatch,
    } + Unrecognized

    /// What must change before another attempt can succeed.
    #[non_exhaustive]
    enum RetryHint { Never, SameRequest, AfterRefresh, AfterCapacity, ReconcileFirst, } else Never

    /// How far a failed request got. Only `pre_dispatch` promises that nothing happened.
    #[non_exhaustive]
    enum DispatchStage { PreDispatch, Dispatching, Dispatched, Completed, Unknown, } else Unknown
}

impl ErrorType {
    /// The JSON-RPC `code` that goes with this type.
    pub fn code(self) -> i32 {
        match self {
            Self::ParseError => -32700,
            Self::InvalidRequest => -32600,
            Self::MethodNotFound => -32601,
            Self::InvalidParams => -32602,
            Self::InternalError | Self::Unrecognized => -32603,
            Self::NotInitialized => -32001,
            Self::AlreadyInitialized => -32002,
            Self::ProtocolIncompatible => -32003,
            Self::Denied => -32010,
            Self::NotFoundOrDenied => -32011,
            Self::Unsupported => -32012,
            Self::StaleGeneration => -32020,
            Self::InvalidHandle => -32021,
            Self::Busy => -32030,
            Self::QuotaExceeded => -32031,
            Self::OutputLimitExceeded => -32032,
            Self::Timeout => -32040,
            Self::Cancelled => -32041,
            Self::UnknownOutcome => -32042,
            Self::OperationInProgress => -32043,
            Self::ProviderUnavailable => -32050,
            Self::ExecutionIsolationFailed => -32051,
            Self::CleanupFailed => -32052,
            Self::CommandStartFailed => -32053,
            Self::Conflict => -32060,
            Self::IntegrityMismatch => -32061,
        }
    }

    fn usual_hint(self) -> RetryHint {
        match self {
            Self::Busy => RetryHint::AfterCapacity,
            Self::ProviderUnavailable => RetryHint::SameRequest,
            Self::UnknownOutcome | Self::OperationInProgress | Self::CleanupFailed => {
                RetryHint::ReconcileFirst
            }
            _ => RetryHint::Never,
        }
    }
}

objects! {
    /// The part of an error that programs read, with whatever evidence the daemon has.
    struct ErrorData {
        error_type: ErrorType,
        retry_hint: RetryHint,
        dispatch_stage: DispatchStage,
    } optional {
        operation_id: Option<String> [1..=128] = None,
        device_id: Option<String> [1..] = None,
        session_id: Option<String> [1..] = None,
        generation: Option<u64> [1..] = None,
        /// The parameter at fault.
        field: Option<String> = None,
        handle_kind: Option<String> = None,
        produced_bytes: Option<u64> = None,
        /// How many items were dealt with before the failure.
        emitted_items: Option<u64> = None,
        dropped_items: Option<u64> = None,
        process_status: Option<ProcessStatus> = None,
        process: Option<ProcessInfo> = None,
        output: Option<ProcessOutput> = None,
        receipt: Option<Receipt> = None,
        /// A detail that is safe to show to a model.
        safe_detail: Option<String> = None,
    }
}

/// The `error` of a reply.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "WireError<String, Box<ErrorData>>")]
pub struct Error {
    /// For people. Its wording may change.
    pub message: String,
    pub data: Box<ErrorData>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(inline, deny_unknown_fields)]
struct WireError<Message, Data> {
    code: i32,
    message: Message,
    data: Data,
    #[serde(flatten, skip_serializing)]
    #[schemars(skip)]
    unknown: BTreeMap<String, IgnoredAny>,
}

impl Error {
    /// An error with the retry hint that is usual for its type.
    pub fn new(kind: ErrorType, message: impl Into<String>) -> Self {
        let stage = match kind {
            ErrorType::UnknownOutcome => DispatchStage::Unknown,
            _ => DispatchStage::PreDispatch,
        };
        let data = Box::new(ErrorData::new(kind, kind.usual_hint(), stage));
        Self { message: message.into(), data }
    }

    pub fn kind(&self) -> ErrorType {
        self.data.error_type
    }

    /// The exact cause, if the daemon has named one.
    pub fn cause(&self) -> Option<Cause> {
        // A standard command method repeats the name of a missing program, which may be any word.
        let is_a_name = self.data.field.as_deref() == Some("executable_spec")
            && self.data.retry_hint == RetryHint::AfterRefresh;
        Cause::from_word(self.data.safe_detail.as_deref().filter(|_| !is_a_name)?)
    }

    /// Makes `cause` the detail, if there is one.
    #[must_use]
    pub fn with_cause(self, cause: impl Into<Option<Cause>>) -> Self {
        match cause.into() {
            Some(cause) => self.with_detail(cause.to_string()),
            None => self,
        }
    }

    #[must_use]
    pub fn with_hint(mut self, hint: RetryHint) -> Self {
        self.data.retry_hint = hint;
        self
    }

    #[must_use]
    pub fn with_field(mut self, field: impl Into<String>) -> Self {
        self.data.field = Some(field.into());
        self
    }

    #[must_use]
    pub fn with_detail(mut self, detail: impl Into<String>) -> Self {
        self.data.safe_detail = Some(detail.into());
        self
    }
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        WireError {
            code: self.kind().code(),
            message: &self.message,
            data: &self.data,
            unknown: BTreeMap::new(),
        }
        .serialize(serializer)
    }
}

impl TryFrom<WireError<String, Box<ErrorData>>> for Error {
    type Error = &'static str;

    fn try_from(wire: WireError<String, Box<ErrorData>>) -> Result<Self, Self::Error> {
        if !wire.unknown.is_empty() && !crate::tolerance::is_tolerant() {
            return Err("an error has only `code`, `message` and `data`");
        }
        let kind = wire.data.error_type;
        if kind != ErrorType::Unrecognized && wire.code != kind.code() {
            return Err("`code` does not match `error_type`");
        }
        Ok(Self { message: wire.message, data: wire.data })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

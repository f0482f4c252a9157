//! Why a step of the lifecycle failed, and what a host can do about it.

use std::fmt::{self, Display};

use envd_client::ErrorType;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const UNTRUSTED: &str = "provider_environment_untrusted";

/// The result of a step of the lifecycle.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of failure it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Category {
    /// A spec, a state or an option is wrong.
    Invalid,
    /// The provider cannot do that.
    Unsupported,
    /// The target, or something that it needs, does not exist.
    Missing,
    /// The backend refused the credential.
    Denied,
    /// The target is not this environment's, or is in the wrong state.
    Conflict,
    /// The backend cannot be used now.
    Unavailable,
    /// The backend took too long.
    Timeout,
    /// The step may or may not have taken effect.
    UnknownOutcome,
    /// Something was left behind.
    Cleanup,
    /// Anything else.
    ProviderFailure,
}

/// What is known of the failed step's effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Certainty {
    /// Nothing that changes the target was sent.
    NotDispatched,
    /// The backend has said what happened.
    Known,
    /// It may have taken effect.
    Unknown,
}

/// What to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Recovery {
    /// There is no general advice.
    None,
    /// Change the spec, the state or the options.
    FixInput,
    /// Check the backend and the way to it.
    RefreshRuntime,
    /// Try again later.
    RetrySameOperation,
    /// Call [`Environment::reconcile`](crate::Environment::reconcile) before anything else.
    Reconcile,
}

/// A failed step of the lifecycle. Its text is for the operator, and may quote the backend; show
/// anyone else [`Error::safe`].
#[derive(Clone, Debug)]
pub struct Error(Box<Inner>);

#[derive(Clone, Debug)]
struct Inner {
    code: &'static str,
    category: Category,
    certainty: Certainty,
    recovery: Recovery,
    detail: String,
    provider_key: Option<String>,
    action: Option<&'static str>,
}

impl Error {
    /// An error with the certainty and recovery that are usual for `category`.
    pub fn new(category: Category, code: &'static str, detail: impl Display) -> Self {
        let (certainty, recovery) = match category {
            Category::Invalid | Category::Unsupported | Category::Denied | Category::Conflict => {
                (Certainty::NotDispatched, Recovery::FixInput)
            }
            Category::Missing => (Certainty::Known, Recovery::FixInput),
            Category::Unavailable | Category::Timeout => {
                (Certainty::NotDispatched, Recovery::RefreshRuntime)
            }
            Category::UnknownOutcome => (Certainty::Unknown, Recovery::Reconcile),
            Category::Cleanup | Category::ProviderFailure => (Certainty::Known, Recovery::None),
        };
        let detail = eip_settings::in_words(detail);
        Self(Box::new(Inner {
            code,
            category,
            certainty,
            recovery,
            detail,
            provider_key: None,
            action: None,
        }))
    }

    /// Sets the certainty.
    #[must_use]
    pub fn with_certainty(mut self, certainty: Certainty) -> Self {
        self.0.certainty = certainty;
        self
    }

    /// Sets the recovery.
    #[must_use]
    pub fn with_recovery(mut self, recovery: Recovery) -> Self {
        self.0.recovery = recovery;
        self
    }

    /// A stable name for the cause, such as `provider_target_conflict`.
    pub fn code(&self) -> &'static str {
        self.0.code
    }

    /// What kind of failure it was.
    pub fn category(&self) -> Category {
        self.0.category
    }

    /// What is known of the step's effect.
    pub fn certainty(&self) -> Certainty {
        self.0.certainty
    }

    /// What to do next.
    pub fn recovery(&self) -> Recovery {
        self.0.recovery
    }

    /// The error as JSON, with no path, address or backend text in it.
    pub fn safe(&self) -> Value {
        let Inner { code, category, certainty, recovery, provider_key, action, .. } = &*self.0;
        let message = match category {
            Category::Invalid => "The environment's settings are not valid.",
            Category::Unsupported => "The provider does not support this.",
            Category::Missing => "The environment, or something that it needs, does not exist.",
            Category::Denied => "Access to the environment was denied.",
            Category::Conflict => {
                "The environment is not the one expected, or is in the wrong state."
            }
            Category::Unavailable => "The environment cannot be reached now.",
            Category::Timeout => "The environment took too long to answer.",
            Category::UnknownOutcome => "It is unknown whether the step took effect.",
            Category::Cleanup => "The environment could not be cleaned up.",
            Category::ProviderFailure => "The provider failed.",
        };
        json!({
            "code": code,
            "category": category,
            "certainty": certainty,
            "message": message,
            "recovery_hint": recovery,
            "context": { "provider_key": provider_key, "action": action },
        })
    }

    pub(crate) fn during(mut self, provider_key: &str, action: &'static str) -> Self {
        (self.0.provider_key, self.0.action) = (Some(provider_key.into()), Some(action));
        self
    }

    /// Says where the fault is.
    pub(crate) fn within(mut self, place: impl Display) -> Self {
        self.0.detail = format!("{place}: {}", self.0.detail);
        self
    }

    /// Says what to do about it.
    pub(crate) fn advising(mut self, step: impl Display) -> Self {
        self.0.detail = format!("{}; {step}", self.0.detail);
        self
    }

    pub(crate) fn spec(detail: impl Display) -> Self {
        Self::new(Category::Invalid, "provider_spec_invalid", detail)
    }

    pub(crate) fn state(detail: impl Display) -> Self {
        Self::new(Category::Invalid, "provider_state_invalid", detail)
    }

    pub(crate) fn unsupported(detail: impl Display) -> Self {
        Self::new(Category::Unsupported, "provider_operation_unsupported", detail)
    }

    pub(crate) fn missing(detail: impl Display) -> Self {
        Self::new(Category::Missing, "provider_target_missing", detail)
    }

    pub(crate) fn lacks(detail: impl Display) -> Self {
        Self::new(Category::Missing, "provider_resource_missing", detail)
    }

    pub(crate) fn denied(detail: impl Display) -> Self {
        Self::new(Category::Denied, "provider_denied", detail)
    }

    pub(crate) fn untrusted(detail: impl Display) -> Self {
        Self::new(Category::Denied, UNTRUSTED, detail)
    }

    /// Whether no later attempt to start a program in the guest can fare better.
    pub(crate) fn ends_reconnecting(&self) -> bool {
        matches!(self.category(), Category::Missing | Category::Conflict)
            || self.code() == UNTRUSTED
    }

    pub(crate) fn conflict(detail: impl Display) -> Self {
        Self::new(Category::Conflict, "provider_target_conflict", detail)
    }

    pub(crate) fn stopped(detail: impl Display) -> Self {
        Self::new(Category::Conflict, "provider_target_stopped", detail)
    }

    /// For a caller who only looks.
    pub(crate) fn not_running(status: &str) -> Self {
        let why = format!("it is {status}, and looking starts nothing");
        Self::new(Category::Conflict, "provider_target_not_running", why)
    }

    pub(crate) fn unavailable(detail: impl Display) -> Self {
        Self::new(Category::Unavailable, "provider_unavailable", detail)
    }

    pub(crate) fn timeout(detail: impl Display) -> Self {
        Self::new(Category::Timeout, "provider_timeout", detail)
    }

    pub(crate) fn unknown(detail: impl Display) -> Self {
        Self::new(Category::UnknownOutcome, "provider_unknown_outcome", detail)
    }

    pub(crate) fn failure(detail: impl Display) -> Self {
        Self::new(Category::ProviderFailure, "provider_failure", detail)
    }

    /// The backend has looked at the request, and said that it is wrong.
    pub(crate) fn refused(detail: impl Display) -> Self {
        Self::spec(detail).with_certainty(Certainty::Known)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.detail)
    }
}

impl std::error::Error for Error {}

impl From<envd_client::Error> for Error {
    fn from(error: envd_client::Error) -> Self {
        use envd_client::Error as Client;
        match (&error, error.error_type()) {
            (Client::Unauthorized, _) | (_, Some(ErrorType::Denied)) => Self::denied(error),
            (Client::Connection(_), _) => {
                Self::new(Category::Unavailable, "provider_connection_failed", error)
            }
            (Client::Invalid(_), _) | (_, Some(ErrorType::InvalidParams)) => Self::spec(error),
            (_, Some(ErrorType::ProtocolIncompatible)) => Self::conflict(error),
            (_, Some(ErrorType::Unsupported)) => {
                Self::new(Category::Unsupported, "provider_methods_unsupported", error)
            }
            (_, Some(ErrorType::NotFoundOrDenied)) => Self::lacks(error),
            (_, Some(ErrorType::Busy)) => {
                Self::unavailable(error).with_recovery(Recovery::RetrySameOperation)
            }
            (_, Some(ErrorType::UnknownOutcome)) => Self::unknown(error),
            (_, Some(ErrorType::CleanupFailed)) => {
                Self::new(Category::Cleanup, "provider_cleanup_failed", error)
            }
            _ => Self::failure(error),
        }
    }
}

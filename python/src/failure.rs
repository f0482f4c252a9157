//! Errors, sorted into the kinds that `eip._errors` has a class for.

use std::fmt::Display;

use eip_providers::Category;
use envd_client::{Cause, Error, ErrorType, Loss};
use pyo3::prelude::*;

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    /// The name of a class, or `OSError`, in which case the code is a [`Cause`].
    class: &'static str,
    code: Option<String>,
    message: String,
    /// The parameter at fault.
    field: Option<String>,
}

impl Failure {
    fn new(class: &'static str, message: impl Display) -> Self {
        Self { class, code: None, message: message.to_string(), field: None }
    }

    pub(crate) fn other(message: impl Display) -> Self {
        Self::new("Error", message)
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new("InvalidInput", message)
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new("Unavailable", message)
    }

    pub(crate) fn lost(loss: &Loss) -> Self {
        Self::new("FilesLost", format_args!("{loss}. This call was not made"))
    }

    fn with_cause(cause: Cause, message: impl Display) -> Self {
        Self { code: Some(cause.to_string()), ..Self::new("OSError", message) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorType as E;

        let field = match &error {
            Error::Remote(remote) => remote.data.field.clone(),
            _ => None,
        };
        let class = match (&error, error.error_type(), error.cause()) {
            (.., Some(Cause::NotFound)) if field.as_deref() == Some("user") => "UnknownUser",
            (.., Some(cause)) => return Self { field, ..Self::with_cause(cause, error) },
            // Another daemon may name no cause.
            (_, Some(E::NotFoundOrDenied), _) => return Self::with_cause(Cause::NotFound, error),
            (_, Some(E::Denied), _) => return Self::with_cause(Cause::PermissionDenied, error),
            (Error::AfterStart { .. }, ..) | (_, Some(E::UnknownOutcome), _) => "UnknownOutcome",
            (Error::Invalid(_), ..) | (_, Some(E::InvalidParams), _) => "InvalidInput",
            (Error::Connection(_), ..) | (_, Some(E::NotInitialized), _) => "Unavailable",
            (_, Some(E::Unsupported | E::MethodNotFound), _) => "Unsupported",
            _ => "Error",
        };
        let code = error.error_type().map(|kind| kind.to_string());
        Self { code, field, ..Self::new(class, error) }
    }
}

impl From<eip_providers::Error> for Failure {
    fn from(error: eip_providers::Error) -> Self {
        let class = match error.category() {
            Category::Invalid => "InvalidInput",
            Category::Unsupported => "Unsupported",
            Category::Missing | Category::Unavailable | Category::Timeout => "Unavailable",
            Category::UnknownOutcome => "UnknownOutcome",
            _ => "Error",
        };
        Self { code: Some(error.code().into()), ..Self::new(class, error) }
    }
}

impl From<Failure> for PyErr {
    fn from(Failure { class, code, message, field }: Failure) -> Self {
        Python::attach(|py| {
            let make =
                || py.import("eip._errors")?.call_method1("make", (class, code, message, field));
            make().map_or_else(|error| error, Self::from_value)
        })
    }
}

//! Why a call failed, in words for a model.

use eip_spec::ErrorType;

use crate::Error;

pub(super) type Answer<T = String> = Result<T, Failure>;

#[derive(Debug, PartialEq)]
pub(super) enum Failure {
    Plain(String),
    /// It may have taken effect, or still be running.
    Doubt(String),
}

impl Failure {
    /// For an error after a command has started.
    pub(super) fn doubt(error: Error) -> Self {
        Self::Doubt(error.to_string())
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        Self::Plain(text)
    }
}

impl From<&str> for Failure {
    fn from(text: &str) -> Self {
        Self::Plain(text.into())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            _ if error.is(ErrorType::UnknownOutcome) => Self::doubt(error),
            Error::Remote(refusal) => Self::Plain(refusal.message),
            Error::Connection(_) => {
                format!("the environment cannot be reached, and nothing was changed: {error}")
                    .into()
            }
            _ => error.to_string().into(),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        crate::files::from_io(error).into()
    }
}

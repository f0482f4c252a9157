//! Why a call failed, in words for a model.

use eip_settings::in_words;
use eip_spec::ErrorType;

use crate::Error;

pub(super) type Answer<T = String> = Result<T, Failure>;

#[derive(Debug, PartialEq)]
pub(super) enum Failure {
    Plain(String),
    /// The Session or the way to it failed, before the call had changed anything.
    Unreached(String),
    /// It may have taken effect, or still be running.
    Doubt(String),
}

impl Failure {
    pub(super) fn into_text(self) -> String {
        let (Self::Plain(text) | Self::Unreached(text) | Self::Doubt(text)) = self;
        text
    }

    /// For an error after a command has started.
    pub(super) fn doubt(error: Error) -> Self {
        Self::Doubt(in_words(error))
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
            _ if error.is_session_over() => Self::Unreached(in_words(error)),
            Error::Connection(_) | Error::Protocol(_) => Self::Unreached(in_words(error)),
            _ => Self::Plain(in_words(error)),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        crate::files::from_io(error).into()
    }
}

//! What can go wrong.

use std::io;

use eip_spec::frame::Reset;
use eip_spec::{Cause, ErrorType};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The daemon answered with an error, which holds whatever evidence it has.
    #[error(transparent)]
    Remote(#[from] eip_spec::Error),
    /// A mutation may or may not have taken effect. Look before trying it again.
    #[error("it is unknown whether `{method}` took effect (operation {operation_id}): {cause}")]
    #[non_exhaustive]
    UnknownOutcome {
        /// The method's name.
        method: String,
        /// For `receipt.get`, if the Session can be reached later.
        operation_id: String,
        /// Why there is no answer.
        cause: Box<Error>,
    },
    /// A command has run, in whole or in part, and its result cannot be had. Do not simply run it again.
    #[error("the command {}: {cause}", match has_ended {
        true => "ran, but its output could not be read",
        false => "started, but it is unknown how far it got",
    })]
    #[non_exhaustive]
    AfterStart {
        /// Whether it is known to have ended.
        has_ended: bool,
        /// Why there is no result.
        cause: Box<Error>,
    },
    /// The daemon could not be reached. No mutation is in doubt.
    #[error("{0}")]
    Connection(String),
    /// The daemon refused the token.
    #[error("the daemon refused the token")]
    Unauthorized,
    /// The daemon ended a file transfer. An upload has changed nothing.
    #[error("the transfer was reset: {0}")]
    Reset(Reset),
    /// The daemon kept only the start of a stream of output. All of that has been delivered.
    #[error(
        "the daemon kept {retained} of {produced} bytes of output (max_output_bytes_per_stream)"
    )]
    #[non_exhaustive]
    OutputTruncated {
        /// How many bytes the daemon kept.
        retained: u64,
        /// How many bytes the command wrote.
        produced: u64,
    },
    /// A file of the host's own could not be read or written.
    #[error("{0}")]
    Local(String, Option<Cause>),
    /// The daemon broke the protocol.
    #[error("the daemon broke the protocol: {0}")]
    Protocol(String),
    /// The call was refused here, before it was sent.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// The protocol's name for the cause, where it has one. Doubt is
    /// [`ErrorType::UnknownOutcome`] whether it is the daemon's or the client's.
    pub fn error_type(&self) -> Option<ErrorType> {
        match self {
            Self::Remote(error) => Some(error.kind()),
            Self::UnknownOutcome { .. } | Self::AfterStart { has_ended: false, .. } => {
                Some(ErrorType::UnknownOutcome)
            }
            _ => None,
        }
    }

    /// What exactly was wrong with a file, a program or a user, where that is known.
    ///
    /// Another daemon may name none, and nor do the standard command methods. An outcome that is in
    /// doubt has none.
    pub fn cause(&self) -> Option<Cause> {
        match self {
            Self::Remote(error) => error.cause(),
            Self::Local(_, cause) => *cause,
            // A file that is too large is refused before it is sent.
            Self::Reset(Reset::Limit) => Some(Cause::NoSpace),
            _ => None,
        }
    }

    /// Whether the daemon says that the Session has expired or been closed, before the call or
    /// during it.
    pub fn is_session_over(&self) -> bool {
        self.is(ErrorType::NotInitialized) || self.is(ErrorType::Cancelled)
    }

    pub(crate) fn is(&self, kind: ErrorType) -> bool {
        self.error_type() == Some(kind)
    }

    pub(crate) fn while_running(self) -> Self {
        Self::AfterStart { has_ended: false, cause: self.into() }
    }

    pub(crate) fn after_running(self) -> Self {
        match self {
            Self::OutputTruncated { .. } => self,
            _ => Self::AfterStart { has_ended: true, cause: self.into() },
        }
    }

    pub(crate) fn protocol(cause: impl ToString) -> Self {
        Self::Protocol(cause.to_string())
    }
}

/// The [`Error`] stays inside, for [`io::Error::downcast`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        if let Some(cause) = error.cause() {
            return Self::new(cause.into(), error);
        }
        let kind = match (&error, error.error_type()) {
            (Error::Connection(_), _) => io::ErrorKind::ConnectionAborted,
            (Error::Protocol(_), _) | (_, Some(ErrorType::IntegrityMismatch)) => {
                io::ErrorKind::InvalidData
            }
            (Error::Invalid(_), _) | (_, Some(ErrorType::InvalidParams)) => {
                io::ErrorKind::InvalidInput
            }
            (Error::Unauthorized, _) | (_, Some(ErrorType::Denied)) => {
                io::ErrorKind::PermissionDenied
            }
            (_, Some(ErrorType::NotFoundOrDenied)) => io::ErrorKind::NotFound,
            (_, Some(ErrorType::Timeout)) => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

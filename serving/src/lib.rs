//! What the daemon and the hub share as servers.
//!
//! [`listener`] accepts connections, with [`ServerTls`] whose files are [`Followed`], and hands requests to a
//! service. [`http`] has the health check, and the parts of other answers. [`audit`] is the audit log, and
//! [`prometheus`] writes metrics.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod audit;
mod caller;
mod followed;
pub mod http;
pub mod listener;
pub mod prometheus;
mod tls;

pub use caller::Caller;
pub use followed::Followed;
pub use tls::ServerTls;

/// Why a server could not start, or a file of it could not be read. The text names the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    /// For `map_err`: puts what was being done before the cause.
    fn during<E: std::fmt::Display>(task: impl std::fmt::Display) -> impl FnOnce(E) -> Self {
        move |cause| Self(format!("{task}: {}", eip_settings::in_words(cause)))
    }
}

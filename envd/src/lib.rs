//! The engine of an EIP daemon. The `envd` program is a thin shell around it.
//!
//! It has seven layers, and each imports only from those below it:
//!
//! | Layer | Holds |
//! |---|---|
//! | `program` | arguments in, an exit code out; also the worker's `main` |
//! | `server` | carriers, dialects, dispatch and the Device; a carrier knows no method |
//! | `session` | how a Session lives and ends, and its backend: this process, or a worker |
//! | `methods` | the handlers, and replay, deadlines and receipts once for all; a handler knows no carrier |
//! | `config` | settings and their checks |
//! | `base` | quotas, pages, the runtime folder and a peer's outbox |
//! | `sys` | every `unsafe` block, and what only Linux has |
//!
//! ```
//! use eip_envd::{Config, Engine};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), eip_envd::Error> {
//! let engine = Engine::start(Config::full_control())?;
//! let pipe = engine.connect(); // for `envd_client::Endpoint::pipe`
//! # drop(pipe);
//! engine.shutdown().await
//! # }
//! ```

mod base;
mod config;
mod methods;
mod program;
mod server;
mod session;
#[allow(unsafe_code)]
mod sys;

pub use config::Config;
pub use eip_serving::ServerTls;
pub use eip_spec::{Token, TokenHash};
pub use program::main;
pub use server::{Dial, Engine, Gate};
pub use sys::confine::MountGuards;
pub use sys::resolve_hosts_without_plugins;

/// Why the engine could not start, or a carrier could not go on. The text names the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<eip_serving::Error> for Error {
    fn from(error: eip_serving::Error) -> Self {
        Self(error.to_string())
    }
}

impl Error {
    /// The key of the setting that is at fault, if one is, and what is wrong with it.
    pub fn setting(&self) -> Option<(&str, &str)> {
        self.0.strip_prefix("setting `")?.split_once("`: ")
    }

    /// For `map_err`: puts what was being done before the cause.
    fn during<E: std::fmt::Display>(task: impl std::fmt::Display) -> impl FnOnce(E) -> Self {
        move |cause| Self(format!("{task}: {}", eip_settings::in_words(cause)))
    }

    fn in_setting(key: impl std::fmt::Display, cause: impl std::fmt::Display) -> Self {
        Self::during(format_args!("setting `{key}`"))(cause)
    }
}

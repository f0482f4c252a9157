//! The engine of an EIP daemon. The `envd` program is a thin shell around it.
//!
//! ```text
//! carrier → dialect → dispatch → session → files · commands · transfers · ports
//! ```
//!
//! - A `carrier` moves messages and frames, and knows no method.
//! - `dialect` translates for older clients, so that nothing after it knows of them.
//! - `dispatch` answers Device methods, and hands the rest to a `session`.
//! - A `session` does admission, replay, deadline, cancellation and receipt, once for all methods.
//! - Behind a boundary, a `worker` process does that for one Session.
//! - A handler is a plain typed function, and knows no carrier.
//! - `sys` holds every `unsafe` block and all that is particular to Linux.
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

mod carrier;
mod command;
mod config;
mod device;
mod dialect;
mod dispatch;
mod engine;
mod files;
mod lru;
mod metrics;
mod page;
mod port;
mod program;
mod quota;
mod runtime_dir;
mod session;
#[allow(unsafe_code)]
mod sys;
mod threads;
mod transfer;
mod worker;

pub use carrier::{Dial, Gate, ServerTls};
pub use config::Config;
pub use eip_spec::{Token, TokenHash};
pub use engine::Engine;
pub use program::main;

/// Why the engine could not start, or a carrier could not go on. The text names the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    /// For `map_err`: puts what was being done before the cause.
    fn during<E: std::fmt::Display>(task: impl std::fmt::Display) -> impl FnOnce(E) -> Self {
        move |cause| Self(format!("{task}: {}", eip_settings::in_words(cause)))
    }
}

/// What a handler returns.
type Outcome<T> = Result<T, eip_spec::Error>;

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel supplies random bytes");
    bytes
}

/// 128 unpredictable bits, in hexadecimal.
fn random_name() -> String {
    format!("{:032x}", u128::from_ne_bytes(random()))
}

fn now() -> eip_spec::Timestamp {
    std::time::SystemTime::now().into()
}

/// A peer's milliseconds, capped so that adding them to a clock cannot overflow.
fn millis(ms: u64) -> std::time::Duration {
    const THIRTY_YEARS: u64 = 30 * 365 * 86_400_000;
    std::time::Duration::from_millis(ms.min(THIRTY_YEARS))
}

/// A peer's or a setting's count, as far as memory could hold it.
fn size(count: u64) -> usize {
    count.try_into().unwrap_or(usize::MAX)
}

//! From a connection to a Session.
//!
//! ```text
//! carrier → dialect → dispatch → the Device, or one of its Sessions
//! ```

mod audit;
pub(crate) mod carrier;
mod device;
mod dialect;
mod dispatch;
mod engine;
mod log;
pub(crate) mod metrics;

pub use self::carrier::{Dial, Gate};
pub use self::engine::Engine;

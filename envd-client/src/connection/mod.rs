//! A daemon and its Sessions, followed through lost connections.
//!
//! These are one mechanism: a call that finds its connection gone has the Device make another, or
//! waits for the host to be dialled, and attaches its Session to that.

pub(crate) mod device;
pub(crate) mod host;
pub(crate) mod line;
pub(crate) mod retry;
pub(crate) mod session;
pub(crate) mod transfer;

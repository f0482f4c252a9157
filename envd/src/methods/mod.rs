//! The methods of a Session.
//!
//! [`admit`] finds a call's handler in `routes`, and `op` does what is the same for all: its slot, replay,
//! deadline, cancellation and receipt. A handler is a plain typed function of an [`Op`] and its params.

#[cfg(feature = "checkpoints")]
mod checkpoints;
mod command;
mod common;
mod control;
mod controlled;
mod describe;
#[cfg(feature = "desktop")]
mod desktop;
mod files;
mod ledger;
mod op;
mod port;
mod resources;
mod routes;
mod transfer;

pub(crate) use self::command::{Awaited, Ended};
pub(crate) use self::common::Common;
pub(crate) use self::controlled::Controlled;
pub(crate) use self::describe::other_version;
pub(crate) use self::files::{list_directories, working_directory};
pub(crate) use self::ledger::REMEMBERED_IDS;
use self::op::Op;
pub(crate) use self::resources::{CLOSE_PATIENCE, Resources};
pub(crate) use self::routes::admit;
pub(crate) use self::transfer::Direction;

/// How long a Session or a transfer waits to be used for the first time. The reply that names it may
/// have been lost, and then nobody will ever close it.
pub(crate) const TAKE_UP_TIME: std::time::Duration = std::time::Duration::from_secs(25);

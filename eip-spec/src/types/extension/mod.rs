//! What goes beyond EIP 0.3. Unlike the standard messages, these may gain fields.

mod archive;
mod command;
mod search;
mod session;
mod tunnel;
mod watch;
mod write;

pub use self::{archive::*, command::*, search::*, session::*, tunnel::*, watch::*, write::*};

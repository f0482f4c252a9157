//! What goes beyond EIP 0.3. Unlike the standard messages, these may gain fields.

mod archive;
mod checkpoint;
mod command;
mod parcel;
mod search;
mod session;
mod tunnel;
mod watch;
mod write;

pub use self::{
    archive::*, checkpoint::*, command::*, parcel::*, search::*, session::*, tunnel::*, watch::*,
    write::*,
};

//! The params and results of every method.
//!
//! A params type has the name of its method and leaves out `context`, which the sender adds. EIP 0.3
//! is closed, so these structs never gain a field: build them with a literal, or with `new` and
//! `..` for the defaults.

mod boundary;
mod computer;
mod device;
mod extension;
mod file;
mod metrics;
mod operation;
mod port;
mod process;
mod transfer;

pub use self::{
    boundary::*, computer::*, device::*, extension::*, file::*, metrics::*, operation::*, port::*,
    process::*, transfer::*,
};

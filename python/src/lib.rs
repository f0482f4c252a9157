//! `eip._native`: the client and the providers, as Python can call them.
//!
//! No method here waits, and no Rust thread ever touches Python. A method gives a [`call::Call`], which
//! runs on one background thread and rings a [`call::Bell`] when it is done. Python waits for that as for
//! any descriptor, so signals, event loops, threads and the interpreter's exit need no more care.

#![forbid(unsafe_code)]

mod call;
mod checkpoints;
mod command;
mod failure;
mod files;
mod openenv;
mod place;
mod request;
mod runtime;
mod tools;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::call::{Bell, Call};
    #[pymodule_export]
    use crate::checkpoints::{Gauge, Syncing};
    #[pymodule_export]
    use crate::command::{Process, Stream};
    #[pymodule_export]
    use crate::openenv::Served;
    #[pymodule_export]
    use crate::place::{Place, Tunnel};
    #[pymodule_export]
    use crate::runtime::{finish, pause, resume, set_up, take_warnings};
    #[pymodule_export]
    use crate::tools::Tools;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

/// Values that have many fields cross as JSON.
fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> failure::Result<T> {
    serde_json::from_str(text).map_err(failure::Failure::invalid)
}

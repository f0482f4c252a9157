//! One lifecycle for the places where EIP runs.
//!
//! A [`Spec`] describes a place. A [`Catalog`] turns it into an [`Environment`], and entering that
//! gives an [`envd_client::Session`], whatever stands behind it.
//!
//! ```
//! use eip_providers::{Catalog, Options, Spec};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let spec = Spec::new("direct-local", serde_json::json!({ "root": { "path": folder.path() } }))?;
//! let entered = Catalog::builtin().environment(&spec, Options::new("notes"))?.enter().await?;
//! entered.session().write("todo.txt", "water the ferns\n").await?;
//! entered.close().await?;
//! # Ok(()) }
//! ```
//!
//! # Map
//! A [`Provider`] checks a spec and makes a [`Place`], which has the lifecycle and no operation.
//! [`guest`] is what the providers of containers and sandboxes share. A [`Store`] has a user's
//! environments by name, and the modules that add providers. A [`Target`] is whatever `eip --on` takes.
//! A [`Batch`] takes a step for many environments, and a [`Site`] finds what was left on a backend.
//! `openenv` runs OpenEnv's environments in any of these places. Like it, each built-in provider has a folder and a cargo feature.

#![forbid(unsafe_code)]
#![warn(missing_docs)]
// Each shared helper serves some of the providers.
#![cfg_attr(
    not(all(
        feature = "command",
        feature = "modules",
        feature = "docker",
        feature = "e2b",
        feature = "direct-local",
        feature = "http-envd"
    )),
    allow(unused)
)]

mod backoff;
mod batch;
mod builtin;
mod catalog;
mod checkout;
mod claim;
mod document;
mod egress;
#[cfg(feature = "direct-local")]
mod engine;
mod envelope;
mod environment;
mod error;
pub mod guest;
mod listener;
#[cfg(feature = "modules")]
mod module;
#[cfg(feature = "openenv")]
pub mod openenv;
mod options;
mod piped;
mod provider;
mod remote;
mod settings;
mod site;
mod sockets;
mod ssh;
mod status;
mod store;
mod target;
#[cfg(any(feature = "e2b", feature = "space"))]
mod web;

pub use async_trait::async_trait;
pub use batch::Batch;
#[cfg(feature = "docker")]
pub use builtin::stand_by;
pub use catalog::Catalog;
pub use egress::Egress;
pub use envd_client as client;
pub use envelope::{Spec, State};
pub use environment::{Entered, Environment};
pub use error::{Category, Certainty, Error, Recovery, Result};
#[cfg(feature = "modules")]
pub use module::Module;
pub use options::{Options, Progress, StateCell};
pub use provider::{Arrival, Connection, Place, Provider, Role};
pub use site::{Found, Selection, Site};
pub use status::Status;
pub use store::{
    Access, Definition, Download, Inventory, Named, Operator, Overrides, Recipe, Store,
};
pub use target::{Detached, Image, Local, Setup, Target};

fn random_name() -> String {
    format!("{:016x}", getrandom::u64().expect("the system supplies random bytes"))
}

fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", <sha2::Sha256 as sha2::Digest>::digest(bytes))
}

/// Runs work that waits on the filesystem.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|cause| Err(Error::failure(cause)))
}

//! A typed, async client for EIP daemons.
//!
//! Connect to a [`Device`] through an [`Endpoint`], or let Devices dial your [`Host`]. Then open a
//! [`Session`], which runs [commands](Command) and reads and writes files.
//!
//! ```
//! use envd_client::{Device, Endpoint};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let config = eip_envd::Config::full_control().working_directory(folder.path());
//! let engine = eip_envd::Engine::start(config)?;
//! let device = Device::connect(Endpoint::pipe(engine.connect())).await?;
//! let session = device.open_session().await?;
//!
//! session.write("names.txt", "noor\nada\n").await?;
//! let sorted = session.command("sort").arg("names.txt").output().await?;
//! assert_eq!(sorted.stdout, b"ada\nnoor\n");
//! session.close().await?;
//! # Ok(()) }
//! ```
//!
//! # When a connection breaks
//! The client reconnects, reattaches the Session, and sends a call again under the same operation id
//! where the daemon's ledger makes that safe. Where it does not, the call fails with
//! [`Error::UnknownOutcome`]. A mutation is never sent under a second id.
//!
//! A [`MendingSession`] goes on from there: it opens another Session when one has been lost.
//!
//! # Cancellation
//! Any future here may be dropped, and the connection and the Session stay usable. A dropped wait or
//! search is cancelled, a dropped [`Command::output`] kills its command, and a dropped transfer is
//! aborted. Any other mutation that has been sent runs to its end.
//!
//! # Map
//! `carrier` moves messages and knows no method. `connection` has the Device and its Sessions, and decides
//! what may be sent again. `files` and `command` are conveniences over [`Session::call`]. `relay` offers a
//! Device to other hosts, and `hub` does that for a fleet. Nothing here knows how a Device came to exist.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod carrier;
mod chunk_reader;
mod command;
mod connection;
mod credential;
mod endpoint;
mod error;
mod files;
mod forward;
#[cfg(feature = "hub")]
pub mod hub;
mod listener;
mod mending;
mod relay;
mod tasks;
#[cfg(feature = "tools")]
pub mod tools;
mod tunnel;

pub use command::{
    Child, ChildStdin, Command, ExitStatus, Output, OutputStream, Shell, ShellOutput,
};
pub use connection::device::Device;
pub use connection::host::{Admit, Host};
pub use connection::session::Session;
pub use credential::Credential;
pub use eip_spec as spec;
pub use eip_spec::{Cause, ErrorType, Token};
pub use endpoint::Endpoint;
pub use error::{Error, Result};
#[cfg(feature = "folders")]
pub use files::FolderCopy;
#[cfg(feature = "checkpoints")]
pub use files::{Checkpoints, Diff, FolderSync, SyncWatch};
pub use files::{FileReader, FileWriter, Pages, Screenshot, Skips, Watch};
pub use forward::Forward;
pub use listener::{Incoming, Listener};
pub use mending::{Entry, Loss, MendingSession};
pub use relay::Relay;
pub use tunnel::Tunnel;

/// Rounds up, so that a short time does not become none.
fn millis(duration: std::time::Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX).max(1)
}

fn size(count: u64) -> usize {
    count.try_into().unwrap_or(usize::MAX)
}

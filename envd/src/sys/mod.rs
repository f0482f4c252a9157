//! Linux, and every `unsafe` block of the daemon.

#[cfg(not(target_os = "linux"))]
compile_error!("the engine runs on Linux only");

mod cached;
pub(crate) mod cgroup;
pub(crate) mod confine;
#[cfg(feature = "egress")]
mod failures;
mod fs;
mod host;
pub(crate) mod inotify;
pub(crate) mod keeper;
pub(crate) mod load;
pub(crate) mod own_cgroup;
mod pipe;
mod program;
mod pty;
mod random;
mod reexec;
mod remove;
mod secret;
mod shared;

pub(crate) use self::cached::cached_metadata;
#[cfg(feature = "egress")]
pub(crate) use self::failures::Failures;
pub(crate) use self::fs::*;
pub(crate) use self::host::*;
pub(crate) use self::pipe::*;
pub use self::program::resolve_hosts_without_plugins;
pub(crate) use self::program::*;
pub(crate) use self::pty::Pty;
pub(crate) use self::random::{hidden_name_in, random, random_name};
pub(crate) use self::reexec::{WORKER, before_main, own_program, take_over_if_marked};
pub(crate) use self::remove::remove_tree;
pub(crate) use self::secret::take_secret_variable;
pub(crate) use self::shared::Shared;

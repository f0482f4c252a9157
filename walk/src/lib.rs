//! Walks a tree in the byte order of whole relative paths, and leaves out what Git would.
//!
//! The daemon and the client both use it, so the two sides of a connection agree on what a folder
//! holds. It follows no link and runs no `git` program.
//!
//! ```
//! use eip_walk::{Ignore, Local, Options, Walk};
//!
//! let options = Options { ignore: Ignore::Git, ..Options::default() };
//! let first = Walk::new("src".as_ref(), options, Local)?.next().unwrap().unwrap();
//! assert_eq!(first.relative.to_str(), Some("git"));
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! # Map
//! `walk` descends, `listing` sorts one folder, and `git` decides what is left out. All three reach
//! the machine through a [`Place`].

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod git;
mod globs;
mod listing;
mod place;
mod walk;

pub use self::git::{Ignore, config as git_config};
pub use self::globs::globs;
pub use self::listing::Kind;
pub use self::place::{Local, Place, Reached};
pub use self::walk::{Entry, Options, Unreadable, Walk};

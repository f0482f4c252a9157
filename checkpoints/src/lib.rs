//! Checkpoints of a folder: saving, comparing, restoring and syncing. All of it blocks.
//!
//! A daemon and its client both use it, each through a [`Workspace`]. What differs between the two is an
//! [`Overseer`].
//!
//! Three rules hold throughout. No link is followed below the folder. No file is replaced or removed until
//! its bytes are safe in the store. No stored or received byte is believed until its hash is checked.
//!
//! # Map
//! A `listing` is a folder at one time, as a sorted list. The `store` keeps listings and contents, by hash.
//! `scan` makes a listing, `compare` finds the changes between two, `patch` spells those out, and `apply`
//! makes them. `history`, `bundle` and `sync` put these together.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod apply;
mod bundle;
mod compare;
mod cursor;
mod history;
mod listing;
mod overseer;
mod parallel;
mod patch;
mod scan;
mod store;
mod sync;
mod workspace;

use std::fmt::Display;
use std::io::{Error, ErrorKind};

pub use self::overseer::Overseer;
pub use self::sync::{Direction, Plan, Survey, SyncRules};
pub use self::workspace::{Workspace, usual_stores};

/// For what was asked in the wrong way.
fn invalid(why: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, why.to_string())
}

/// For what is not as it was written.
fn damaged(why: impl Display) -> Error {
    Error::new(ErrorKind::InvalidData, why.to_string())
}

fn is_damage(error: &Error) -> bool {
    error.kind() == ErrorKind::InvalidData
}

/// For people, as in `1.5 GiB`.
fn size_in_words(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0).min(4) {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / 1024_u64.pow(power) as f64)
        }
    }
}

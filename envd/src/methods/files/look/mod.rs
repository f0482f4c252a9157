//! Listing, finding and searching.
//!
//! ```text
//! find ──────────────────────────┐
//! search, grep ── candidates ────┴── walk
//!       └─────────────┴── scanner ── content, query
//! ```
//!
//! `find`, `search` and `grep` are each a [`pages::Source`] of results in order. `pages` cuts a source
//! into replies, and `cursors` keeps it from one reply to the next.

mod candidates;
mod content;
mod cursors;
mod directories;
mod find;
mod grep;
mod pages;
mod query;
mod scanner;
mod search;

pub(crate) use self::cursors::Cursors;
pub(crate) use self::directories::list_directories;
pub(crate) use self::find::{find, find_from_cursor, list};
pub(crate) use self::grep::grep;
pub(crate) use self::search::{search, search_from_cursor};

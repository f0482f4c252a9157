//! Reads the files and settings that people write, and says what is wrong in their words.
//!
//! The daemon's config files, and the specs, manifests and token files of providers, all come this way:
//!
//! ```text
//! file ── read_text ──▶ text ── parse_json ──▶ value ── from_value ──▶ a type
//! ```
//!
//! No error quotes a value, because that may be a secret in the wrong place.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod file;
mod json;
mod paths;
mod typed;

pub use file::{decode, parse_headers, read_bytes, read_text, read_token};
pub use json::{NotJson, parse_json, pasted_into};
pub use paths::{expand_home, visit};
pub use typed::{Refusal, from_value, unknown};

/// What `cause` says, without the numbers that Rust adds to the system's errors.
///
/// ```
/// let cause = std::io::Error::from_raw_os_error(2);
/// assert_eq!(eip_settings::in_words(cause), "No such file or directory");
/// ```
pub fn in_words(cause: impl std::fmt::Display) -> String {
    let text = cause.to_string();
    let mut pieces = text.split(" (os error ");
    let first = pieces.next().unwrap_or_default();
    let rest = pieces.map(|piece| piece.split_once(')').map_or(piece, |(_, after)| after));
    std::iter::once(first).chain(rest).collect()
}

//! The Environment Interaction Protocol (EIP) 0.3 as Rust types.
//!
//! Both ends of a connection share this crate. It does no I/O and reads no clock. The rules that
//! types cannot state are in the crate's `spec/` folder.
//!
//! - [`Method`] is the one table of methods; [`types`] holds their params and results.
//! - [`envelope`] reads and writes requests and replies; [`Error`] is what a failed one carries,
//!   and [`Cause`] its exact cause.
//! - [`frame`], [`credit`] and [`allowance`] move file content; [`stdio`] delimits messages on a byte stream.
//! - [`request_digest`] tells a repeated request from a different one.
//!
//! ```
//! use eip_spec::{Call, types::FileList};
//!
//! let list = FileList { include_hidden: true, ..FileList::new("/etc".parse()?) };
//! assert_eq!(FileList::METHOD.name(), "file.list");
//! assert_eq!(serde_json::to_string(&list)?, r#"{"path":{"path":"/etc"},"include_hidden":true}"#);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

#[macro_use]
mod object;

pub mod allowance;
mod cause;
pub mod credit;
mod digest;
pub mod envelope;
mod error;
pub mod frame;
mod method;
mod params;
pub mod rules;
mod scalar;
mod scan;
#[cfg(test)]
mod schema;
pub mod stdio;
mod token;
mod tolerance;
pub mod types;

pub use cause::Cause;
pub use digest::request_digest;
pub use error::{DispatchStage, Error, ErrorData, ErrorType, RetryHint};
pub use method::{Call, Class, Effect, Method, Needs, Pace, Repeat, Scope, WhenFull};
pub use scalar::{Data, DevicePath, InvalidPath, Sha256Digest, Timestamp};
pub use token::{InvalidToken, InvalidTokenHash, Token, TokenHash};
pub use tolerance::read_tolerantly;

/// The version of the protocol that these types describe.
pub const PROTOCOL_VERSION: &str = "0.3";

/// The candidate that `mistyped` most likely meant, if any is close.
pub fn nearest<'a>(
    mistyped: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    if mistyped.len() > 128 {
        return None;
    }
    let tolerated = (mistyped.len() / 3).clamp(1, 4);
    candidates
        .into_iter()
        .map(|candidate| (strsim::osa_distance(mistyped, candidate), candidate))
        .filter(|&(distance, _)| distance <= tolerated)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

/// One word, as a person would type it to a POSIX shell.
pub fn shell_quoted(word: &str) -> String {
    let is_plain = |next: char| next.is_alphanumeric() || "/:._-=,+@".contains(next);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

//! Why a case did not pass.

use std::fmt::Display;

use serde_json::Value;

pub(crate) type Check<T = ()> = Result<T, Stop>;

#[derive(Debug)]
pub(crate) enum Stop {
    Skip(String),
    Fail { sent: String, expected: String, came: String },
}

impl Stop {
    pub(crate) fn fail(sent: impl Display, expected: impl Display, came: impl Display) -> Self {
        Self::Fail { sent: shortened(sent), expected: shortened(expected), came: shortened(came) }
    }
}

/// A fault of this machine's, such as a full disk, must not pass for success.
impl From<std::io::Error> for Stop {
    fn from(cause: std::io::Error) -> Self {
        Self::fail("nothing", "that the case can be set up", cause)
    }
}

pub(crate) fn skip_unless(holds: bool, why: &str) -> Check {
    if holds { Ok(()) } else { Err(Stop::Skip(why.into())) }
}

pub(crate) fn shortened(text: impl Display) -> String {
    let mut text = text.to_string();
    if text.len() > 1500 {
        text.truncate(text.floor_char_boundary(1500));
        text.push('…');
    }
    text
}

/// Whether `value` has all that `pattern` has. A null in the pattern asks for absence.
pub(crate) fn fits(value: &Value, pattern: &Value) -> bool {
    match (value, pattern) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(key, pattern)| fits(&value[key], pattern))
        }
        (Value::Array(items), Value::Array(patterns)) => {
            items.len() == patterns.len()
                && items.iter().zip(patterns).all(|(item, pattern)| fits(item, pattern))
        }
        _ => value == pattern,
    }
}

//! Why a case did not pass.

use std::fmt::Display;

use serde_json::Value;

use crate::profile::Profile;

pub(crate) type Check<T = ()> = Result<T, Stop>;

#[derive(Debug)]
pub(crate) enum Stop {
    /// The case does not apply to this run.
    Skip(String),
    /// The daemon does not advertise this method.
    Lacks(String),
    /// The case applies, and the daemon or its guest does not let it be set up.
    Unable(String),
    Fail {
        sent: String,
        expected: String,
        came: String,
    },
}

impl Stop {
    pub(crate) fn fail(sent: impl Display, expected: impl Display, came: impl Display) -> Self {
        Self::Fail { sent: shortened(sent), expected: shortened(expected), came: shortened(came) }
    }

    /// Whether it is a skip that leaves `profile` unchecked. The lack of another's method does not.
    pub(crate) fn is_a_gap_in(&self, profile: Profile) -> bool {
        match self {
            Self::Lacks(method) => Profile::of_method(method) == Some(profile),
            stop => matches!(stop, Self::Unable(_)),
        }
    }

    pub(crate) fn edited(self, edit: impl Fn(&str) -> String) -> Self {
        match self {
            Self::Unable(why) => Self::Unable(edit(&why)),
            Self::Fail { sent, expected, came } => {
                Self::Fail { sent: edit(&sent), expected: edit(&expected), came: edit(&came) }
            }
            own_words => own_words,
        }
    }
}

impl Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Skip(why) | Self::Unable(why) => f.write_str(why),
            Self::Lacks(method) => write!(f, "`{method}` is not advertised"),
            Self::Fail { expected, came, .. } => write!(f, "expected {expected}; came: {came}"),
        }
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

/// Whether `value` has all that `pattern` has. A null in the pattern asks for absence, and an empty list may be absent.
pub(crate) fn fits(value: &Value, pattern: &Value) -> bool {
    match (value, pattern) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(key, pattern)| fits(&value[key], pattern))
        }
        (Value::Array(items), Value::Array(patterns)) => {
            items.len() == patterns.len()
                && items.iter().zip(patterns).all(|(item, pattern)| fits(item, pattern))
        }
        (Value::Null, Value::Array(patterns)) => patterns.is_empty(),
        _ => value == pattern,
    }
}

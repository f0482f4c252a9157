//! Whether a target runs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a target is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// It can be entered at once.
    Running,
    /// It exists, and entering starts it.
    Stopped,
    /// It does not exist.
    Absent,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

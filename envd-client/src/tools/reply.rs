//! What a call gives back.

/// What to show the model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The result, or why there is none.
    pub text: String,
    /// Whether the call failed. A command that exits with anything but 0 has.
    pub is_error: bool,
    /// Present if the call is about a command that has exited.
    pub exit_code: Option<i32>,
    /// Present if it is about a job that still runs.
    pub job: Option<usize>,
    /// Present if there is one to look at, such as a screenshot.
    pub picture: Option<Picture>,
}

/// A file that a model can look at.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Picture {
    /// Such as `image/png`.
    pub media_type: &'static str,
    /// The whole file.
    pub bytes: Vec<u8>,
}

impl Reply {
    /// A call that has failed.
    pub fn failure(text: String) -> Self {
        Self { text, is_error: true, ..Self::default() }
    }
}

impl From<String> for Reply {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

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
    /// The figures after the first, if `execute` has drawn several.
    pub more_pictures: Vec<Picture>,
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

impl Picture {
    /// In base64 that is 5 MB, the most that the usual models take.
    pub(super) const MAX_BYTES: u64 = 3_750_000;

    /// It needs the first 12 bytes.
    pub(super) fn media_type_of(file: &[u8]) -> Option<&'static str> {
        match file {
            [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
            [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
            _ => None,
        }
    }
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

//! Other ways to change a file.

use crate::types::{ContentDigest, FilePath};

extension_params! {
    /// Opens an upload that replaces a file only if its content is still the one expected.
    struct XFileOpenWriter {
        path: FilePath,
        expected_digest: ContentDigest,
    }
}

//! Looking at a path that a model gave.

use eip_spec::ErrorType;
use eip_spec::types::{FileInfo, FileKind, FilePath};

use super::{Answer, Workbench};

impl Workbench {
    /// `what` is the word for it, should it be missing.
    pub(super) async fn look_at(&self, what: &str, path: &FilePath) -> Answer<FileInfo> {
        self.session.stat(path.as_str()).await.map_err(|error| {
            match error.is(ErrorType::NotFoundOrDenied) {
                true => format!("{what} not found: `{}`", path.as_str()).into(),
                false => error.into(),
            }
        })
    }

    /// Gives its size.
    pub(super) async fn expect_file(&self, path: &FilePath) -> Answer<u64> {
        let info = self.look_at("file", path).await?;
        match info.kind {
            FileKind::File => Ok(info.size_bytes.unwrap_or(0)),
            FileKind::Directory => Err(format!("path is a directory: `{}`", path.as_str()).into()),
            _ => Err(format!("path is not a regular file: `{}`", path.as_str()).into()),
        }
    }
}

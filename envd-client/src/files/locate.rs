//! Paths with `..` in them.

use eip_spec::DevicePath;
use eip_spec::types::{FileKind, FilePath, FileStat};

use crate::connection::device::resolve;
use crate::{Error, ErrorType, Result, Session};

impl Session {
    /// Like [`resolve`](Self::resolve), but refuses a `..` right after a symbolic link. The protocol
    /// cannot follow that as the kernel does, and so would reach another file than a command.
    ///
    /// Each `..` takes a round trip.
    pub async fn locate(&self, path: &str) -> Result<FilePath> {
        self.locate_from(&self.descriptor().working_directory, path).await
    }

    pub(crate) async fn locate_from(&self, base: &DevicePath, path: &str) -> Result<FilePath> {
        let located = resolve(base, path)?;
        let mut end = 0;
        for name in path.split_inclusive('/') {
            if matches!(name, ".." | "../") {
                self.refuse_link(resolve(base, &format!("{}.", &path[..end]))?).await?;
            }
            end += name.len();
        }
        Ok(located.into())
    }

    async fn refuse_link(&self, path: DevicePath) -> Result<()> {
        let stat = FileStat { follow_symlinks: false, ..FileStat::new(path.clone().into()) };
        match self.call(stat).await {
            Ok(found) if found.info.kind == FileKind::Symlink => Err(Error::Invalid(format!(
                "{:?} is a link, so `..` leads to the parent of its target; give that path instead",
                path.as_str()
            ))),
            // What is missing leads nowhere else.
            Err(error) if !error.is(ErrorType::NotFoundOrDenied) => Err(error),
            _ => Ok(()),
        }
    }
}

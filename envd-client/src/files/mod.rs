//! Files, in the manner of `std::fs`. Relative paths start at the Session's working directory.

mod again;
#[cfg(feature = "checkpoints")]
mod checkpoints;
#[cfg(feature = "folders")]
mod folder;
mod glob;
#[cfg(feature = "tools")]
mod grep;
#[cfg(feature = "folders")]
mod here;
mod home;
mod locate;
mod pages;
mod plain;
mod reader;
mod save;
mod screenshot;
#[cfg(feature = "folders")]
mod single;
mod skips;
mod watch;
mod writer;

use eip_spec::types::*;
use tokio::io::AsyncReadExt;

#[cfg(feature = "checkpoints")]
pub use self::checkpoints::{Checkpoints, Diff, FolderSync, SyncWatch};
#[cfg(feature = "folders")]
pub use self::folder::FolderCopy;
pub use self::pages::Pages;
pub use self::reader::FileReader;
pub use self::screenshot::Screenshot;
pub use self::skips::Skips;
pub use self::watch::Watch;
pub use self::writer::FileWriter;
use crate::{Error, Result, Session, tasks};

/// Text up to this size is written in one call, where an upload takes two round trips more.
const MAX_INLINE_BYTES: usize = 64 << 10;

impl Session {
    /// Describes a path, following a symbolic link.
    pub async fn stat(&self, path: impl AsRef<str>) -> Result<FileInfo> {
        Ok(self.call(FileStat::new(self.locate(path.as_ref()).await?)).await?.info)
    }

    /// Downloads a whole file.
    pub async fn read(&self, path: impl AsRef<str>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_file(path).await?.read_to_end(&mut bytes).await.map_err(from_io)?;
        Ok(bytes)
    }

    /// Creates or replaces a file, whole or not at all.
    pub async fn write(
        &self,
        path: impl AsRef<str>,
        contents: impl AsRef<[u8]>,
    ) -> Result<FileInfo> {
        let contents = contents.as_ref();
        let path = self.locate(path.as_ref()).await?;
        match self.inline_text(contents) {
            Some(text) => {
                Ok(self.call(FileWriteText::new(path, WriteMode::Upsert, text.into())).await?.info)
            }
            None => self.send(FileOpenWriter::new(path, WriteMode::Upsert), contents.into()).await,
        }
    }

    /// The contents as text, if they are that, and fit in one call.
    pub(crate) fn inline_text<'a>(&self, contents: &'a [u8]) -> Option<&'a str> {
        // An escape takes up to six bytes, and the envelope some more.
        let room = crate::size(self.descriptor().limits.max_request_bytes / 8).saturating_sub(4096);
        let fits = contents.len() <= MAX_INLINE_BYTES.min(room) && !contents.contains(&0);
        fits.then(|| str::from_utf8(contents).ok())?
    }

    /// Puts a small file that commands rely on in place, with its folders, unless it is there already. A
    /// [`Relay`](crate::Relay) that is like this Session does the same for each of its own.
    pub async fn furnish(&self, path: String, content: Vec<u8>) -> Result<()> {
        if self.read(&path).await.ok().as_ref() != Some(&content) {
            self.create_dir_all(self.resolve(format!("{path}/.."))?.as_str()).await?;
            self.write(&path, content.clone()).await?;
        }
        self.defaults().files.push((path, content));
        Ok(())
    }

    /// Starts a download.
    pub async fn open_file(&self, path: impl AsRef<str>) -> Result<FileReader> {
        self.open_reader(FileOpenReader::new(self.locate(path.as_ref()).await?)).await
    }

    /// Starts a download that reads to the end even of a file which states no size, as those in /proc do.
    pub async fn open_to_end(&self, path: impl AsRef<str>) -> Result<FileReader> {
        let whole = FileOpenReader::new(self.locate(path.as_ref()).await?);
        let file = self.open_reader(whole.clone()).await?;
        if file.info().size_bytes != Some(0) {
            return Ok(file);
        }
        let length = Some(self.descriptor().limits.max_file_transfer_bytes);
        let byte_range = Some(ByteRange { offset: 0, length });
        self.open_reader(FileOpenReader { byte_range, ..whole }).await
    }

    /// Starts a download, with a byte range or a timeout.
    pub async fn open_reader(&self, params: FileOpenReader) -> Result<FileReader> {
        tasks::uninterrupted(FileReader::open(self.clone(), params)).await
    }

    /// Starts an upload that creates or replaces a file.
    pub async fn create_file(&self, path: impl AsRef<str>) -> Result<FileWriter> {
        let path = self.locate(path.as_ref()).await?;
        self.open_writer(FileOpenWriter::new(path, WriteMode::Upsert)).await
    }

    /// Starts an upload, with any mode.
    pub async fn open_writer(&self, params: FileOpenWriter) -> Result<FileWriter> {
        tasks::uninterrupted(FileWriter::open(self.clone(), params)).await
    }

    /// Applies a unified diff to a text file: every hunk or none.
    pub async fn patch(&self, path: impl AsRef<str>, diff: impl Into<String>) -> Result<FileInfo> {
        let path = self.locate(path.as_ref()).await?;
        let patch = FilePatchText::new(path, PatchFormat::UnifiedDiff, diff.into());
        Ok(self.call(patch).await?.info)
    }

    /// Makes a folder and its parents, unless they exist.
    pub async fn create_dir_all(&self, path: impl AsRef<str>) -> Result<FileInfo> {
        let path = self.locate(path.as_ref()).await?;
        Ok(self.call(FileMkdir { path, parents: true, exist_ok: true }).await?.info)
    }

    /// Copies a regular file within the Device, replacing the destination.
    pub async fn copy(&self, from: impl AsRef<str>, to: impl AsRef<str>) -> Result<FileInfo> {
        let copy = FileCopy {
            source: self.locate(from.as_ref()).await?,
            destination: self.locate(to.as_ref()).await?,
            replace: true,
        };
        Ok(self.call(copy).await?.destination)
    }

    /// Renames an entry. Unlike `std::fs::rename`, it fails if the destination exists: to replace
    /// one, even a whole tree, call [`FileMove`].
    pub async fn rename(&self, from: impl AsRef<str>, to: impl AsRef<str>) -> Result<FileInfo> {
        let (from, to) = (self.locate(from.as_ref()).await?, self.locate(to.as_ref()).await?);
        Ok(self.call(FileMove::new(from, to)).await?.destination)
    }

    /// Removes a regular file.
    pub async fn remove_file(&self, path: impl AsRef<str>) -> Result<()> {
        let path = self.locate(path.as_ref()).await?;
        self.call(FileRemove::new(path, FileKind::File)).await.map(drop)
    }

    /// Removes a folder and all that is in it.
    pub async fn remove_dir_all(&self, path: impl AsRef<str>) -> Result<()> {
        let remove = FileRemove::new(self.locate(path.as_ref()).await?, FileKind::Directory);
        self.call(FileRemove { recursive: true, max_entries: u64::MAX, ..remove }).await.map(drop)
    }
}

/// Takes back the [`Error`] that one of our own readers or writers wrapped.
pub(crate) fn from_io(error: std::io::Error) -> Error {
    error.downcast().unwrap_or_else(|other| Error::Connection(other.to_string()))
}

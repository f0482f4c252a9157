//! Saving a file as a person would expect: refusing what `>` would, and keeping what the file had.

use std::io::{self, Cursor, SeekFrom};

use eip_spec::types::{
    ContentDigest, FileCopy, FileInfo, FileOpenWriterResult, XFileCopy, XFileOpenWriter, XFileSave,
};
use eip_spec::{Call, Method};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncSeek, AsyncSeekExt, AsyncWriteExt};

use super::again::Attempts;
use super::{FileWriter, from_io};
use crate::{Cause, Error, Result, Session, tasks};

pub(super) trait Content: AsyncBufRead + AsyncSeek + Send + Unpin {}

impl<T: AsyncBufRead + AsyncSeek + Send + Unpin> Content for T {}

/// What an upload sends.
pub(super) struct Source<'a> {
    pub(super) content: Box<dyn Content + 'a>,
    /// It is told how many bytes have been sent so far.
    pub(super) progress: &'a (dyn Fn(u64) + Sync),
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self { content: Box::new(Cursor::new(bytes)), progress: &|_| {} }
    }
}

impl Session {
    /// Creates or changes a file as a shell's `>` would, but whole or not at all.
    ///
    /// Unlike [`write`](Self::write), it refuses a file that the user may not write, follows a link, and
    /// keeps the file's owner and hard links. Where only a write in place can do that, or the file is a
    /// mount point or in a closed folder, the verified bytes are written in place.
    pub async fn save(
        &self,
        path: impl AsRef<str>,
        contents: impl AsRef<[u8]>,
    ) -> Result<FileInfo> {
        let path = self.locate(path.as_ref()).await?;
        self.save_bytes(XFileOpenWriter::new(path), contents.as_ref()).await
    }

    /// Like [`save`](Self::save), but only if the file still holds `old`. Otherwise it fails with a
    /// conflict. It needs the extension `x.file.open_writer`.
    pub async fn replace(
        &self,
        path: impl AsRef<str>,
        old: impl AsRef<[u8]>,
        new: impl AsRef<[u8]>,
    ) -> Result<FileInfo> {
        let mut open = XFileOpenWriter::new(self.locate(path.as_ref()).await?);
        open.expected_digest = Some(ContentDigest::sha256(Sha256::digest(old)));
        self.save_bytes(open, new.as_ref()).await
    }

    /// [Saves](Self::save) a copy of a file within the Device. A new file gets its source's mode.
    pub async fn save_copy(&self, from: impl AsRef<str>, to: impl AsRef<str>) -> Result<FileInfo> {
        let source = self.locate(from.as_ref()).await?;
        let destination = self.locate(to.as_ref()).await?;
        if self.can_save().await? {
            return Ok(self.call(XFileCopy::new(source, destination)).await?.info);
        }
        let destination = self.admit_plain_write(&destination).await?;
        Ok(self.call(FileCopy { source, destination, replace: true }).await?.destination)
    }

    /// A daemon that can also takes every param of `x.file.open_writer`, and sparse archives.
    pub(crate) async fn can_save(&self) -> Result<bool> {
        self.device().offers(Method::XFileSave).await
    }

    async fn save_bytes(&self, open: XFileOpenWriter, contents: &[u8]) -> Result<FileInfo> {
        match self.inline_text(contents) {
            Some(text) if self.can_save().await? => {
                let mut save = XFileSave::new(open.path, text.into());
                save.expected_digest = open.expected_digest;
                Ok(self.call(save).await?.info)
            }
            _ => self.save_from(open, contents.into()).await,
        }
    }

    pub(super) async fn save_from(
        &self,
        open: XFileOpenWriter,
        source: Source<'_>,
    ) -> Result<FileInfo> {
        if self.can_save().await? {
            return self.send(open, source).await;
        }
        let path = self.admit_plain_write(&open.path).await?;
        match open.expected_digest {
            Some(_) => self.send(open, source).await,
            None => self.send_plainly(path, open.permissions, source).await,
        }
    }

    /// Uploads and commits. After a cut it starts again, unless the source cannot be read twice.
    pub(super) async fn send(
        &self,
        open: impl Call<Result = FileOpenWriterResult> + Clone,
        mut source: Source<'_>,
    ) -> Result<FileInfo> {
        let start = source.content.stream_position().await.ok();
        let mut attempts = Attempts::default();
        loop {
            let writer = tasks::uninterrupted(FileWriter::open(self.clone(), open.clone())).await?;
            match (source.pour(writer).await, start) {
                (Err(error), Some(start)) if attempts.allow(&error) => {
                    source.content.seek(SeekFrom::Start(start)).await.map_err(unreadable)?;
                }
                (sent, _) => return sent,
            }
        }
    }
}

impl Source<'_> {
    async fn pour(&mut self, mut writer: FileWriter) -> Result<FileInfo> {
        let mut sent = 0;
        while let chunk @ [_, ..] = self.content.fill_buf().await.map_err(unreadable)? {
            let len = writer.write(chunk).await.map_err(from_io)?;
            self.content.consume(len);
            sent += len as u64;
            (self.progress)(sent);
        }
        writer.commit().await
    }
}

fn unreadable(cause: io::Error) -> Error {
    Error::Local(format!("cannot read the source: {}", cause.kind()), Cause::of(&cause))
}

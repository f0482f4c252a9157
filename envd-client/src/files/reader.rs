//! Downloads.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use bytes::Bytes;
use eip_spec::ErrorType;
use eip_spec::types::{
    ComputerCloseObservation, ContentDigest, FileCloseReader, FileInfo, FileOpenReader,
    FileOpenReaderResult, ReadCompletion,
};
use futures_util::{Stream, StreamExt, TryStreamExt};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, ReadBuf};

use super::again::Attempts;
use crate::carrier::Chunks;
use crate::chunk_reader::ChunkReader;
use crate::connection::transfer::{Route, Transfer};
use crate::{Error, Result, Session, tasks};

/// A file's content, as [`AsyncRead`] or as a [`Stream`] of chunks.
///
/// It reaches its end only once the count and the SHA-256 of what arrived match the daemon's. After a
/// lost connection the download goes on unseen. With a daemon that cannot resume, it starts again, and
/// it is a conflict if the part that has been read already has changed by then.
pub struct FileReader {
    info: FileInfo,
    content: ChunkReader,
}

impl FileReader {
    pub(super) async fn open(session: Session, params: FileOpenReader) -> Result<Self> {
        let open = move || {
            let session = session.clone();
            let params = params.clone();
            async move { session.open_transfer(params).await }
        };
        Self::open_with(open).await
    }

    /// `open` makes the call that opens the transfer, at first and after each cut.
    pub(super) async fn open_with<F>(open: impl Fn() -> F + Send + Sync + 'static) -> Result<Self>
    where
        F: Future<Output = Result<Opened>> + Send + 'static,
    {
        let mut starter = Starter { open, attempts: Attempts::default() };
        let (info, download, chunks) = starter.start().await?;
        let verified = futures_util::stream::try_unfold(
            (starter, download, chunks),
            |(mut starter, mut download, mut chunks)| async move {
                loop {
                    match download.next(&mut chunks).await {
                        Err(error) if starter.attempts.allow(&error) => {
                            let delivered = download.delivered();
                            // This frees its slot for the next.
                            drop((download, chunks));
                            (_, download, chunks) = starter.start().await?;
                            download.repeated = delivered;
                        }
                        next => return Ok(next?.map(|chunk| (chunk, (starter, download, chunks)))),
                    }
                }
            },
        );
        Ok(Self { info, content: ChunkReader::new(verified.boxed()) })
    }

    /// For bytes that have come in a reply.
    #[cfg(feature = "checkpoints")]
    pub(super) fn of_bytes(info: FileInfo, bytes: Bytes) -> Self {
        let chunks = futures_util::stream::iter(Some(bytes).filter(|it| !it.is_empty()).map(Ok));
        Self { info, content: ChunkReader::new(chunks.boxed()) }
    }

    /// The file as it was when it was opened.
    pub fn info(&self) -> &FileInfo {
        &self.info
    }
}

pub(super) type Opened = (FileOpenReaderResult, Route);

struct Starter<O> {
    open: O,
    attempts: Attempts,
}

impl<O: Fn() -> F, F: Future<Output = Result<Opened>> + Send + 'static> Starter<O> {
    async fn start(&mut self) -> Result<(FileInfo, Download, Chunks)> {
        loop {
            let opening = (self.open)();
            let (info, download) = tasks::uninterrupted(async {
                let (opened, route) = opening.await?;
                Ok((opened.info, Download::new(route.to(&opened.reader)?)))
            })
            .await?;
            match download.transfer.clone().download().await {
                Err(error) if self.attempts.allow(&error) => {}
                chunks => return Ok((info, download, chunks?)),
            }
        }
    }
}

pub(super) struct Download {
    pub(super) transfer: Transfer,
    hasher: Sha256,
    received: u64,
    /// What an earlier attempt has delivered. This one must begin with the same, and passes over it.
    repeated: Option<ReadCompletion>,
    is_picture: bool,
    is_closed: bool,
}

impl Download {
    fn new(transfer: Transfer) -> Self {
        let hasher = Sha256::new();
        Self { transfer, hasher, received: 0, repeated: None, is_picture: false, is_closed: false }
    }

    pub(super) fn of_picture(transfer: Transfer) -> Self {
        let mut download = Self::new(transfer);
        download.is_picture = true;
        download
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.received += bytes.len() as u64;
    }

    fn arrived(&self) -> ReadCompletion {
        ReadCompletion::new(self.received, ContentDigest::sha256(self.hasher.clone().finalize()))
    }

    fn delivered(&self) -> Option<ReadCompletion> {
        self.repeated.clone().or_else(|| (self.received > 0).then(|| self.arrived()))
    }

    pub(super) async fn next(&mut self, chunks: &mut Chunks) -> Result<Option<Bytes>> {
        let changed = || {
            let why = "the connection was cut, and the file changed before its download went on";
            Err(eip_spec::Error::new(ErrorType::Conflict, why).into())
        };
        while let Some(mut chunk) = chunks.try_next().await? {
            if let Some(known) = self.repeated.as_ref().map(|repeated| repeated.produced_bytes) {
                self.count(&chunk.split_to(chunk.len().min(crate::size(known - self.received))));
                if self.received == known && self.repeated.take() != Some(self.arrived()) {
                    return changed();
                }
            }
            if !chunk.is_empty() {
                self.count(&chunk);
                return Ok(Some(chunk));
            }
        }
        if self.repeated.is_some() {
            return changed();
        }
        let (session, reader) = (self.transfer.session(), self.transfer.handle().into());
        let closed = match self.is_picture {
            true => session.call(ComputerCloseObservation::new(reader)).await,
            false => session.call(FileCloseReader::new(reader)).await,
        };
        let sent = match closed {
            // The reader went with a connection, or the answer to an earlier close did.
            Err(error) if error.is(ErrorType::InvalidHandle) => {
                return Err(Error::Connection(format!(
                    "the download could not be verified: {error}"
                )));
            }
            closed => closed?.completion,
        };
        self.is_closed = true;
        if sent != self.arrived() {
            let why = "the bytes that arrived are not those that the daemon sent";
            return Err(eip_spec::Error::new(ErrorType::IntegrityMismatch, why).into());
        }
        Ok(None)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if !self.is_closed {
            self.transfer.leave();
        }
    }
}

impl AsyncRead for FileReader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.content.poll_read(cx, buffer)
    }
}

impl Stream for FileReader {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Bytes>>> {
        self.content.poll_chunk(cx)
    }
}

impl fmt::Debug for FileReader {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("FileReader").field("info", &self.info).finish_non_exhaustive()
    }
}

//! Downloads.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, io};

use bytes::Bytes;
use eip_spec::ErrorType;
use eip_spec::frame::Address;
use eip_spec::types::{
    ContentDigest, FileCloseReader, FileInfo, FileOpenReader, FileOpenReaderResult, ReadCompletion,
};
use futures_util::{Stream, StreamExt, TryStreamExt};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, ReadBuf};

use crate::carrier::{Chunks, Link};
use crate::chunk_reader::ChunkReader;
use crate::{Error, Result, Session};

/// A file's content, as [`AsyncRead`] or as a [`Stream`] of chunks.
///
/// It reaches its end only once the count and the SHA-256 of what arrived match the daemon's. A lost
/// connection is an error: downloads are not resumed, because the file may have changed.
pub struct FileReader {
    info: FileInfo,
    content: ChunkReader,
}

impl FileReader {
    pub(super) async fn open(session: Session, params: FileOpenReader) -> Result<Self> {
        let (opened, link) = session.open_transfer(params).await?;
        Self::attach(session, opened, link).await
    }

    pub(super) async fn attach(
        session: Session,
        opened: FileOpenReaderResult,
        link: Arc<Link>,
    ) -> Result<Self> {
        let address = Address::new(session.id(), &opened.reader).map_err(Error::protocol)?;
        let download = Download {
            session,
            link,
            address,
            hasher: Sha256::new(),
            received: 0,
            is_closed: false,
        };
        let chunks = download.link.download(download.address.clone()).await?;
        let verified = futures_util::stream::try_unfold(
            (download, chunks),
            async |(mut download, mut chunks)| {
                Ok(download.next(&mut chunks).await?.map(|chunk| (chunk, (download, chunks))))
            },
        );
        Ok(Self { info: opened.info, content: ChunkReader::new(verified.boxed()) })
    }

    /// The file as it was when it was opened.
    pub fn info(&self) -> &FileInfo {
        &self.info
    }
}

struct Download {
    session: Session,
    link: Arc<Link>,
    address: Address,
    hasher: Sha256,
    received: u64,
    is_closed: bool,
}

impl Download {
    async fn next(&mut self, chunks: &mut Chunks) -> Result<Option<Bytes>> {
        if let Some(chunk) = chunks.try_next().await? {
            self.hasher.update(&chunk);
            self.received += chunk.len() as u64;
            return Ok(Some(chunk));
        }
        let sent = match self.session.call(FileCloseReader::new(self.address.handle().into())).await
        {
            // The reader went with a connection, or the answer to an earlier close did.
            Err(error) if error.is(ErrorType::InvalidHandle) => {
                return Err(Error::Connection(format!(
                    "the download could not be verified: {error}"
                )));
            }
            closed => closed?.completion,
        };
        self.is_closed = true;
        if sent
            != ReadCompletion::new(
                self.received,
                ContentDigest::sha256(self.hasher.finalize_reset()),
            )
        {
            let why = "the bytes that arrived are not those that the daemon sent";
            return Err(eip_spec::Error::new(ErrorType::IntegrityMismatch, why).into());
        }
        Ok(None)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if !self.is_closed {
            self.link.reset(self.address.clone());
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

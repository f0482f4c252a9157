//! A stream of chunks that can also be read as bytes.

use std::io;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use futures_util::stream::Fuse;
use tokio::io::ReadBuf;

use crate::carrier::Chunks;
use crate::{Error, Result};

/// After an error it goes on failing, so that a reader who tries again sees no clean end.
pub(crate) struct ChunkReader {
    chunks: Fuse<Chunks>,
    unread: Bytes,
    failure: Option<Error>,
}

impl ChunkReader {
    pub(crate) fn new(chunks: Chunks) -> Self {
        Self { chunks: chunks.fuse(), unread: Bytes::new(), failure: None }
    }

    /// As a stream, it ends after its error.
    pub(crate) fn poll_chunk(&mut self, cx: &mut Context) -> Poll<Option<Result<Bytes>>> {
        while self.unread.is_empty() {
            match ready!(self.chunks.poll_next_unpin(cx)) {
                Some(Ok(chunk)) => self.unread = chunk,
                Some(Err(error)) => {
                    return Poll::Ready(Some(Err(self.failure.insert(error).clone())));
                }
                None => return Poll::Ready(None),
            }
        }
        Poll::Ready(Some(Ok(std::mem::take(&mut self.unread))))
    }

    pub(crate) fn poll_read(
        &mut self,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if let Some(Ok(mut chunk)) = ready!(self.poll_chunk(cx)) {
            let len = chunk.len().min(buffer.remaining());
            buffer.put_slice(&chunk[..len]);
            chunk.advance(len);
            self.unread = chunk;
        }
        Poll::Ready(self.failure.clone().map_or(Ok(()), |error| Err(error.into())))
    }
}

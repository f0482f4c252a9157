//! What a command leaves: a status and two streams.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::{fmt, io};

use bytes::Bytes;
use eip_spec::Data;
use eip_spec::types::{OutputInfo, OutputRead, OutputReadResult, OutputRelease};
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, ReadBuf};

use super::ExitStatus;
use crate::chunk_reader::ChunkReader;
use crate::{Error, Result, Session};

/// Shorter than the idle timeout of the usual proxies.
const LONG_POLL_MS: u64 = 25_000;

/// A finished command's status and output.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
    /// How many bytes it printed that the two lack.
    pub dropped_bytes: u64,
    /// Whether something that it [left running](super::Command::keep_descendants) may print more.
    pub is_still_open: bool,
}

impl Output {
    pub(super) fn of(status: ExitStatus, stdout: Vec<u8>, stderr: Vec<u8>, printed: u64) -> Self {
        let dropped_bytes = printed.saturating_sub((stdout.len() + stderr.len()) as u64);
        Self { status, stdout, stderr, dropped_bytes, is_still_open: false }
    }
}

/// One stream of a command's output, as [`AsyncRead`] or as a [`Stream`] of chunks.
///
/// It carries on across a lost connection, and neither skips nor repeats a byte. If the daemon had to
/// drop output, it ends with [`Error::OutputTruncated`].
pub struct OutputStream {
    content: ChunkReader,
    dropped: Arc<AtomicU64>,
    cursor: Cursor,
}

impl OutputStream {
    pub(super) fn new(session: Session, known: OutputInfo) -> Self {
        let end = known.producer_complete.then_some(known.retained_bytes);
        let OutputInfo {
            reference,
            preview,
            retained_bytes: retained,
            produced_bytes: produced,
            ..
        } = known;
        Self::from(Cursor {
            session,
            reference,
            start: 0,
            preview: preview.0,
            offset: 0,
            end,
            retained,
            produced,
        })
    }

    pub(crate) fn of_range(
        session: Session,
        reference: String,
        range: Range<u64>,
        preview: Bytes,
    ) -> Self {
        let (start, end) = (range.start, range.end);
        Self::from(Cursor {
            session,
            reference,
            start,
            preview,
            offset: start,
            end: Some(end),
            retained: end,
            produced: end,
        })
    }

    fn from(cursor: Cursor) -> Self {
        let dropped = Arc::new(AtomicU64::new(0));
        let pages = futures_util::stream::try_unfold(
            (cursor.clone(), dropped.clone()),
            async |(mut cursor, dropped)| {
                Ok(cursor.next(&dropped).await?.map(|page| (page, (cursor, dropped))))
            },
        );
        Self { content: ChunkReader::new(pages.boxed()), dropped, cursor }
    }

    /// Just what the daemon held when the [`Child`](super::Child) was obtained, so it never waits.
    #[must_use]
    pub fn so_far(self) -> Self {
        let Cursor { session, reference, start, preview, retained, .. } = self.cursor;
        Self::of_range(session, reference, start..retained, preview)
    }

    /// How many bytes it has passed over so far, because the daemon keeps only the newest.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    pub(crate) async fn all(self) -> Result<Vec<u8>> {
        self.try_fold(Vec::new(), async |mut all, chunk| {
            all.extend_from_slice(&chunk);
            Ok(all)
        })
        .await
    }
}

/// Output that fit in its preview is not worth a call to release.
pub(super) async fn collect_and_release(session: &Session, stream: OutputInfo) -> Result<Vec<u8>> {
    let is_large = stream.retained_bytes > stream.preview.0.len() as u64;
    let release = OutputRelease::new(stream.reference.clone());
    let bytes = OutputStream::new(session.clone(), stream).all().await?;
    if is_large {
        // What is not released is collected later.
        _ = session.call(release).await;
    }
    Ok(bytes)
}

#[derive(Clone)]
struct Cursor {
    session: Session,
    reference: String,
    /// The bytes from `start` on that came with an earlier answer.
    preview: Bytes,
    start: u64,
    offset: u64,
    /// Where to stop, once that is known.
    end: Option<u64>,
    retained: u64,
    produced: u64,
}

impl Cursor {
    /// A page is empty when the command has been silent.
    async fn next(&mut self, dropped: &AtomicU64) -> Result<Option<Bytes>> {
        if !self.preview.is_empty() {
            self.offset += self.preview.len() as u64;
            return Ok(Some(std::mem::take(&mut self.preview)));
        }
        let Self { retained, produced, .. } = *self;
        if self.end.is_some_and(|end| self.offset >= end) {
            return if produced == retained {
                Ok(None)
            } else {
                Err(Error::OutputTruncated { retained, produced })
            };
        }
        let read = OutputRead {
            reference: self.reference.clone(),
            start_offset: self.offset,
            wait_ms: LONG_POLL_MS,
        };
        let OutputReadResult { start_offset, next_offset, data: Data(mut data), output } =
            self.session.call(read).await?;
        let is_stuck = next_offset == self.offset && self.offset < retained;
        if start_offset < self.offset
            || start_offset.checked_add(data.len() as u64) != Some(next_offset)
            || is_stuck
        {
            return Err(Error::protocol("a page of output is not the one asked for"));
        }
        if self.end.is_none() {
            (self.retained, self.produced) = (output.retained_bytes, output.produced_bytes);
            self.end = output.producer_complete.then_some(output.retained_bytes);
        }
        let end = self.end.unwrap_or(u64::MAX);
        dropped.fetch_add(start_offset.min(end).saturating_sub(self.offset), Relaxed);
        data.truncate(crate::size(end.saturating_sub(start_offset)));
        self.offset = next_offset;
        Ok(Some(data))
    }
}

impl AsyncRead for OutputStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.content.poll_read(cx, buffer)
    }
}

impl Stream for OutputStream {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Bytes>>> {
        self.content.poll_chunk(cx)
    }
}

impl fmt::Debug for OutputStream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("OutputStream")
    }
}

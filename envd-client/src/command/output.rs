//! What a command leaves: a status and two streams.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::{fmt, io};

use bytes::Bytes;
use eip_spec::types::{OutputInfo, OutputRead, OutputReadResult, OutputRelease, XOutputOpenReader};
use eip_spec::{Data, Method};
use futures_util::future::OptionFuture;
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, ReadBuf};

use super::ExitStatus;
use super::ending::Ending;
use crate::carrier::Chunks;
use crate::chunk_reader::ChunkReader;
use crate::{Error, Result, Session, tasks};

/// Shorter than the idle timeout of the usual proxies.
const LONG_POLL_MS: u64 = 25_000;
/// A transfer takes a round trip more to begin than a page does, and is used for more than this.
const PAGE_BYTES: u64 = 128 << 10;
/// A command that is this far ahead of its reader is likely to print much more.
const FLOOD_BYTES: u64 = 16 << 10;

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
    pub(super) fn new(session: Session, known: OutputInfo, ending: Option<Ending>) -> Self {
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
            ending,
            is_pushed: false,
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
            ending: None,
            is_pushed: false,
        })
    }

    fn from(cursor: Cursor) -> Self {
        let dropped = Arc::new(AtomicU64::new(0));
        let reader = Reader {
            cursor: cursor.clone(),
            dropped: dropped.clone(),
            transfer: None,
            last_page: Some(0),
        };
        let chunks = futures_util::stream::try_unfold(reader, async |mut reader| {
            Ok(reader.next().await?.map(|chunk| (chunk, reader)))
        });
        Self { content: ChunkReader::new(chunks.boxed()), dropped, cursor }
    }

    /// Has the daemon send each part as it is printed, so that none waits for a request.
    #[cfg(feature = "runtimes")]
    pub(crate) fn pushed(self) -> Self {
        Self::from(Cursor { is_pushed: true, ..self.cursor })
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
    let bytes = OutputStream::new(session.clone(), stream, None).all().await?;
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
    ending: Option<Ending>,
    is_pushed: bool,
}

/// Reads a little by calls, and much by a transfer. Only a call tells of a gap, or of the stream's end.
struct Reader {
    cursor: Cursor,
    dropped: Arc<AtomicU64>,
    transfer: Option<Chunks>,
    /// Its length, unless a transfer has been tried since.
    last_page: Option<u64>,
}

impl Reader {
    /// A chunk may be empty.
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let cursor = &mut self.cursor;
        if !cursor.preview.is_empty() {
            cursor.offset += cursor.preview.len() as u64;
            self.last_page = Some(cursor.preview.len() as u64);
            return Ok(Some(std::mem::take(&mut cursor.preview)));
        }
        let Cursor { retained, produced, .. } = *cursor;
        if cursor.end.is_some_and(|end| cursor.offset >= end) {
            return if produced == retained {
                Ok(None)
            } else {
                Err(Error::OutputTruncated { retained, produced })
            };
        }
        let is_far_behind = self.last_page.take().is_some_and(|len| cursor.is_far_behind(len));
        if is_far_behind || self.transfer.is_some() {
            match self.next_transferred().await {
                Ok(Some(chunk)) => return Ok(Some(chunk)),
                // The transfer has waited for a connection already.
                Err(error @ (Error::Connection(_) | Error::Protocol(_))) => return Err(error),
                Ok(None) | Err(_) => self.transfer = None,
            }
        }
        let page = self.cursor.page(&self.dropped).await?;
        self.last_page = Some(page.len() as u64);
        Ok(Some(page))
    }

    async fn next_transferred(&mut self) -> Result<Option<Bytes>> {
        let cursor = &mut self.cursor;
        if self.transfer.is_none() {
            self.transfer = cursor.open_transfer().await?;
        }
        let Some(transfer) = &mut self.transfer else { return Ok(None) };
        let chunk = transfer.try_next().await?;
        cursor.offset += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        if cursor.end.is_some_and(|end| cursor.offset > end) {
            return Err(Error::protocol("it sent more output than was asked for"));
        }
        Ok(chunk)
    }
}

impl Cursor {
    fn is_far_behind(&self, last_page: u64) -> bool {
        let unread = self.retained.saturating_sub(self.offset);
        match self.end {
            Some(_) => unread > PAGE_BYTES,
            None => self.is_pushed || last_page.saturating_add(unread) >= FLOOD_BYTES,
        }
    }

    async fn open_transfer(&self) -> Result<Option<Chunks>> {
        // Pages outlast a cut, and a transfer does only if it can be resumed.
        let device = self.session.device();
        if !device.offers(Method::XOutputOpenReader).await?
            || !device.offers(Method::XTransferEnd).await?
        {
            return Ok(None);
        }
        let mut open = XOutputOpenReader::new(self.reference.clone(), self.offset);
        open.end_offset = self.end;
        let (opened, route) = self.session.open_transfer(open).await?;
        route.to(&opened.reader)?.download_and_leave().await.map(Some)
    }

    /// All that is left, if the answer about the command's end holds it.
    async fn rest(&self) -> Option<OutputInfo> {
        let ending = self.ending.as_ref().filter(|_| self.end.is_none());
        let stream = OptionFuture::from(ending.map(|it| it.stream(&self.reference))).await??;
        let at_hand = self.offset.max(stream.preview.0.len() as u64);
        (at_hand == stream.retained_bytes).then_some(stream)
    }

    /// A page is empty when the command has been silent.
    async fn page(&mut self, dropped: &AtomicU64) -> Result<Bytes> {
        let read = OutputRead {
            reference: self.reference.clone(),
            start_offset: self.offset,
            wait_ms: LONG_POLL_MS,
        };
        let session = self.session.clone();
        let mut reading = Box::pin(async move { session.call(read).await });
        let mut is_asked = false;
        let answer = tokio::select! {
            biased;
            Some(stream) = self.rest() => Err(stream),
            page = async { is_asked = true; (&mut reading).await } => Ok(page?),
        };
        let OutputReadResult { start_offset, next_offset, data: Data(mut data), output } =
            match answer {
                Ok(page) => page,
                Err(output) => {
                    // It ends by itself now, and a cancel would only cost a call more.
                    is_asked.then(|| tasks::in_background(reading));
                    let Data(preview) = &output.preview;
                    let data = Data(preview.slice(crate::size(self.offset).min(preview.len())..));
                    let (start_offset, next_offset) = (self.offset, output.retained_bytes);
                    OutputReadResult { start_offset, next_offset, data, output }
                }
            };
        let retained = self.retained;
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
        Ok(data)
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

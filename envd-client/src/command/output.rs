//! What a command leaves: a status and two streams.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use bytes::Bytes;
use eip_spec::types::{
    OutputInfo, OutputRead, OutputRelease, Phase, ProcessStatus, TerminationReason,
};
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, ReadBuf};

use crate::chunk_reader::ChunkReader;
use crate::{Error, Result, Session};

/// Shorter than the idle timeout of the usual proxies.
const LONG_POLL_MS: u64 = 25_000;

/// How a command ended.
#[derive(Clone, Debug, PartialEq)]
pub struct ExitStatus(pub(super) ProcessStatus);

impl ExitStatus {
    /// Whether it exited with 0.
    pub fn success(&self) -> bool {
        self.code() == Some(0)
    }

    /// The exit code, if it exited by itself.
    pub fn code(&self) -> Option<i32> {
        self.0.exit_code
    }

    /// Whether it was killed for running out of time.
    pub fn timed_out(&self) -> bool {
        self.0.phase == Phase::TimedOut
    }

    /// All that the daemon says: the signal, the times, and whether the tree is gone.
    pub fn details(&self) -> &ProcessStatus {
        &self.0
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.code(), self.0.signal, self.0.termination_reason) {
            (Some(code), ..) => write!(f, "exit code {code}"),
            (_, Some(signal), _) => write!(f, "ended by the {signal} signal"),
            (.., Some(TerminationReason::Signal)) => {
                f.write_str("ended by a signal that EIP has no name for")
            }
            (.., Some(TerminationReason::Timeout)) => f.write_str("timed out"),
            (.., Some(TerminationReason::OutputLimit)) => f.write_str(
                "killed for writing too much (max_output_bytes_per_stream, max_spool_bytes)",
            ),
            (.., Some(TerminationReason::BackendLost)) => f.write_str("lost by the daemon"),
            _ => self.0.phase.fmt(f),
        }
    }
}

/// A finished command's status and output.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// All of its standard output.
    pub stdout: Vec<u8>,
    /// All of its standard error.
    pub stderr: Vec<u8>,
}

/// One stream of a command's output, as [`AsyncRead`] or as a [`Stream`] of chunks.
///
/// It carries on across a lost connection, and neither skips nor repeats a byte. If the daemon had to
/// drop output, it ends with [`Error::OutputTruncated`].
pub struct OutputStream(ChunkReader, u64);

impl OutputStream {
    pub(super) fn new(session: Session, mut known: OutputInfo) -> Self {
        let (preview, len) = (std::mem::take(&mut known.preview.0), known.retained_bytes);
        let cursor = Cursor { session, offset: preview.len() as u64, known };
        let rest = futures_util::stream::try_unfold(cursor, async |mut cursor| {
            Ok(cursor.next().await?.map(|page| (page, cursor)))
        });
        Self(ChunkReader::new(futures_util::stream::iter([Ok(preview)]).chain(rest).boxed()), len)
    }

    /// How many bytes the daemon held when the [`Child`](super::Child) was obtained. Reading that many
    /// never waits for the command.
    pub fn known_len(&self) -> u64 {
        self.1
    }

    pub(super) async fn all(self) -> Result<Vec<u8>> {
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
        _ = session.call(release).await;
    }
    Ok(bytes)
}

struct Cursor {
    session: Session,
    offset: u64,
    known: OutputInfo,
}

impl Cursor {
    /// A page is empty when the command has been silent.
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let OutputInfo {
            producer_complete,
            retained_bytes: retained,
            produced_bytes: produced,
            ..
        } = self.known;
        if producer_complete && self.offset >= retained {
            return if self.known.content_complete {
                Ok(None)
            } else {
                Err(Error::OutputTruncated { retained, produced })
            };
        }
        let read = OutputRead {
            reference: self.known.reference.clone(),
            start_offset: self.offset,
            wait_ms: LONG_POLL_MS,
        };
        let page = self.session.call(read).await?;
        let end = self.offset + page.data.0.len() as u64;
        let is_stuck = end == self.offset && end < retained;
        if (page.start_offset, page.next_offset) != (self.offset, end) || is_stuck {
            return Err(Error::protocol("a page of output is not the one asked for"));
        }
        (self.offset, self.known) = (end, page.output);
        Ok(Some(page.data.0))
    }
}

impl AsyncRead for OutputStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.0.poll_read(cx, buffer)
    }
}

impl Stream for OutputStream {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Bytes>>> {
        self.0.poll_chunk(cx)
    }
}

impl fmt::Debug for OutputStream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("OutputStream")
    }
}

impl From<ProcessStatus> for ExitStatus {
    fn from(status: ProcessStatus) -> Self {
        Self(status)
    }
}

//! Uploads.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::{Bytes, BytesMut};
use eip_spec::Call;
use eip_spec::types::{
    ContentDigest, FileAbortWriter, FileCommitWriter, FileInfo, FileOpenWriterResult,
};
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use futures_util::{FutureExt, StreamExt};
use sha2::{Digest, Sha256};
use tokio::io::AsyncWrite;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::PollSender;

use super::again::Attempts;
use crate::carrier::Upload;
use crate::connection::transfer::Transfer;
use crate::{Cause, Error, Result, Session, tasks};

/// A file being uploaded, as [`AsyncWrite`].
///
/// Nothing changes on the Device until [`commit`](Self::commit) or `shutdown`, which publish the whole
/// file if the count and the SHA-256 of what arrived match ours. Dropping it discards the upload.
///
/// ```
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let engine = eip_envd::Engine::start(eip_envd::Config::default().working_directory(folder.path()))?;
/// # let session = envd_client::Device::connect(envd_client::Endpoint::pipe(engine.connect())).await?.open_session().await?;
///
/// let mut upload = session.create_file("zeros.bin").await?;
/// tokio::io::copy(&mut tokio::io::repeat(0).take(1 << 20), &mut upload).await?;
/// assert_eq!(upload.commit().await?.size_bytes, Some(1 << 20));
/// # Ok(()) }
/// ```
#[must_use = "an upload is discarded unless it is committed"]
pub struct FileWriter {
    /// An empty chunk marks the end. Closing the channel before that aborts.
    chunks: PollSender<Bytes>,
    commit: Option<oneshot::Sender<(u64, ContentDigest)>>,
    outcome: MaybeDone<BoxFuture<'static, Result<FileInfo>>>,
    buffer: BytesMut,
    chunk_bytes: usize,
    hasher: Sha256,
    written: u64,
    limit: u64,
    /// A write was refused, so what has been written is not the whole file.
    refusal: Option<Error>,
}

impl FileWriter {
    pub(super) async fn open(
        session: Session,
        params: impl Call<Result = FileOpenWriterResult> + Clone,
    ) -> Result<Self> {
        let open: Open = Box::new(move || {
            let (session, params) = (session.clone(), params.clone());
            Box::pin(async move {
                let (opened, route) = session.open_transfer(params).await?;
                Ok((route.to(&opened.writer)?, opened.max_transfer_bytes))
            })
        });
        let (transfer, limit) = open().await?;
        let chunk_bytes = transfer.chunk_bytes();
        let ((chunks, queued), (commit, committed)) = (mpsc::channel(2), oneshot::channel());
        let upload = tasks::spawn(upload(transfer, open, queued, committed));
        Ok(Self {
            chunks: PollSender::new(chunks),
            commit: Some(commit),
            outcome: maybe_done(upload.map(tasks::joined).boxed()),
            buffer: BytesMut::new(),
            chunk_bytes,
            hasher: Sha256::new(),
            written: 0,
            limit,
            refusal: None,
        })
    }

    /// Publishes the file, and describes it.
    pub async fn commit(mut self) -> Result<FileInfo> {
        std::future::poll_fn(|cx| self.poll_commit(cx)).await
    }

    fn poll_outcome(&mut self, cx: &mut Context) -> Poll<Result<FileInfo>> {
        ready!(self.outcome.poll_unpin(cx));
        Poll::Ready(
            Pin::new(&mut self.outcome).output_mut().expect("the output is never taken").clone(),
        )
    }

    /// Sends the buffer. An empty one is the mark of the end.
    fn poll_send(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        if ready!(self.chunks.poll_reserve(cx)).is_err()
            || self.chunks.send_item(self.buffer.split().freeze()).is_err()
        {
            return self.poll_outcome(cx).map_ok(drop);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_drain(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        if self.buffer.is_empty() { Poll::Ready(Ok(())) } else { self.poll_send(cx) }
    }

    fn poll_commit(&mut self, cx: &mut Context) -> Poll<Result<FileInfo>> {
        if let Some(refusal) = &self.refusal {
            return Poll::Ready(Err(refusal.clone()));
        }
        if self.commit.is_some() {
            ready!(self.poll_drain(cx))?;
            ready!(self.poll_send(cx))?;
            let digest = ContentDigest::sha256(self.hasher.finalize_reset());
            self.commit.take().map(|commit| commit.send((self.written, digest)));
        }
        self.poll_outcome(cx)
    }
}

/// Opens the transfer, and tells how many bytes it takes.
type Open = Box<dyn Fn() -> BoxFuture<'static, Result<(Transfer, u64)>> + Send + Sync>;

async fn upload(
    mut transfer: Transfer,
    open: Open,
    mut queued: mpsc::Receiver<Bytes>,
    committed: oneshot::Receiver<(u64, ContentDigest)>,
) -> Result<FileInfo> {
    let discarded = || Error::Invalid("the upload was dropped".into());
    let chunks = futures_util::stream::poll_fn(move |cx| {
        queued.poll_recv(cx).map(|chunk| {
            chunk.map_or_else(
                || Some(Err(discarded())),
                |chunk| (!chunk.is_empty()).then_some(Ok(chunk)),
            )
        })
    });
    let publish = async {
        let mut upload = Upload::new(chunks.boxed(), transfer.chunk_bytes());
        let mut attempts = Attempts::default();
        while let Err(error) = transfer.upload(&mut upload).await {
            // A cut before the first frame ends even a resumable transfer, but nothing is lost by then.
            let is_whole = transfer.is_resumable() && upload.confirmed() == 0;
            if !(is_whole && matches!(error, Error::Reset(_)) && attempts.allow(&error)) {
                return Err(error);
            }
            transfer = open().await?.0;
        }
        let (count, digest) = committed.await.map_err(|_| discarded())?;
        let commit = FileCommitWriter::new(transfer.handle().into(), count, digest);
        Ok(transfer.session().call(commit).await?.info)
    };
    let outcome = publish.await;
    if outcome.is_err() {
        let abort = FileAbortWriter::new(transfer.handle().into());
        tasks::in_background(async move { transfer.session().call(abort).await });
    }
    outcome
}

impl AsyncWrite for FileWriter {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = &mut *self;
        if this.commit.is_none() {
            return Poll::Ready(Err(Error::Invalid("the upload has been committed".into()).into()));
        }
        if bytes.len() as u64 > this.limit - this.written {
            let why =
                format!("the Device takes {} bytes for this file (max_file_bytes)", this.limit);
            let refusal = eip_spec::Error::new(eip_spec::ErrorType::QuotaExceeded, why);
            this.refusal = Some(refusal.with_cause(Cause::TooLarge).into());
        }
        if let Some(refusal) = &this.refusal {
            return Poll::Ready(Err(refusal.clone().into()));
        }
        if this.buffer.len() == this.chunk_bytes {
            ready!(this.poll_send(cx))?;
        }
        let taken = &bytes[..bytes.len().min(this.chunk_bytes - this.buffer.len())];
        this.buffer.extend_from_slice(taken);
        this.hasher.update(taken);
        this.written += taken.len() as u64;
        Poll::Ready(Ok(taken.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.poll_drain(cx).map_err(Into::into)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.poll_commit(cx).map_ok(drop).map_err(Into::into)
    }
}

impl fmt::Debug for FileWriter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("FileWriter").field("written", &self.written).finish_non_exhaustive()
    }
}

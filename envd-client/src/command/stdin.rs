//! A command's standard input.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use eip_spec::types::{ProcessCloseStdin, ProcessInspect, ProcessWriteStdin, XProcessOpenStdin};
use eip_spec::{Call, Data, ErrorType, Method};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::task::JoinHandle;
use tokio_util::io::ReaderStream;

use crate::carrier::{CHUNK_BYTES, Chunks, Upload};
use crate::connection::transfer::{Leaving, Transfer};
use crate::files::from_io;
use crate::{Error, Session, size, tasks};

/// What a pipe holds, so that a call seldom waits for the command. More than this goes as a transfer.
const CALL_BYTES: usize = 64 << 10;

/// A command's standard input, as [`AsyncWrite`]. `shutdown` or drop closes it, after what was written.
///
/// Each write is delivered exactly once and in order, also across a lost connection. It is sent in the
/// background, so its error comes from a later write or flush: `BrokenPipe` if the command has
/// stopped reading. After an error it takes nothing more and stays open, so that the command cannot
/// mistake a part of its input for the whole.
#[derive(Debug)]
pub struct ChildStdin {
    inlet: Inlet,
    delivery: Option<Delivery>,
    is_closed: bool,
    failure: Option<io::ErrorKind>,
}

/// The writes since the last flush, on their way.
#[derive(Debug)]
struct Delivery {
    /// Until a flush has begun.
    buffer: Option<DuplexStream>,
    /// Whether stdin closes after them. It is set before `buffer` is dropped.
    closes: Arc<AtomicBool>,
    task: JoinHandle<io::Result<()>>,
}

impl ChildStdin {
    pub(super) fn new(session: Session, handle: String) -> Self {
        Self { inlet: Inlet { session, handle }, delivery: None, is_closed: false, failure: None }
    }

    /// Lets go without closing it, so that the command does not take a failure here for the end of its input.
    pub fn leave_open(mut self) {
        self.is_closed = true;
    }

    /// Writes all of `input`, and closes. The command need not read it all.
    pub(super) async fn feed(self, input: &[u8]) -> crate::Result<()> {
        /// A part must not pass for the whole, so only the end of the input closes it.
        struct Open(ChildStdin);
        impl Drop for Open {
            fn drop(&mut self) {
                self.0.is_closed = true;
            }
        }
        let Open(stdin) = &mut Open(self);
        match async { stdin.write_all(input).await.and(stdin.shutdown().await) }.await {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(from_io(cause)),
            _ => Ok(()),
        }
    }

    fn close(&mut self) -> impl Future<Output = io::Result<()>> + use<> {
        self.is_closed = true;
        let open = self.delivery.as_ref().filter(|delivery| delivery.buffer.is_some());
        let is_seen_to = open.inspect(|delivery| delivery.closes.store(true, Relaxed)).is_some();
        let (inlet, before) = (self.inlet.clone(), self.delivery.take().map(|it| it.task));
        async move {
            if let Some(delivery) = before {
                delivery.await??;
            }
            if is_seen_to { Ok(()) } else { inlet.close().await }
        }
    }
}

#[derive(Clone, Debug)]
struct Inlet {
    session: Session,
    handle: String,
}

impl Inlet {
    fn begin_delivery(&self) -> Delivery {
        let ((buffer, unsent), closes) = (tokio::io::duplex(CHUNK_BYTES), Arc::default());
        let task = tasks::spawn(self.clone().deliver(unsent, Arc::clone(&closes)));
        Delivery { buffer: Some(buffer), closes, task }
    }

    async fn deliver(self, unsent: DuplexStream, closes: Arc<AtomicBool>) -> io::Result<()> {
        let pieces = ReaderStream::with_capacity(unsent, CHUNK_BYTES).map_err(Error::protocol);
        let (mut pieces, mut written) = (pieces.peekable(), 0_usize);
        while let Some(piece) = pieces.try_next().await? {
            written = written.saturating_add(piece.len());
            if written > CALL_BYTES
                && let Some(transfer) = self.open_transfer().await?
            {
                self.upload(transfer, stream::iter([Ok(piece)]).chain(pieces).boxed()).await?;
                break;
            }
            let is_last = matches!(pin!(Pin::new(&mut pieces).peek()).now_or_never(), Some(None));
            let then_close = is_last && closes.load(Relaxed);
            self.write(piece, then_close).await?;
            if then_close {
                return Ok(());
            }
        }
        if closes.load(Relaxed) { self.close().await } else { Ok(()) }
    }

    /// Gives none if calls must do. Only a transfer that can be resumed delivers exactly once.
    async fn open_transfer(&self) -> crate::Result<Option<Transfer>> {
        for method in [Method::XProcessOpenStdin, Method::XTransferEnd] {
            if !self.session.device().offers(method).await? {
                return Ok(None);
            }
        }
        match self.session.open_transfer(XProcessOpenStdin::new(self.handle.clone())).await {
            Ok((opened, route)) => route.to(&opened.writer).map(Some),
            Err(Error::Remote(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn upload(&self, transfer: Transfer, chunks: Chunks) -> io::Result<()> {
        let mut upload = Upload::new(chunks, transfer.chunk_bytes());
        let Leaving(transfer) = &mut Leaving(transfer);
        let Err(error) = transfer.upload(&mut upload).await else { return Ok(()) };
        // Not every carrier tells why a transfer was reset.
        let inspect = ProcessInspect::new(self.handle.clone());
        if matches!(error, Error::Reset(_)) && !self.patiently(inspect).await?.process.stdin_open {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        Err(error.into())
    }

    async fn write(&self, mut bytes: Bytes, then_close: bool) -> io::Result<()> {
        let room =
            size(self.session.descriptor().limits.max_request_bytes / 2).clamp(1, CALL_BYTES);
        while !bytes.is_empty() {
            let len = bytes.len().min(room);
            let write = ProcessWriteStdin {
                close_after_write: then_close && len == bytes.len(),
                ..ProcessWriteStdin::new(self.handle.clone(), Data(bytes.slice(..len)))
            };
            match self.patiently(write).await {
                Ok(result) if result.stdin_open || result.accepted_bytes == len as u64 => {
                    bytes.advance(size(result.accepted_bytes).min(len));
                }
                Err(error) if !error.is(ErrorType::Conflict) => return Err(error.into()),
                _ => return Err(io::ErrorKind::BrokenPipe.into()),
            }
        }
        Ok(())
    }

    async fn close(&self) -> io::Result<()> {
        Ok(self.patiently(ProcessCloseStdin::new(self.handle.clone())).await.map(drop)?)
    }

    /// Waits for capacity. A call that is refused as busy has had no effect.
    async fn patiently<P: Call + Clone>(&self, params: P) -> crate::Result<P::Result> {
        let mut pause = Duration::from_millis(5);
        loop {
            match self.session.call(params.clone()).await {
                Err(error) if error.is(ErrorType::Busy) => tokio::time::sleep(pause).await,
                result => return result,
            }
            pause = Duration::from_millis(500).min(pause * 2);
        }
    }
}

impl AsyncWrite for ChildStdin {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = &mut *self;
        loop {
            let buffer = this.delivery.as_mut().and_then(|delivery| delivery.buffer.as_mut());
            if let Some(buffer) = buffer
                && let Ok(len) = ready!(Pin::new(buffer).poll_write(cx, bytes))
            {
                return Poll::Ready(Ok(len));
            }
            // A delivery that takes no more is being flushed, or has failed.
            ready!(Pin::new(&mut *this).poll_flush(cx))?;
            if this.is_closed {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            this.delivery = Some(this.inlet.begin_delivery());
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let Some(delivery) = &mut self.delivery else {
            return Poll::Ready(self.failure.map_or(Ok(()), |kind| Err(kind.into())));
        };
        delivery.buffer = None;
        let result = ready!(delivery.task.poll_unpin(cx)).unwrap_or_else(|cause| Err(cause.into()));
        self.delivery = None;
        self.failure = result.as_ref().err().map(io::Error::kind);
        self.is_closed |= result.is_err();
        Poll::Ready(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        if !self.is_closed {
            let task = tasks::spawn(self.close());
            self.delivery = Some(Delivery { buffer: None, closes: Arc::default(), task });
        }
        self.poll_flush(cx)
    }
}

impl Drop for ChildStdin {
    fn drop(&mut self) {
        if !self.is_closed {
            tasks::in_background(self.close());
        }
    }
}

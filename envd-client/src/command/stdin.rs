//! A command's standard input.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use eip_spec::types::{ProcessCloseStdin, ProcessWriteStdin};
use eip_spec::{Call, Data, ErrorType};
use futures_util::FutureExt;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::task::JoinHandle;

use crate::files::from_io;
use crate::{Session, size};

/// What a pipe holds, so that a write seldom waits for the command.
const WRITE_BYTES: usize = 64 << 10;

/// A command's standard input, as [`AsyncWrite`]. `shutdown` or drop closes it, after what was written.
///
/// Each write is delivered exactly once and in order, also across a lost connection. It is sent in the
/// background, so its error comes from the next write or flush: `BrokenPipe` if the command has
/// stopped reading. After an error it takes nothing more and stays open, so that the command cannot
/// mistake a part of its input for the whole.
#[derive(Debug)]
pub struct ChildStdin {
    session: Session,
    handle: String,
    in_flight: Option<JoinHandle<io::Result<()>>>,
    is_closed: bool,
    failure: Option<io::ErrorKind>,
}

impl ChildStdin {
    pub(super) fn new(session: Session, handle: String) -> Self {
        Self { session, handle, in_flight: None, is_closed: false, failure: None }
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
        let (session, close) = (self.session.clone(), ProcessCloseStdin::new(self.handle.clone()));
        let before = self.in_flight.take();
        async move {
            if let Some(write) = before {
                write.await??;
            }
            Ok(patiently(&session, close).await.map(drop)?)
        }
    }
}

/// Waits for capacity. A call that is refused as busy has had no effect.
async fn patiently<P: Call + Clone>(session: &Session, params: P) -> crate::Result<P::Result> {
    let mut pause = Duration::from_millis(5);
    loop {
        match session.call(params.clone()).await {
            Err(error) if error.is(ErrorType::Busy) => tokio::time::sleep(pause).await,
            result => return result,
        }
        pause = Duration::from_millis(500).min(pause * 2);
    }
}

async fn write(session: Session, handle: String, mut bytes: Bytes) -> io::Result<()> {
    while !bytes.is_empty() {
        match patiently(&session, ProcessWriteStdin::new(handle.clone(), Data(bytes.clone()))).await
        {
            Ok(result) if result.stdin_open || result.accepted_bytes == bytes.len() as u64 => {
                bytes.advance(size(result.accepted_bytes).min(bytes.len()));
            }
            Err(error) if !error.is(ErrorType::Conflict) => return Err(error.into()),
            _ => return Err(io::ErrorKind::BrokenPipe.into()),
        }
    }
    Ok(())
}

impl AsyncWrite for ChildStdin {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(cx))?;
        if self.is_closed {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let room =
            size(self.session.descriptor().limits.max_request_bytes / 2).clamp(1, WRITE_BYTES);
        let taken = Bytes::copy_from_slice(&bytes[..bytes.len().min(room)]);
        let len = taken.len();
        self.in_flight =
            Some(tokio::spawn(write(self.session.clone(), self.handle.clone(), taken)));
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let Some(in_flight) = &mut self.in_flight else {
            return Poll::Ready(self.failure.map_or(Ok(()), |kind| Err(kind.into())));
        };
        let result = ready!(in_flight.poll_unpin(cx)).unwrap_or_else(|cause| Err(cause.into()));
        self.in_flight = None;
        self.failure = result.as_ref().err().map(io::Error::kind);
        self.is_closed |= result.is_err();
        Poll::Ready(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        if !self.is_closed {
            let close = self.close();
            self.in_flight = Some(tokio::spawn(close));
        }
        self.poll_flush(cx)
    }
}

impl Drop for ChildStdin {
    fn drop(&mut self) {
        if !self.is_closed {
            crate::in_background(self.close());
        }
    }
}

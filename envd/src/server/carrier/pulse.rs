//! Tells a slow peer from a dead one, by the bytes that move and not by whole messages.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

/// When the peer last showed life.
#[derive(Clone, Debug)]
pub(crate) struct Pulse(Arc<Mutex<Instant>>);

impl Pulse {
    pub(super) fn new() -> Self {
        Self(Arc::new(Instant::now().into()))
    }

    pub(super) fn watch<S>(&self, stream: S) -> Watched<S> {
        Watched { stream, pulse: self.clone(), was_full: false }
    }

    /// Waits until there has been no sign of life for `silence`, counted from now at the earliest.
    pub(super) async fn stops_for(&self, silence: Duration) {
        let mut due = Instant::now() + silence;
        while due > Instant::now() {
            tokio::time::sleep_until(due).await;
            due = *self.0.lock() + silence;
        }
    }

    fn beat(&self) {
        *self.0.lock() = Instant::now();
    }
}

pub(super) struct Watched<S> {
    stream: S,
    pulse: Pulse,
    /// A write proves nothing, unless the peer had to make room for it.
    was_full: bool,
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        if read.is_ready() {
            self.pulse.beat();
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        if std::mem::replace(&mut self.was_full, written.is_pending()) && written.is_ready() {
            self.pulse.beat();
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_trickle_in_either_direction_is_life() {
        let (pulse, (near, mut far)) = (Pulse::new(), tokio::io::duplex(1));
        let (mut near, start) = (pulse.watch(near), Instant::now());
        tokio::spawn(async move {
            near.read_exact(&mut [0; 3]).await.unwrap();
            near.write_all(&[0; 9]).await.unwrap();
        });
        tokio::spawn(async move {
            for step in 0..6 {
                tokio::time::sleep(Duration::from_secs(20)).await;
                if step < 3 { far.write_u8(0).await } else { far.read_u8().await.map(drop) }
                    .unwrap();
            }
            std::future::pending::<()>().await;
        });
        pulse.stops_for(Duration::from_secs(30)).await;
        assert_eq!(start.elapsed().as_secs(), 6 * 20 + 30);
    }
}

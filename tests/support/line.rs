//! A link with a rate and a delay. It goes by tokio's clock, which a test may pause.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

/// It takes in this much of a connection at once, as the buffers on a real way do.
const BUFFER_BYTES: usize = 2 << 20;

/// All the connections over it share its rate, in each direction.
#[derive(Clone, Debug)]
pub struct Line {
    bytes_per_second: u32,
    round_trip: Duration,
    /// When each direction has sent all that it has been given.
    free_at: Arc<[Mutex<Option<Instant>>; 2]>,
}

impl Line {
    /// It loses nothing, and has no handshake and no slow start.
    pub fn new(bytes_per_second: u32, round_trip: Duration) -> Self {
        Self { bytes_per_second, round_trip, free_at: Arc::default() }
    }

    /// How long it takes to send that many bytes.
    pub fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_secs(bytes as u64) / self.bytes_per_second
    }

    /// Carries one connection until both of its directions have ended.
    pub async fn join(self, near: impl AsyncRead + AsyncWrite, far: impl AsyncRead + AsyncWrite) {
        let ((near_in, near_out), (far_in, far_out)) =
            (tokio::io::split(near), tokio::io::split(far));
        tokio::join!(self.carry(0, near_in, far_out), self.carry(1, far_in, near_out));
    }

    async fn carry(
        &self,
        direction: usize,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) {
        // What passes in two milliseconds, or one packet.
        let piece_bytes = (self.bytes_per_second as usize / 500).max(1500);
        let (sender, mut on_the_way) = mpsc::channel(BUFFER_BYTES / piece_bytes);
        let taking = async move {
            let mut piece = vec![0; piece_bytes];
            while let Ok(len @ 1..) = from.read(&mut piece).await
                && sender.send((self.arrival(direction, len), piece[..len].to_vec())).await.is_ok()
            {
            }
        };
        let delivering = async move {
            while let Some((arrival, piece)) = on_the_way.recv().await {
                sleep_until(arrival).await;
                to.write_all(&piece).await?;
            }
            to.shutdown().await
        };
        // The other direction shows that the far end has gone.
        _ = tokio::join!(taking, delivering);
    }

    fn arrival(&self, direction: usize, len: usize) -> Instant {
        let mut free_at = self.free_at[direction].lock().unwrap();
        let start = free_at.map_or(Instant::now(), |at| at.max(Instant::now()));
        *free_at.insert(start + self.time_for(len)) + self.round_trip / 2
    }
}

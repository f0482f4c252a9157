//! An upload's content, with the part that a new connection must send again.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use eip_spec::allowance::Allowance;
use eip_spec::credit::{PIECE_BYTES, WINDOW};
use futures_util::stream::Fuse;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use tokio::time::Instant;

use super::Chunks;
use crate::{Error, Result};

pub(crate) struct Upload {
    source: Fuse<Chunks>,
    /// The most that a frame holds.
    chunk_bytes: usize,
    /// What is left of the source's last chunk.
    rest: Bytes,
    /// The start of the next piece.
    gathered: BytesMut,
    /// What has been sent, and may not have reached the daemon.
    pub(super) unconfirmed: VecDeque<Bytes>,
    confirmed: u64,
    allowance: Allowance,
}

impl Upload {
    pub(crate) fn new(source: Chunks, chunk_bytes: usize) -> Self {
        Self {
            source: source.fuse(),
            chunk_bytes,
            rest: Bytes::new(),
            gathered: BytesMut::new(),
            unconfirmed: VecDeque::new(),
            confirmed: 0,
            allowance: Allowance::default(),
        }
    }

    /// How many bytes the daemon is known to have.
    pub(crate) fn confirmed(&self) -> u64 {
        self.confirmed
    }

    /// Where the unconfirmed chunks end.
    pub(super) fn end(&self) -> u64 {
        self.confirmed + self.unconfirmed.iter().map(|chunk| chunk.len() as u64).sum::<u64>()
    }

    pub(super) fn has_more(&self) -> bool {
        !self.source.is_done()
    }

    /// Gives the next chunk, which is unconfirmed from now on. It is empty at the end.
    pub(super) async fn advance(&mut self) -> Result<Bytes> {
        let chunk = self.take(self.allowance.share(WINDOW).min(self.chunk_bytes)).await?;
        Ok(self.hold(chunk))
    }

    /// Likewise for a carrier that has several `pieces` on their way. It waits for some bytes, and takes
    /// those that are ready behind them. Dropping the future loses nothing.
    pub(super) async fn gather(&mut self, pieces: usize) -> Result<Bytes> {
        let most = self.allowance.share(pieces).min(PIECE_BYTES);
        if self.gathered.is_empty() {
            self.gather_more(most).await?;
        }
        while self.has_more() && self.gathered.len() < most {
            // Whoever writes may have more ready.
            tokio::task::yield_now().await;
            if self.gather_more(most).now_or_never().transpose()?.is_none() {
                break;
            }
        }
        let piece = self.gathered.split().freeze();
        Ok(self.hold(piece))
    }

    async fn gather_more(&mut self, most: usize) -> Result<()> {
        let more = self.take(most - self.gathered.len()).await?;
        self.gathered.extend_from_slice(&more);
        Ok(())
    }

    async fn take(&mut self, most: usize) -> Result<Bytes> {
        if self.rest.is_empty() {
            self.rest = self.source.try_next().await?.unwrap_or_default();
        }
        Ok(self.rest.split_to(most.min(self.rest.len())))
    }

    fn hold(&mut self, chunk: Bytes) -> Bytes {
        if !chunk.is_empty() {
            self.unconfirmed.push_back(chunk.clone());
            self.allowance.sent(self.end(), Instant::now().into());
        }
        chunk
    }

    pub(super) fn confirm(&mut self, offset: u64) -> Result<()> {
        while self.confirmed < offset
            && let Some(chunk) = self.unconfirmed.pop_front()
        {
            self.confirmed += chunk.len() as u64;
        }
        self.allowance.credited(self.confirmed, Instant::now().into());
        let why = "it confirmed an offset at which no chunk ends";
        (self.confirmed == offset).then_some(()).ok_or_else(|| Error::protocol(why))
    }

    /// For a carrier that sends it all in one attempt.
    pub(super) fn take_source(&mut self) -> Chunks {
        std::mem::replace(&mut self.source, futures_util::stream::empty().boxed().fuse())
            .into_inner()
    }
}

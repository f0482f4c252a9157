//! An upload's content, with the part that a new connection must send again.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_util::stream::Fuse;
use futures_util::{FutureExt, StreamExt, TryStreamExt};

use super::Chunks;
use crate::{Error, Result};

pub(crate) struct Upload {
    source: Fuse<Chunks>,
    /// What has left the source, and may not have reached the daemon.
    pub(super) unconfirmed: VecDeque<Bytes>,
    confirmed: u64,
}

impl Upload {
    pub(crate) fn new(source: Chunks) -> Self {
        Self { source: source.fuse(), unconfirmed: VecDeque::new(), confirmed: 0 }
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

    /// Takes the source's next chunk, which is unconfirmed from now on.
    pub(super) async fn advance(&mut self) -> Result<Option<Bytes>> {
        let chunk = self.source.try_next().await?;
        self.unconfirmed.extend(chunk.clone());
        Ok(chunk)
    }

    /// Waits for one chunk, and takes those that are ready behind it, until there are `enough` bytes.
    pub(super) async fn gather(&mut self, enough: u64) -> Result<()> {
        self.advance().await?;
        while self.has_more() && self.end() - self.confirmed < enough {
            // Whoever writes may have the next one ready.
            tokio::task::yield_now().await;
            if self.advance().now_or_never().transpose()?.is_none() {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn confirm(&mut self, offset: u64) -> Result<()> {
        while self.confirmed < offset
            && let Some(chunk) = self.unconfirmed.pop_front()
        {
            self.confirmed += chunk.len() as u64;
        }
        let why = "it confirmed an offset at which no chunk ends";
        (self.confirmed == offset).then_some(()).ok_or_else(|| Error::protocol(why))
    }

    /// For a carrier that sends it all in one attempt.
    pub(super) fn take_source(&mut self) -> Chunks {
        std::mem::replace(&mut self.source, futures_util::stream::empty().boxed().fuse())
            .into_inner()
    }
}

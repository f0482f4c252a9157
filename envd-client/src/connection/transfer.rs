//! One transfer, seen through lost connections.

use std::sync::Arc;
use std::time::Duration;

use eip_spec::frame::Address;
use eip_spec::types::XTransferEnd;
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::Instant;

use super::retry::{FIRST_PAUSE, LONGEST_PAUSE};
use crate::carrier::{CHUNK_BYTES, Chunks, Fault, Link, Upload};
use crate::{Error, Result, Session, size, tasks};

/// A connection that has held this long has ended the outage before it, even if no byte has moved.
const STEADY: Duration = Duration::from_secs(5);

/// The connection on which a transfer was opened.
#[derive(Clone)]
pub(crate) struct Route {
    pub(super) session: Session,
    pub(super) link: Arc<Link>,
    /// Whether the daemon lets the transfer go on over a later one.
    pub(super) is_resumable: bool,
}

impl Route {
    pub(crate) fn to(&self, handle: &str) -> Result<Transfer> {
        let address = Address::new(self.session.id(), handle).map_err(Error::protocol)?;
        Ok(Transfer { route: self.clone(), address, outage: None, connected_at: Instant::now() })
    }
}

#[derive(Clone)]
pub(crate) struct Transfer {
    route: Route,
    address: Address,
    outage: Option<Outage>,
    connected_at: Instant,
}

/// Ends a tunnel's transfer, early or not. Until then the daemon keeps its last frames.
pub(crate) struct Leaving(pub(crate) Transfer);

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.leave();
    }
}

#[derive(Clone)]
struct Outage {
    began: Instant,
    /// How far the transfer had come by then.
    offset: u64,
    pause: Duration,
}

impl Transfer {
    pub(crate) fn session(&self) -> &Session {
        &self.route.session
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    pub(crate) fn handle(&self) -> &str {
        self.address.handle()
    }

    pub(crate) fn is_resumable(&self) -> bool {
        self.route.is_resumable
    }

    /// The most that one chunk of an upload may hold.
    pub(crate) fn chunk_bytes(&self) -> usize {
        let frame = size(self.session().descriptor().limits.max_transfer_frame_bytes);
        frame.saturating_sub(self.address.overhead()).clamp(1, CHUNK_BYTES)
    }

    /// Dropping the chunks leaves the transfer to [`Self::leave`].
    pub(crate) async fn download(mut self) -> Result<Chunks> {
        let start = (self.download_from(0).await?, self, 0);
        let chunks = futures_util::stream::try_unfold(
            start,
            |(mut chunks, mut this, received)| async move {
                loop {
                    match chunks.try_next().await {
                        Ok(Some(chunk)) => {
                            let received = received + chunk.len() as u64;
                            return Ok(Some((chunk, (chunks, this, received))));
                        }
                        Ok(None) => return Ok(None),
                        Err(cause) => {
                            this.reconnect(cause, received).await?;
                            chunks = this.download_from(received).await?;
                        }
                    }
                }
            },
        );
        Ok(chunks.boxed())
    }

    /// For a tunnel, which is left when its chunks end or are dropped.
    pub(crate) async fn download_and_leave(self) -> Result<Chunks> {
        let leaving = Leaving(self.clone());
        let start = (self.download().await?, leaving);
        let chunks = futures_util::stream::try_unfold(start, async |(mut chunks, leaving)| {
            Ok(chunks.try_next().await?.map(|chunk| (chunk, (chunks, leaving))))
        });
        Ok(chunks.boxed())
    }

    async fn download_from(&mut self, offset: u64) -> Result<Chunks> {
        loop {
            let resume_at = self.is_resumable().then_some(offset);
            match self.route.link.download(self.address.clone(), resume_at).await {
                Err(cause) => self.reconnect(cause, offset).await?,
                chunks => return chunks,
            }
        }
    }

    /// Returns once the daemon has every byte.
    pub(crate) async fn upload(&mut self, upload: &mut Upload) -> Result<()> {
        while let Err(cause) =
            self.route.link.upload(self.address.clone(), upload, self.is_resumable()).await
        {
            self.reconnect(cause, upload.confirmed()).await?;
        }
        Ok(())
    }

    /// Ends it early, or ends a tunnel's download.
    pub(crate) fn leave(&self) {
        let Route { session, link, is_resumable } = self.route.clone();
        // On a framed carrier, this frees its slot before the next call is read.
        if !is_resumable || matches!(*link, Link::Framed(_)) {
            link.reset(self.address.clone());
        }
        if is_resumable {
            let end = XTransferEnd::new(self.handle().into());
            tasks::in_background(async move { session.call(end).await });
        }
    }

    /// Like [`Self::leave`], and waits until the daemon has its capacity back, if the daemon will say.
    pub(crate) async fn end(&self) {
        match self.is_resumable() {
            // A transfer that is not ended expires.
            true => _ = self.session().call(XTransferEnd::new(self.handle().into())).await,
            false => self.leave(),
        }
    }

    /// Gets a connection to go on over, or else gives `cause` back.
    async fn reconnect(&mut self, mut cause: Error, offset: u64) -> Result<()> {
        if !self.is_resumable() || !matches!(cause, Error::Connection(_) | Error::Unauthorized) {
            return Err(cause);
        }
        tracing::debug!(%cause, offset, "a transfer was cut, and will go on");
        let session = &self.route.session;
        self.outage.take_if(|it| it.offset != offset || self.connected_at.elapsed() > STEADY);
        let outage =
            self.outage.get_or_insert(Outage { began: Instant::now(), offset, pause: FIRST_PAUSE });
        while outage.began.elapsed() < session.device().reconnect_timeout() {
            tokio::time::sleep(outage.pause).await;
            outage.pause = LONGEST_PAUSE.min(outage.pause * 2);
            match session.attached_link().await {
                Ok(link) => {
                    (self.route.link, self.connected_at) = (link, Instant::now());
                    return Ok(());
                }
                Err(Fault::Refused(error)) => return Err(error),
                Err(Fault::Unsent(error) | Fault::Unanswered(error)) => cause = error,
            }
        }
        Err(cause)
    }
}

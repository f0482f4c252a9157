//! Transfers over HTTP: as one long body, or in pieces that pass any proxy and can be sent again.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use eip_spec::frame::Address;
use futures_util::stream::FuturesOrdered;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, RequestBuilder, Response};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Http;
use crate::carrier::{Chunks, Fault, MAX_MESSAGE_BYTES, Upload};
use crate::{Error, Result, tasks};

const OFFSET: &str = "EIP-Transfer-Offset";
const CONFIRMED: &str = "EIP-Transfer-Confirmed";
const END: &str = "EIP-Transfer-End";
/// Well within the time that a daemon waits for a new transfer to be used.
const TAKE_UP_PATIENCE: Duration = Duration::from_secs(1);
/// How many pieces of an upload are on their way at once.
const PIECES: usize = 4;
/// After a download's piece of this size, more is likely to follow.
const LARGE_PIECE_BYTES: u64 = 16 << 10;

/// A piece of a download, whose body may still be on its way.
struct Piece {
    range: Range<u64>,
    is_last: bool,
    body: AbortOnDropHandle<Result<Vec<Bytes>>>,
}

impl Http {
    pub(in crate::carrier) async fn download(&self, address: &Address) -> Result<Chunks> {
        let request = self.transfer(Method::POST, "transfer", address, "read");
        let response = self.unless_abandoned(self.send(request.header(CONTENT_LENGTH, 0))).await?;
        Ok(self.body(response))
    }

    pub(in crate::carrier) async fn upload(&self, address: &Address, chunks: Chunks) -> Result<()> {
        let request = self.transfer(Method::POST, "transfer", address, "write");
        self.unless_abandoned(self.send(request.body(Body::wrap_stream(chunks)))).await?;
        Ok(())
    }

    pub(in crate::carrier) async fn reset(&self, address: &Address) {
        // A transfer that is not reset expires.
        _ = self.send(self.transfer(Method::DELETE, "transfer", address, "read")).await;
    }

    /// It starts at once, and fetches each piece while the caller reads the one before.
    pub(in crate::carrier) fn download_pieces(&self, address: Address, offset: u64) -> Chunks {
        let (http, (sender, mut pieces)) = (self.clone(), mpsc::channel(1));
        let fetching = AbortOnDropHandle::new(tasks::spawn(async move {
            if let Err(error) = http.fetch_all(&address, offset, &sender).await {
                // Without a reader, this task is being aborted.
                _ = sender.send(Err(error)).await;
            }
        }));
        let pieces = futures_util::stream::poll_fn(move |cx| {
            let _held = &fetching;
            pieces.poll_recv(cx)
        });
        pieces.map_ok(|chunks| futures_util::stream::iter(chunks).map(Ok)).try_flatten().boxed()
    }

    async fn fetch_all(
        &self,
        address: &Address,
        offset: u64,
        reader: &mpsc::Sender<Result<Vec<Bytes>>>,
    ) -> Result<()> {
        let mut next = self.fetch(address, offset..offset).await?;
        loop {
            let Piece { range, is_last, body } = next;
            let delivering = async {
                // Without a reader, this task is being aborted.
                _ = reader.send(Ok(tasks::joined(body.await)?)).await;
                Ok(())
            };
            next = if is_last {
                return delivering.await;
            } else if range.end - range.start >= LARGE_PIECE_BYTES {
                // The link must not stand idle while the next one is asked for.
                let asking = async { Ok::<_, Error>(self.fetch(address, range).await) };
                tokio::try_join!(delivering, asking)?.1?
            } else {
                delivering.await?;
                self.fetch(address, range.end..range.end).await?
            };
        }
    }

    /// Asks for what follows the bytes that are `unconfirmed`.
    async fn fetch(&self, address: &Address, unconfirmed: Range<u64>) -> Result<Piece> {
        let request = (self.transfer(Method::POST, "piece", address, "read"))
            .header(CONFIRMED, unconfirmed.start)
            .header(OFFSET, unconfirmed.end)
            .header(CONTENT_LENGTH, 0);
        let response = self.unless_abandoned(self.send(request)).await?;
        let (end, is_last) = progress(&response)?;
        let len = end.checked_sub(unconfirmed.end).filter(|&len| len <= MAX_MESSAGE_BYTES as u64);
        let mut left =
            len.ok_or_else(|| Error::protocol("a piece ends at an impossible offset"))?;
        let mut body = self.body(response);
        let body = AbortOnDropHandle::new(tasks::spawn(async move {
            let mut chunks = Vec::new();
            while let Some(chunk) = body.try_next().await? {
                let fewer = left.checked_sub(chunk.len() as u64);
                left = fewer.ok_or_else(|| Error::protocol("a piece is longer than it says"))?;
                chunks.push(chunk);
            }
            let cut = || Error::Connection("a piece of the download was cut short".into());
            (left == 0).then_some(chunks).ok_or_else(cut)
        }));
        Ok(Piece { range: unconfirmed.end..end, is_last, body })
    }

    /// A source with nothing ready sends an empty piece first, or the daemon would give the writer up.
    pub(in crate::carrier) async fn upload_pieces(
        &self,
        address: &Address,
        upload: &mut Upload,
    ) -> Result<()> {
        if upload.unconfirmed.is_empty() {
            match tokio::time::timeout(TAKE_UP_PATIENCE, upload.gather(PIECES)).await {
                Ok(gathered) => drop(gathered?),
                Err(_) => drop(self.put(address, upload, upload.end(), Bytes::new()).await?),
            }
        }
        while !self.put_all(address, upload).await? {}
        Ok(())
    }

    /// Gives false if the daemon has not taken a piece in time, so that all from there must go again.
    async fn put_all(&self, address: &Address, upload: &mut Upload) -> Result<bool> {
        let (mut answers, mut sent) = (FuturesOrdered::new(), upload.confirmed());
        let mut unsent = upload.unconfirmed.clone();
        if unsent.is_empty() && !upload.has_more() {
            unsent.push_back(Bytes::new());
        }
        loop {
            for piece in unsent.drain(..) {
                let start = sent;
                sent += piece.len() as u64;
                answers.push_back(self.put(address, upload, start, piece));
            }
            tokio::select! {
                Some(answer) = answers.next() => {
                    let (end, (taken, has_ended)) = answer?;
                    upload.confirm(taken)?;
                    if has_ended || taken < end || answers.is_empty() && !upload.has_more() {
                        return Ok(has_ended);
                    }
                }
                piece = upload.gather(PIECES), if upload.has_more() && answers.len() < PIECES => {
                    unsent.push_back(piece?);
                }
            }
        }
    }

    /// Gives where the piece ends, and the daemon's answer.
    fn put<'a>(
        &'a self,
        address: &Address,
        upload: &Upload,
        start: u64,
        piece: Bytes,
    ) -> impl Future<Output = Result<(u64, (u64, bool))>> + use<'a> {
        let end = start + piece.len() as u64;
        let mut request = (self.transfer(Method::POST, "piece", address, "write"))
            .header(CONFIRMED, upload.confirmed())
            .header(OFFSET, start)
            .header(CONTENT_LENGTH, piece.len())
            .body(piece);
        if !upload.has_more() && end == upload.end() {
            request = request.header(END, "true");
        }
        async move { Ok((end, progress(&self.unless_abandoned(self.send(request)).await?)?)) }
    }

    fn transfer(
        &self,
        method: Method,
        path: &str,
        address: &Address,
        direction: &str,
    ) -> RequestBuilder {
        (self.request(method, path))
            .header(CONTENT_TYPE, "application/octet-stream")
            .header("EIP-Session", address.session())
            .header("EIP-Transfer-Handle", address.handle())
            .header("EIP-Transfer-Direction", direction)
    }

    fn body(&self, response: Response) -> Chunks {
        let start = (self.clone(), response);
        let chunks = futures_util::stream::try_unfold(start, async |(http, mut response)| {
            let chunk = response.chunk().map_err(|cause| Fault::Unanswered(http.broken(cause)));
            Ok(http.unless_abandoned(chunk).await?.map(|chunk| (chunk, (http, response))))
        });
        chunks.boxed()
    }
}

/// Where a piece ends, and whether its transfer does too.
fn progress(response: &Response) -> Result<(u64, bool)> {
    let offset = response.headers().get(OFFSET).and_then(|text| text.to_str().ok()?.parse().ok());
    let offset = offset.ok_or_else(|| Error::protocol(format_args!("a piece has no {OFFSET}")))?;
    Ok((offset, response.headers().contains_key(END)))
}

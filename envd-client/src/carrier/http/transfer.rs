//! Transfers over HTTP: as one long body, or in pieces that pass any proxy and can be sent again.

use std::time::Duration;

use bytes::Bytes;
use eip_spec::credit::PIECE_BYTES;
use eip_spec::frame::Address;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, RequestBuilder, Response};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Http;
use crate::carrier::{CHUNK_BYTES, Chunks, Fault, Upload};
use crate::{Error, Result};

const OFFSET: &str = "EIP-Transfer-Offset";
const END: &str = "EIP-Transfer-End";
/// Well within the time that a daemon waits for a new transfer to be used.
const TAKE_UP_PATIENCE: Duration = Duration::from_secs(1);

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
        let fetching = AbortOnDropHandle::new(tokio::spawn(async move {
            let mut next = Some(offset);
            while let Some(offset) = next.take() {
                let piece = http.fetch(&address, offset).await.map(|(chunks, after)| {
                    next = after;
                    futures_util::stream::iter(chunks).map(Ok)
                });
                // Without a reader, this task is being aborted.
                _ = sender.send(piece).await;
            }
        }));
        let pieces = futures_util::stream::poll_fn(move |cx| {
            let _held = &fetching;
            pieces.poll_recv(cx)
        });
        pieces.try_flatten().boxed()
    }

    /// Also gives where the next piece starts, if there is one.
    async fn fetch(&self, address: &Address, offset: u64) -> Result<(Vec<Bytes>, Option<u64>)> {
        let request = self.transfer(Method::POST, "piece", address, "read");
        let request = request.header(OFFSET, offset).header(CONTENT_LENGTH, 0);
        let response = self.unless_abandoned(self.send(request)).await?;
        let (end, is_last) = progress(&response)?;
        let (mut body, mut chunks, mut received) = (self.body(response), Vec::new(), offset);
        while let Some(chunk) = body.try_next().await? {
            received += chunk.len() as u64;
            if received - offset > crate::carrier::MAX_MESSAGE_BYTES as u64 {
                return Err(Error::protocol("a piece is larger than 256 MiB"));
            }
            chunks.push(chunk);
        }
        if received != end {
            return Err(Error::Connection("a piece of the download was cut short".into()));
        }
        Ok((chunks, (!is_last).then_some(end)))
    }

    /// A source with nothing ready sends an empty piece first, or the daemon would give the writer up.
    pub(in crate::carrier) async fn upload_pieces(
        &self,
        address: &Address,
        upload: &mut Upload,
    ) -> Result<()> {
        let mut patience = Some(TAKE_UP_PATIENCE);
        loop {
            if upload.unconfirmed.is_empty() {
                let gathering = upload.gather((PIECE_BYTES - CHUNK_BYTES + 1) as u64);
                let patience = patience.take().unwrap_or(Duration::MAX);
                tokio::time::timeout(patience, gathering).await.unwrap_or(Ok(()))?;
            }
            // One whole body, so that the request can be shown again with another token.
            let body = upload.unconfirmed.make_contiguous().concat();
            let mut request = (self.transfer(Method::POST, "piece", address, "write"))
                .header(OFFSET, upload.confirmed())
                .header(CONTENT_LENGTH, body.len())
                .body(body);
            if !upload.has_more() {
                request = request.header(END, "true");
            }
            let (taken, has_ended) = progress(&self.unless_abandoned(self.send(request)).await?)?;
            upload.confirm(taken)?;
            if has_ended {
                return Ok(());
            }
        }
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

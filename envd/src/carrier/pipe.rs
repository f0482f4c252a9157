//! The stdio framing, over any pair of byte streams.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use eip_spec::frame::Message;
use eip_spec::stdio::{self, Decoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::link::{Incoming, Link};
use super::outbox::Outgoing;
use crate::device::Device;
use crate::{Error, size};

/// Smaller messages share a write. Larger ones are not copied.
const BATCH_BYTES: usize = 16 << 10;
/// How long a peer that has stopped sending gets to read its last replies.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
pub(crate) enum AtEnd {
    /// Another connection may come for them.
    KeepSessions,
    /// This was the only connection that there will be.
    Stop,
}

pub(crate) async fn serve(
    device: Arc<Device>,
    input: impl AsyncRead + Unpin,
    output: impl AsyncWrite + Unpin,
    at_end: AtEnd,
) -> Result<(), Error> {
    let limits = &device.settings.limits;
    let decoder = match device.assigned {
        // The daemon has held its peer to the limits, and sends in envelopes and frames of its own.
        Some(_) => Decoder::new(usize::MAX, usize::MAX),
        None => Decoder::new(size(limits.max_request_bytes), size(limits.max_transfer_frame_bytes)),
    };
    let (mut link, outgoing) = Link::new(device.clone());
    let mut writing = pin!(write(outgoing, output));
    let result = tokio::select! {
        result = link.serve(Reader::new(input, decoder)) => result,
        result = &mut writing => return result.map_err(Error::during("cannot write to the host")),
    };
    drop(link);
    let farewell = async {
        if at_end == AtEnd::Stop || device.stopping.is_cancelled() {
            device.drain().await;
        }
        tokio::time::sleep(FAREWELL).await;
    };
    // Writing ends by itself once the last call in flight has been answered.
    tokio::select! {
        _ = writing => {}
        () = farewell => {}
    }
    result
}

pub(crate) struct Reader<R> {
    input: R,
    decoder: Decoder,
    buffer: BytesMut,
}

impl<R> Reader<R> {
    pub(crate) fn new(input: R, decoder: Decoder) -> Self {
        Self { input, decoder, buffer: BytesMut::new() }
    }
}

impl<R: AsyncRead + Unpin> Incoming for Reader<R> {
    async fn next(&mut self, is_sessionless: bool) -> Result<Option<Message>, Error> {
        const TASK: &str = "cannot read from the host";
        self.decoder.expect_sessionless(is_sessionless);
        loop {
            if let Some(message) =
                self.decoder.decode(&mut self.buffer).map_err(Error::during(TASK))?
            {
                return Ok(Some(message));
            }
            if self.input.read_buf(&mut self.buffer).await.map_err(Error::during(TASK))? == 0 {
                return self
                    .decoder
                    .finish(&self.buffer)
                    .map(|()| None)
                    .map_err(Error::during(TASK));
            }
        }
    }
}

pub(crate) async fn write(
    mut outgoing: Outgoing,
    mut output: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut batch = Vec::new();
    while let Some(message) = outgoing.next().await {
        let mut rest = stdio::encode(&message, &mut batch);
        if batch.len() + rest.len() < BATCH_BYTES {
            batch.extend_from_slice(std::mem::take(&mut rest));
            if !outgoing.is_empty() {
                continue;
            }
        }
        output.write_all_buf(&mut Buf::chain(&batch[..], rest)).await?;
        output.flush().await?;
        batch.clear();
    }
    Ok(())
}

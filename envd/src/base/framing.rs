//! Messages in the stdio framing, on a byte stream.

use std::io;

use bytes::{Buf, BytesMut};
use eip_spec::frame::Message;
use eip_spec::stdio::{self, Decoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::outbox::Outgoing;

/// Smaller messages share a write. Larger ones are not copied.
const BATCH_BYTES: usize = 16 << 10;

pub(crate) struct Reader<R> {
    input: R,
    pub(crate) decoder: Decoder,
    buffer: BytesMut,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub(crate) fn new(input: R, decoder: Decoder) -> Self {
        Self { input, decoder, buffer: BytesMut::new() }
    }

    /// `None` when the stream ends between messages. Dropping the future loses nothing.
    pub(crate) async fn read(&mut self) -> io::Result<Option<Message>> {
        loop {
            if let Some(message) =
                self.decoder.decode(&mut self.buffer).map_err(io::Error::other)?
            {
                return Ok(Some(message));
            }
            if self.input.read_buf(&mut self.buffer).await? == 0 {
                return self.decoder.finish(&self.buffer).map(|()| None).map_err(io::Error::other);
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

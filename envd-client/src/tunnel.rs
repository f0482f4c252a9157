//! A TCP stream to the Device's loopback.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use eip_spec::frame::Address;
use eip_spec::types::XPortConnect;
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio_util::io::ReaderStream;

use crate::chunk_reader::ChunkReader;
use crate::{Error, Result, Session, size};

const CHUNK_BYTES: usize = 64 << 10;

/// A TCP connection to a port on the Device, over the connection that is open already.
///
/// `shutdown` closes only the sending direction. It does not survive a lost connection.
pub struct Tunnel {
    incoming: ChunkReader,
    outgoing: DuplexStream,
}

/// Resets a download that has not reached its end.
struct Unfinished(Option<(std::sync::Arc<crate::carrier::Link>, Address)>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some((link, address)) = self.0.take() {
            link.reset(address);
        }
    }
}

impl Session {
    /// Connects to `port` on the Device's loopback. It needs the extension `x.port.connect`.
    pub async fn connect(&self, port: u16) -> Result<Tunnel> {
        crate::uninterrupted(Tunnel::open(self.clone(), port)).await
    }
}

impl Tunnel {
    async fn open(session: Session, port: u16) -> Result<Self> {
        let (opened, link) = session.open_transfer(XPortConnect::new(port)).await?;
        let address = |handle| Address::new(session.id(), handle).map_err(Error::protocol);
        let (reader, writer) = (address(&opened.reader)?, address(&opened.writer)?);
        let room = size(session.descriptor().limits.max_transfer_frame_bytes)
            .saturating_sub(writer.overhead());
        let (outgoing, unsent) = tokio::io::duplex(CHUNK_BYTES);
        let chunks = ReaderStream::with_capacity(unsent, CHUNK_BYTES)
            .map_err(Error::protocol)
            .map_ok(move |chunk| {
                let pieces: Vec<_> =
                    chunk.chunks(room.max(1)).map(|piece| Ok(chunk.slice_ref(piece))).collect();
                futures_util::stream::iter(pieces)
            });
        let (uploading, held) = (link.clone(), session.clone());
        // If it fails, the duplex closes, and the next write is a broken pipe.
        tokio::spawn(async move {
            (uploading.upload(writer, chunks.try_flatten().boxed()).await, held)
        });

        let unfinished = Unfinished(Some((link.clone(), reader.clone())));
        let start = (link.download(reader).await?, unfinished, session);
        let incoming = futures_util::stream::try_unfold(
            start,
            async |(mut chunks, mut unfinished, session)| {
                let chunk = chunks.try_next().await?;
                unfinished.0.take_if(|_| chunk.is_none());
                Ok(chunk.map(|chunk| (chunk, (chunks, unfinished, session))))
            },
        );
        Ok(Self { incoming: ChunkReader::new(incoming.boxed()), outgoing })
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.incoming.poll_read(cx, buffer)
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.outgoing).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outgoing).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outgoing).poll_shutdown(cx)
    }
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Tunnel")
    }
}

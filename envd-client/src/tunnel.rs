//! A TCP stream to the Device's loopback.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use eip_spec::types::XPortConnect;
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio_util::io::ReaderStream;

use crate::carrier::Upload;
use crate::chunk_reader::ChunkReader;
use crate::connection::transfer::Route;
use crate::{Error, Result, Session, tasks};

const CHUNK_BYTES: usize = 64 << 10;

/// A TCP connection to a port on the Device, over the connection that is open already.
///
/// `shutdown` closes only the sending direction. It goes on after a lost connection.
pub struct Tunnel {
    incoming: ChunkReader,
    outgoing: DuplexStream,
}

impl Session {
    /// Connects to `port` on the Device's loopback. It needs the extension `x.port.connect`.
    pub async fn connect(&self, port: u16) -> Result<Tunnel> {
        tasks::uninterrupted(Tunnel::open(self.clone(), port)).await
    }
}

impl Tunnel {
    async fn open(session: Session, port: u16) -> Result<Self> {
        let (opened, route) = session.open_transfer(XPortConnect::new(port)).await?;
        Self::attach(route, &opened.reader, &opened.writer).await
    }

    pub(crate) async fn attach(route: Route, reader: &str, writer: &str) -> Result<Self> {
        let (reader, mut writer) = (route.to(reader)?, route.to(writer)?);
        let (outgoing, unsent) = tokio::io::duplex(CHUNK_BYTES);
        let chunks = ReaderStream::with_capacity(unsent, CHUNK_BYTES).map_err(Error::protocol);
        let mut upload = Upload::new(chunks.boxed(), writer.chunk_bytes());
        // If it fails, the duplex closes, and the next write is a broken pipe.
        tasks::spawn(async move {
            if writer.upload(&mut upload).await.is_err() {
                writer.leave();
            }
        });

        Ok(Self { incoming: ChunkReader::new(reader.download_and_leave().await?), outgoing })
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

//! `x.port.connect`: a TCP connection to loopback, as one transfer each way.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use eip_spec::frame::{Kind, Reset};
use eip_spec::types::{XPortConnect, XPortConnectResult};
use eip_spec::{Error, ErrorType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

use super::Opening;
use super::state::{Direction, Transfer};
use crate::base::quota::Resource;
use crate::base::{Outcome, size};
use crate::methods::{Op, port};

const CHUNK_BYTES: u64 = 64 << 10;

pub(crate) async fn connect(op: Op, params: XPortConnect) -> Outcome<XPortConnectResult> {
    let port = params.port;
    port::check_allowed(&op, port)?;
    let room = Room::reserve(&op)?;
    // The last one's error is the one that is told.
    let loopbacks =
        [SocketAddr::from((Ipv6Addr::LOCALHOST, port)), (Ipv4Addr::LOCALHOST, port).into()];
    let socket =
        op.unless_interrupted(TcpStream::connect(&loopbacks[..])).await?.map_err(|cause| {
            let kind = if cause.kind() == std::io::ErrorKind::ConnectionRefused {
                ErrorType::NotFoundOrDenied
            } else {
                ErrorType::ProviderUnavailable
            };
            Error::new(kind, format!("cannot connect to port {port}: {cause}")).with_field("port")
        })?;
    let (reader, writer) = room.open(&op, socket)?;
    Ok(XPortConnectResult::new(reader, writer))
}

/// What a tunnel takes of the limits.
pub(super) struct Room(Opening, Opening);

impl Room {
    pub(super) fn reserve(op: &Op) -> Outcome<Self> {
        let slot = Arc::new(op.resources.reserve(Resource::Tunnels, 1)?);
        Ok(Self(Opening::for_tunnel(op, slot.clone())?, Opening::for_tunnel(op, slot)?))
    }

    /// Gives the handles of its reader and its writer.
    pub(super) fn open(self, op: &Op, socket: TcpStream) -> Outcome<(String, String)> {
        // A connection works without it, only more slowly.
        _ = socket.set_nodelay(true);
        let ((input, output), frame_bytes) =
            (socket.into_split(), op.limits().max_transfer_frame_bytes);
        let (reader, _) =
            self.0.start(op, Direction::Read, |transfer| send(input, transfer, frame_bytes))?;
        let (writer, _) =
            self.1.start(op, Direction::Write, |transfer| receive(output, transfer))?;
        Ok((reader, writer))
    }
}

async fn send(
    mut socket: OwnedReadHalf,
    transfer: Arc<Transfer>,
    frame_bytes: u64,
) -> Result<(), Reset> {
    loop {
        let most = transfer.room(frame_bytes).await.min(CHUNK_BYTES);
        match read(&mut socket, most).await {
            Ok(chunk) if chunk.is_empty() => break,
            Ok(chunk) => transfer.send_chunk(chunk)?,
            Err(_) => {
                // A server may answer and then reset, and its answer must still arrive.
                transfer.wait(|state| state.window.is_settled().then_some(())).await;
                return Err(Reset::Source);
            }
        }
    }
    transfer.wait(|state| state.may_end().then_some(())).await;
    transfer.finish(Kind::End, true);
    Ok(())
}

async fn read(socket: &mut OwnedReadHalf, most: u64) -> std::io::Result<Bytes> {
    // An idle tunnel holds no buffer.
    socket.readable().await?;
    let mut chunk = BytesMut::with_capacity(size(most));
    socket.take(most).read_buf(&mut chunk).await?;
    Ok(chunk.freeze())
}

async fn receive(mut socket: OwnedWriteHalf, transfer: Arc<Transfer>) -> Result<(), Reset> {
    while let Some(chunk) = transfer.next_received().await {
        socket.write_all(&chunk).await.map_err(|_| Reset::Source)?;
        transfer.give_credit(chunk.len());
    }
    // The server may have closed first.
    _ = socket.shutdown().await;
    transfer.finish(Kind::EndAck, false);
    Ok(())
}

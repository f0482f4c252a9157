//! The stdio framing, over any pair of byte streams.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::frame::Message;
use eip_spec::stdio::Decoder;
use tokio::io::{AsyncRead, AsyncWrite};

use super::link::{Incoming, Link};
use crate::Error;
use crate::base::framing::{Reader, write};
use crate::base::{Caller, size};
use crate::server::device::Device;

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
    let limits = &device.settings().limits;
    let decoder =
        Decoder::new(size(limits.max_request_bytes), size(limits.max_transfer_frame_bytes));
    let (mut link, outgoing) = Link::new(device.clone(), "pipe", Caller::default());
    let mut writing = pin!(write(outgoing, output));
    let result = tokio::select! {
        result = link.serve(Reader::new(input, decoder)) => result,
        result = &mut writing => return result.map_err(Error::during("cannot write to the host")),
    };
    drop(link);
    let farewell = async {
        if at_end == AtEnd::Stop || device.sessions.stopping.is_cancelled() {
            device.sessions.drain().await;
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

impl<R: AsyncRead + Unpin> Incoming for Reader<R> {
    async fn next(&mut self, is_sessionless: bool) -> Result<Option<Message>, Error> {
        self.decoder.expect_sessionless(is_sessionless);
        self.read().await.map_err(Error::during("cannot read from the host"))
    }
}

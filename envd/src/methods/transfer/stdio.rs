//! A command's input and output as transfers, for more than calls carry well.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use eip_spec::frame::{Kind, Reset};
use eip_spec::types::{
    XOutputOpenReader, XOutputOpenReaderResult, XProcessOpenStdin, XProcessOpenStdinResult,
};

use super::Opening;
use super::state::{Direction, Transfer};
use crate::base::Outcome;
use crate::base::quota::Resource;
use crate::methods::Op;
use crate::methods::command::{InputTap, OutputTap};

/// Like a tunnel, it lasts for as long as the command does.
fn opening(op: &Op) -> Outcome<Opening> {
    Opening::for_tunnel(op, op.resources.reserve(Resource::Tunnels, 1)?.into())
}

pub(crate) async fn open_output(
    op: Op,
    params: XOutputOpenReader,
) -> Outcome<XOutputOpenReaderResult> {
    let tap = OutputTap::open(&op, &params.reference, params.start_offset)?;
    let range = params.start_offset..params.end_offset.unwrap_or(u64::MAX);
    let frame_bytes = op.limits().max_transfer_frame_bytes;
    let pump = async move |transfer: Arc<Transfer>| {
        tokio::select! {
            sent = send(&tap, range.clone(), &transfer, frame_bytes) => sent,
            never = pace(&tap, range.start, &transfer) => never,
        }
    };
    let (reader, _) = opening(&op)?.start(&op, Direction::Read, pump)?;
    Ok(XOutputOpenReaderResult::new(reader))
}

async fn send(
    tap: &OutputTap,
    mut range: Range<u64>,
    transfer: &Transfer,
    frame_bytes: u64,
) -> Result<(), Reset> {
    loop {
        let most = transfer.room(frame_bytes).await;
        if range.is_empty() {
            break;
        }
        let reading = tap.read(range.start, most.min(range.end - range.start));
        let chunk = reading.await.map_err(|_| Reset::Source)?;
        if chunk.is_empty() {
            break;
        }
        range.start += chunk.len() as u64;
        transfer.send_chunk(chunk)?;
    }
    transfer.wait(|state| state.may_end().then_some(())).await;
    transfer.finish(Kind::End, true);
    Ok(())
}

/// Only credit lets go of output, so a cut loses none.
async fn pace(tap: &OutputTap, start: u64, transfer: &Transfer) -> Result<(), Reset> {
    let mut credited = 0;
    loop {
        tap.let_go(start + credited);
        credited =
            transfer.wait(|it| Some(it.window.credited()).filter(|&now| now > credited)).await;
    }
}

pub(crate) async fn open_stdin(
    op: Op,
    params: XProcessOpenStdin,
) -> Outcome<XProcessOpenStdinResult> {
    let tap = InputTap::open(&op, &params.handle)?;
    let (writer, _) = opening(&op)?.start(&op, Direction::Write, |it| receive(tap, it))?;
    Ok(XProcessOpenStdinResult::new(writer))
}

async fn receive(tap: InputTap, transfer: Arc<Transfer>) -> Result<(), Reset> {
    while let Some(chunk) = transfer.next_received().await {
        tap.write(&chunk).await.map_err(|cause| match cause.kind() {
            io::ErrorKind::QuotaExceeded => Reset::Limit,
            _ => Reset::Source,
        })?;
        transfer.give_credit(chunk.len());
    }
    // A host whose END_ACK is lost must be able to learn that all has arrived.
    transfer.finish(Kind::EndAck, true);
    Ok(())
}

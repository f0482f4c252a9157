//! Downloads.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use eip_spec::frame::{Kind, Reset};
use eip_spec::types::*;
use eip_spec::{Cause, ErrorType};
use sha2::{Digest, Sha256};

use super::state::{Direction, Phase, Transfer};
use super::{Opening, find, invalid_handle, with_opening_hint};
use crate::base::threads::blocking;
use crate::base::{Outcome, size};
use crate::methods::files::{Operand, Staged};
use crate::methods::{Op, files};

pub(super) struct Download {
    file: File,
    /// What is left to send, at most.
    range: Range<u64>,
    limit: u64,
    sent: u64,
    hasher: Sha256,
    /// Chunks that may still be on their way, oldest first. Fresh memory would cost a fault for each page.
    reusable: VecDeque<Bytes>,
}

pub(crate) async fn open_reader(op: Op, params: FileOpenReader) -> Outcome<FileOpenReaderResult> {
    let opening = Opening::new(&op, params.transfer_timeout_ms)?;
    let fence = op.fence().clone();
    let open = move || {
        let source = Operand::target(&fence, "path", params.path)?;
        source.open().map(|open| (source, open))
    };
    let (source, (file, metadata)) = blocking(open).await?;

    let ByteRange { offset, length } = params.byte_range.unwrap_or_else(ByteRange::new);
    let (stated, limit) =
        (metadata.len().saturating_sub(offset), op.limits().max_staged_file_bytes);
    if stated.min(length.unwrap_or(u64::MAX)) > limit {
        let cause = format_args!(
            "is more than {limit} bytes to download (max_staged_file_bytes); read it in ranges"
        );
        let refusal = source.refuse(ErrorType::QuotaExceeded, cause).with_cause(Cause::TooLarge);
        return Err(with_opening_hint(refusal));
    }
    // A given length reads past the stated size, which is 0 for a file in /proc.
    let end = offset.saturating_add(length.unwrap_or(stated)).min(i64::MAX.cast_unsigned());
    let download = Download::new(file, offset..end, limit);
    let frame_bytes = op.limits().max_transfer_frame_bytes;
    let (reader, expires_at) =
        opening.start(&op, Direction::Read, |transfer| download.pump(transfer, frame_bytes))?;
    Ok(FileOpenReaderResult { reader, info: source.info(&metadata), expires_at })
}

/// The archive is packed whole first, so that the reply can tell its size, or what went wrong.
pub(crate) async fn open_archive_reader(
    op: Op,
    params: XArchiveOpenReader,
) -> Outcome<XArchiveOpenReaderResult> {
    let (opening, packing) = (Opening::new(&op, None)?, op.clone());
    let pack = move || {
        let root = Operand::target(packing.fence(), "path", params.path.clone())?;
        let mut archive = Staged::for_archive(&packing, root.clone())?;
        let skipped = files::pack(&packing, &root, &params, &mut archive)?;
        Ok((root.info(&root.metadata()?), archive, skipped))
    };
    let (info, archive, (skipped, named)) = blocking(pack).await.map_err(with_opening_hint)?;
    let ((file, len), frame_bytes) = (archive.read_back()?, op.limits().max_transfer_frame_bytes);
    let download = Download::whole(file, len);
    let (reader, expires_at) = opening.start(&op, Direction::Read, async move |transfer| {
        let _charged = archive;
        download.pump(transfer, frame_bytes).await
    })?;
    Ok(XArchiveOpenReaderResult::new(
        FileOpenReaderResult { reader, info, expires_at },
        len,
        skipped,
        named,
    ))
}

pub(crate) async fn close_reader(
    op: Op,
    params: FileCloseReader,
) -> Outcome<FileCloseReaderResult> {
    find(&op, &params.reader, Direction::Read)?.update(|state| match &state.phase {
        Phase::Sent(completion) => {
            let result = FileCloseReaderResult::new(completion.clone());
            state.closed_by = Some((op.context.operation_id.clone(), completion.clone()));
            state.end(Ok(()));
            Ok(result)
        }
        _ if let Some((id, completion)) = &state.closed_by
            && *id == op.context.operation_id =>
        {
            Ok(FileCloseReaderResult::new(completion.clone()))
        }
        Phase::Over(Ok(())) => Err(invalid_handle(Direction::Read, "is closed already")),
        Phase::Over(Err(reset)) => {
            Err(invalid_handle(Direction::Read, format_args!("was reset: {reset}")))
        }
        _ => Err(invalid_handle(
            Direction::Read,
            "has not reached its end; send RESET to leave early",
        )),
    })
}

impl Download {
    fn new(file: File, range: Range<u64>, limit: u64) -> Self {
        Self { file, range, limit, sent: 0, hasher: Sha256::new(), reusable: VecDeque::new() }
    }

    pub(super) fn whole(file: File, len: u64) -> Self {
        Self::new(file, 0..len, len)
    }

    /// Reads and hashes on a thread, while the carrier sends.
    pub(super) async fn pump(
        mut self,
        transfer: Arc<Transfer>,
        frame_bytes: u64,
    ) -> Result<(), Reset> {
        loop {
            let chunk_bytes = transfer.room(frame_bytes).await;
            if self.range.is_empty() {
                break;
            }
            let transfer = transfer.clone();
            let send = move || Ok(self.send_burst(&transfer, chunk_bytes, frame_bytes));
            self = blocking(send).await.map_err(|_| Reset::Internal)??;
        }
        transfer.wait(|state| state.may_end().then_some(())).await;
        transfer.update(|state| {
            if let Phase::Streaming = state.phase {
                state.phase = Phase::Sent(ReadCompletion::new(
                    self.sent,
                    ContentDigest::sha256(self.hasher.finalize()),
                ));
                transfer.send(state, self.sent, Kind::End);
            }
        });
        Ok(())
    }

    /// Sends a chunk, and goes on while there is room. It never waits for the peer, so a slow one holds no thread.
    fn send_burst(
        mut self,
        transfer: &Transfer,
        first_bytes: u64,
        frame_bytes: u64,
    ) -> Result<Self, Reset> {
        let mut room = Some(first_bytes);
        while let Some(most) = room.filter(|_| !self.range.is_empty()) {
            let chunk = self.read(most)?;
            if chunk.is_empty() {
                self.range.end = self.range.start;
                break;
            }
            transfer.send_chunk(chunk.clone())?;
            self.hasher.update(&chunk);
            self.reusable.push_back(chunk);
            room = transfer.room_now(frame_bytes);
        }
        Ok(self)
    }

    fn read(&mut self, most: u64) -> Result<Bytes, Reset> {
        let free = self.reusable.pop_front_if(|chunk| chunk.is_unique());
        let mut chunk = free.map(Vec::from).unwrap_or_default();
        chunk.resize(size(most.min(self.range.end - self.range.start)), 0);
        let len = self.file.read_at(&mut chunk, self.range.start).map_err(|_| Reset::Source)?;
        chunk.truncate(len);
        self.range.start += len as u64;
        self.sent += len as u64;
        if self.sent > self.limit { Err(Reset::Limit) } else { Ok(chunk.into()) }
    }
}

//! Uploads.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use eip_spec::credit::WINDOW;
use eip_spec::frame::{Kind, Reset};
use eip_spec::types::*;
use eip_spec::{Error, ErrorType, RetryHint};
use sha2::{Digest, Sha256};

use super::state::{Direction, Phase, Transfer};
use super::{Opening, find, invalid_handle, with_opening_hint};
use crate::base::Outcome;
use crate::base::threads::blocking;
use crate::methods::files::{Operand, Staged};
use crate::methods::{Op, files};

/// The disk starts on each stretch of this size while the next one arrives.
const WRITEBACK_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub(super) struct Upload {
    staged: Staged,
    purpose: Purpose,
    written: u64,
    hasher: Sha256,
}

/// What the commit does with the bytes.
#[derive(Debug)]
pub(super) enum Purpose {
    Publish {
        executable: Option<bool>,
    },
    Unpack,
    /// As the parcel with this name.
    #[cfg(feature = "checkpoints")]
    Keep(String),
}

pub(crate) async fn open_writer(op: Op, params: FileOpenWriter) -> Outcome<FileOpenWriterResult> {
    let FileOpenWriter { path, mode, executable, transfer_timeout_ms } = params;
    let stage = move |op: &Op| Staged::create(op, Operand::to_change(op, "path", path)?, mode);
    open(op, transfer_timeout_ms, Purpose::Publish { executable }, stage).await
}

pub(crate) async fn open_saving_writer(
    op: Op,
    params: XFileOpenWriter,
) -> Outcome<FileOpenWriterResult> {
    let stage = move |op: &Op| {
        let file = Operand::to_save(op, "path", params.path)?;
        let mut staged = Staged::to_save(op, file, params.permissions, params.expected_digest)?;
        staged.keep_holes(params.sparse);
        Ok(staged)
    };
    open(op, None, Purpose::Publish { executable: None }, stage).await
}

pub(crate) async fn open_archive_writer(
    op: Op,
    params: XArchiveOpenWriter,
) -> Outcome<FileOpenWriterResult> {
    let stage = move |op: &Op| {
        Staged::for_archive(op, Operand::entry(op.fence(), "path", params.path, Access::ReadOnly)?)
    };
    open(op, None, Purpose::Unpack, stage).await
}

pub(super) async fn open(
    op: Op,
    timeout_ms: Option<u64>,
    purpose: Purpose,
    stage: impl FnOnce(&Op) -> Outcome<Staged> + Send + 'static,
) -> Outcome<FileOpenWriterResult> {
    let (opening, staging) = (Opening::new(&op, timeout_ms)?, op.clone());
    let staged = blocking(move || stage(&staging)).await.map_err(with_opening_hint)?;
    let max_transfer_bytes = staged.room();
    let upload = Box::new(Upload { staged, purpose, written: 0, hasher: Sha256::new() });
    let (writer, expires_at) =
        opening.start(&op, Direction::Write, |transfer| upload.pump(transfer))?;
    Ok(FileOpenWriterResult { writer, max_transfer_bytes, expires_at })
}

pub(crate) async fn abort_writer(
    op: Op,
    params: FileAbortWriter,
) -> Outcome<FileAbortWriterResult> {
    let transfer = find(&op, &params.writer, Direction::Write)?;
    Ok(FileAbortWriterResult::new(transfer.update(|state| match state.phase {
        Phase::Committing => AbortStatus::CommitInProgress,
        Phase::Over(Ok(())) => AbortStatus::AlreadyCommitted,
        Phase::Over(Err(_)) => AbortStatus::AlreadyAborted,
        _ => {
            transfer.abort_in(state, Reset::Cancelled);
            AbortStatus::Aborted
        }
    })))
}

pub(crate) async fn commit_writer(
    op: Op,
    params: FileCommitWriter,
) -> Outcome<FileCommitWriterResult> {
    let transfer = find(&op, &params.writer, Direction::Write)?;
    let upload =
        transfer.update(|state| match std::mem::replace(&mut state.phase, Phase::Committing) {
            Phase::Sealed(upload) => Ok(upload),
            other => {
                state.phase = other;
                Err(match state.phase {
                    Phase::Committing | Phase::Over(Ok(())) => {
                        invalid_handle(Direction::Write, "has had its commit")
                    }
                    Phase::Over(Err(reset)) => {
                        invalid_handle(Direction::Write, format_args!("was reset: {reset}"))
                    }
                    _ => invalid_handle(Direction::Write, "has not acknowledged its end"),
                })
            }
        })?;
    let result = blocking(move || upload.commit(&op, params)).await;
    transfer.update(|state| {
        state.peer = None;
        state.end(result.as_ref().map(drop).map_err(|_| Reset::Cancelled));
    });
    result
}

impl Upload {
    /// One thread writes what has arrived and another hashes it, while the carrier receives more.
    async fn pump(mut self: Box<Self>, transfer: Arc<Transfer>) -> Result<(), Reset> {
        loop {
            let chunks = transfer.wait(|state| {
                let is_due = !state.received.is_empty() || matches!(state.phase, Phase::Ending);
                // Half a window, so that the peer can send the other half meanwhile.
                let batch = state.received.len().min(WINDOW / 2);
                is_due.then(|| state.received.drain(..batch).collect::<Arc<[_]>>())
            });
            let chunks = chunks.await;
            if chunks.is_empty() {
                break;
            }
            let (mut hasher, hashed) = (std::mem::take(&mut self.hasher), chunks.clone());
            let hash = blocking(move || {
                hashed.iter().for_each(|chunk| hasher.update(chunk));
                Ok(hasher)
            });
            let write = blocking(move || Ok(self.write(&chunks).map(|ends| (self, ends))));
            let (written, hasher) = tokio::try_join!(write, hash).map_err(|_| Reset::Internal)?;
            let ends;
            (self, ends) = written?;
            self.hasher = hasher;
            transfer.update(|state| {
                for end in ends {
                    // These are our own offsets, which are in order.
                    _ = state.window.credit(end);
                    transfer.send(state, end, Kind::Credit);
                }
            });
        }
        transfer.update(|state| {
            if let Phase::Ending = state.phase {
                transfer.send(state, self.written, Kind::EndAck);
                state.phase = Phase::Sealed(self);
            }
        });
        Ok(())
    }

    /// Gives the offset at which each chunk ends.
    fn write(&mut self, chunks: &[Bytes]) -> Result<Vec<u64>, Reset> {
        let (before, mut ends) = (self.written, Vec::new());
        for chunk in chunks {
            self.staged.write_all(chunk).map_err(|cause| {
                match self.staged.destination.failed(cause).kind() {
                    ErrorType::QuotaExceeded => Reset::Limit,
                    _ => Reset::Source,
                }
            })?;
            self.written += chunk.len() as u64;
            ends.push(self.written);
        }
        if before / WRITEBACK_BYTES != self.written / WRITEBACK_BYTES
            && matches!(self.purpose, Purpose::Publish { .. })
        {
            self.staged.start_writeback();
        }
        Ok(ends)
    }

    fn commit(self, op: &Op, params: FileCommitWriter) -> Outcome<FileCommitWriterResult> {
        let Self { staged, purpose, written, hasher } = self;
        let FileCommitWriter { transferred_bytes, transfer_digest, .. } = params;
        if (transferred_bytes, &transfer_digest)
            != (written, &ContentDigest::sha256(hasher.finalize()))
        {
            let field =
                if transferred_bytes == written { "transfer_digest" } else { "transferred_bytes" };
            let why = format!("{field}: does not match the {written} bytes that arrived");
            return Err(Error::new(ErrorType::IntegrityMismatch, why).with_field(field));
        }
        let destination = staged.destination.clone();
        let metadata = match purpose {
            Purpose::Unpack => files::unpack(op, staged.read_back()?.0, &destination)?,
            #[cfg(feature = "checkpoints")]
            Purpose::Keep(name) => {
                let metadata = staged.read_back()?.0.metadata();
                op.resources.parcels.lock().keep(name, staged);
                metadata.map_err(|cause| destination.failed(cause))?
            }
            Purpose::Publish { executable } => {
                staged.publish_in_turn(op, executable).map_err(|mut error| {
                    // The mode held when the writer was opened, so the destination has changed since.
                    if matches!(error.kind(), ErrorType::Conflict | ErrorType::NotFoundOrDenied) {
                        (error.data.error_type, error.data.retry_hint) =
                            (ErrorType::Conflict, RetryHint::AfterRefresh);
                    }
                    error
                })?
            }
        };
        let info = destination.info(&metadata);
        Ok(FileCommitWriterResult {
            info,
            transferred_bytes,
            transfer_digest,
            receipt: op.succeeded(),
        })
    }
}

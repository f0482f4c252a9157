//! `file.write_text`, `file.patch_text` and `file.copy`.

use std::fs::Metadata;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::MetadataExt;

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};

use super::diff::Diff;
use super::stage;
use super::text::{BUFFER_BYTES, TextReader};
use super::turn::Turn;
use super::{Operand, Staged};
use crate::base::Outcome;
use crate::base::runtime_dir::AppendRecord;
use crate::methods::Op;
use crate::sys;

const PAGE_BYTES: u64 = 4096;

pub(crate) fn write_text(op: &Op, params: FileWriteText) -> Outcome<FileWriteTextResult> {
    let FileWriteText { path, mode, text, executable } = params;
    let file = Operand::to_change(op, "path", path)?;
    if text.contains('\0') {
        let why = "text: must not contain NUL; upload binary content with `file.open_writer`";
        return Err(Error::new(ErrorType::Unsupported, why).with_field("text"));
    }
    let turn = Turn::take(op, &file)?;
    let metadata = if mode == WriteMode::Append {
        append(op, &file, &text, executable)?
    } else {
        let mut staged = Staged::create_briefly(op, file.clone(), mode)?;
        staged.write_all(text.as_bytes()).map_err(|cause| file.failed(cause))?;
        staged.publish(op, &turn, executable)?
    };
    Ok(FileWriteTextResult::new(file.info(&metadata), text.len() as u64, op.succeeded()))
}

/// In place, so that a process which has the file open is not cut off from it.
fn append(op: &Op, file: &Operand, text: &str, executable: Option<bool>) -> Outcome<Metadata> {
    let failed = |cause| file.failed(cause);
    stage::existing(file, WriteMode::Append)?;
    let mut open =
        sys::without_following().read(true).append(true).open(file.path()).map_err(failed)?;
    file.expect_file(open.metadata().map_err(failed)?)?;
    let mut old_text = BufReader::with_capacity(BUFFER_BYTES, TextReader::new(op, &open));
    io::copy(&mut old_text, &mut io::sink()).map_err(failed)?;

    let (old, limit) = (open.metadata().map_err(failed)?, op.limits().max_file_bytes);
    if old.len() + text.len() as u64 > limit {
        return Err(stage::too_large(file, limit));
    }
    eip_files::reserve(&open, old.len(), text.len() as u64).map_err(failed)?;
    // A kill can stop a write only between two pages. A full runtime disk must not stop it at all.
    let can_tear = old.len() % PAGE_BYTES + text.len() as u64 > PAGE_BYTES;
    let _record = can_tear.then(|| {
        AppendRecord::create(&op.common().runtime, &open, file.path(), text)
            .inspect_err(|cause| tracing::warn!(%cause, "cannot record an append"))
    });
    if executable.is_some() {
        open.set_permissions(stage::with_executable(old.mode() & 0o777, executable))
            .map_err(failed)?;
    }
    let mut rest = text.as_bytes();
    let mut write = || {
        while !rest.is_empty() {
            match open.write(rest)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                len => rest = &rest[len..],
            }
        }
        open.sync_all()?;
        open.metadata()
    };
    write().map_err(|cause| {
        // If this fails, so did the change of mode that it undoes.
        _ = open.set_permissions(old.permissions());
        // At any other length a process has appended too, and its bytes must stay.
        let with_ours = old.len() + (text.len() - rest.len()) as u64;
        let is_undone = with_ours == old.len()
            || open.metadata().is_ok_and(|now| now.len() == with_ours)
                && open.set_len(old.len()).is_ok();
        if is_undone {
            return failed(cause);
        }
        let cause = eip_files::in_words(&cause);
        file.refuse(ErrorType::UnknownOutcome, format_args!("may hold part of the text: {cause}"))
    })
}

pub(crate) fn patch_text(op: &Op, params: FilePatchText) -> Outcome<FilePatchTextResult> {
    let diff = Diff::parse(&params.patch)?;
    let spelled = Operand::target(op.fence(), "path", params.path)?;
    // A link stays, and its target is patched.
    let file = Operand::to_change(op, "path", spelled.resolve()?)?;
    let turn = Turn::take(op, &file)?;
    let (old, _) = file.open()?;
    let mut staged = Staged::create(op, file.clone(), WriteMode::Replace)?;
    let old = BufReader::with_capacity(BUFFER_BYTES, TextReader::new(op, old));
    let mut new = BufWriter::with_capacity(BUFFER_BYTES, &mut staged);
    diff.apply(old, &mut new).and_then(|()| new.flush()).map_err(|cause| file.failed(cause))?;
    drop(new);
    let metadata = staged.publish(op, &turn, None)?;
    Ok(FilePatchTextResult::new(spelled.info(&metadata), diff.hunk_count(), op.succeeded()))
}

pub(crate) fn copy(op: &Op, params: FileCopy) -> Outcome<FileCopyResult> {
    let (source, metadata) = Operand::target(op.fence(), "source", params.source)?.open()?;
    let destination = Operand::to_change(op, "destination", params.destination)?;
    let mode = if params.replace { WriteMode::Upsert } else { WriteMode::Create };
    let mut staged = Staged::create(op, destination.clone(), mode)?;
    staged.bits = Some(metadata.mode());
    let bytes_copied = staged.copy_from(op, &source, metadata.len())?;
    let destination = destination.info(&staged.publish_in_turn(op, None)?);
    Ok(FileCopyResult { destination, bytes_copied, receipt: op.succeeded() })
}

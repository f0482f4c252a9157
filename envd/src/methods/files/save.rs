//! `x.file.save`, `x.file.copy` and `x.file.stat`.

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;

use eip_spec::ErrorType;
use eip_spec::types::{
    FileMkdir, FilePath, XFileCopy, XFileSave, XFileSaved, XFileStat, XFileStatResult,
};

use super::tree::make_folders;
use super::{Operand, Staged};
use crate::base::Outcome;
use crate::methods::Op;

/// So much of a file shows what encoding and line endings it has.
const SAMPLE_BYTES: u64 = 64 << 10;

pub(crate) fn save_text(op: &Op, params: XFileSave) -> Outcome<XFileSaved> {
    if params.only_over_plain_text {
        check_plain(op, params.path.clone())?;
    }
    if params.parents
        && let Ok(folder) = params.path.path.join("..")
    {
        make_folders(op, &FileMkdir { path: folder.into(), parents: true, exist_ok: true })?;
    }
    let file = Operand::to_save(op, "path", params.path.clone())?;
    let mut staged = Staged::to_save(op, file.clone(), 0o666, params.expected_digest)?;
    staged.write_all(params.text.as_bytes()).map_err(|cause| file.failed(cause))?;
    Ok(XFileSaved::new(file.info(&staged.publish_in_turn(op, None)?)))
}

/// What cannot be opened has nothing to keep, or is refused by the save itself.
fn check_plain(op: &Op, path: FilePath) -> Outcome<()> {
    let Ok(file) = Operand::target(op.fence(), "path", path) else { return Ok(()) };
    let Ok((content, _)) = file.open() else { return Ok(()) };
    let mut start = Vec::new();
    content.take(SAMPLE_BYTES).read_to_end(&mut start).map_err(|cause| file.failed(cause))?;
    let is_utf8 = match str::from_utf8(&start) {
        Ok(_) => true,
        // The end of the sample may have split a character.
        Err(fault) => fault.error_len().is_none() && start.len() as u64 == SAMPLE_BYTES,
    };
    if is_utf8 && !start.contains(&b'\r') && !start.starts_with("\u{feff}".as_bytes()) {
        return Ok(());
    }
    Err(file.refuse(ErrorType::Conflict, "has a CR, a BOM or bytes that are not UTF-8"))
}

pub(crate) fn save_copy(op: &Op, params: XFileCopy) -> Outcome<XFileSaved> {
    let (source, metadata) = Operand::target(op.fence(), "source", params.source)?.open()?;
    let file = Operand::to_save(op, "destination", params.destination)?;
    let mut staged = Staged::to_save(op, file.clone(), metadata.mode() & 0o777, None)?;
    staged.keep_holes(eip_files::has_holes(&metadata));
    staged.copy_from(op, &source, metadata.len())?;
    Ok(XFileSaved::new(file.info(&staged.publish_in_turn(op, None)?)))
}

pub(crate) fn stat_for_copy(op: &Op, params: XFileStat) -> Outcome<XFileStatResult> {
    let file = Operand::target(op.fence(), "path", params.path)?;
    let metadata = file.metadata()?;
    let sparse = eip_files::has_holes(&metadata);
    Ok(XFileStatResult::new(file.info(&metadata), metadata.mode() & 0o777, sparse))
}

//! `x.file.save`, `x.file.copy` and `x.file.stat`.

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use eip_spec::types::{XFileCopy, XFileSave, XFileSaved, XFileStat, XFileStatResult};

use super::{Operand, Staged};
use crate::base::Outcome;
use crate::methods::Op;

pub(crate) fn save_text(op: &Op, params: XFileSave) -> Outcome<XFileSaved> {
    let file = Operand::to_save(op, "path", params.path.clone())?;
    let mut staged = Staged::to_save(op, file.clone(), 0o666, params.expected_digest)?;
    staged.write_all(params.text.as_bytes()).map_err(|cause| file.failed(cause))?;
    Ok(XFileSaved::new(file.info(&staged.publish_in_turn(op, None)?)))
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

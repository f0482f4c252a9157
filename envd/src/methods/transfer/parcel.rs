//! Downloads and uploads of parcels.

use eip_spec::types::{
    FileOpenReaderResult, FileOpenWriterResult, XParcelOpenReader, XParcelOpenWriter,
};

use super::reader::Download;
use super::writer::{self, Purpose};
use super::{Direction, Opening};
use crate::base::Outcome;
use crate::methods::Op;
use crate::methods::checkpoints::spool;

pub(crate) async fn open_parcel_reader(
    op: Op,
    params: XParcelOpenReader,
) -> Outcome<FileOpenReaderResult> {
    let opening = Opening::new(&op, None)?;
    let parcel = op.resources.parcels.lock().get(&params.name)?;
    let ((file, len), spelled) = (parcel.read_back()?, &parcel.destination);
    let info = spelled.info(&file.metadata().map_err(|cause| spelled.failed(cause))?);
    let (download, frame_bytes) =
        (Download::whole(file, len), op.limits().max_transfer_frame_bytes);
    let (reader, expires_at) = opening.start(&op, Direction::Read, async move |transfer| {
        let _charged = parcel;
        download.pump(transfer, frame_bytes).await
    })?;
    Ok(FileOpenReaderResult { reader, info, expires_at })
}

pub(crate) async fn open_parcel_writer(
    op: Op,
    params: XParcelOpenWriter,
) -> Outcome<FileOpenWriterResult> {
    writer::open(op, None, Purpose::Keep(params.name), spool).await
}

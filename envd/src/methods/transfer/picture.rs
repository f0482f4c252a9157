//! Downloads of the desktop's pictures.

use std::fs::File;

use eip_spec::Timestamp;
use eip_spec::types::{ComputerCloseObservation, FileCloseReader, FileCloseReaderResult};

use super::reader::Download;
use super::{Direction, Opening, close_reader, invalid_handle};
use crate::base::Outcome;
use crate::methods::Op;

const MARK: &str = "-of-picture";

/// The capacity for a picture's download, taken before the picture is.
pub(crate) struct PictureOpening(Opening);

impl PictureOpening {
    pub(crate) fn new(op: &Op) -> Outcome<Self> {
        Ok(Self(Opening { mark: MARK, ..Opening::new(op, None)? }))
    }

    /// Gives the reader and its expiry.
    pub(crate) fn start(self, op: &Op, file: File, len: u64) -> Outcome<(String, Timestamp)> {
        let (download, frame_bytes) =
            (Download::whole(file, len), op.limits().max_transfer_frame_bytes);
        self.0.start(op, Direction::Read, |transfer| download.pump(transfer, frame_bytes))
    }
}

pub(crate) async fn close_picture(
    op: Op,
    ComputerCloseObservation { reader }: ComputerCloseObservation,
) -> Outcome<FileCloseReaderResult> {
    if !reader.contains(MARK) {
        return Err(invalid_handle(Direction::Read, "is not that of a picture"));
    }
    close_reader(op, FileCloseReader::new(reader)).await
}

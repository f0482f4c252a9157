//! Sparse files.

use std::fs::{File, Metadata};
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

const BLOCK_BYTES: usize = 4096;

/// Whether a file takes less room than its length needs. A copy of it should keep its holes.
pub fn has_holes(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.blocks() < metadata.len() / 512
}

/// Adds to the end of a file, and leaves a hole for each block of zeros.
pub(crate) struct Sparsely<'a>(pub(crate) &'a File);

impl Write for Sparsely<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
        let is_blank = |piece: &[u8]| piece == &ZEROS[..piece.len()];
        let start = self.0.stream_position()?;
        let to_boundary = BLOCK_BYTES - usize::try_from(start % BLOCK_BYTES as u64).unwrap_or(0);
        let (first, rest) = bytes.split_at(to_boundary.min(bytes.len()));
        let is_hole = is_blank(first);
        let alike = rest.chunks(BLOCK_BYTES).take_while(|block| is_blank(block) == is_hole);
        let len = first.len() + alike.map(<[u8]>::len).sum::<usize>();
        if !is_hole {
            return self.0.write(&bytes[..len]);
        }
        let end = self.0.seek(io::SeekFrom::Start(start + len as u64))?;
        self.0.set_len(end).map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The stretches of the first `len` bytes that hold data. Past `most` of them, the rest is one.
pub(crate) fn data_ranges(file: &File, len: u64, most: usize) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut end = 0;
    while end < len {
        let start = match seek(file, SeekFrom::Data(end)) {
            Ok(start) if start < len => start,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(cause) => return Err(cause.into()),
        };
        let hole = if ranges.len() < most { seek(file, SeekFrom::Hole(start))? } else { len };
        end = hole.max(start + 1).next_multiple_of(512).min(len);
        ranges.push(start - start % 512..end);
    }
    Ok(ranges)
}

//! Making a tar archive.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::holes::{data_ranges, has_holes};
use crate::in_words;

/// So many fit in what [`unpack`](crate::unpack) allows for one entry's headers.
const MAX_DATA_RANGES: usize = 20_000;

/// Packs files, folders and symbolic links, with their permission bits and times.
pub struct Packer<W: Write> {
    archive: tar::Builder<W>,
    keeps_holes: bool,
}

enum Entry {
    Folder,
    Link(PathBuf),
    File(File),
    Other,
}

impl<W: Write> Packer<W> {
    /// Starts with the folder that the archive stands for. With `keeps_holes`, a sparse file becomes an
    /// entry of GNU's sparse kind.
    pub fn new(out: W, root: &Metadata, keeps_holes: bool) -> io::Result<Self> {
        let mut archive = tar::Builder::new(out);
        archive.append_data(&mut header(root), ".", io::empty())?;
        Ok(Self { archive, keeps_holes })
    }

    /// Adds what is at `path` under `name`. If that cannot be packed, it is left out, and this says why.
    pub fn add(&mut self, name: &Path, path: &Path) -> io::Result<Option<String>> {
        let (entry, metadata) = match look(path) {
            Ok(found) => found,
            Err(cause) => {
                return match Errno::from_io_error(&cause) {
                    Some(Errno::MFILE | Errno::NFILE) => Err(cause),
                    _ => Ok(Some(in_words(&cause))),
                };
            }
        };
        let mut header = header(&metadata);
        match entry {
            Entry::Folder => self.archive.append_data(&mut header, name, io::empty())?,
            // The library tidies a target that fits in the header, unless it is set like this.
            Entry::Link(target) => {
                match header.set_link_name_literal(target.as_os_str().as_bytes()) {
                    Ok(()) => self.archive.append_data(&mut header, name, io::empty())?,
                    Err(_) => self.archive.append_link(&mut header, name, target)?,
                }
            }
            Entry::File(file) => self.add_file(header, name, &file, &metadata)?,
            Entry::Other => return Ok(Some(Self::unfit(&metadata).into())),
        }
        Ok(None)
    }

    fn unfit(metadata: &Metadata) -> &'static str {
        match metadata.file_type() {
            kind if kind.is_fifo() => "it is a named pipe",
            kind if kind.is_socket() => "it is a socket",
            _ => "it is a device",
        }
    }

    fn add_file(
        &mut self,
        mut header: Header,
        name: &Path,
        file: &File,
        metadata: &Metadata,
    ) -> io::Result<()> {
        let len = metadata.len();
        let is_sparse = self.keeps_holes && has_holes(metadata);
        // A filesystem that cannot tell where the holes are gets a plain entry.
        let sparse = is_sparse.then(|| data_ranges(file, len, MAX_DATA_RANGES).ok()).flatten();
        let map = sparse.as_ref().map(|ranges| map_holes(&mut header, ranges, len));
        let mut ranges = sparse.unwrap_or_else(|| std::iter::once(0..len).collect());
        ranges.reverse();
        let content = Ranges { file, ranges, name };
        self.archive.append_data(&mut header, name, map.unwrap_or_default().chain(content))
    }

    /// Ends the archive.
    pub fn finish(self) -> io::Result<W> {
        self.archive.into_inner()
    }
}

fn look(path: &Path) -> io::Result<(Entry, Metadata)> {
    let metadata = fs::symlink_metadata(path)?;
    if metadata.is_symlink() {
        return Ok((Entry::Link(fs::read_link(path)?), metadata));
    }
    if !metadata.is_file() {
        return Ok((if metadata.is_dir() { Entry::Folder } else { Entry::Other }, metadata));
    }
    // It may have become something else since.
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(open(path, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    Ok((if metadata.is_file() { Entry::File(file) } else { Entry::Other }, metadata))
}

fn header(metadata: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_metadata_in_mode(metadata, tar::HeaderMode::Deterministic);
    header.set_mode(metadata.mode() & 0o777);
    header.set_mtime(metadata.mtime().max(0).unsigned_abs());
    header
}

/// Makes `header` that of a sparse file, and gives the blocks that must follow it.
fn map_holes(header: &mut Header, ranges: &[Range<u64>], len: u64) -> io::Cursor<Vec<u8>> {
    header.set_entry_type(EntryType::GNUSparse);
    header.set_size(ranges.iter().map(|range| range.end - range.start).sum());
    // An empty range marks the end of a last hole.
    let mut rest = ranges.iter().cloned().chain(std::iter::once(len..len)).peekable();
    let mut fill = |slots: &mut [GnuSparseHeader]| {
        for (slot, range) in slots.iter_mut().zip(&mut rest) {
            slot.set_offset(range.start);
            slot.set_length(range.end - range.start);
        }
        rest.peek().is_some()
    };
    let header = header.as_gnu_mut().expect("it was made as GNU's");
    let mut has_more = fill(&mut header.sparse);
    header.set_real_size(len);
    header.set_is_extended(has_more);
    let mut blocks = Vec::new();
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        has_more = fill(&mut block.sparse);
        block.set_is_extended(has_more);
        blocks.extend(block.as_bytes());
    }
    io::Cursor::new(blocks)
}

/// Reads parts of a file, one after another.
struct Ranges<'a> {
    file: &'a File,
    /// The next one is last.
    ranges: Vec<Range<u64>>,
    name: &'a Path,
}

impl Read for Ranges<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.ranges.pop_if(|range| range.is_empty());
        let Some(range) = self.ranges.last_mut() else { return Ok(0) };
        let wanted = buffer.len().min((range.end - range.start).try_into().unwrap_or(usize::MAX));
        let len = self.file.read_at(&mut buffer[..wanted], range.start)?;
        if len == 0 && wanted > 0 {
            let why = format!("{:?} shrank while it was read", self.name);
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, why));
        }
        range.start += len as u64;
        Ok(len)
    }
}

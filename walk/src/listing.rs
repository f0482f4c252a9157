//! The names of one folder, in order.
//!
//! A folder can hold more names than memory should. They are sorted in runs, which go to a scratch
//! file and are merged as they are read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::{File, FileType};
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

const RUN_BYTES: usize = 2 << 20;
const READ_BYTES: usize = 4 << 10;

/// What an entry is, without following a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A FIFO, a socket or a device.
    Other,
}

impl Kind {
    const ALL: [Self; 4] = [Self::File, Self::Folder, Self::Link, Self::Other];
}

impl From<FileType> for Kind {
    fn from(file_type: FileType) -> Self {
        match file_type {
            file if file.is_file() => Self::File,
            folder if folder.is_dir() => Self::Folder,
            link if link.is_symlink() => Self::Link,
            _ => Self::Other,
        }
    }
}

/// Records in order. Each is a name, a NUL, and the name's kind.
type Run = Box<dyn BufRead + Send>;

/// Takes names in any order.
pub(crate) struct Sorter {
    records: Vec<u8>,
    /// Where each record starts and ends.
    spans: Vec<(usize, usize)>,
    listing: Listing,
    scratch_folder: PathBuf,
    scratch: Option<Arc<File>>,
    scratch_len: u64,
}

impl Sorter {
    pub(crate) fn new(scratch_folder: PathBuf) -> Self {
        Self {
            records: Vec::new(),
            spans: Vec::new(),
            listing: Listing::default(),
            scratch_folder,
            scratch: None,
            scratch_len: 0,
        }
    }

    pub(crate) fn push(&mut self, name: &[u8], kind: Kind) {
        let start = self.records.len();
        self.records.extend_from_slice(name);
        self.records.extend([0, kind as u8]);
        self.spans.push((start, self.records.len()));
        if self.records.len() >= RUN_BYTES {
            self.end_run(0);
        }
    }

    /// The listing keeps no more than `room` bytes of names in memory, if it can use the disk.
    pub(crate) fn finish(mut self, room: usize) -> io::Result<Listing> {
        self.end_run(room.max(READ_BYTES));
        for run in 0..self.listing.runs.len() {
            self.listing.pull(run)?;
        }
        Ok(self.listing)
    }

    fn end_run(&mut self, room: usize) {
        // The NUL makes a record sort as its name does.
        let record = |&(start, end): &(usize, usize)| &self.records[start..end];
        self.spans.sort_unstable_by(|one, other| record(one).cmp(record(other)));
        let mut sorted = Vec::with_capacity(self.records.len());
        self.spans.iter().for_each(|span| sorted.extend_from_slice(record(span)));
        self.records.clear();
        self.spans.clear();
        // On a full disk the run stays in memory, because that is when a listing is needed most.
        let (held, run): (_, Run) = match (sorted.len() > room).then(|| self.spill(&sorted)) {
            Some(Ok(section)) => (0, Box::new(BufReader::with_capacity(READ_BYTES, section))),
            Some(Err(_)) | None => (sorted.len(), Box::new(Cursor::new(sorted))),
        };
        self.listing.held += held;
        self.listing.runs.push(run);
    }

    fn spill(&mut self, run: &[u8]) -> io::Result<impl Read + use<>> {
        let file = match &self.scratch {
            Some(file) => file.clone(),
            None => Arc::new(tempfile::tempfile_in(&self.scratch_folder)?),
        };
        self.scratch = Some(file.clone());
        let offset = self.scratch_len;
        file.write_all_at(run, offset)?;
        self.scratch_len += run.len() as u64;
        Ok(Section { file, offset }.take(run.len() as u64))
    }
}

/// Reads a shared file from a position of its own.
struct Section {
    file: Arc<File>,
    offset: u64,
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(buffer, self.offset)?;
        self.offset += len as u64;
        Ok(len)
    }
}

/// Gives names in order.
#[derive(Default)]
pub(crate) struct Listing {
    runs: Vec<Run>,
    /// The next name of each run that has one, and that run's index.
    heads: BinaryHeap<Reverse<(Vec<u8>, Kind, usize)>>,
    /// The bytes of the runs that are in memory.
    pub(crate) held: usize,
}

impl Listing {
    pub(crate) fn next(&mut self) -> io::Result<Option<(Vec<u8>, Kind)>> {
        let Some(Reverse((name, kind, run))) = self.heads.pop() else { return Ok(None) };
        self.pull(run).map(|()| Some((name, kind)))
    }

    fn pull(&mut self, run: usize) -> io::Result<()> {
        let mut name = Vec::new();
        self.runs[run].read_until(0, &mut name)?;
        if name.pop().is_some() {
            let mut kind = [0];
            self.runs[run].read_exact(&mut kind)?;
            let kind = Kind::ALL.get(usize::from(kind[0])).ok_or(io::ErrorKind::InvalidData)?;
            self.heads.push(Reverse((name, *kind, run)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sorts 8 MB of names, and tells how many bytes stayed in memory.
    fn held_by_a_large_folder(scratch_folder: PathBuf) -> usize {
        const COUNT: usize = 40_000;
        let entry = |number: usize| (format!("{number:0200}").into_bytes(), Kind::ALL[number % 4]);
        let mut sorter = Sorter::new(scratch_folder);
        for (name, kind) in (0..COUNT).map(|number| entry(number * 7919 % COUNT)) {
            sorter.push(&name, kind);
        }
        let mut listing = sorter.finish(0).unwrap();
        assert!(std::iter::from_fn(|| listing.next().unwrap()).eq((0..COUNT).map(entry)));
        listing.held
    }

    #[test]
    fn a_large_folder_is_sorted_on_disk() {
        assert_eq!(held_by_a_large_folder(std::env::temp_dir()), 0);
    }

    #[test]
    fn without_a_disk_it_is_sorted_in_memory() {
        let missing = tempfile::tempdir().unwrap().path().join("missing");
        assert_eq!(held_by_a_large_folder(missing), 40_000 * 202);
    }
}

//! The bytes of one stream: in memory while they are few, then in a file that may be a ring.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::base::quota::Charge;
use crate::base::runtime_dir::RuntimeDir;
use crate::base::{size, tasks};
use crate::sys;

pub(super) const MAX_IN_MEMORY: u64 = 64 << 10;
/// The kernel takes milliseconds to free a file that is larger than this.
const LARGE_FILE_BYTES: u64 = 4 << 20;

/// Holds the offsets `first..end` of a stream, which are never more than `capacity`.
#[derive(Debug)]
pub(super) struct Store {
    path: PathBuf,
    capacity: u64,
    first: u64,
    end: u64,
    place: Place,
}

#[derive(Debug)]
enum Place {
    Memory(Vec<u8>, Charge),
    Ring {
        /// A finished stream holds no descriptor.
        file: Option<File>,
        /// The offset that was first written at the start of the file.
        base: u64,
    },
    Released,
}

impl Store {
    pub(super) fn new(path: PathBuf, capacity: u64, memory: Charge) -> Self {
        Self { path, capacity, first: 0, end: 0, place: Place::Memory(Vec::new(), memory) }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn first(&self) -> u64 {
        self.first
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    pub(super) fn is_on_disk(&self) -> bool {
        matches!(self.place, Place::Ring { .. })
    }

    pub(super) fn is_released(&self) -> bool {
        matches!(self.place, Place::Released)
    }

    /// Gives `len` bytes, all of which it must hold.
    pub(super) fn read(&self, offset: u64, len: u64) -> io::Result<Vec<u8>> {
        debug_assert!(len == 0 || self.first <= offset && offset + len <= self.end);
        let from_ring = |file: &File, base: u64| {
            let position = (offset - base) % self.capacity;
            let mut bytes = vec![0; size(len)];
            let (near, wrapped) = bytes.split_at_mut(size(len.min(self.capacity - position)));
            file.read_exact_at(near, position)?;
            file.read_exact_at(wrapped, 0)?;
            Ok(bytes)
        };
        match &self.place {
            _ if len == 0 => Ok(Vec::new()),
            Place::Memory(bytes, _) => Ok(bytes[size(offset - self.first)..][..size(len)].to_vec()),
            Place::Ring { file: Some(file), base } => from_ring(file, *base),
            Place::Ring { file: None, base } => from_ring(&File::open(&self.path)?, *base),
            Place::Released => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Moves up to `most` bytes from a pipe to the file, if there is one. They count once they are
    /// [accepted](Self::accept).
    pub(super) fn splice(&mut self, pipe: impl AsFd, most: usize) -> Option<io::Result<usize>> {
        let Place::Ring { file: Some(file), base } = &self.place else { return None };
        let position = (self.end - base) % self.capacity;
        let spliced =
            sys::splice_into(pipe, file, position, most.min(size(self.capacity - position)));
        Some(spliced.inspect(|&len| self.make_way_for(len)))
    }

    pub(super) fn accept(&mut self, spliced: usize) {
        self.end += spliced as u64;
    }

    /// Adds at most `capacity` bytes. After a failure it has none of them.
    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Place::Memory(held, charge) = &mut self.place {
            let fits = (held.len() + bytes.len()) as u64 <= MAX_IN_MEMORY;
            if fits && charge.grow(bytes.len() as u64).is_ok() {
                self.append_in_memory(bytes, 0);
                return Ok(());
            }
            let file = RuntimeDir::create_spool_file(&self.path)?;
            // The spool is cleared at the next start.
            file.write_all_at(held, 0).inspect_err(|_| _ = fs::remove_file(&self.path))?;
            self.place = Place::Ring { file: Some(file), base: self.first };
        }
        self.make_way_for(bytes.len());
        if let Place::Ring { file: Some(file), base } = &self.place {
            let position = (self.end - base) % self.capacity;
            let (near, wrapped) = bytes.split_at(bytes.len().min(size(self.capacity - position)));
            file.write_all_at(near, position)?;
            file.write_all_at(wrapped, 0)?;
        }
        self.end += bytes.len() as u64;
        Ok(())
    }

    /// Adds bytes without a disk, and lets go of all before the offset `keep_from`.
    pub(super) fn append_without_disk(&mut self, bytes: &[u8], keep_from: u64, memory: Charge) {
        if self.is_on_disk() {
            let start = keep_from.clamp(self.first, self.end);
            let kept = self.read(start, self.end - start).unwrap_or_default();
            self.release();
            self.first = self.end - kept.len() as u64;
            self.place = Place::Memory(kept, memory);
        }
        self.append_in_memory(bytes, keep_from);
    }

    fn append_in_memory(&mut self, bytes: &[u8], keep_from: u64) {
        let Place::Memory(held, _) = &mut self.place else { return };
        held.extend_from_slice(bytes);
        self.end += bytes.len() as u64;
        let first =
            keep_from.max(self.end.saturating_sub(self.capacity)).clamp(self.first, self.end);
        held.drain(..size(first - self.first));
        self.first = first;
    }

    /// Gives up the bytes of the ring that the next `len` take the place of.
    fn make_way_for(&mut self, len: usize) {
        self.first = self.first.max((self.end + len as u64).saturating_sub(self.capacity));
    }

    pub(super) fn finish(&mut self) {
        match &mut self.place {
            Place::Memory(bytes, _) => bytes.shrink_to_fit(),
            Place::Ring { file, .. } => *file = None,
            Place::Released => {}
        }
    }

    pub(super) fn release(&mut self) {
        let Place::Ring { file, base } = std::mem::replace(&mut self.place, Place::Released) else {
            return;
        };
        // A file is freed when its last descriptor closes, and so that is left to another thread.
        let is_large = self.end - base > LARGE_FILE_BYTES;
        let last_hold = is_large.then(|| file.or_else(|| File::open(&self.path).ok()));
        // A command may have removed it already.
        _ = fs::remove_file(&self.path);
        if let (Some(file), Ok(_)) = (last_hold, tokio::runtime::Handle::try_current()) {
            tasks::spawn_blocking(move || drop(file));
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.release();
    }
}

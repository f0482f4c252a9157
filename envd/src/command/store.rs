//! The bytes of one stream: in memory while they are few, then in a file that may be a ring.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::quota::Charge;
use crate::runtime_dir::RuntimeDir;
use crate::size;

const MAX_IN_MEMORY: usize = 64 << 10;

/// A position is an offset in the stream, modulo the ring's size. No call crosses the ring's end.
#[derive(Debug)]
pub(super) struct Store {
    path: PathBuf,
    place: Place,
}

#[derive(Debug)]
enum Place {
    Memory(Vec<u8>, Charge),
    Writing(File),
    /// A finished stream holds no descriptor.
    Written,
    Released,
}

impl Store {
    pub(super) fn new(path: PathBuf, memory: Charge) -> Self {
        Self { path, place: Place::Memory(Vec::new(), memory) }
    }

    pub(super) fn file(&self) -> Option<&File> {
        match &self.place {
            Place::Writing(file) => Some(file),
            _ => None,
        }
    }

    pub(super) fn is_released(&self) -> bool {
        matches!(self.place, Place::Released)
    }

    pub(super) fn read(&self, position: u64, len: u64) -> io::Result<Vec<u8>> {
        let from_file = |file: &File| {
            let mut bytes = vec![0; size(len)];
            file.read_exact_at(&mut bytes, position).map(|()| bytes)
        };
        match &self.place {
            _ if len == 0 => Ok(Vec::new()),
            Place::Memory(bytes, _) => Ok(bytes[size(position)..][..size(len)].to_vec()),
            Place::Writing(file) => from_file(file),
            Place::Written | Place::Released => from_file(&File::open(&self.path)?),
        }
    }

    pub(super) fn write(&mut self, position: u64, bytes: &[u8]) -> io::Result<()> {
        if let Place::Memory(held, charge) = &mut self.place {
            let fits = position == held.len() as u64 && held.len() + bytes.len() <= MAX_IN_MEMORY;
            if fits && charge.grow(bytes.len() as u64).is_ok() {
                held.extend_from_slice(bytes);
                return Ok(());
            }
            let file = RuntimeDir::create_spool_file(&self.path)?;
            file.write_all_at(held, 0).inspect_err(|_| _ = fs::remove_file(&self.path))?;
            self.place = Place::Writing(file);
        }
        self.file().map_or(Ok(()), |file| file.write_all_at(bytes, position))
    }

    pub(super) fn finish(&mut self) {
        match &mut self.place {
            Place::Memory(bytes, _) => bytes.shrink_to_fit(),
            place => *place = Place::Written,
        }
    }

    pub(super) fn release(&mut self) {
        if let Place::Writing(_) | Place::Written =
            std::mem::replace(&mut self.place, Place::Released)
        {
            _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.release();
    }
}

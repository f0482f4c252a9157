//! Writes to one file take turns, so that none is based on content that another replaces.
//!
//! The threads of one daemon queue in memory. The one at the front then claims a byte of the folder, which
//! the name chooses, and so takes turns with workers and with every other daemon on the machine. A claim
//! on a file itself comes last, after that on its folder.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use sha2::{Digest, Sha256};

use super::Operand;
use super::stage::folder_of;
use crate::base::Outcome;
use crate::methods::Op;
use crate::sys;

/// Whoever may read a folder can claim its bytes, and a daemon can be stopped while it has one. So a write
/// goes ahead after this long. A guarded one still checks the file that it has displaced.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(crate) struct WriteLocks {
    held: Mutex<HashSet<Entry>>,
    released: Condvar,
}

/// A folder's device and inode, and a name in it. That is the same for every spelling of a path.
type Entry = (u64, u64, OsString);

fn entry(file: &Operand, path: &Path) -> Outcome<Entry> {
    let folder = fs::metadata(folder_of(path)).map_err(|cause| file.failed(cause))?;
    Ok((folder.dev(), folder.ino(), path.file_name().unwrap_or_default().to_owned()))
}

/// The turn to write one file.
pub(crate) struct Turn<'a> {
    locks: &'a WriteLocks,
    entry: Entry,
    /// There is none for a folder that cannot be read.
    claim: Option<sys::Claim>,
}

impl<'a> Turn<'a> {
    pub(crate) fn take(op: &'a Op, file: &Operand) -> Outcome<Self> {
        Self::take_entry(op, entry(file, file.path())?, file.path())
    }

    /// Always in the same order, so that two opposite moves cannot wait for each other.
    pub(super) fn take_both(op: &'a Op, files: [(&Operand, &Path); 2]) -> Outcome<Vec<Self>> {
        let entries = files.into_iter().map(|(file, path)| Ok((entry(file, path)?, path)));
        let entries = entries.collect::<Outcome<BTreeMap<_, _>>>()?;
        entries.into_iter().map(|(entry, path)| Self::take_entry(op, entry, path)).collect()
    }

    fn take_entry(op: &'a Op, entry: Entry, path: &Path) -> Outcome<Self> {
        let locks = &op.common().write_locks;
        let mut held = locks.held.lock();
        while !held.insert(entry.clone()) {
            op.check()?;
            locks.released.wait_for(&mut held, Duration::from_millis(50));
        }
        drop(held);
        let mut turn = Self { locks, entry, claim: None };
        // The trailing slash keeps anything but a folder from being opened.
        if let Ok(folder) = File::open(folder_of(path).join("")) {
            turn.claim = Some(claim(op, folder, turn.entry.2.as_encoded_bytes())?);
        }
        Ok(turn)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.claim = None;
        self.locks.held.lock().remove(&self.entry);
        self.locks.released.notify_all();
    }
}

/// Waits until no other process has claimed `name` in the open `file`.
pub(super) fn claim(op: &Op, file: File, name: &[u8]) -> Outcome<sys::Claim> {
    let hash = Sha256::digest(name);
    let number = hash.iter().take(7).fold(0, |number, &byte| number << 8 | i64::from(byte));
    let claim = sys::Claim::new(file, number);
    let began = Instant::now();
    while !claim.try_take() && began.elapsed() < PATIENCE {
        op.check()?;
        // Two that ask at once both step back, so they must not come again at once.
        let pause = 200 + getrandom::u32().unwrap_or(0) % 2000;
        std::thread::sleep(Duration::from_micros(pause.into()));
    }
    Ok(claim)
}

//! Undoing what a killed daemon or worker left in users' folders: hidden names, and part of an append.
//!
//! A worker may have fewer rights than the daemon that clears up after it, so its records are not trusted.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::{JOURNAL, JOURNAL_SLOT_BYTES, RuntimeDir, SPOOL, STAGED_PREFIX};
use crate::sys;

const APPEND_PREFIX: &str = "append-";
const MAX_RECORD_BYTES: u64 = 256 << 20;

/// Clears up after whoever had this runtime directory, and after that daemon's workers.
pub(super) fn sweep(runtime: &Path) {
    sweep_one(runtime);
    for entry in fs::read_dir(runtime.join(SPOOL)).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            sweep_worker(&entry.path());
        }
    }
}

/// Clears up after the worker that had this private folder.
pub(crate) fn sweep_worker(private: &Path) {
    sweep_one(&private.join("runtime"));
}

fn sweep_one(runtime: &Path) {
    let journal = read_record(&runtime.join(JOURNAL)).map(|(bytes, _)| bytes).unwrap_or_default();
    for slot in journal.chunks(crate::base::size(JOURNAL_SLOT_BYTES)) {
        let path =
            Path::new(OsStr::from_bytes(slot.split(|&byte| byte == 0).next().unwrap_or(&[])));
        if has_prefix(path, STAGED_PREFIX) {
            // Most of these names were given up long ago.
            _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
    }
    for entry in fs::read_dir(runtime.join(SPOOL)).into_iter().flatten().flatten() {
        if has_prefix(&entry.path(), APPEND_PREFIX)
            && let Err(cause) = roll_back(&entry.path())
        {
            tracing::warn!(%cause, "cannot check an append that was interrupted");
        }
    }
}

fn has_prefix(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
}

/// Also gives its owner.
fn read_record(path: &Path) -> io::Result<(Vec<u8>, u32)> {
    let file = sys::without_following().read(true).open(path)?;
    let mut bytes = Vec::new();
    (&file).take(MAX_RECORD_BYTES).read_to_end(&mut bytes)?;
    Ok((bytes, file.metadata()?.uid()))
}

/// The record of an append that is under way. It holds the file's device, inode and old length, the text's
/// length, the file's path and a NUL, and the text.
pub(crate) struct AppendRecord(PathBuf);

impl AppendRecord {
    pub(crate) fn create(
        runtime: &RuntimeDir,
        file: &File,
        path: &Path,
        text: &str,
    ) -> io::Result<Self> {
        let old = file.metadata()?;
        let numbers = [old.dev(), old.ino(), old.len(), text.len() as u64].map(u64::to_le_bytes);
        let head = [numbers.as_flattened(), fs::canonicalize(path)?.as_os_str().as_bytes(), b"\0"]
            .concat();
        let record =
            Self(runtime.spool_path(&format!("{APPEND_PREFIX}{}", crate::sys::random_name())));
        let mut out = RuntimeDir::create_spool_file(&record.0)?;
        out.write_all(&head)?;
        out.write_all(text.as_bytes()).map(|()| record)
    }
}

impl Drop for AppendRecord {
    fn drop(&mut self) {
        // One that stays is harmless: it matches no file that has all of its text, or none.
        _ = fs::remove_file(&self.0);
    }
}

/// Cuts a file back if it ends in a part of the record's text, and in nothing else.
fn roll_back(record: &Path) -> io::Result<()> {
    let (bytes, author) = read_record(record)?;
    let Some((numbers, rest)) = bytes.split_at_checked(32) else { return Ok(()) };
    let [device, inode, old_len, text_len] =
        std::array::from_fn(|at| u64::from_le_bytes(numbers.as_chunks().0[at]));
    let mut parts = rest.splitn(2, |&byte| byte == 0);
    let (Some(path), Some(text)) = (parts.next(), parts.next()) else { return Ok(()) };
    let path = OsStr::from_bytes(path);
    let is_it = |found: &fs::Metadata| {
        let may_write = [sys::identity().uid, found.uid()].contains(&author);
        found.is_file() && (found.dev(), found.ino()) == (device, inode) && may_write
    };
    if !fs::symlink_metadata(path).is_ok_and(|found| is_it(&found)) {
        return Ok(());
    }
    let file = sys::without_following().read(true).write(true).open(path)?;
    let found = file.metadata()?;
    let added = found.len().saturating_sub(old_len);
    let is_torn = is_it(&found) && 0 < added && added < text_len;
    let Some(written) = text.get(..crate::base::size(added)).filter(|_| is_torn) else {
        return Ok(());
    };
    let mut tail = vec![0; written.len()];
    file.read_exact_at(&mut tail, old_len)?;
    if tail == written { file.set_len(old_len) } else { Ok(()) }
}

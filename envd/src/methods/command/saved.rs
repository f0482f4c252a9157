//! `x.output.save`: output as a file that the Session's commands and file calls can read.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use eip_settings::in_words;
use eip_spec::types::{Access, XOutputSave, XOutputSaveResult};
use eip_spec::{Cause, DevicePath, Error, ErrorType};

use super::output::Output;
use crate::base::Outcome;
use crate::base::runtime_dir::{StagedName, private_file, private_folder};
use crate::base::threads::blocking;
use crate::methods::Op;
use crate::sys;
use crate::sys::keeper::Keeper;

const PIECE_BYTES: u64 = 256 << 10;
const MAX_FILES: usize = 1024;

/// A Session's private folder of saved output. It is removed in one of three ways: on drop, by a
/// keeper if the daemon is killed, and by the next start if the keeper is killed too.
#[derive(Debug)]
pub(super) struct Saved {
    folder: StagedName,
    /// Oldest first, with their sizes.
    files: VecDeque<(PathBuf, u64)>,
    sweeper: Option<Keeper>,
}

pub(crate) async fn save_output(op: Op, params: XOutputSave) -> Outcome<XOutputSaveResult> {
    let XOutputSave { reference, start_offset, end_offset, folder, .. } = params;
    let (process, stream) = op.resources.commands.lock().by_reference(&reference)?;
    let end = process.streams[stream].end();
    if start_offset > end_offset || end_offset > end {
        let why = format!("that is not a part of the stream, which has {end} bytes");
        return Err(Error::new(ErrorType::InvalidParams, why).with_field("end_offset"));
    }
    let shared = op.resources.commands.lock().saved();
    let mut turn = op.unless_interrupted(shared.lock_owned()).await?;
    let copying = op.clone();
    let (mut turn, copied) = blocking(move || {
        let output = &process.streams[stream];
        let copied = Saved::open(&mut turn, &copying, Path::new(folder.as_str()))
            .and_then(|saved| saved.add(&copying, output, start_offset..end_offset));
        Ok((turn, copied))
    })
    .await?;
    if let Some(saved) = turn.as_mut().filter(|saved| saved.sweeper.is_none()) {
        let sweeper = op.common().keepers.sweeper_of(&saved.folder.path).await;
        saved.sweeper =
            sweeper.inspect_err(|cause| tracing::warn!(%cause, "cannot start a sweeper")).ok();
    }
    let (path, start_offset) = copied?;
    let path = path.to_string_lossy().parse::<DevicePath>();
    let path = path.map_err(|cause| Error::new(ErrorType::InvalidParams, cause.to_string()))?;
    Ok(XOutputSaveResult::new(path.into(), start_offset))
}

impl Saved {
    /// Makes the folder in `parent`, unless the Session has one that is still there.
    fn open<'a>(own: &'a mut Option<Self>, op: &Op, parent: &Path) -> Outcome<&'a mut Self> {
        if let Some(saved) = own.take().filter(|saved| saved.folder.path.is_dir()) {
            return Ok(own.insert(saved));
        }
        let folder = op.common().runtime.staged_name(parent);
        let allowed = op.fence().entry(&folder.path, Access::ReadWrite);
        let made = allowed.and_then(|path| private_folder().create(&*path));
        made.map_err(|cause| not_saved(parent, &cause))?;
        Ok(own.insert(Self { folder, files: VecDeque::new(), sweeper: None }))
    }

    /// Gives the new file, and the offset of its first byte.
    fn add(&mut self, op: &Op, output: &Output, range: Range<u64>) -> Outcome<(PathBuf, u64)> {
        let len = (range.end - range.start).min(op.limits().max_output_bytes_per_stream);
        self.shrink_to(op.limits().max_spool_bytes.saturating_sub(len));
        let path = self.folder.path.join(format!("{:.8}.log", crate::sys::random_name()));
        let start = copy(op, output, range.clone(), &path).inspect_err(|_| remove(&path))?;
        self.files.push_back((path.clone(), range.end - start));
        Ok((path, start))
    }

    fn shrink_to(&mut self, most_bytes: u64) {
        let mut bytes: u64 = self.files.iter().map(|(_, len)| len).sum();
        while (bytes > most_bytes || self.files.len() >= MAX_FILES)
            && let Some((oldest, len)) = self.files.pop_front()
        {
            remove(&oldest);
            bytes -= len;
        }
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        if let Err(cause) = sys::remove_tree(&self.folder.path)
            && cause.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%cause, "cannot remove a Session's saved output");
        }
    }
}

/// A file that stays goes with its folder.
fn remove(file: &Path) {
    // It goes with its folder at the latest.
    _ = fs::remove_file(file);
}

/// Gives the offset that the file starts at. It has no gap, even if the ring turns meanwhile.
fn copy(op: &Op, output: &Output, range: Range<u64>, path: &Path) -> Outcome<u64> {
    let failed = |cause| not_saved(path.parent().unwrap_or(path), &cause);
    let mut file = private_file().open(path).map_err(failed)?;
    let mut start = range.start;
    let mut next = range.start;
    while next < range.end {
        op.check()?;
        let (offset, bytes) = output.read(next, range.end, PIECE_BYTES)?;
        if offset > next {
            start = offset;
            file.set_len(0).and_then(|()| file.rewind()).map_err(failed)?;
        }
        file.write_all(&bytes).map_err(failed)?;
        next = offset + bytes.len() as u64;
    }
    Ok(start)
}

fn not_saved(folder: &Path, cause: &io::Error) -> Error {
    let kind = match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorType::QuotaExceeded,
        _ => ErrorType::Denied,
    };
    let why = format!("cannot write in {}: {}", folder.display(), in_words(cause));
    Error::new(kind, why).with_field("folder").with_cause(Cause::of(cause))
}

//! Looking at one entry, and reading one file.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Read, Seek};
use std::mem::take;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, FileType, Stat, fstat, readlinkat, statat};
use rustix::io::Errno;

use crate::Overseer;
use crate::cursor::Cursor;
use crate::listing::{Content, Entry, Id, Reason};
use crate::store::pack::{pump, size};
use crate::store::{Care, Intake, MAX_SMALL_BYTES};

/// How often a file is read before it counts as restless.
const ATTEMPTS: usize = 3;

pub(crate) struct Examiner<'a> {
    overseer: &'a dyn Overseer,
    /// A file whose times are not older than this could change again, and keep them.
    clock: i64,
    intake: Option<&'a Intake<'a>>,
}

impl<'a> Examiner<'a> {
    pub(crate) fn new(
        overseer: &'a dyn Overseer,
        clock: SystemTime,
        intake: Option<&'a Intake<'a>>,
    ) -> Self {
        let since_1970 = clock.duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { overseer, clock: since_1970.as_nanos().try_into().unwrap_or(0), intake }
    }

    /// Looks at a path and reads it, apart from any scan.
    pub(crate) fn examine(&self, cursor: &mut Cursor, path: &[u8]) -> io::Result<Option<Entry>> {
        let mut entry = Entry::left_out(path.into(), Reason::Restless);
        let stat = cursor
            .beside(path)
            .and_then(|(parent, name)| Ok(statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?));
        if let Some(folder) = stat.ok().and_then(|stat| self.folder(path, &stat)) {
            return Ok(Some(folder));
        }
        let is_there = self.look(cursor, &mut entry)?
            && (entry.content.object().is_none() || self.read(cursor, &mut entry, Care::Check)?);
        Ok(is_there.then_some(entry))
    }

    pub(super) fn folder(&self, path: &[u8], stat: &Stat) -> Option<Entry> {
        (FileType::from_raw_mode(stat.st_mode) == FileType::Directory).then(|| Entry {
            path: path.into(),
            content: Content::Folder { mode: stat.st_mode & 0o7777 },
            modified: modified(stat),
            stamp: None,
        })
    }

    /// Fills in all but a file's hash, for what is no folder. Tells whether anything is there.
    pub(super) fn look(&self, cursor: &mut Cursor, entry: &mut Entry) -> io::Result<bool> {
        let path = take(&mut entry.path);
        let looked = cursor.beside(&path).and_then(|(parent, name)| {
            let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
            match FileType::from_raw_mode(stat.st_mode) {
                FileType::RegularFile => self.describe(entry, &stat, Id::default()),
                FileType::Symlink => {
                    entry.content =
                        Content::Link(readlinkat(parent, name, Vec::new())?.into_bytes());
                    entry.modified = modified(&stat);
                }
                FileType::Directory => entry.content = Content::LeftOut(Reason::Restless),
                _ => entry.content = Content::LeftOut(Reason::Special),
            }
            Ok(true)
        });
        entry.path = path;
        looked.or_else(|cause| excuse(entry, cause))
    }

    /// Gives a file its hash, and the intake its content. Tells whether it is still there.
    pub(super) fn read(
        &self,
        cursor: &mut Cursor,
        entry: &mut Entry,
        care: Care,
    ) -> io::Result<bool> {
        let (likely, _) = entry.content.object().unwrap_or_default();
        for _ in 0..ATTEMPTS {
            self.overseer.proceed()?;
            let file = match cursor.open_file(&entry.path) {
                Ok(file) => file,
                Err(cause) => return excuse(entry, cause),
            };
            let before = fstat(&file)?;
            if FileType::from_raw_mode(before.st_mode) != FileType::RegularFile {
                break;
            }
            let len = before.st_size.cast_unsigned();
            let is_still = || fstat(&file).is_ok_and(|after| stamp(&after) == stamp(&before));
            let id = if len > MAX_SMALL_BYTES {
                Some(self.read_large(&file, len, likely, care)?).filter(|_| is_still())
            } else {
                let mut bytes = Vec::with_capacity(size(len));
                if let Err(cause) = (&file).take(len).read_to_end(&mut bytes) {
                    return excuse(entry, cause);
                }
                self.overseer.advance(len);
                let id = (bytes.len() == size(len) && is_still()).then(|| Id::of(&bytes));
                id.zip(self.intake).map(|(id, intake)| intake.put(id, &bytes, care)).transpose()?;
                id
            };
            if let Some(id) = id {
                self.describe(entry, &before, id);
                return Ok(true);
            }
        }
        *entry = Entry::left_out(take(&mut entry.path), Reason::Restless);
        Ok(true)
    }

    fn read_large(&self, mut file: &File, len: u64, likely: Id, care: Care) -> io::Result<Id> {
        let hash = |file| pump(file, len, &mut io::sink(), self.overseer).map(|(id, _)| id);
        let Some(intake) = self.intake else { return hash(file) };
        // If only its times have changed, no copy is needed.
        if intake.has(likely, care) && hash(file)? == likely {
            return Ok(likely);
        }
        file.rewind()?;
        intake.put_large(file, len, care)
    }

    /// Set-id bits are not kept, because owners are not.
    fn describe(&self, entry: &mut Entry, stat: &Stat, id: Id) {
        let changed = nanoseconds(stat.st_ctime, stat.st_ctime_nsec);
        let len = stat.st_size.cast_unsigned();
        entry.content = Content::File { mode: stat.st_mode & 0o777, len, id };
        entry.modified = modified(stat);
        entry.stamp = (entry.modified.max(changed) < self.clock).then(|| stamp(stat));
    }
}

/// Deals with a failure to reach an entry. Tells whether anything is there.
fn excuse(entry: &mut Entry, cause: io::Error) -> io::Result<bool> {
    match cause.kind() {
        _ if is_our_trouble(&cause) => Err(cause),
        ErrorKind::NotFound | ErrorKind::NotADirectory => Ok(false),
        _ => {
            *entry = Entry::left_out(take(&mut entry.path), Reason::Unreadable);
            Ok(true)
        }
    }
}

/// Whether a failure says nothing about the entry, so that leaving that out would be wrong.
pub(super) fn is_our_trouble(cause: &io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}

/// Another hash in another release would only have each file read once more.
fn stamp(stat: &Stat) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    let times = (stat.st_mtime, stat.st_mtime_nsec, stat.st_ctime, stat.st_ctime_nsec);
    (stat.st_size, stat.st_ino, stat.st_mode, times).hash(&mut hasher);
    hasher.finish().to_le_bytes()
}

fn modified(stat: &Stat) -> i64 {
    nanoseconds(stat.st_mtime, stat.st_mtime_nsec)
}

pub(crate) fn nanoseconds(seconds: i64, more: impl TryInto<i64>) -> i64 {
    seconds.saturating_mul(1_000_000_000).saturating_add(more.try_into().unwrap_or(0))
}

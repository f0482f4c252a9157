//! Unpacking a tar archive, whose entries are not trusted to stay inside or to be of any sane size.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{error, fmt};

use rustix::fs::{
    AtFlags, Mode, OFlags, RenameFlags, Timespec, Timestamps, UTIME_OMIT, mkdirat, readlinkat,
    symlinkat, syncfs, utimensat,
};
use rustix::io::Errno;
use tar::EntryType;

use crate::draft::Hidden;
use crate::spot::Folder;
use crate::{BUFFER_BYTES, Caller, Draft, Spot, in_words};

/// The library holds all that describes one entry in memory: its long names and its map of holes.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 4096;
/// Past this many files and folders, one sync of the filesystem is cheaper than one for each.
const MAX_SINGLE_SYNCS: usize = 64;
const MAX_NAMED_REFUSALS: usize = 10;

/// Why an archive was not wholly unpacked.
#[derive(Debug)]
pub struct Stopped {
    /// How many entries are in place.
    pub done: u64,
    /// The entry at fault, if one is.
    pub entry: Option<PathBuf>,
    /// Its kind is `Other` if the archive is malformed.
    pub cause: io::Error,
}

/// Unpacks into the folder `root`, which is made if need be.
///
/// Folders merge. What is new gets the entry's permission bits, and a file that exists is
/// [saved](Draft::save) over. An entry that the user may not write is passed over, and named at the end.
pub fn unpack(
    caller: &dyn Caller,
    archive: impl Read,
    root: &Path,
    max_file_bytes: u64,
) -> Result<(), Stopped> {
    let mut tree = Tree {
        caller,
        max_file_bytes,
        levels: Vec::new(),
        syncs: Syncs { are_wanted: caller.syncs_archives(), count: 0, filesystems: Vec::new() },
        buffer: vec![0; BUFFER_BYTES],
        done: 0,
        entry: None,
    };
    tree.fill(archive, root).map_err(|cause| Stopped { done: tree.done, entry: tree.entry, cause })
}

struct Tree<'a> {
    caller: &'a dyn Caller,
    max_file_bytes: u64,
    /// The folders whose paths are a beginning of the last entry's, shortest first. That is more than its
    /// ancestors, because `a-b` may come between `a` and `a/b`. Each was opened from its parent without
    /// following a link, so nothing can lead out.
    levels: Vec<Level>,
    syncs: Syncs,
    buffer: Vec<u8>,
    done: u64,
    entry: Option<PathBuf>,
}

struct Level {
    path: PathBuf,
    folder: Arc<Folder>,
    /// A folder that was there before keeps its mode.
    is_new: bool,
    /// For when the folder is left: filling it changes its time, and may need rights that it will lose.
    stamp: Option<Stamp>,
}

#[derive(Clone, Copy)]
struct Stamp {
    bits: u32,
    modified: u32,
}

impl Stamp {
    /// Only a file's owner may set its time, and others may be allowed to write to it.
    fn put_time_on(self, file: &File) -> io::Result<()> {
        match file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(self.modified.into()))
        {
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Ok(()),
            set => set,
        }
    }
}

impl Tree<'_> {
    fn fill(&mut self, archive: impl Read, root: &Path) -> io::Result<()> {
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let source = BufReader::with_capacity(BUFFER_BYTES, archive);
        let mut archive = tar::Archive::new(Rationed { source, allowance: &allowance });
        let mut refusals = Refusals::default();
        for entry in archive.entries()? {
            self.caller.proceed()?;
            let mut entry = entry?;
            let path = inside(&entry.path_bytes());
            if self.levels.is_empty() {
                let is_described = path.as_ref().is_ok_and(|path| path == "");
                self.open_root(root, is_described && entry.header().entry_type().is_dir())?;
            }
            allowance.set(entry.size());
            self.entry = Some(OsStr::from_bytes(&entry.path_bytes()).into());
            let path = path?;
            match self.add(&path, &mut entry) {
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => refusals.add(&path),
                added => self.done += added.map(|()| 1)?,
            }
            // Content that was not needed must not count as the next entry's header.
            while entry.read(&mut self.buffer)? > 0 {
                self.caller.proceed()?;
            }
            self.entry = None;
            allowance.set(MAX_HEADER_BYTES);
        }
        if self.levels.is_empty() {
            self.open_root(root, false)?;
        }
        while let Some(level) = self.levels.pop() {
            self.leave(level)?;
        }
        self.syncs.finish()?;
        refusals.into_result()
    }

    fn open_root(&mut self, root: &Path, has_stamp: bool) -> io::Result<()> {
        let is_new = !root.is_dir();
        if is_new {
            fs::DirBuilder::new().mode(if has_stamp { 0o700 } else { 0o777 }).create(root)?;
            if let Ok(parent) = File::open(root.join("..")) {
                self.syncs.add(&parent)?;
            }
        }
        // A link is followed here, and nowhere below.
        let file = File::open(root.join(""))?;
        self.caller.admit(&file)?;
        let folder = Folder { file, path: root.into() }.into();
        self.levels.push(Level { path: PathBuf::new(), folder, is_new, stamp: None });
        Ok(())
    }

    fn add(&mut self, path: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let header = entry.header();
        let kind = header.entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let stamp = Stamp {
            bits: header.mode()? & 0o777,
            modified: header.mtime()?.try_into().unwrap_or(u32::MAX),
        };
        let bytes = path.as_os_str().as_bytes();
        let is_past = |level: &mut Level| !bytes.starts_with(level.path.as_os_str().as_bytes());
        while let Some(level) = self.levels.pop_if(is_past) {
            self.leave(level)?;
        }
        if kind == EntryType::Directory {
            // It is closed to others until it has its own mode.
            return self.enter(path, 0o700).map(|level| level.stamp = Some(stamp));
        }
        let (above, name) = path.parent().zip(path.file_name()).ok_or_else(leads_out)?;
        let spot = Spot { folder: self.enter(above, 0o777)?.folder.clone(), name: name.into() };
        match (kind, entry.link_name_bytes().map(|target| target.into_owned())) {
            (EntryType::Symlink, Some(target)) => self.add_link(&spot, &target, stamp),
            (EntryType::Regular | EntryType::GNUSparse, _) => self.add_file(&spot, entry, stamp),
            _ => Err(io::Error::other("it is no file, folder or symbolic link")),
        }
    }

    fn add_file(
        &mut self,
        spot: &Spot,
        entry: &mut tar::Entry<impl Read>,
        stamp: Stamp,
    ) -> io::Result<()> {
        let mut left = entry.size();
        if left > self.max_file_bytes {
            let why = format!("it is larger than {} bytes (max_file_bytes)", self.max_file_bytes);
            return Err(io::Error::new(ErrorKind::FileTooLarge, why));
        }
        let mut draft = match Draft::to_save(self.caller, spot, stamp.bits & 0o600) {
            // Git's objects are read-only, and a second copy of a repository need not change them.
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                return if self.holds(spot, entry)? { Ok(()) } else { Err(cause) };
            }
            draft => draft?,
        };
        draft.keep_holes(entry.header().entry_type() == EntryType::GNUSparse);
        while left > 0 {
            self.caller.proceed()?;
            let len = entry.read(&mut self.buffer)?;
            if len == 0 {
                return Err(io::Error::other("the archive ends inside it"));
            }
            draft.write_all(&self.buffer[..len])?;
            left -= len as u64;
        }
        if !spot.metadata()?.is_some_and(|old| old.is_file()) {
            draft.set_bits(stamp.bits)?;
        }
        let file = draft.save(self.caller, spot)?;
        stamp.put_time_on(&file)?;
        self.syncs.add(&file)
    }

    /// Whether the file at `spot` has the entry's content already.
    fn holds(&mut self, spot: &Spot, entry: &mut tar::Entry<impl Read>) -> io::Result<bool> {
        if !spot.metadata()?.is_some_and(|old| old.is_file() && old.len() == entry.size()) {
            return Ok(false);
        }
        let mut old = spot.open(OFlags::RDONLY, 0)?;
        let (theirs, ours) = self.buffer.split_at_mut(BUFFER_BYTES / 2);
        while let len @ 1.. = entry.read(theirs)? {
            self.caller.proceed()?;
            if old.read_exact(&mut ours[..len]).is_err() || ours[..len] != theirs[..len] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn add_link(&self, spot: &Spot, target: &[u8], stamp: Stamp) -> io::Result<()> {
        let folder = &spot.folder.file;
        if readlinkat(folder, &spot.name, Vec::new()).is_ok_and(|old| old.as_bytes() == target) {
            return Ok(());
        }
        match symlinkat(target, folder, &spot.name) {
            Err(Errno::EXIST) => {
                let hidden = Hidden::beside(self.caller, spot);
                symlinkat(target, folder, &hidden.spot.name)?;
                hidden.rename(spot, RenameFlags::empty())?;
            }
            made => made?,
        }
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            last_modification: Timespec { tv_sec: stamp.modified.into(), tv_nsec: 0 },
        };
        Ok(utimensat(folder, &spot.name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Opens the folder at `path`, and makes it with `bits` if need be.
    fn enter(&mut self, path: &Path, bits: u32) -> io::Result<&mut Level> {
        let deepest = self.levels.iter().rposition(|level| path.starts_with(&level.path));
        let mut at = deepest.expect("the root is above every path");
        for name in path.iter().skip(self.levels[at].path.iter().count()) {
            let above = &self.levels[at];
            let below = above.path.join(name);
            let spot = Spot { folder: above.folder.clone(), name: name.into() };
            let mode = Mode::from_raw_mode(if below == path { bits } else { 0o777 });
            let is_new = match mkdirat(&spot.folder.file, name, mode) {
                Err(Errno::EXIST) => false,
                made => made.map(|()| true)?,
            };
            let file = spot.open_folder()?;
            self.caller.admit(&file)?;
            let folder = Folder { file, path: spot.folder.path.join(name) }.into();
            at = self.levels.len();
            self.levels.push(Level { path: below, folder, is_new, stamp: None });
        }
        Ok(&mut self.levels[at])
    }

    fn leave(&mut self, level: Level) -> io::Result<()> {
        let folder = &level.folder.file;
        if let Some(stamp) = level.stamp.filter(|_| level.is_new) {
            stamp.put_time_on(folder)?;
            // A folder that is shared with a group passes its set-group-id bit on to new ones.
            let bits = stamp.bits | folder.metadata()?.mode() & 0o2000;
            match folder.set_permissions(Permissions::from_mode(bits)) {
                // Some filesystems have one mode for all.
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {}
                set => set?,
            }
        }
        self.syncs.add(folder)
    }
}

/// An entry's path, with nothing in it but names.
fn inside(path: &[u8]) -> io::Result<PathBuf> {
    if path.len() > MAX_PATH_BYTES {
        return Err(io::Error::other(format!("its path is longer than {MAX_PATH_BYTES} bytes")));
    }
    let parts = Path::new(OsStr::from_bytes(path)).components();
    let name = |part| match part {
        Component::Normal(name) => Ok(name),
        _ => Err(leads_out()),
    };
    parts.filter(|&part| part != Component::CurDir).map(name).collect()
}

fn leads_out() -> io::Error {
    io::Error::other("a path must stay inside the folder")
}

/// Fails once more than its allowance is asked for.
struct Rationed<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let allowance = self.allowance.get();
        if allowance == 0 && !buffer.is_empty() {
            return Err(io::Error::other("an entry's name and attributes take more than 1 MiB"));
        }
        let len = self.source.by_ref().take(allowance).read(buffer)?;
        self.allowance.set(allowance - len as u64);
        Ok(len)
    }
}

/// Gets what was unpacked on to the disk.
struct Syncs {
    are_wanted: bool,
    count: usize,
    /// A device number, and a file on it, for each filesystem that is to be synced whole.
    filesystems: Vec<(u64, File)>,
}

impl Syncs {
    fn add(&mut self, file: &File) -> io::Result<()> {
        if !self.are_wanted {
            return Ok(());
        }
        self.count += 1;
        if self.count <= MAX_SINGLE_SYNCS {
            return match file.sync_all() {
                // Some filesystems sync no folders.
                Err(cause) if cause.kind() == ErrorKind::InvalidInput => Ok(()),
                synced => synced,
            };
        }
        let device = file.metadata()?.dev();
        if !self.filesystems.iter().any(|&(known, _)| known == device) {
            self.filesystems.push((device, file.try_clone()?));
        }
        Ok(())
    }

    fn finish(&self) -> io::Result<()> {
        Ok(self.filesystems.iter().try_for_each(|(_, file)| syncfs(file))?)
    }
}

/// The entries that the user may not write.
#[derive(Default)]
struct Refusals {
    named: Vec<String>,
    more: u64,
}

impl Refusals {
    fn add(&mut self, path: &Path) {
        match self.named.len() {
            MAX_NAMED_REFUSALS => self.more += 1,
            _ => self.named.push(format!("{:.300}", format!("{path:?}"))),
        }
    }

    fn into_result(self) -> io::Result<()> {
        if self.named.is_empty() {
            return Ok(());
        }
        let more = if self.more > 0 { format!(" and {} more", self.more) } else { String::new() };
        let why = format!("you may not write {}{more}; the rest was copied", self.named.join(", "));
        Err(io::Error::new(ErrorKind::PermissionDenied, why))
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(entry) = &self.entry {
            write!(f, "{:.300}: ", entry.to_string_lossy())?;
        }
        f.write_str(&in_words(&self.cause))
    }
}

impl error::Error for Stopped {}

#[cfg(test)]
mod tests {
    use tar::Header;

    use super::*;

    struct Plain;

    impl Caller for Plain {
        fn proceed(&self) -> io::Result<()> {
            Ok(())
        }

        fn spare_file(&self) -> io::Result<File> {
            tempfile::tempfile()
        }
    }

    /// The library would refuse some of the names.
    fn header(name: &str, kind: EntryType, len: u64) -> Header {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name("../outside").unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(len);
        header.set_cksum();
        header
    }

    #[test]
    fn no_entry_lands_outside() {
        for name in ["../outside/f", "door/f", "door/../outside/f", "/outside"] {
            let scratch = tempfile::tempdir().unwrap();
            fs::create_dir(scratch.path().join("outside")).unwrap();
            let door = header("door", EntryType::Symlink, 0);
            let file = header(name, EntryType::Regular, 0);
            let archive = door.as_bytes().chain(&file.as_bytes()[..]);
            let stopped = unpack(&Plain, archive, &scratch.path().join("inside"), 0).unwrap_err();
            assert!(stopped.to_string().contains(name) && stopped.done == 1, "{stopped}");
            assert_eq!(fs::read_dir(scratch.path().join("outside")).unwrap().count(), 0);
        }
    }

    #[test]
    fn a_huge_name_is_refused_unread() {
        const LEN: u64 = 1 << 30;
        for kind in [EntryType::GNULongName, EntryType::GNULongLink, EntryType::XHeader] {
            let scratch = tempfile::tempdir().unwrap();
            let header = header("long", kind, LEN);
            let mut name = io::repeat(b'a').take(LEN);
            let archive = header.as_bytes().chain(&mut name);
            let stopped = unpack(&Plain, archive, scratch.path(), 0).unwrap_err();
            assert!(stopped.to_string().contains("more than 1 MiB"), "{stopped}");
            assert!(LEN - name.limit() < 2 << 20);
        }
    }

    #[test]
    fn a_cut_archive_leaves_no_part_of_a_file() {
        let scratch = tempfile::tempdir().unwrap();
        let header = header("f", EntryType::Regular, 1000);
        unpack(&Plain, header.as_bytes().chain(&b"half"[..]), scratch.path(), 1000).unwrap_err();
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
    }
}

//! Replacing a file whole: write beside it, sync, rename, and sync the folder.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::types::{ContentDigest, WriteMode};
use eip_spec::{Error, ErrorType};
use parking_lot::{Condvar, Mutex};
use sha2::{Digest, Sha256};

use super::Operand;
use crate::quota::{Charge, Resource};
use crate::runtime_dir::{RuntimeDir, StagedName};
use crate::session::Op;
use crate::sys::Shared;
use crate::{Outcome, sys};

/// Makes the writes to one file take turns, so that none is based on content that another replaces.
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
    /// Where other workers take their turns, and this file's number there.
    shared: Option<(&'a Shared, u64)>,
}

impl<'a> Turn<'a> {
    pub(crate) fn take(op: &'a Op, file: &Operand) -> Outcome<Self> {
        Self::take_entry(op, entry(file, file.path())?)
    }

    /// Always in the same order, so that two opposite moves cannot wait for each other.
    pub(super) fn take_both(op: &'a Op, files: [(&Operand, &Path); 2]) -> Outcome<Vec<Self>> {
        let entries = files.into_iter().map(|(file, path)| entry(file, path));
        let entries = entries.collect::<Outcome<BTreeSet<_>>>()?;
        entries.into_iter().map(|entry| Self::take_entry(op, entry)).collect()
    }

    fn take_entry(op: &'a Op, entry: Entry) -> Outcome<Self> {
        let locks = &op.session.device.write_locks;
        let mut held = locks.held.lock();
        while !held.insert(entry.clone()) {
            op.check()?;
            locks.released.wait_for(&mut held, Duration::from_millis(50));
        }
        drop(held);
        let number = BuildHasherDefault::<DefaultHasher>::new().hash_one(&entry);
        let turn = Self {
            locks,
            entry,
            shared: op.session.device.account.shared().map(|shared| (shared, number)),
        };
        while turn.shared.is_some_and(|(shared, number)| !shared.try_lock(number)) {
            op.check()?;
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(turn)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.shared.inspect(|(shared, number)| shared.unlock(*number));
        self.locks.held.lock().remove(&self.entry);
        self.locks.released.notify_all();
    }
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The regular file that is at `file` now, if `mode` allows the state that it is in.
pub(super) fn existing(file: &Operand, mode: WriteMode) -> Outcome<Option<Metadata>> {
    let found = match fs::symlink_metadata(file.path()) {
        Ok(metadata) => file.expect_file(metadata)?,
        Err(cause)
            if cause.kind() == io::ErrorKind::NotFound
                && matches!(mode, WriteMode::Create | WriteMode::Upsert) =>
        {
            return Ok(None);
        }
        Err(cause) => return Err(file.failed(cause)),
    };
    match mode {
        WriteMode::Create => Err(file.refuse(ErrorType::Conflict, "exists already")),
        _ => Ok(Some(found)),
    }
}

/// Adds `x` wherever there is `r`, or clears it, or leaves the bits as they are.
pub(super) fn with_executable(bits: u32, executable: Option<bool>) -> Permissions {
    Permissions::from_mode(match executable {
        Some(true) => bits | (bits & 0o444) >> 2,
        Some(false) => bits & !0o111,
        None => bits,
    })
}

pub(super) fn too_large(file: &Operand, limit: u64) -> Error {
    file.refuse(
        ErrorType::QuotaExceeded,
        format_args!("would be larger than {limit} bytes (max_file_bytes)"),
    )
}

/// Makes a rename of `file`, which is at `path`, durable.
pub(super) fn sync_folder(file: &Operand, path: &Path) -> Outcome<()> {
    match File::open(folder_of(path)).and_then(|folder| folder.sync_all()) {
        // Some folders can be written but not opened, and some filesystems sync no folders.
        Err(cause)
            if !matches!(
                cause.kind(),
                io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput
            ) =>
        {
            let cause = format_args!("was changed, but the change may not be on disk: {cause}");
            Err(file.refuse(ErrorType::UnknownOutcome, cause))
        }
        _ => Ok(()),
    }
}

/// The next content of a file. Dropping it leaves nothing behind.
#[derive(Debug)]
pub(crate) struct Staged {
    pub(crate) destination: Operand,
    mode: WriteMode,
    /// Permission bits, where they are not to be those of the file that is replaced.
    pub(super) bits: Option<u32>,
    /// The content that the destination must still have.
    pub(crate) expected: Option<ContentDigest>,
    file: File,
    /// Unless the file is unnamed.
    name: Option<StagedName>,
    runtime: Arc<RuntimeDir>,
    len: u64,
    max_len: u64,
    bytes: Charge,
    _object: Charge,
}

impl Staged {
    /// For `Append`, it starts with the bytes that the destination has now.
    pub(crate) fn create(op: &Op, destination: Operand, mode: WriteMode) -> Outcome<Self> {
        Self::open(op, destination, mode, sys::create_unnamed)
    }

    /// For content that is at hand. A hidden name for so short a time is cheaper than none.
    pub(super) fn create_briefly(op: &Op, destination: Operand, mode: WriteMode) -> Outcome<Self> {
        Self::open(op, destination, mode, |_, _| Ok(None))
    }

    fn open(
        op: &Op,
        destination: Operand,
        mode: WriteMode,
        unnamed: fn(&Path, u32) -> io::Result<Option<File>>,
    ) -> Outcome<Self> {
        let old = existing(&destination, mode)?;
        // Never more open than the file that it will replace.
        let bits = old.map_or(0o666, |old| old.mode() & 0o777);
        let (folder, runtime) = (folder_of(destination.path()), op.session.device.runtime.clone());
        let open = || match unnamed(folder, bits)? {
            Some(file) => Ok((file, None)),
            None => {
                let name = runtime.staged_name(folder);
                Ok((
                    File::options().write(true).create_new(true).mode(bits).open(&name.path)?,
                    Some(name),
                ))
            }
        };
        let (file, name) = open().map_err(|cause| destination.failed(cause))?;
        let mut staged =
            Self { name, ..Self::around(op, file, destination, mode, op.limits().max_file_bytes)? };
        if mode == WriteMode::Append {
            let (old, metadata) = staged.destination.open()?;
            staged.copy_from(op, &old, metadata.len())?;
        }
        Ok(staged)
    }

    /// Room in the spool for an archive of `folder`. It is read back, and never published.
    pub(crate) fn for_archive(op: &Op, folder: Operand) -> Outcome<Self> {
        let path = op.session.device.runtime.spool_path(&crate::random_name());
        let file = RuntimeDir::create_spool_file(&path)
            .and_then(|file| fs::remove_file(&path).map(|()| file));
        Self::around(
            op,
            file.map_err(|cause| folder.failed(cause))?,
            folder,
            WriteMode::Create,
            op.limits().max_staged_file_bytes,
        )
    }

    fn around(
        op: &Op,
        file: File,
        destination: Operand,
        mode: WriteMode,
        max_len: u64,
    ) -> Outcome<Self> {
        let account = &op.session.account;
        let object = (account.charge(Resource::StagedObjects, 1))
            .map_err(|limit| limit.into_error(ErrorType::QuotaExceeded))?;
        let (runtime, bytes) =
            (op.session.device.runtime.clone(), account.overdraw(Resource::StagedBytes, 0));
        Ok(Self {
            destination,
            mode,
            bits: None,
            expected: None,
            file,
            name: None,
            runtime,
            len: 0,
            max_len,
            bytes,
            _object: object,
        })
    }

    /// What has been written, from its start, and its length.
    pub(crate) fn read_back(&self) -> Outcome<(File, u64)> {
        let rewound = self.file.try_clone().and_then(|mut file| file.rewind().map(|()| file));
        Ok((rewound.map_err(|cause| self.destination.failed(cause))?, self.len))
    }

    /// How many more bytes the file may take.
    pub(crate) fn room(&self) -> u64 {
        self.max_len - self.len
    }

    fn grow(&mut self, len: u64) -> Outcome<()> {
        if len > self.room() {
            return Err(too_large(&self.destination, self.max_len));
        }
        self.bytes.grow(len).map_err(|limit| limit.into_error(ErrorType::QuotaExceeded))?;
        self.len += len;
        Ok(())
    }

    /// Copies to the end of `source`, whatever its `stated_len`, inside the kernel where it can.
    pub(super) fn copy_from(&mut self, op: &Op, source: &File, stated_len: u64) -> Outcome<u64> {
        if stated_len > self.room() {
            return Err(too_large(&self.destination, self.max_len));
        }
        let start = self.len;
        loop {
            op.check()?;
            match io::copy(&mut source.take(8 << 20), &mut self.file) {
                Ok(0) => return Ok(self.len - start),
                Ok(len) => self.grow(len)?,
                Err(cause) => return Err(self.destination.failed(cause)),
            }
        }
    }

    pub(crate) fn start_writeback(&self) {
        sys::start_writeback(&self.file);
    }

    /// Puts the file in place, durably, if the destination is still as the mode requires.
    pub(crate) fn publish_in_turn(self, op: &Op, executable: Option<bool>) -> Outcome<Metadata> {
        let turn = Turn::take(op, &self.destination)?;
        self.publish(&turn, executable)
    }

    pub(super) fn publish(mut self, _: &Turn, executable: Option<bool>) -> Outcome<Metadata> {
        let old = existing(&self.destination, self.mode)?;
        let metadata = self
            .finish(old.as_ref(), executable)
            .map_err(|cause| self.destination.failed(cause))?;
        // After the sync, so that a command has the least time to come between.
        if let Some(expected) = &self.expected {
            let (mut current, mut hasher) = (self.destination.open()?.0, Sha256::new());
            io::copy(&mut current, &mut hasher).map_err(|cause| self.destination.failed(cause))?;
            if ContentDigest::sha256(hasher.finalize()) != *expected {
                return Err(self
                    .destination
                    .refuse(ErrorType::Conflict, "has changed since it was read"));
            }
        }
        self.rename().map_err(|cause| self.destination.failed(cause))?;
        sync_folder(&self.destination, self.destination.path())?;
        Ok(metadata)
    }

    fn finish(&self, old: Option<&Metadata>, executable: Option<bool>) -> io::Result<Metadata> {
        let new = self.file.metadata()?;
        if let Some(old) = old {
            if (old.uid(), old.gid()) != (new.uid(), new.gid()) {
                // Only root may give a file away, but its owner may be able to keep its group.
                _ = fchown(&self.file, Some(old.uid()), Some(old.gid()))
                    .or_else(|_| fchown(&self.file, None, Some(old.gid())));
            }
            sys::copy_extended_attributes(self.destination.path(), &self.file);
        }
        let bits = self.bits.unwrap_or_else(|| old.unwrap_or(&new).mode()) & 0o777;
        let permissions = with_executable(bits, executable);
        if permissions.mode() != self.file.metadata()?.mode() & 0o777 {
            self.file.set_permissions(permissions)?;
        }
        self.file.sync_all()?;
        self.file.metadata()
    }

    fn rename(&mut self) -> io::Result<()> {
        let destination = self.destination.path();
        match (self.name.take(), self.mode) {
            (None, WriteMode::Create) => sys::link(&self.file, destination),
            (Some(name), WriteMode::Create) => sys::rename_new(&name.path, destination),
            (Some(name), _) => fs::rename(&name.path, destination),
            // A link cannot replace, so the file has a hidden name for a moment.
            (None, _) => {
                let name = self.runtime.staged_name(folder_of(destination));
                sys::link(&self.file, &name.path)?;
                fs::rename(&name.path, destination)
            }
        }
    }
}

impl Write for Staged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.grow(bytes.len() as u64).map_err(io::Error::other)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

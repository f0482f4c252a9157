//! Replacing a file whole: write beside it, sync, rename, and sync the folder.

use std::any::Any;
use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use eip_files::{Caller, Draft, Spot, Way, in_words};
use eip_spec::types::{ContentDigest, WriteMode};
use eip_spec::{Cause, Error, ErrorType};

use super::Operand;
use super::guard::Guard;
use super::text::BUFFER_BYTES;
use super::turn::Turn;
use crate::base::Outcome;
use crate::base::quota::{Charge, Resource};
use crate::base::runtime_dir::RuntimeDir;
use crate::methods::Op;
use crate::sys;

impl Caller for Op {
    fn proceed(&self) -> io::Result<()> {
        self.check().map_err(io::Error::other)
    }

    fn spare_file(&self) -> io::Result<File> {
        let path = self.common().runtime.spool_path(&crate::sys::random_name());
        let file = RuntimeDir::create_spool_file(&path)?;
        fs::remove_file(&path).map(|()| file)
    }

    fn hidden_name(&self, folder: &Path) -> (OsString, Box<dyn Any + Send + Sync>) {
        let name = self.common().runtime.staged_name(folder);
        (name.path.file_name().unwrap_or_default().into(), Box::new(name))
    }

    fn admit(&self, folder: &File) -> io::Result<()> {
        self.fence().admits_folder(folder)
    }

    fn syncs_archives(&self) -> bool {
        true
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
        WriteMode::Create => {
            Err(file.refuse(ErrorType::Conflict, "exists already").with_cause(Cause::AlreadyExists))
        }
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
    .with_cause(Cause::TooLarge)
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
            Err(not_on_disk(file, &cause))
        }
        _ => Ok(()),
    }
}

fn not_on_disk(file: &Operand, cause: &io::Error) -> Error {
    let cause = in_words(cause);
    let why = format_args!("was changed, but the change may not be on disk: {cause}");
    file.refuse(ErrorType::UnknownOutcome, why)
}

/// The next content of a file. Dropping it leaves nothing behind.
#[derive(Debug)]
pub(crate) struct Staged {
    pub(crate) destination: Operand,
    manner: Manner,
    /// Permission bits, where they are not to be those of the file that is replaced.
    pub(super) bits: Option<u32>,
    draft: Draft,
    len: u64,
    max_len: u64,
    bytes: Charge,
    _object: Charge,
}

#[derive(Debug)]
enum Manner {
    /// Always a rename, which needs only the right to write to the folder.
    Standard(WriteMode),
    /// As `>` would, and only over the expected content, if that is given.
    Save(Option<ContentDigest>),
}

impl Staged {
    /// For `Append`, it starts with the bytes that the destination has now.
    pub(crate) fn create(op: &Op, destination: Operand, mode: WriteMode) -> Outcome<Self> {
        Self::open(op, destination, mode, Draft::beside)
    }

    /// For content that is at hand.
    pub(super) fn create_briefly(op: &Op, destination: Operand, mode: WriteMode) -> Outcome<Self> {
        Self::open(op, destination, mode, Draft::hidden)
    }

    fn open(
        op: &Op,
        destination: Operand,
        mode: WriteMode,
        start: fn(&dyn Caller, &Spot, u32) -> io::Result<Draft>,
    ) -> Outcome<Self> {
        let old = existing(&destination, mode)?;
        // Never more open than the file that it will replace.
        let bits = old.map_or(0o666, |old| old.mode() & 0o777);
        let draft = start(op, &destination.spot()?, bits);
        let mut staged = Self::around(op, draft, destination, Manner::Standard(mode))?;
        if mode == WriteMode::Append {
            let (old, metadata) = staged.destination.open()?;
            staged.copy_from(op, &old, metadata.len())?;
        }
        Ok(staged)
    }

    /// The `bits`, less the umask, are for a new file.
    pub(crate) fn to_save(
        op: &Op,
        destination: Operand,
        bits: u32,
        expected: Option<ContentDigest>,
    ) -> Outcome<Self> {
        let manner = Manner::Save(expected);
        existing(&destination, manner.mode())?;
        let draft = Draft::to_save(op, &destination.spot()?, bits);
        Self::around(op, draft, destination, manner)
    }

    /// Room in the spool for an archive of `folder`. It is read back, and never published.
    pub(crate) fn for_archive(op: &Op, folder: Operand) -> Outcome<Self> {
        let draft = op.spare_file().map(Draft::aside);
        let staged = Self::around(op, draft, folder, Manner::Standard(WriteMode::Create))?;
        Ok(Self { max_len: op.limits().max_staged_file_bytes, ..staged })
    }

    fn around(
        op: &Op,
        draft: io::Result<Draft>,
        destination: Operand,
        manner: Manner,
    ) -> Outcome<Self> {
        let draft = draft.map_err(|cause| destination.failed(cause))?;
        let account = &op.resources.account;
        let object = (account.charge(Resource::StagedObjects, 1))
            .map_err(|limit| limit.into_error(ErrorType::QuotaExceeded))?;
        Ok(Self {
            destination,
            manner,
            bits: None,
            draft,
            len: 0,
            max_len: op.limits().max_file_bytes,
            bytes: account.overdraw(Resource::StagedBytes, 0),
            _object: object,
        })
    }

    pub(crate) fn keep_holes(&mut self, keeps: bool) {
        self.draft.keep_holes(keeps);
    }

    /// What has been written, from its start, and its length.
    pub(crate) fn read_back(&self) -> Outcome<(File, u64)> {
        let copy = self.draft.file().try_clone();
        let rewound = copy.and_then(|mut file| file.rewind().map(|()| file));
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
        self.bytes.grow(len).map_err(|limit| {
            limit.into_error(ErrorType::QuotaExceeded).with_cause(Cause::NoSpace)
        })?;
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
            let mut piece = source.take(8 << 20);
            let copied = match self.draft.keeps_holes() {
                true => {
                    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, piece), &mut self.draft)
                }
                false => io::copy(&mut piece, &mut self.draft.file()),
            };
            match copied {
                Ok(0) => return Ok(self.len - start),
                Ok(len) => self.grow(len)?,
                Err(cause) => return Err(self.destination.failed(cause)),
            }
        }
    }

    pub(crate) fn start_writeback(&self) {
        sys::start_writeback(self.draft.file());
    }

    /// Puts the file in place, durably, if the destination is still as the mode requires.
    pub(crate) fn publish_in_turn(self, op: &Op, executable: Option<bool>) -> Outcome<Metadata> {
        let turn = Turn::take(op, &self.destination)?;
        self.publish(op, &turn, executable)
    }

    pub(super) fn publish(
        mut self,
        op: &Op,
        _: &Turn,
        executable: Option<bool>,
    ) -> Outcome<Metadata> {
        let file = self.destination.clone();
        let failed = |cause| file.failed(cause);
        let old = existing(&file, self.manner.mode())?;
        // The path may lead to another folder than it did at the start.
        let spot = file.spot()?;
        let Manner::Save(expected) = &self.manner else {
            let metadata = self.rename(op, &spot, old, executable).map_err(failed)?;
            return sync_folder(&file, file.path()).map(|()| metadata);
        };
        let way = self.draft.prepare(&spot).map_err(failed)?;
        if way == Way::Rename {
            self.draft.file().sync_all().map_err(failed)?;
        }
        let saved = match expected {
            Some(expected) => {
                Guard { op, file: &file, spot: &spot, expected }.put(&mut self.draft, way)?
            }
            None => self.draft.put(op, &spot, way).map_err(failed)?,
        };
        let metadata = saved.metadata().map_err(failed)?;
        let is_renamed = self
            .draft
            .file()
            .metadata()
            .is_ok_and(|own| (own.dev(), own.ino()) == (metadata.dev(), metadata.ino()));
        match is_renamed {
            true => sync_folder(&file, file.path())?,
            // A file in /proc cannot be synced.
            false => match saved.sync_all() {
                Err(cause) if cause.kind() != io::ErrorKind::InvalidInput => {
                    return Err(not_on_disk(&file, &cause));
                }
                _ => {}
            },
        }
        Ok(metadata)
    }

    fn rename(
        &mut self,
        op: &Op,
        spot: &Spot,
        old: Option<Metadata>,
        executable: Option<bool>,
    ) -> io::Result<Metadata> {
        if let Some(old) = old {
            self.draft.inherit(spot, &old)?;
        }
        let bits = self.bits.unwrap_or(self.draft.file().metadata()?.mode());
        self.draft.set_bits(with_executable(bits, executable).mode())?;
        self.draft.file().sync_all()?;
        let metadata = self.draft.file().metadata()?;
        match self.manner.mode() {
            WriteMode::Create => self.draft.create(spot)?,
            _ => self.draft.replace(op, spot)?,
        }
        Ok(metadata)
    }
}

impl Manner {
    fn mode(&self) -> WriteMode {
        match self {
            Self::Standard(mode) => *mode,
            Self::Save(Some(_)) => WriteMode::Replace,
            Self::Save(None) => WriteMode::Upsert,
        }
    }
}

impl Write for Staged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.grow(bytes.len() as u64).map_err(io::Error::other)?;
        self.draft.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

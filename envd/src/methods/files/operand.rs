//! A path from a request, with the parameter that it came in, so that every error can name both.

use std::fs::{self, File, FileType, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eip_spec::types::{Access, FileInfo, FileKind, FilePath};
use eip_spec::{Cause, DevicePath, Error, ErrorType, RetryHint};

use crate::base::Outcome;
use crate::base::fence::{Fence, Pinned};
use crate::methods::Op;
use crate::sys;

#[derive(Clone, Debug)]
pub(crate) struct Operand {
    field: &'static str,
    spelled: FilePath,
    pinned: Pinned,
    follows: bool,
}

impl Operand {
    /// What the path leads to, for reading.
    pub(crate) fn target(fence: &Fence, field: &'static str, spelled: FilePath) -> Outcome<Self> {
        Self::new(fence.target(spelled.as_str().as_ref()), field, spelled, true)
    }

    /// The entry that the path names, even if that is a link.
    pub(crate) fn entry(
        fence: &Fence,
        field: &'static str,
        spelled: FilePath,
        access: Access,
    ) -> Outcome<Self> {
        Self::new(fence.entry(spelled.as_str().as_ref(), access), field, spelled, false)
    }

    /// The entry that the path names, for making, replacing or removing.
    pub(crate) fn to_change(op: &Op, field: &'static str, spelled: FilePath) -> Outcome<Self> {
        Self::entry(op.fence(), field, spelled, Access::ReadWrite)
    }

    /// The file that `>` would write to: a link stays, and its target is changed.
    pub(crate) fn to_save(op: &Op, field: &'static str, spelled: FilePath) -> Outcome<Self> {
        let entry = Self::entry(op.fence(), field, spelled.clone(), Access::ReadOnly)?;
        if !entry.path().is_symlink() {
            return Self::to_change(op, field, spelled);
        }
        let real = Self::target(op.fence(), field, spelled.clone())
            .and_then(|link| fs::canonicalize(link.path()).map_err(|cause| link.failed(cause)));
        let real = real.map_err(|error| match error.kind() {
            // Behind a fence, that would tell what exists beyond it.
            ErrorType::NotFoundOrDenied if op.fence().rules().is_none() => entry
                .refuse(ErrorType::Denied, "is a link that leads to no file")
                .with_cause(error.cause()),
            _ => error,
        })?;
        Self::new(op.fence().entry(&real, Access::ReadWrite), field, spelled, false)
    }

    fn new(
        pinned: io::Result<Pinned>,
        field: &'static str,
        spelled: FilePath,
        follows: bool,
    ) -> Outcome<Self> {
        let pinned = pinned.map_err(|cause| failure(field, &spelled, cause))?;
        Ok(Self { field, spelled, pinned, follows })
    }

    pub(super) fn spelled(&self) -> &FilePath {
        &self.spelled
    }

    pub(crate) fn path(&self) -> &Path {
        &self.pinned
    }

    pub(super) fn spot(&self) -> Outcome<eip_files::Spot> {
        eip_files::Spot::at(self.path()).map_err(|cause| self.failed(cause))
    }

    /// The entry at `relative` below this folder.
    pub(super) fn child(&self, relative: &str) -> Outcome<FilePath> {
        let path = format!("{}/{relative}", self.spelled.as_str().trim_end_matches('/'));
        path.parse().map_err(|cause| self.refuse(ErrorType::InvalidParams, cause))
    }

    pub(crate) fn refuse(&self, kind: ErrorType, cause: impl std::fmt::Display) -> Error {
        refusal(self.field, &self.spelled, kind, cause)
    }

    pub(crate) fn failed(&self, cause: io::Error) -> Error {
        failure(self.field, &self.spelled, cause)
    }

    pub(crate) fn metadata(&self) -> Outcome<Metadata> {
        fs::metadata(self.path()).map_err(|cause| self.failed(cause))
    }

    pub(super) fn link_metadata(&self) -> Outcome<Metadata> {
        fs::symlink_metadata(self.path()).map_err(|cause| self.failed(cause))
    }

    pub(crate) fn info(&self, metadata: &Metadata) -> FileInfo {
        info(self.spelled.clone(), metadata)
    }

    /// Opens a regular file to read. Opening anything else could block, or act on a device.
    pub(crate) fn open(&self) -> Outcome<(File, Metadata)> {
        self.expect_file(self.metadata()?)?;
        let mut options =
            if self.follows { sys::without_blocking() } else { sys::without_following() };
        let file = options.read(true).open(self.path()).map_err(|cause| self.failed(cause))?;
        let metadata = file.metadata().map_err(|cause| self.failed(cause))?;
        Ok((file, self.expect_file(metadata)?))
    }

    pub(super) fn expect_file(&self, metadata: Metadata) -> Outcome<Metadata> {
        let found = kind(metadata.file_type());
        let why = match found {
            FileKind::File => return Ok(metadata),
            FileKind::Other => "is not a regular file".into(),
            kind => format!("is {}, not a regular file", in_words(kind)),
        };
        Err(self.refuse(ErrorType::Denied, why).with_cause(mismatch(found, FileKind::File)))
    }

    /// The path with every link followed.
    pub(crate) fn resolve(&self) -> Outcome<FilePath> {
        self.canonical(self.path()).map(Into::into)
    }

    /// The path with every link followed, except one in its last part.
    pub(super) fn in_real_folder(&self) -> Outcome<PathBuf> {
        match self.path().parent().zip(self.path().file_name()) {
            Some(_) if self.pinned.is_anchored() => Ok(self.path().into()),
            Some((folder, name)) => fs::canonicalize(folder).map(|folder| folder.join(name)),
            None => fs::canonicalize(self.path()),
        }
        .map_err(|cause| self.failed(cause))
    }

    pub(super) fn resolve_folder(&self) -> Outcome<DevicePath> {
        // The trailing slash makes a file an error.
        self.canonical(&self.path().join(""))
    }

    fn canonical(&self, path: &Path) -> Outcome<DevicePath> {
        let resolved = fs::canonicalize(path).map_err(|cause| self.failed(cause))?;
        (resolved.to_str().and_then(|text| text.parse().ok()))
            .ok_or_else(|| self.refuse(ErrorType::Unsupported, "leads to a path that is not UTF-8"))
    }
}

fn refusal(
    field: &str,
    spelled: &FilePath,
    kind: ErrorType,
    cause: impl std::fmt::Display,
) -> Error {
    let error = Error::new(kind, format!("{:.512}: {cause}", spelled.path)).with_field(field);
    match kind {
        ErrorType::Conflict => error.with_hint(RetryHint::ReconcileFirst),
        _ => error,
    }
}

/// Tells a lasting failure from an outage.
pub(super) fn failure(field: &str, spelled: &FilePath, cause: io::Error) -> Error {
    let cause = match cause.downcast::<Error>() {
        Ok(error)
            if error.data.field.is_none()
                && matches!(error.kind(), ErrorType::Denied | ErrorType::NotFoundOrDenied) =>
        {
            return refusal(field, spelled, error.kind(), &error.message).with_cause(error.cause());
        }
        Ok(error) => return error,
        Err(cause) => cause,
    };
    let kind = match cause.kind() {
        ErrorKind::NotFound => ErrorType::NotFoundOrDenied,
        _ if cause.raw_os_error() == Some(libc::ELOOP) => ErrorType::NotFoundOrDenied,
        ErrorKind::PermissionDenied
        | ErrorKind::NotADirectory
        | ErrorKind::IsADirectory
        | ErrorKind::ReadOnlyFilesystem
        | ErrorKind::ExecutableFileBusy
        | ErrorKind::ResourceBusy
        | ErrorKind::InvalidInput => ErrorType::Denied,
        ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => ErrorType::Conflict,
        ErrorKind::InvalidFilename => ErrorType::InvalidParams,
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            ErrorType::QuotaExceeded
        }
        ErrorKind::CrossesDevices | ErrorKind::InvalidData | ErrorKind::Unsupported => {
            ErrorType::Unsupported
        }
        _ => ErrorType::ProviderUnavailable,
    };
    refusal(field, spelled, kind, eip_files::in_words(&cause)).with_cause(Cause::of(&cause))
}

/// The cause, when an entry is not of the kind that was expected.
pub(super) fn mismatch(found: FileKind, expected: FileKind) -> Option<Cause> {
    match (found, expected) {
        (FileKind::Directory, _) => Some(Cause::IsADirectory),
        (_, FileKind::Directory) => Some(Cause::NotADirectory),
        (_, FileKind::File) => Some(Cause::NotARegularFile),
        _ => None,
    }
}

pub(super) fn kind(file_type: FileType) -> FileKind {
    match file_type {
        file if file.is_file() => FileKind::File,
        folder if folder.is_dir() => FileKind::Directory,
        link if link.is_symlink() => FileKind::Symlink,
        _ => FileKind::Other,
    }
}

pub(super) fn in_words(kind: FileKind) -> &'static str {
    match kind {
        FileKind::File => "a file",
        FileKind::Directory => "a directory",
        FileKind::Symlink => "a symbolic link",
        FileKind::Other => "a device, pipe or socket",
    }
}

pub(super) fn info(path: FilePath, metadata: &Metadata) -> FileInfo {
    FileInfo {
        path,
        kind: kind(metadata.file_type()),
        size_bytes: metadata.is_file().then_some(metadata.len()),
        modified_at: metadata.modified().ok().map(Into::into),
        executable: metadata.is_file().then_some(metadata.mode() & 0o111 != 0),
    }
}

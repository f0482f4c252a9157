//! A path from a request, with the parameter that it came in, so that every error can name both.

use std::fs::{self, File, FileType, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eip_spec::types::{FileInfo, FileKind, FilePath};
use eip_spec::{DevicePath, Error, ErrorType, RetryHint};

use crate::{Outcome, sys};

#[derive(Clone, Debug)]
pub(crate) struct Operand {
    field: &'static str,
    spelled: FilePath,
}

impl Operand {
    pub(crate) fn new(field: &'static str, spelled: FilePath) -> Self {
        Self { field, spelled }
    }

    pub(super) fn spelled(&self) -> &FilePath {
        &self.spelled
    }

    pub(crate) fn path(&self) -> &Path {
        self.spelled.as_str().as_ref()
    }

    /// The entry at `relative` below this folder.
    pub(super) fn child(&self, relative: &str) -> Outcome<FilePath> {
        let path = format!("{}/{relative}", self.spelled.as_str().trim_end_matches('/'));
        path.parse().map_err(|cause| self.refuse(ErrorType::InvalidParams, cause))
    }

    pub(crate) fn refuse(&self, kind: ErrorType, cause: impl std::fmt::Display) -> Error {
        let error =
            Error::new(kind, format!("{:.512}: {cause}", self.spelled.path)).with_field(self.field);
        match kind {
            ErrorType::Conflict => error.with_hint(RetryHint::ReconcileFirst),
            _ => error,
        }
    }

    /// Tells a lasting failure from an outage.
    pub(crate) fn failed(&self, cause: io::Error) -> Error {
        let cause = match cause.downcast::<Error>() {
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
        self.refuse(kind, cause)
    }

    pub(super) fn metadata(&self) -> Outcome<Metadata> {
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
        let file = sys::without_blocking()
            .read(true)
            .open(self.path())
            .map_err(|cause| self.failed(cause))?;
        let metadata = file.metadata().map_err(|cause| self.failed(cause))?;
        Ok((file, self.expect_file(metadata)?))
    }

    pub(super) fn expect_file(&self, metadata: Metadata) -> Outcome<Metadata> {
        match kind(metadata.file_type()) {
            FileKind::File => Ok(metadata),
            FileKind::Other => Err(self.refuse(ErrorType::Denied, "is not a regular file")),
            kind => {
                Err(self.refuse(ErrorType::Denied, format_args!("is a {kind}, not a regular file")))
            }
        }
    }

    /// The same operand with every link followed.
    pub(super) fn resolve(&self) -> Outcome<Self> {
        self.canonical(self.path()).map(|path| Self::new(self.field, path.into()))
    }

    /// The path with every link followed, except one in its last part.
    pub(super) fn in_real_folder(&self) -> Outcome<PathBuf> {
        match self.path().parent().zip(self.path().file_name()) {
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

pub(super) fn kind(file_type: FileType) -> FileKind {
    match file_type {
        file if file.is_file() => FileKind::File,
        folder if folder.is_dir() => FileKind::Directory,
        link if link.is_symlink() => FileKind::Symlink,
        _ => FileKind::Other,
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

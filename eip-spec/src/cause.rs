//! The exact causes that an error's `safe_detail` can name.

use std::io::{self, ErrorKind};

use serde::Deserialize;
use serde::de::value::{self, StrDeserializer};

words! {
    /// What exactly was wrong with a file, a program or a user. See [`Error::cause`](crate::Error::cause).
    #[non_exhaustive]
    enum Cause {
        NotFound, PermissionDenied, NotADirectory, IsADirectory, AlreadyExists, DirectoryNotEmpty,
        /// Symbolic links form a loop, or too long a chain.
        TooManyLinks,
        ReadOnlyFilesystem,
        /// The disk is full, or a quota is used up.
        NoSpace,
        /// One file is over a limit on size.
        TooLarge,
        NameTooLong,
        /// It is a link, a device, a pipe or a socket.
        NotARegularFile,
        /// It is a mount point, or a program that is running or being written.
        Busy,
        CrossesDevices,
    }
}

impl Cause {
    pub(crate) fn from_word(word: &str) -> Option<Self> {
        match word {
            // A search has a word of its own for this, which published clients know.
            "not_searchable" => Some(Self::NotARegularFile),
            word => Self::deserialize(StrDeserializer::<value::Error>::new(word)).ok(),
        }
    }

    /// The cause of an error of the operating system, if it is one of these.
    pub fn of(error: &io::Error) -> Option<Self> {
        Some(match error.kind() {
            ErrorKind::NotFound => Self::NotFound,
            ErrorKind::PermissionDenied => Self::PermissionDenied,
            ErrorKind::NotADirectory => Self::NotADirectory,
            ErrorKind::IsADirectory => Self::IsADirectory,
            ErrorKind::AlreadyExists => Self::AlreadyExists,
            ErrorKind::DirectoryNotEmpty => Self::DirectoryNotEmpty,
            ErrorKind::ReadOnlyFilesystem => Self::ReadOnlyFilesystem,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::NoSpace,
            ErrorKind::FileTooLarge => Self::TooLarge,
            ErrorKind::InvalidFilename => Self::NameTooLong,
            ErrorKind::ResourceBusy | ErrorKind::ExecutableFileBusy => Self::Busy,
            ErrorKind::CrossesDevices => Self::CrossesDevices,
            kind if kind == filesystem_loop() => Self::TooManyLinks,
            _ => return None,
        })
    }
}

impl From<Cause> for ErrorKind {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::NotFound => Self::NotFound,
            Cause::PermissionDenied => Self::PermissionDenied,
            Cause::NotADirectory => Self::NotADirectory,
            Cause::IsADirectory => Self::IsADirectory,
            Cause::AlreadyExists => Self::AlreadyExists,
            Cause::DirectoryNotEmpty => Self::DirectoryNotEmpty,
            Cause::TooManyLinks => filesystem_loop(),
            Cause::ReadOnlyFilesystem => Self::ReadOnlyFilesystem,
            Cause::NoSpace => Self::StorageFull,
            Cause::TooLarge => Self::FileTooLarge,
            Cause::NameTooLong => Self::InvalidFilename,
            Cause::NotARegularFile => Self::InvalidInput,
            Cause::Busy => Self::ResourceBusy,
            Cause::CrossesDevices => Self::CrossesDevices,
        }
    }
}

/// Stable Rust cannot name this kind. Its `TooManyLinks` is about hard links.
fn filesystem_loop() -> ErrorKind {
    io::Error::from_raw_os_error(libc::ELOOP).kind()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, ErrorType, RetryHint};

    #[test]
    fn an_errno_keeps_its_kind_across_the_wire() {
        for (errno, word) in [
            (libc::ENOENT, "not_found"),
            (libc::EACCES, "permission_denied"),
            (libc::ENOTDIR, "not_a_directory"),
            (libc::EISDIR, "is_a_directory"),
            (libc::EEXIST, "already_exists"),
            (libc::ENOTEMPTY, "directory_not_empty"),
            (libc::ELOOP, "too_many_links"),
            (libc::EROFS, "read_only_filesystem"),
            (libc::ENOSPC, "no_space"),
            (libc::EFBIG, "too_large"),
            (libc::ENAMETOOLONG, "name_too_long"),
            (libc::EBUSY, "busy"),
            (libc::EXDEV, "crosses_devices"),
        ] {
            let failure = io::Error::from_raw_os_error(errno);
            let error = Error::new(ErrorType::Denied, "").with_cause(Cause::of(&failure));
            assert_eq!(error.data.safe_detail.as_deref(), Some(word));
            assert_eq!(error.cause().map(ErrorKind::from), Some(failure.kind()));
        }
    }

    #[test]
    fn a_missing_program_that_is_named_like_a_cause_is_none() {
        let missing = Error::new(ErrorType::Denied, "").with_field("executable_spec");
        assert_eq!(missing.with_hint(RetryHint::AfterRefresh).with_detail("busy").cause(), None);
    }
}

//! Saving a file only if its content is still the one expected.
//!
//! Commands take no turns. So the old file is leased, which holds back whoever opens it to write, and is
//! checked. Then it is exchanged with the new one, and checked again. If a command has come between, the
//! two are exchanged back.

use std::fs::{File, Metadata};
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use eip_files::{Draft, Spot, Way};
use eip_spec::types::ContentDigest;
use eip_spec::{Error, ErrorType};
use sha2::{Digest, Sha256};

use super::{Operand, turn};
use crate::base::Outcome;
use crate::methods::Op;
use crate::sys::{Lease, NoLease};

/// A command that has the file open to write gets this many milliseconds to close it.
const WRITER_PATIENCE: u32 = 250;

pub(super) struct Guard<'a> {
    pub(super) op: &'a Op,
    pub(super) file: &'a Operand,
    pub(super) spot: &'a Spot,
    pub(super) expected: &'a ContentDigest,
}

impl Guard<'_> {
    pub(super) fn put(&self, draft: &mut Draft, mut way: Way) -> Outcome<File> {
        let failed = |cause| self.file.failed(cause);
        let (old, opened) = self.file.open()?;
        // The turn covers one name, and the file may have others.
        let _claim = turn::claim(self.op, old.try_clone().map_err(failed)?, b"")?;
        let lease = self.lease(&old)?;
        if let Err(NoLease::OpenToWrite) = lease {
            // A rename would lose all that this process goes on to write.
            way = Way::InPlace;
        }
        let is_wanted = || lease.as_ref().is_ok_and(Lease::is_wanted);
        let is_old = |spot: &Spot| {
            let found = spot.metadata();
            found
                .is_ok_and(|found| found.is_some_and(|found| identity(&found) == identity(&opened)))
        };
        if !self.is_expected(&old).map_err(failed)? || is_wanted() || !is_old(self.spot) {
            return Err(self.conflict());
        }
        let ours = draft.file().metadata().map_err(failed)?;
        let displaced = match way {
            Way::Rename => draft.exchange(self.op, self.spot).map_err(failed)?,
            Way::InPlace => None,
        };
        let Some(displaced) = displaced else {
            drop(lease);
            return draft.put(self.op, self.spot, way).map_err(failed);
        };
        let is_intact = is_old(&displaced)
            && !is_wanted()
            && (lease.is_ok() || self.is_expected(&old).unwrap_or(false));
        if is_intact {
            return draft.file().try_clone().map_err(failed);
        }
        Err(self.put_back(draft, &ours).unwrap_or_else(|cause| {
            let cause = eip_files::in_words(&cause);
            let why = format_args!("changed while it was saved, and cannot be put back: {cause}");
            self.file.refuse(ErrorType::UnknownOutcome, why)
        }))
    }

    fn lease<'a>(&self, old: &'a File) -> Outcome<Result<Lease<'a>, NoLease>> {
        for _ in 0..WRITER_PATIENCE {
            match Lease::take(old) {
                Err(NoLease::OpenToWrite) => self.op.check()?,
                lease => return Ok(lease),
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Err(NoLease::OpenToWrite))
    }

    fn is_expected(&self, mut file: &File) -> io::Result<bool> {
        let mut hasher = Sha256::new();
        file.rewind()?;
        io::copy(&mut file, &mut hasher)?;
        Ok(ContentDigest::sha256(hasher.finalize()) == *self.expected)
    }

    /// Gives the error to answer with.
    fn put_back(&self, draft: &mut Draft, ours: &Metadata) -> io::Result<Error> {
        let displaced = draft.exchange(self.op, self.spot)?.ok_or(io::ErrorKind::Unsupported)?;
        let version = |file: &Metadata| (identity(file), file.len(), file.modified().ok());
        if displaced.metadata()?.is_none_or(|found| version(&found) == version(ours)) {
            return Ok(self.conflict());
        }
        // A second command wrote to the new file in its moment under the name.
        let suffix = format!("conflict-{:.8}", crate::sys::random_name());
        draft.create(&Spot::at(&self.file.path().with_added_extension(&suffix))?)?;
        let why = format_args!(
            "two commands changed it while it was saved; the later one's version is beside it, in a file \
             whose name ends in .{suffix}"
        );
        Ok(self.file.refuse(ErrorType::CleanupFailed, why))
    }

    fn conflict(&self) -> Error {
        self.file.refuse(ErrorType::Conflict, "has changed since it was read")
    }
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

//! Turns at one named environment, among processes.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use super::states::make_folder_of;
use super::{Definition, Store};
use crate::{Error, Result};

/// A locked file, which exists only for as long as someone has the turn.
struct Turn {
    path: PathBuf,
    _file: File,
}

impl Store {
    /// Waits until no other process is entering or changing this environment. Hold what it gives from
    /// before [`Store::options`] until that step is done.
    pub async fn lock(&self, definition: &Definition) -> Result<impl Send + Sync + use<>> {
        let path = self.state_path(definition).with_extension("lock");
        // Polled, because a blocked thread could not be cancelled.
        loop {
            match Turn::try_take(path.clone()) {
                Ok(Some(turn)) => return Ok(turn),
                Ok(None) => tokio::time::sleep(Duration::from_millis(10)).await,
                Err(cause) => {
                    return Err(Error::failure(format_args!("cannot lock {path:?}: {cause}")));
                }
            }
        }
    }

    /// The turn, unless someone has it or it cannot be had.
    pub(super) fn try_lock(&self, definition: &Definition) -> Option<impl Sized + use<>> {
        Turn::try_take(self.state_path(definition).with_extension("lock")).ok().flatten()
    }
}

impl Turn {
    fn try_take(path: PathBuf) -> io::Result<Option<Self>> {
        make_folder_of(&path)?;
        let file = File::create(&path)?;
        match file.try_lock() {
            // Whoever had the turn may have removed this file since it was opened.
            Ok(())
                if fs::metadata(&path).ok().map(|named| named.ino())
                    == Some(file.metadata()?.ino()) =>
            {
                Ok(Some(Self { path, _file: file }))
            }
            Ok(()) | Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // One that stays does no harm, and goes with the next turn.
        _ = fs::remove_file(&self.path);
    }
}

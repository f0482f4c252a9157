//! A container that lasts only while its host does.
//!
//! The host keeps a program running in the container, whose stdin ends when the host has gone. That
//! program holds a shared lock on a folder. The container's first process leaves once nobody has held
//! it for a while. A host that is only asleep keeps its connection, and so its lock.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

use crate::Error;

/// `envd hold`: holds `folder` until stdin ends.
pub(super) fn hold(folder: &Path) -> Result<(), Error> {
    let hold = || {
        let folder = File::open(folder)?;
        folder.lock_shared()?;
        io::copy(&mut io::stdin(), &mut io::sink())
    };
    hold().map(drop).map_err(Error::during(format_args!("cannot hold {folder:?}")))
}

/// Ends once nobody has held `folder` for `seconds`.
pub(super) async fn until_unheld(folder: &Path, seconds: u64) -> Result<(), Error> {
    let failed = || Error::during::<io::Error>(format!("cannot watch {folder:?}"));
    let folder = File::open(folder).map_err(failed())?;
    // Looks are counted, and not time, so that a pause of the container or the machine costs nothing.
    let mut looks = 0;
    while looks < seconds {
        tokio::time::sleep(Duration::from_secs(1)).await;
        looks = match folder.try_lock() {
            Ok(()) => folder.unlock().map(|()| looks + 1).map_err(failed())?,
            Err(TryLockError::WouldBlock) => 0,
            Err(TryLockError::Error(cause)) => return Err(failed()(cause)),
        };
    }
    Ok(())
}

//! Where one call of `eip` leaves a connection for the next.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;

use crate::settings;

/// For how long a connection is kept after its last use.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(60);

/// The socket of whatever has this `identity`, in a `folder` of the state, which is made if need be.
/// There is none if others could reach it.
pub(crate) fn path(folder: &str, identity: &str) -> Option<PathBuf> {
    let folder = settings::state_folder().ok()?.join(folder);
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
    let info = folder.symlink_metadata().ok()?;
    let is_private =
        info.uid() == rustix::process::geteuid().as_raw() && info.mode() & 0o777 == 0o700;
    is_private.then(|| folder.join(&crate::sha256_hex(identity)[..16]))
}

//! Where checkpoints are kept.

use std::io;
use std::os::unix::fs::chown;
use std::path::PathBuf;

use super::Settings;
use crate::base::runtime_dir::{check_private, own_folder, private_folder, usual_parent};
use crate::sys::confine::{Confinement, Granted, User};

/// What a worker has been told about checkpoints.
#[derive(Debug)]
#[cfg_attr(not(feature = "checkpoints"), expect(dead_code))]
pub(crate) struct Lent {
    /// It has no path that a command could take.
    pub(crate) stores: Option<PathBuf>,
    /// Any other folder is the sandbox's own, and only shares its path with one that has checkpoints.
    pub(crate) grants: Option<Vec<Granted>>,
}

impl Settings {
    /// The folder that has a store for each workspace. It is made if need be.
    pub(crate) fn checkpoint_stores(&self) -> io::Result<PathBuf> {
        let make =
            |folder: PathBuf| private_folder().recursive(true).create(&folder).map(|()| folder);
        if let Some(lent) = &self.lent {
            return lent
                .stores
                .clone()
                .ok_or_else(|| io::Error::other("the daemon could not make it"));
        }
        if let Some(folder) = &self.keys.checkpoint_directory {
            return make(folder.clone());
        }
        #[cfg(feature = "checkpoints")]
        let usual = eip_checkpoints::usual_stores();
        #[cfg(not(feature = "checkpoints"))]
        let usual = None;
        let is_fit = |it: &PathBuf| check_private(it).and(crate::sys::may_create(it)).is_ok();
        let usual = usual.and_then(|folder| make(folder).ok()).filter(is_fit);
        usual.map_or_else(|| own_folder(&usual_parent(), ".envd-checkpoints"), Ok)
    }

    /// Those of a worker, which are hidden from its commands. Another user has a folder of its own.
    pub(crate) fn lend_checkpoint_stores(
        &self,
        confinement: &mut Confinement,
    ) -> io::Result<PathBuf> {
        let stores = self.checkpoint_stores()?.canonicalize()?;
        if !confinement.hidden.iter().any(|hidden| stores.starts_with(hidden)) {
            confinement.hidden.push(stores.clone());
        }
        let Some(User { uid, gid, .. }) = confinement.identity else { return Ok(stores) };
        let own = stores.join(format!("user-{uid}"));
        private_folder().recursive(true).create(&own)?;
        chown(&own, Some(uid), Some(gid)).map(|()| own)
    }
}

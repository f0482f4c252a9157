//! A sandbox's guards, for folders that someone else mounts, such as a container engine.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::guards::{Guard, Guards};
use super::placeholder::{Blank, Placeholder};
use super::{Confinement, GitUser, Granted, disarm, repositories};
use crate::Error;

/// What Git and `eip` would run on the host, in folders that a container may write.
///
/// Mount each of [`Self::mounts`] over its own place in the container, and call [`Self::release`] when the
/// work there has ended.
pub struct MountGuards {
    confinement: Confinement,
    guards: BTreeMap<PathBuf, Guard>,
    placeholders: Vec<Placeholder>,
    baselines: Vec<disarm::Baseline>,
    inodes: Vec<Option<(u64, u64)>>,
}

impl MountGuards {
    /// Finds the guards of these folders, and makes placeholders where their paths are absent. All paths
    /// are real ones.
    pub fn hold(writable: &[PathBuf], unguarded: &[PathBuf]) -> Result<Self, Error> {
        let grant = |path: &PathBuf| Granted { path: path.clone(), is_writable: true, was: (0, 0) };
        let confinement = Confinement {
            identity: None,
            blocks_privilege_gain: false,
            denies_network: false,
            catch: None,
            grants: Some(writable.iter().map(grant).collect()),
            unguarded: unguarded.into(),
            git_user: GitUser::from_env(),
            hidden: Vec::new(),
            working_directory: "/".into(),
        };
        let mut guards = Guards::new(&confinement);
        writable
            .iter()
            .for_each(|grant| repositories::guard(grant, &confinement.git_user, &mut guards));
        let (guards, mut placeholders, mut baselines) = (guards.finish()?, Vec::new(), Vec::new());
        for (path, &guard) in &guards {
            if path.is_symlink() {
                return Err(Error(format!(
                    "{path:?} is a link that leads to what Git would run, and no mount can hold a link in \
                     place; replace it, as with core.hooksPath, or give up that guard with --allow-write"
                )));
            }
            if let Guard::ReadOnly(Some(blank)) = guard {
                let held = Placeholder::hold(path, blank);
                placeholders
                    .extend(held.map_err(Error::during(format_args!("cannot guard {path:?}")))?);
                baselines.extend((blank == Blank::Config).then(|| disarm::Baseline::of(path)));
            }
        }
        let inodes = guards.keys().map(|path| inode(path)).collect();
        Ok(Self { confinement, guards, placeholders, baselines, inodes })
    }

    /// Each path, a folder before what is in it, and whether it is to be read-only.
    pub fn mounts(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.guards.iter().map(|(path, guard)| (&**path, matches!(guard, Guard::ReadOnly(_))))
    }

    /// Whether the host has replaced one of those since the last call. The kernel then drops its mount.
    pub fn have_slipped(&mut self) -> bool {
        let now: Vec<_> = self.guards.keys().map(|path| inode(path)).collect();
        now != std::mem::replace(&mut self.inodes, now.clone())
    }

    /// Leaves the placeholders where they are, for a container that outlasts this.
    pub fn keep_placeholders(&mut self) {
        self.placeholders.iter_mut().for_each(Placeholder::keep);
    }

    /// Disarms the repositories that have appeared. Gives a sentence for each thing that the user must hear.
    pub fn release(self) -> Vec<String> {
        let is_trusted = |path: &Path| disarm::is_trusted(path, &self.guards, &self.confinement);
        let disarmed =
            self.confinement.writable().flat_map(|grant| disarm::grant(grant, is_trusted));
        self.baselines.iter().filter_map(disarm::Baseline::news).chain(disarmed).collect()
    }
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    path.symlink_metadata().ok().map(|info| (info.dev(), info.ino()))
}

impl std::fmt::Debug for MountGuards {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("MountGuards").field(&self.guards).finish()
    }
}

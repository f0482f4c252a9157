//! `local`: an engine on this machine, in the current folder.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use serde_json::{Value, json};

use super::hiding;
use crate::{Connection, Egress, Error, Place, Result, checkout};

/// What commands on this machine may reach. The default confines nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Local {
    /// Where they start, if not in the current folder.
    pub folder: Option<PathBuf>,
    /// Whether they see only that folder, the paths below, and the system's programs.
    pub is_sandboxed: bool,
    /// More folders for a sandbox to read.
    pub readable: Vec<PathBuf>,
    /// More folders for it to write, or paths that it would guard, such as `.git/hooks`.
    pub writable: Vec<PathBuf>,
    /// Globs for what a sandbox can neither open nor move, in the folders that it sees.
    pub hidden: Vec<String>,
    /// Whether they have no network but a loopback of their own.
    pub has_no_network: bool,
    /// Where a sandbox that has a network may connect.
    pub egress: Egress,
    /// Whether the engine samples the machine's load.
    pub has_metrics: bool,
    /// Whether the desktop that `DISPLAY` names can be seen and steered.
    pub has_desktop: bool,
}

#[async_trait]
impl Place for Local {
    #[cfg(feature = "direct-local")]
    async fn connect(&self) -> Result<Connection> {
        use futures_util::future::OptionFuture;

        let policy = self.has_gateway().then(|| self.egress.policy()).transpose()?;
        let opening = crate::engine::open(self.keys()?, policy);
        let files =
            OptionFuture::from(self.is_sandboxed.then(|| checkout::home_files(self.here())));
        let (connection, files) = tokio::join!(opening, files);
        let mut connection = connection?;
        checkout::furnish_home(connection.session(), "/run/home", files.unwrap_or_default())
            .await?;
        let ending = OptionFuture::from(connection.wind_up.take());
        let hatch = self.has_gateway().then(|| super::hatch::open(self, connection.session()));
        Ok(connection.then(async {
            drop(hatch);
            // Closing the Session has said what could not be ended.
            if let Some(Err(error)) = ending.await {
                tracing::debug!("{error}");
            }
            Ok(())
        }))
    }

    #[cfg(not(feature = "direct-local"))]
    async fn connect(&self) -> Result<Connection> {
        Err(Error::unsupported("`local` needs the feature `direct-local`"))
    }
}

/// The real paths that a sandbox is given.
pub(super) struct Grants {
    writable: Vec<PathBuf>,
    pub(super) readable: Vec<PathBuf>,
    unguarded: Vec<PathBuf>,
}

impl Grants {
    pub(super) fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.writable.iter().chain(&self.readable)
    }
}

impl Local {
    pub(super) fn has_gateway(&self) -> bool {
        self.is_sandboxed && !self.has_no_network
    }

    pub(super) fn here(&self) -> &Path {
        self.folder.as_deref().unwrap_or(".".as_ref())
    }

    pub(super) fn grants(&self) -> Result<Grants> {
        let readable = self.readable.iter().map(|path| real(path)).collect::<Result<Vec<_>>>()?;
        let mut asked = self.writable.iter().map(|path| real(path)).collect::<Result<Vec<_>>>()?;
        // Inside a grant it would lift the guards, and a grant for reading says what the user wants.
        let is_settled = |repository: &PathBuf| {
            asked.iter().chain(&readable).any(|it| repository.starts_with(it))
                || readable.iter().any(|it| it.starts_with(repository))
        };
        asked.extend(
            checkout::repository_elsewhere(&real(self.here())?).filter(|it| !is_settled(it)),
        );
        let (writable, unguarded) = sort_writable(&asked, real(self.here())?)?;
        Ok(Grants { writable, readable, unguarded })
    }

    fn keys(&self) -> Result<Value> {
        let mut keys = json!({ "full_control": true, "device_id": "local" });
        if let Some(folder) = &self.folder {
            keys["default_working_directory"] = real(folder)?.to_string_lossy().into();
        }
        if self.is_sandboxed {
            let grants = self.grants()?;
            let hidden =
                hiding::matches(&self.hidden, &real(self.here())?, &Vec::from_iter(grants.all()))?;
            let hidden = serde_json::to_value(hidden)
                .map_err(|_| Error::spec("--hide matches a name that is not UTF-8"))?;
            let Grants { writable, readable, unguarded } = grants;
            let grants = (writable.iter().map(|path| (path, "read_write")))
                .chain(readable.iter().map(|path| (path, "read_only")))
                .map(|(path, access)| json!({ "path": path, "access": access }));
            keys["sandbox"] = json!({ "mode": "restricted", "grants": grants.collect::<Vec<_>>() });
            keys["execution"] = json!({ "unguarded_paths": unguarded, "hidden_paths": hidden });
            if let Ok(store) = crate::Store::for_user() {
                keys["private_paths"] = serde_json::to_value(store.trusted_folders())
                    .map_err(|_| Error::spec("the folders of `eip` must have UTF-8 names"))?;
            }
        }
        if self.has_no_network {
            keys["egress"] = json!({ "mode": "deny" });
        } else if self.is_sandboxed {
            keys["egress"] = self.egress.daemon_keys()?;
        }
        if self.has_desktop {
            keys["computer_use"] = true.into();
        }
        if self.has_metrics {
            let here = real(self.here())?;
            keys["monitoring"] = json!({ "filesystems": { "work": here.to_string_lossy() } });
        }
        Ok(keys)
    }
}

/// Gives the folders to grant, the current one among them, and the paths that lie inside those.
fn sort_writable(asked: &[PathBuf], here: PathBuf) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let mut paths = asked.iter().map(|path| real(path)).collect::<Result<Vec<_>>>()?;
    paths.push(here.clone());
    // Naming a folder above the current one is no wish to lift all of its guards.
    let is_inside = |path: &PathBuf| {
        *path != here && paths.iter().any(|other| other != path && path.starts_with(other))
    };
    Ok(paths.iter().cloned().partition(|path| !is_inside(path)))
}

/// The last name need not exist, as with the `.git` of a repository that is yet to be made.
pub(super) fn real(path: &Path) -> Result<PathBuf> {
    let in_real_folder = || {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    let real = path.canonicalize().or_else(|cause| in_real_folder().ok_or(cause));
    let real = real.map_err(|cause| Error::lacks(format_args!("{path:?}: {cause}")))?;
    real.to_str()
        .ok_or_else(|| Error::spec("the folders that are shared must have UTF-8 names"))?;
    Ok(real)
}

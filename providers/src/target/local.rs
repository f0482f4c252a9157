//! `local`: the engine, in this process and its current folder.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use serde_json::{Value, json};

use crate::{Connection, Error, Place, Result};

/// What commands on this machine may reach. The default confines nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Local {
    /// Whether they see only the current folder, the paths below, and the system's programs.
    pub is_sandboxed: bool,
    /// More folders for a sandbox to read.
    pub readable: Vec<PathBuf>,
    /// More folders for it to write, or paths that it would guard, such as `.git/hooks`.
    pub writable: Vec<PathBuf>,
    /// Whether they have no network but a loopback of their own.
    pub has_no_network: bool,
    /// Whether the engine samples the machine's load.
    pub has_metrics: bool,
}

#[async_trait]
impl Place for Local {
    #[cfg(feature = "direct-local")]
    async fn connect(&self) -> Result<Connection> {
        use eip_envd::{Config, Engine};
        use envd_client::{Device, Endpoint};

        let store = crate::Store::for_user().ok().filter(|_| self.is_sandboxed);
        let private = store.iter().flat_map(crate::Store::trusted_folders);
        let engine = Config::from_json(self.keys()?).and_then(|config| {
            Engine::start(private.fold(config.without_parking(), Config::private_file))
        });
        let engine = engine.map_err(|error| match error.setting() {
            Some(("sandbox", why)) => Error::spec(why).within("--sandbox"),
            _ => Error::spec(error),
        })?;
        let device = Device::connect(Endpoint::pipe(engine.connect())).await?;
        Ok(Connection::new(device.open_session().await?).then(async move {
            // Closing the Session has said what could not be ended.
            engine.shutdown().await.unwrap_or_else(|error| tracing::debug!("{error}"));
            Ok(())
        }))
    }

    #[cfg(not(feature = "direct-local"))]
    async fn connect(&self) -> Result<Connection> {
        Err(Error::unsupported("`local` needs the feature `direct-local`"))
    }
}

impl Local {
    fn keys(&self) -> Result<Value> {
        let mut keys = json!({ "full_control": true, "device_id": "local" });
        if self.is_sandboxed {
            let (writable, unguarded) = sort_writable(&self.writable)?;
            let readable =
                self.readable.iter().map(|path| real(path)).collect::<Result<Vec<_>>>()?;
            let grants = (writable.iter().map(|path| (path, "read_write")))
                .chain(readable.iter().map(|path| (path, "read_only")))
                .map(|(path, access)| json!({ "path": path, "access": access }));
            keys["sandbox"] = json!({ "mode": "restricted", "grants": grants.collect::<Vec<_>>() });
            keys["execution"] = json!({ "unguarded_paths": unguarded });
        }
        if self.has_no_network {
            keys["egress"] = json!({ "mode": "deny" });
        }
        if self.has_metrics {
            let here = std::env::current_dir().map_err(Error::lacks)?;
            keys["monitoring"] = json!({ "filesystems": { "work": here.to_string_lossy() } });
        }
        Ok(keys)
    }
}

/// Gives the folders to grant, the current one among them, and the paths that lie inside those.
fn sort_writable(asked: &[PathBuf]) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let mut paths = asked.iter().map(|path| real(path)).collect::<Result<Vec<_>>>()?;
    let here = real(".".as_ref())?;
    paths.push(here.clone());
    // Naming a folder above the current one is no wish to lift all of its guards.
    let is_inside = |path: &PathBuf| {
        *path != here && paths.iter().any(|other| other != path && path.starts_with(other))
    };
    Ok(paths.iter().cloned().partition(|path| !is_inside(path)))
}

/// The last name need not exist, as with the `.git` of a repository that is yet to be made.
fn real(path: &Path) -> Result<PathBuf> {
    let in_real_folder = || {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    let real = path.canonicalize().or_else(|cause| in_real_folder().ok_or(cause));
    let real = real.map_err(|cause| Error::lacks(format_args!("{path:?}: {cause}")))?;
    real.to_str().ok_or_else(|| Error::spec("a sandbox's folders must have UTF-8 names"))?;
    Ok(real)
}

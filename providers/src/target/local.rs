//! `--on local`: the engine, in this process.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use eip_envd::{Config, Engine};
use eip_providers::Store;
use serde_json::json;

use crate::args::Target;

pub(crate) fn start(target: &Target) -> Result<Engine> {
    let mut keys = json!({ "full_control": true, "device_id": "local" });
    if target.sandbox {
        let (writable, unguarded) = sort_writable(&target.allow_write)?;
        let readable = target.allow_read.iter().map(|path| real(path));
        let readable = readable.collect::<Result<Vec<_>>>()?;
        let grants = (writable.iter().map(|path| (path, "read_write")))
            .chain(readable.iter().map(|path| (path, "read_only")))
            .map(|(path, access)| json!({ "path": path, "access": access }));
        keys["sandbox"] = json!({ "mode": "restricted", "grants": grants.collect::<Vec<_>>() });
        keys["execution"] = json!({ "unguarded_paths": unguarded });
    }
    if target.no_network {
        keys["egress"] = json!({ "mode": "deny" });
    }
    if target.wants_metrics {
        keys["monitoring"] =
            json!({ "filesystems": { "work": std::env::current_dir()?.to_string_lossy() } });
    }
    let store = Store::for_user().ok().filter(|_| target.sandbox);
    let private = store.iter().flat_map(Store::trusted_folders);
    let engine = Config::from_json(keys).and_then(|config| {
        Engine::start(private.fold(config.without_parking(), Config::private_file))
    });
    engine.map_err(|error| {
        anyhow::anyhow!(error.to_string().replace("setting `sandbox`", "--sandbox"))
    })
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
    let real = real.with_context(|| format!("{path:?}"))?;
    anyhow::ensure!(real.to_str().is_some(), "a sandbox's folders must have UTF-8 names");
    Ok(real)
}

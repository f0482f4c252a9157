//! `--on local`: the engine, in this process.

use std::path::PathBuf;

use anyhow::{Context, Result};
use eip_envd::{Config, Engine};
use eip_providers::Store;
use serde_json::json;

use crate::args::Target;

pub(crate) fn start(target: &Target) -> Result<Engine> {
    let mut keys = json!({ "full_control": true, "device_id": "local" });
    if target.sandbox {
        let here = [PathBuf::from(".")];
        let writable = here.iter().chain(&target.allow_write).map(|path| (path, "read_write"));
        let grants = writable.chain(target.allow_read.iter().map(|path| (path, "read_only"))).map(|(path, access)| {
            let real = path.canonicalize().with_context(|| format!("{path:?}"))?;
            Ok(json!({ "path": real.to_str().context("a sandbox's folders must have UTF-8 names")?, "access": access }))
        });
        keys["sandbox"] =
            json!({ "mode": "restricted", "grants": grants.collect::<Result<Vec<_>>>()? });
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

//! `envd isolation probe`.

use std::io::Write as _;

use eip_spec::types::EgressMode;
use serde_json::json;

use super::args::Args;
use super::layers;
use super::variables::Variables;
use crate::{Config, Engine, Error};

/// Starting an engine confines a worker, with the identity and the network that the settings ask for.
pub(super) fn probe(args: &Args, is_json: bool) -> Result<(), Error> {
    let given = layers::keys(args, &mut Variables::from_env()?)?;
    let mut keys = json!({ "device_id": "probe", "sandbox": { "mode": "restricted" } });
    for (key, value) in
        ["execution", "egress"].into_iter().filter_map(|key| Some((key, given.get(key)?)))
    {
        keys[key] = value.clone();
    }
    let engine = Config::from_json(keys).and_then(Engine::start);
    let holds = engine.is_ok();
    let report = json!({
        "ready": holds,
        "backend": "linux_managed",
        "isolation": holds,
        "filesystem_containment": holds,
        "process_containment": holds,
        "network_isolation": engine.as_ref().is_ok_and(|engine| engine.device.settings().boundary.egress != EgressMode::Inherit),
    });
    if is_json {
        // The exit code tells the same.
        _ = writeln!(std::io::stdout(), "{report}");
    } else if holds {
        // The exit code tells the same.
        _ = writeln!(std::io::stdout(), "The sandbox works here.");
    }
    engine.map(drop)
}

//! The checks of this machine.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use eip_envd::{Config, Engine};
use eip_providers::{Catalog, Options, Spec, Store};
use serde_json::json;
use tokio::time::timeout;

use super::{Finding, room};
use crate::args::Connection;

const PATIENCE: Duration = Duration::from_secs(10);

pub(super) async fn check(connection: &Connection) -> Vec<Finding> {
    let is_container = connection.on.starts_with("docker:");
    let has_guest = is_container || connection.on.starts_with("ssh:");
    let guest_daemon = eip_providers::guest::check_daemon().await;
    vec![
        Finding::new(
            "sandbox",
            sandbox(if connection.no_network { "deny" } else { "controlled" }).await,
            "`--sandbox` needs Linux 5.19 with Landlock and nftables, and root or user namespaces. On Ubuntu, put the \
             profile apparmor-eip in /etc/apparmor.d, and reload AppArmor.",
        )
        .matters_if(connection.sandbox),
        Finding::new(
            "guest daemon",
            guest_daemon.map(|path| path.display().to_string()).map_err(Into::into),
            "Containers and ssh:// need a static `envd` beside `eip`. Install both programs together.",
        )
        .matters_if(has_guest),
        Finding::new(
            "docker",
            docker().await,
            "For containers, start Docker, join its group, or set DOCKER_HOST.",
        )
        .matters_if(is_container),
        Finding::new("disk", disk(), "Make room there, or set TMPDIR to another folder."),
        Finding::new("proxy", proxy().await, "Correct HTTPS_PROXY, or unset it.")
            .matters_if(connection.on.starts_with("https:")),
        Finding::new("manifests", manifests(), "Correct that file. `eip env list` names each fault.")
            .matters_if(false),
    ]
}

/// Starting an engine confines a worker.
async fn sandbox(mode: &str) -> Result<String> {
    let kernel = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    let egress = json!({ "mode": mode, "allow_secrets": (mode == "controlled").then_some(false) });
    let keys =
        json!({ "device_id": "doctor", "sandbox": { "mode": "restricted" }, "egress": egress });
    let engine = Config::from_json(keys).and_then(Engine::start).context(kernel.clone())?;
    engine.shutdown().await?;
    Ok(format!("works on {kernel}"))
}

/// Looking for a container changes nothing, and needs no image.
async fn docker() -> Result<String> {
    let spec = Spec::new("docker", json!({ "image": "none" }))?;
    let environment = Catalog::builtin().environment(&spec, Options::new("eip-doctor"))?;
    timeout(PATIENCE, environment.reconcile())
        .await
        .map_err(|_| anyhow!("it does not answer"))??;
    Ok("the engine answers".into())
}

fn disk() -> Result<String> {
    let folder = std::env::temp_dir();
    tempfile::tempfile().with_context(|| format!("cannot write in {}", folder.display()))?;
    let disk = rustix::fs::statvfs(&folder)?;
    room(disk.f_bavail.saturating_mul(disk.f_frsize), folder.display())
}

/// The variable may hold a password, so only its host and port are shown.
async fn proxy() -> Result<String> {
    let names = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];
    let is_set = |name| Some((name, std::env::var(name).ok().filter(|value| !value.is_empty())?));
    let Some((name, value)) = names.into_iter().find_map(is_set) else {
        return Ok("none is set".into());
    };
    let scheme = if value.contains("://") { "" } else { "http://" };
    let url = url::Url::parse(&format!("{scheme}{value}")).ok();
    let address =
        url.and_then(|url| Some(format!("{}:{}", url.host()?, url.port_or_known_default()?)));
    let address = address.with_context(|| format!("{name} is not a URL with a host and a port"))?;
    let connected = timeout(PATIENCE, tokio::net::TcpStream::connect(&address)).await;
    (connected.unwrap_or_else(|late| Err(late.into())))
        .with_context(|| format!("cannot reach {address}, which {name} names"))?;
    Ok(format!("{address} takes connections"))
}

fn manifests() -> Result<String> {
    let all = Store::for_user()?.list().into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(format!("{} found", all.len()))
}

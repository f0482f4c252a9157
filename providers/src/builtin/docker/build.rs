//! An image from a Dockerfile. The `docker` command builds it, because it knows `.dockerignore` and BuildKit.

use std::path::Path;
use std::process::Stdio;

use super::config::Config;
use super::engine::Engine;
use crate::{Error, Options, Progress, Result};

/// It holds the hash of the Dockerfile that an image was built from.
const LABEL: &str = "eip.dockerfile";

fn hash(dockerfile: &Path) -> Result<String> {
    let text = eip_settings::read_bytes(dockerfile, 16 << 20);
    text.map(crate::sha256_hex)
        .map_err(|cause| Error::lacks(format_args!("{dockerfile:?}: {cause}")))
}

/// The engine's cache repeats only the steps whose inputs have changed.
pub(super) async fn run(config: &Config, engine: &Engine, options: &Options) -> Result<()> {
    let Some(dockerfile) = config.dockerfile.as_deref() else { return Ok(()) };
    let context = config.build_context.as_deref().or(dockerfile.parent()).unwrap_or(dockerfile);
    let label = format!("{LABEL}={}", hash(dockerfile)?);
    options.report(Progress::Building);
    let mut docker = tokio::process::Command::new("docker");
    docker
        .args(["build", "--force-rm", "--tag", config.image(), "--label", &label, "--file"])
        .arg(dockerfile)
        .arg(context);
    docker
        .args(config.build_args.iter().map(|(name, value)| format!("--build-arg={name}={value}")));
    docker.args(config.platform.iter().map(|platform| format!("--platform={platform}")));
    match &engine.endpoint().context {
        Some(name) => docker.env("DOCKER_CONTEXT", name).env_remove("DOCKER_HOST"),
        None => docker.env("DOCKER_HOST", &engine.endpoint().host).env_remove("DOCKER_CONTEXT"),
    };
    let built = docker.stdin(Stdio::null()).kill_on_drop(true).output().await;
    let built = built.map_err(|cause| {
        Error::lacks(format_args!("building {dockerfile:?} needs the `docker` command: {cause}"))
    })?;
    if built.status.success() {
        return Ok(());
    }
    let [printed, complained] = [&built.stdout, &built.stderr]
        .map(|bytes| String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(1000)..]));
    Err(Error::failure(format_args!(
        "{dockerfile:?} cannot be built:\n{}\n{}",
        printed.trim(),
        complained.trim()
    )))
}

/// A container holds work, so it is never replaced unasked.
pub(super) async fn warn_if_outdated(config: &Config, engine: &Engine, image: &str) {
    let Some(dockerfile) = config.dockerfile.as_deref() else { return };
    let labels = engine.inspect_image(image).await.ok().and_then(|image| image.config?.labels);
    if let (Some(built_from), Ok(now)) =
        (labels.and_then(|mut it| it.remove(LABEL)), hash(dockerfile))
        && built_from != now
    {
        tracing::warn!(
            "{dockerfile:?} has changed since the container was made; `eip env up NAME --replace` builds it again"
        );
    }
}

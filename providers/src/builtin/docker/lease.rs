//! A container that ends by itself.
//!
//! The first process of a throw-away leaves when nobody has held [`FOLDER`] for the grace, and the engine then removes it.
//! The host holds that through `envd hold`, which it starts again whenever its stream breaks.

use std::time::{Duration, UNIX_EPOCH};

use bollard::query_parameters::RemoveContainerOptions;
use tokio_util::task::AbortOnDropHandle;

use super::container::Container;
use super::engine::Engine;
use crate::guest::Guest;
use crate::options::Lease;
use crate::{Category, Options};

/// Its value is the container's name, so that a copy in a committed image marks nothing.
pub(super) const LABEL: &str = "eip.throw-away";
const FOLDER: &str = "/.eip/run";
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// No host takes this long to start a container that it has created.
const START_TIME: Duration = Duration::from_secs(3600);

/// The arguments of the container's first process.
pub(super) fn idle_arguments(options: &Options) -> Vec<String> {
    let grace = options.lease.as_ref().map(|lease| lease.grace);
    let limits = [("--grace", grace), ("--idle-limit", options.idle_limit), ("--ttl", options.ttl)];
    let limits = limits
        .into_iter()
        .filter_map(|(flag, limit)| Some(format!("{flag}={}", limit?.as_secs().max(1))));
    let folder = grace.or(options.idle_limit).map(|_| format!("--while-held={FOLDER}"));
    ["idle".into()].into_iter().chain(folder).chain(limits).collect()
}

pub(super) fn hold(lease: &Lease, container: Container, program: String) {
    let delay = lease.grace / 10;
    let holding = async move {
        // `envd attach` holds it too, so a short call needs nothing more.
        tokio::time::sleep(delay).await;
        let argv = [program, "hold".into(), FOLDER.into()];
        loop {
            let ended = match container.start(&argv).await {
                Ok(pipes) => pipes.until_ended().await.map_err(|cause| cause.to_string()),
                Err(error) if error.category() == Category::Missing => return,
                Err(error) => Err(error.to_string()),
            };
            tracing::debug!(?ended, "holding the throw-away container again");
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    };
    *lease.holder.lock() = Some(AbortOnDropHandle::new(tokio::spawn(holding)));
}

/// Removes throw-aways whose host was killed before it started them. They have no process that could.
pub(super) async fn sweep(engine: Engine) {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    for unstarted in engine.labelled(LABEL.into(), Some("created")).await.unwrap_or_default() {
        let Some(name) = unstarted.labels.as_ref().and_then(|labels| labels.get(LABEL)) else {
            continue;
        };
        let created = Duration::from_secs(unstarted.created.unwrap_or(i64::MAX).unsigned_abs());
        if unstarted.names == Some(vec![format!("/{name}")])
            && now.saturating_sub(created) > START_TIME
        {
            let options = RemoveContainerOptions { v: true, ..Default::default() };
            if let Err(cause) = engine.remove_container(name, Some(options)).await {
                tracing::debug!(%cause, name, "cannot remove an abandoned container");
            }
        }
    }
}

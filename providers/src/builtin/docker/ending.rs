//! Why a container no longer runs programs.

use std::time::Duration;

use bollard::models::{ContainerInspectResponse, ContainerStateStatusEnum as Phase};

use super::engine::{Engine, status_of};
use crate::{Certainty, Error};

/// The engine notes a start a little after the first process has begun to count.
const SLACK: Duration = Duration::from_secs(1);

/// Gives the cause, if the container has been removed or has reached its ttl.
pub(super) async fn explain(engine: &Engine, id: &str) -> Option<Error> {
    let removed = || {
        Error::missing(
            "the container has been removed, as by `eip env prune`, `eip env destroy` or `docker rm`",
        )
    };
    let found = match engine.inspect_container(id, None).await {
        Ok(found) => found,
        Err(cause) => return (status_of(&cause) == Some(404)).then(removed),
    };
    if matches!(found.state.as_ref()?.status?, Phase::REMOVING | Phase::DEAD) {
        return Some(removed());
    }
    let ttl = humantime::format_duration(ttl_reached(found)?);
    let why = format!(
        "the container has stopped at its ttl of {ttl}; the next use resumes it, with its files"
    );
    Some(Error::stopped(why).with_certainty(Certainty::Known))
}

fn ttl_reached(found: ContainerInspectResponse) -> Option<Duration> {
    let seconds = found.args?.iter().find_map(|it| it.strip_prefix("--ttl=")?.parse().ok())?;
    let ttl = Duration::from_secs(seconds);
    let state = found.state.filter(|state| state.exit_code == Some(0))?;
    let time = |text: Option<String>| humantime::parse_rfc3339(&text?).ok();
    let lasted = time(state.finished_at)?.duration_since(time(state.started_at)?).ok()?;
    (lasted + SLACK >= ttl).then_some(ttl)
}

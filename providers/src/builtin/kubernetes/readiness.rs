//! Whether a Pod can be entered, and the cluster's reason if it cannot.

use std::time::Duration;

use k8s_openapi::api::core::v1::ContainerStatus;

use super::cluster::{Pod, Slot};
use super::config::CONTAINER;
use crate::{Category, Certainty, Error, Recovery, Result};

/// A registry's words for an image that it lacks, or will not give.
const HOPELESS_PULLS: [&str; 7] = [
    "not found",
    "manifest unknown",
    "no match for platform",
    "no matching manifest",
    "unauthorized",
    "denied",
    "403 forbidden",
];
/// A busy runtime's words, and those for a container that was ended from inside.
const PASSING_STARTS: [&str; 6] = [
    "deadline exceeded",
    "is reserved",
    "context canceled",
    "oomkilled",
    "ended with 137",
    "ended with 143",
];

enum Verdict {
    Running(Box<ContainerStatus>),
    /// With what is holding it up, if the cluster says.
    Starting(String),
    /// The cluster tries again. This is the error if the time runs out first.
    Failing(Error),
    Stuck(Error),
}

pub(super) fn is_running(pod: &Pod) -> bool {
    matches!(judge(pod, true), Verdict::Running(_))
}

/// Gives the state of our container, once that runs.
pub(super) async fn wait(
    slot: &Slot,
    pod: Pod,
    waits_for_capacity: bool,
    patience: Duration,
) -> Result<ContainerStatus> {
    let late = format!("it did not start within {patience:?}");
    let mut if_late = Error::timeout(&late);
    let watching = slot.watch(pod, |pod| {
        match pod.map_or_else(deleted, |pod| judge(pod, waits_for_capacity)) {
            Verdict::Running(container) => return Some(Ok(*container)),
            Verdict::Stuck(error) => return Some(Err(error)),
            Verdict::Starting(reason) => if_late = Error::timeout(reason).within(&late),
            Verdict::Failing(error) => if_late = error.within(&late),
        }
        None
    });
    let verdict = tokio::time::timeout(patience, watching).await.unwrap_or(Ok(Err(if_late)))?;
    verdict
        .map_err(|error| error.with_certainty(Certainty::Known).within(format_args!("Pod {slot}")))
}

/// How a container that has been restarted last ended.
pub(super) fn last_ending(container: &ContainerStatus) -> Option<String> {
    let end = container.last_state.as_ref()?.terminated.as_ref()?;
    Some(match end.reason.as_deref() {
        Some("OOMKilled") => "ran out of memory (OOMKilled)".into(),
        _ => format!("ended with {} ({})", end.exit_code, said(&end.reason, &end.message)),
    })
}

fn deleted() -> Verdict {
    Verdict::Stuck(Error::missing("it has been deleted"))
}

fn judge(pod: &Pod, waits_for_capacity: bool) -> Verdict {
    let status = pod.status.clone().unwrap_or_default();
    let conditions = status.conditions.unwrap_or_default();
    let condition =
        |kind: &str, is: &str| conditions.iter().find(|one| one.type_ == kind && one.status == is);
    let stuck = |category, code, why: String| Verdict::Stuck(Error::new(category, code, why));
    if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        let code = if status.reason.as_deref() == Some("Evicted") {
            "provider_target_evicted"
        } else {
            "provider_target_failed"
        };
        return stuck(
            Category::Conflict,
            code,
            format!(
                "{}; destroy it to start again",
                said(&status.reason.or(status.phase), &status.message)
            ),
        );
    }
    if pod.metadata.deletion_timestamp.is_some() {
        return condition("DisruptionTarget", "True").map_or_else(deleted, |why| {
            stuck(Category::Conflict, "provider_target_evicted", said(&why.reason, &why.message))
        });
    }
    if let Some(unplaced) = condition("PodScheduled", "False") {
        let why = said(&unplaced.reason, &unplaced.message);
        if waits_for_capacity || unplaced.reason.as_deref() != Some("Unschedulable") {
            return Verdict::Starting(why);
        }
        let error = Error::new(Category::Unavailable, "provider_target_unschedulable", why);
        return Verdict::Stuck(error.with_recovery(Recovery::RetrySameOperation));
    }
    let main = status
        .container_statuses
        .into_iter()
        .flatten()
        .filter(|container| container.name == CONTAINER);
    let mut hindrance = "no node has started it".to_owned();
    for container in status.init_container_statuses.into_iter().flatten().chain(main) {
        let state = container.state.clone().unwrap_or_default();
        let Some(waiting) = state.waiting else {
            if container.name == CONTAINER && state.running.is_some() {
                return Verdict::Running(container.into());
            }
            continue;
        };
        hindrance = said(&waiting.reason, &waiting.message);
        hindrance.extend(last_ending(&container).map(|ending| format!("; it last {ending}")));
        let says =
            |words: &[&str]| words.iter().any(|word| hindrance.to_lowercase().contains(word));
        let unavailable =
            || Error::new(Category::Missing, "provider_image_unavailable", &hindrance);
        let failed = || Error::new(Category::ProviderFailure, "provider_target_failed", &hindrance);
        return match waiting.reason.as_deref().unwrap_or_default() {
            "ErrImageNeverPull" | "InvalidImageName" => Verdict::Stuck(unavailable()),
            "ErrImagePull" | "ImagePullBackOff" if says(&HOPELESS_PULLS) => {
                Verdict::Stuck(unavailable())
            }
            "ErrImagePull" | "ImagePullBackOff" => Verdict::Failing(unavailable()),
            // A Secret or a ConfigMap may be on its way.
            "CreateContainerConfigError" if !says(&["runasnonroot"]) => Verdict::Failing(failed()),
            "CrashLoopBackOff" | "CreateContainerError" | "RunContainerError"
                if says(&PASSING_STARTS) =>
            {
                Verdict::Failing(failed())
            }
            "CrashLoopBackOff"
            | "CreateContainerConfigError"
            | "CreateContainerError"
            | "RunContainerError" => Verdict::Stuck(failed()),
            _ => continue,
        };
    }
    Verdict::Starting(hindrance)
}

fn said(reason: &Option<String>, message: &Option<String>) -> String {
    let parts: Vec<_> = [reason, message].into_iter().flatten().map(|part| part.trim()).collect();
    format!("{:.1000}", parts.join(": "))
}

//! Whether a Pod can be entered, and the cluster's reason if it cannot.

use std::time::Duration;

use k8s_openapi::api::core::v1::ContainerStatus;

use super::cluster::{Pod, Slot};
use super::config::CONTAINER;
use crate::{Category, Certainty, Error, Recovery, Result};

enum Verdict {
    Running,
    /// With what is holding it up, if the cluster says.
    Starting(String),
    Stuck(Error),
}

pub(super) fn is_running(pod: &Pod) -> bool {
    matches!(judge(pod, true), Verdict::Running)
}

pub(super) async fn wait(
    slot: &Slot,
    pod: Pod,
    waits_for_capacity: bool,
    patience: Duration,
) -> Result<()> {
    let mut hindrance = String::new();
    let watching = slot.watch(pod, |pod| {
        match pod.map_or_else(deleted, |pod| judge(pod, waits_for_capacity)) {
            Verdict::Running => Some(Ok(())),
            Verdict::Stuck(error) => Some(Err(error)),
            Verdict::Starting(reason) => {
                hindrance = reason;
                None
            }
        }
    });
    let verdict = match tokio::time::timeout(patience, watching).await {
        Ok(verdict) => verdict?,
        Err(_) => {
            Err(Error::timeout(format_args!("it did not start within {patience:?}: {hindrance}")))
        }
    };
    verdict
        .map_err(|error| error.with_certainty(Certainty::Known).within(format_args!("Pod {slot}")))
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
    for ContainerStatus { name, state, last_state, .. } in
        status.init_container_statuses.into_iter().flatten().chain(main)
    {
        let state = state.unwrap_or_default();
        let Some(waiting) = state.waiting else {
            if name == CONTAINER && state.running.is_some() {
                return Verdict::Running;
            }
            continue;
        };
        hindrance = said(&waiting.reason, &waiting.message);
        match waiting.reason.as_deref().unwrap_or_default() {
            "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => {
                return stuck(Category::Missing, "provider_image_unavailable", hindrance);
            }
            "CrashLoopBackOff"
            | "CreateContainerConfigError"
            | "CreateContainerError"
            | "RunContainerError" => {
                let last = last_state.and_then(|last| last.terminated);
                let last = last.map(|end| {
                    format!(
                        "; it last ended with {} ({})",
                        end.exit_code,
                        said(&end.reason, &end.message)
                    )
                });
                return stuck(
                    Category::ProviderFailure,
                    "provider_target_failed",
                    hindrance + &last.unwrap_or_default(),
                );
            }
            _ => {}
        }
    }
    Verdict::Starting(hindrance)
}

fn said(reason: &Option<String>, message: &Option<String>) -> String {
    let parts: Vec<_> = [reason, message].into_iter().flatten().map(|part| part.trim()).collect();
    format!("{:.1000}", parts.join(": "))
}

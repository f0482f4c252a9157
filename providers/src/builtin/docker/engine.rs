//! The Docker engine: reaching it, its images, and what its errors mean.

use std::collections::HashMap;
use std::ops::Deref;
use std::time::Duration;

use bollard::errors::Error as Cause;
use bollard::models::{ContainerSummary, ImageInspect};
use bollard::query_parameters::{CreateImageOptions, ListContainersOptions};
use futures_util::TryStreamExt;

use crate::{Certainty, Error, Options, Progress, Result};

#[derive(Clone)]
pub(super) struct Engine {
    client: bollard::Docker,
    host: String,
}

/// Whether a request that got no answer may have had an effect.
#[derive(PartialEq)]
pub(super) enum Attempt {
    Look,
    Change,
}

pub(super) fn status_of(cause: &Cause) -> Option<u16> {
    match cause {
        Cause::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

impl Engine {
    pub(super) async fn connect(host: Option<String>, timeout: Duration) -> Result<Self> {
        let from_variable = || std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let host =
            host.or_else(from_variable).unwrap_or_else(|| "unix:///var/run/docker.sock".into());
        let host = match host.strip_prefix("unix://") {
            Some(socket) => format!("unix://{}", crate::settings::host_path(socket)?.display()),
            None => host,
        };
        let wants_tls = !host.starts_with("unix://")
            && std::env::var_os("DOCKER_TLS_VERIFY").is_some_and(|set| !set.is_empty());
        if wants_tls
            || !["unix://", "tcp://", "http://"].iter().any(|scheme| host.starts_with(scheme))
        {
            return Err(Error::unsupported(
                "the Docker host must be unix://PATH or tcp://HOST:PORT without TLS; forward a remote socket with ssh",
            ));
        }
        let connect = async {
            bollard::Docker::connect_with_host(&host)?
                .with_timeout(timeout)
                .negotiate_version()
                .await
        };
        match connect.await {
            Ok(client) => Ok(Self { client, host }),
            Err(cause) => Err(Error::unavailable(format_args!(
                "cannot reach Docker at {host}: {}",
                innermost(&cause)
            ))),
        }
    }

    pub(super) fn host(&self) -> &str {
        &self.host
    }

    /// Only an engine on this machine has one.
    pub(super) fn socket(&self) -> Option<&std::path::Path> {
        self.host.strip_prefix("unix://").map(AsRef::as_ref)
    }

    pub(super) fn failed(&self, attempt: Attempt, task: &str, cause: Cause) -> Error {
        let why = format!("cannot {task}: {}", innermost(&cause));
        match (status_of(&cause), attempt) {
            (Some(400), _) => Error::refused(why),
            (Some(401 | 403), _) => Error::denied(why),
            (Some(404), _) => Error::missing(why),
            (Some(409), _) => Error::conflict(why).with_certainty(Certainty::Known),
            (Some(..502), _) => Error::failure(why),
            (_, Attempt::Change) => {
                Error::unknown(format_args!("{why}; it may have happened all the same"))
            }
            _ if matches!(cause, Cause::RequestTimeoutError) => Error::timeout(why),
            _ => Error::unavailable(format_args!("Docker at {}: {why}", self.host)),
        }
    }

    /// The containers that have this label, given as `NAME` or `NAME=VALUE`, in one `status` or in any.
    pub(super) async fn labelled(
        &self,
        label: String,
        status: Option<&str>,
    ) -> Result<Vec<ContainerSummary>> {
        let mut filters = HashMap::from([("label".into(), vec![label])]);
        filters.extend(status.map(|status| ("status".into(), vec![status.into()])));
        let options =
            ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        let listed = self.list_containers(Some(options)).await;
        listed.map_err(|cause| self.failed(Attempt::Look, "list the containers", cause))
    }

    /// Pulls it if need be.
    pub(super) async fn image(&self, name: &str, options: &Options) -> Result<ImageInspect> {
        let mut found = self.inspect_image(name).await;
        if found.as_ref().is_err_and(|cause| status_of(cause) == Some(404)) {
            self.pull(name, options).await.map_err(|cause| {
                let why = format!(
                    "the engine lacks the image {name}, and cannot pull it: {}",
                    innermost(&cause)
                );
                // Once the stream has begun, the engine says it in words only.
                if status_of(&cause) == Some(404) || why.contains("manifest unknown") {
                    Error::lacks(why)
                } else {
                    Error::unavailable(why)
                }
            })?;
            found = self.inspect_image(name).await;
        }
        found.map_err(|cause| self.failed(Attempt::Look, "inspect the image", cause))
    }

    async fn pull(&self, name: &str, options: &Options) -> Result<(), Cause> {
        // Without a tag, the engine would pull them all.
        let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let request = CreateImageOptions {
            from_image: Some(name.into()),
            tag: (!has_tag).then(|| "latest".into()),
            ..Default::default()
        };
        let (mut events, mut layers) =
            (self.create_image(Some(request), None, None), HashMap::new());
        options.report(Progress::Pulling { done: 0, total: 0 });
        while let Some(event) = events.try_next().await? {
            let bytes = |count: Option<i64>| count.unwrap_or(0).unsigned_abs();
            match (event.status.as_deref(), event.progress_detail) {
                (Some("Downloading"), Some(detail)) => {
                    // The earlier figures of that layer are out of date.
                    _ = layers.insert(event.id, (bytes(detail.current), bytes(detail.total)))
                }
                (Some("Download complete"), _) => {
                    // A layer that was here already has no figures.
                    _ = layers.entry(event.id).and_modify(|(done, total)| *done = *total)
                }
                _ => continue,
            }
            let (done, total) =
                layers.values().fold((0, 0), |sum, layer| (sum.0 + layer.0, sum.1 + layer.1));
            options.report(Progress::Pulling { done, total });
        }
        Ok(())
    }
}

impl Deref for Engine {
    type Target = bollard::Docker;

    fn deref(&self) -> &bollard::Docker {
        &self.client
    }
}

/// The outer errors only name the layers of the library.
fn innermost(cause: &Cause) -> String {
    match cause {
        Cause::DockerResponseServerError { message, .. }
        | Cause::DockerStreamError { error: message } => message.trim().into(),
        _ => eip_tls::explain(cause),
    }
}

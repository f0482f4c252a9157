//! `container:NAME`: a container that someone else has started. It is never stopped or removed.

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use bollard::models::ContainerStateStatusEnum as Phase;
use serde_json::json;

use super::container::Container;
use super::engine::{Attempt, Engine, status_of};
use crate::guest::scripted::{BORROWED_HOME, Scripted, Starter};
use crate::guest::{self, Guest, Pipes};
use crate::{Connection, Error, Place, Result};

pub(crate) struct BorrowedContainer {
    pub(crate) name: String,
    /// As [`Access::standby`](crate::Access::standby).
    pub(crate) standby: Option<PathBuf>,
}

#[async_trait]
impl Place for BorrowedContainer {
    async fn connect(&self) -> Result<Connection> {
        let (name, engine) =
            (&self.name, Engine::connect(&Default::default(), Duration::from_secs(60)).await?);
        let is_name = !name.is_empty()
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_.-".contains(&it));
        let absent =
            || Error::lacks(format_args!("there is no container {name:?}; `docker ps` lists them"));
        if !is_name {
            return Err(absent());
        }
        let found =
            engine.inspect_container(name, None).await.map_err(|cause| {
                match status_of(&cause) {
                    Some(404) => absent(),
                    _ => engine.failed(Attempt::Look, "inspect the container", cause),
                }
            })?;
        let phase = found.state.and_then(|state| state.status).unwrap_or(Phase::EMPTY);
        if phase != Phase::RUNNING {
            return Err(Error::stopped(format_args!(
                "the container {name} is {phase}; start it first"
            )));
        }
        let directory =
            found.config.and_then(|config| config.working_dir).filter(|it| !it.is_empty());
        let (id, image) = (found.id.unwrap_or_default(), found.image.unwrap_or_default());
        let mut container = Container::new(engine, id, image, phase);
        container.use_standby(self.standby.as_deref()).await?;
        let settings = json!({ "default_working_directory": directory.unwrap_or("/".into()), "login_profile": true });
        let surveyed = Scripted::survey(container.clone(), BORROWED_HOME).await?;
        let daemon = guest::daemon_in(&surveyed).await?;
        let connection = guest::open(surveyed.resident(settings.clone()).await?).await?;
        container.leave_standby(daemon).await;
        Ok(connection.with_root(move || {
            let (container, settings) = (container.as_root(), settings.clone());
            async { Scripted::survey(container, BORROWED_HOME).await?.resident(settings).await }
        }))
    }
}

#[async_trait]
impl Starter for Container {
    async fn start(&self, argv: &[String]) -> Result<Pipes> {
        Guest::start(self, argv).await
    }

    fn keeps_surveyor(&self) -> bool {
        true
    }
}

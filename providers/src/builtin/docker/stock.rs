//! A volume that holds the daemon. A throw-away mounts it, read-only, and so needs no copy of its own.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, ContainerStateStatusEnum as Phase, HostConfig, Mount, MountType,
    MountVolumeOptions,
};
use bollard::query_parameters::{CreateContainerOptions, ListVolumesOptions, RemoveVolumeOptions};

use super::config::STOCK_PREFIX;
use super::container::Container;
use super::engine::{Attempt, Engine};
use super::lease;
use crate::Result;
use crate::guest::Daemon;

const FOLDER: &str = "/.eip/stock";
const LABEL: &str = "eip.daemon";

#[derive(Clone, Copy)]
pub(super) struct Stock(&'static Daemon);

impl Stock {
    pub(super) async fn of_this_build() -> Result<Self> {
        Daemon::get().await.map(Self)
    }

    /// The one that a container with this first program has mounted, if that is this build's.
    pub(super) async fn holding(program: &str) -> Option<Self> {
        program.starts_with(FOLDER).then_some(())?;
        Self::of_this_build().await.ok().filter(|stock| stock.program() == program)
    }

    pub(super) fn program(self) -> String {
        format!("{FOLDER}/{}", self.0.file_name())
    }

    fn name(self) -> String {
        format!("{STOCK_PREFIX}{}", self.0.hash)
    }

    /// The engine makes the volume, empty, if it has none.
    pub(super) fn mounted_in(
        self,
        mut body: ContainerCreateBody,
        read_only: bool,
    ) -> ContainerCreateBody {
        let labels = Some(HashMap::from([(LABEL.into(), self.0.hash.clone())]));
        body.entrypoint = Some(vec![self.program()]);
        body.host_config.get_or_insert_default().mounts.get_or_insert_default().push(Mount {
            typ: Some(MountType::VOLUME),
            source: Some(self.name()),
            target: Some(FOLDER.into()),
            read_only: Some(read_only),
            volume_options: Some(MountVolumeOptions {
                no_copy: Some(true),
                labels,
                ..Default::default()
            }),
            ..Default::default()
        });
        body
    }

    /// Whether the daemon is there for a container that has mounted it. This fills the volume if need be,
    /// unless another host is doing that.
    pub(super) async fn serves(self, container: &Container) -> Result<bool> {
        if !self.is_whole_in(container).await? {
            self.fill(&container.engine, &container.image).await?;
            self.remove_older(&container.engine).await;
            return self.is_whole_in(container).await;
        }
        Ok(true)
    }

    /// An upload that was cut leaves a shorter file.
    async fn is_whole_in(self, container: &Container) -> Result<bool> {
        Ok(container.size_of(&self.program()).await? == Some(self.0.len))
    }

    /// Through a container that never runs. Its name lets in one host at a time, and if that host is
    /// killed, it is swept as a throw-away is.
    async fn fill(self, engine: &Engine, image: &str) -> Result<()> {
        let content = self.0.content().await?;
        let body = ContainerCreateBody {
            image: Some(image.into()),
            labels: Some(HashMap::from([(lease::LABEL.into(), self.name())])),
            host_config: Some(HostConfig {
                network_mode: Some("none".into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        let options = CreateContainerOptions { name: Some(self.name()), ..Default::default() };
        let created = engine.create_container(Some(options), self.mounted_in(body, false)).await;
        let id =
            created.map_err(|cause| engine.failed(Attempt::Change, "fill the volume", cause))?.id;
        let filler = Container::new(engine.clone(), id, image.into(), Phase::CREATED);
        let filling = async {
            match self.is_whole_in(&filler).await? {
                true => Ok(()),
                false => filler.put_file(FOLDER, &self.0.file_name(), &content).await,
            }
        };
        filling.await.and(engine.remove_whole(&filler.id).await)
    }

    /// The latest other one stays, for whoever uses two releases in turn.
    async fn remove_older(self, engine: &Engine) {
        let filters = Some(HashMap::from([("label".into(), vec![LABEL.into()])]));
        let Ok(listed) = engine.list_volumes(Some(ListVolumesOptions { filters })).await else {
            return;
        };
        let mut others = listed.volumes.unwrap_or_default();
        others.retain(|it| it.name.starts_with(STOCK_PREFIX) && it.name != self.name());
        others.sort_by_key(|it| std::cmp::Reverse(it.created_at.clone()));
        for older in others.iter().skip(1) {
            // The engine refuses to remove one that a container has mounted.
            _ = engine.remove_volume(&older.name, None::<RemoveVolumeOptions>).await;
        }
    }
}

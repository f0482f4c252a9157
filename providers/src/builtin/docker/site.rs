//! An engine as a site.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum};
use bollard::query_parameters::RemoveContainerOptions;

use super::engine::{Attempt, Engine, status_of};
use crate::site::{STAMP, Stamp};
use crate::{Found, Result, Site};

#[async_trait]
impl Site for Engine {
    fn name(&self) -> String {
        self.endpoint().to_string()
    }

    async fn list(self: Arc<Self>) -> Result<Vec<Found>> {
        let found = |container: ContainerSummary| {
            let stamp = Stamp::read(container.labels?.get(STAMP)?)?;
            // A container made from a commit of ours has all its labels, but not its name.
            let name = format!("/{}", super::container_name(&stamp.environment_id));
            container.names?.contains(&name).then_some(())?;
            let is_running = container.state == Some(ContainerSummaryStateEnum::RUNNING);
            let created =
                UNIX_EPOCH.checked_add(Duration::from_secs(container.created?.unsigned_abs()))?;
            Some(stamp.found(self.clone(), container.id?, is_running, created))
        };
        Ok(self.labelled(STAMP.into(), None).await?.into_iter().filter_map(found).collect())
    }

    async fn remove(&self, found: &Found) -> Result<()> {
        self.remove_whole(&found.id).await
    }
}

impl Engine {
    /// Volumes that the image declared go with it. Named ones and bind mounts are never touched.
    pub(super) async fn remove_whole(&self, id: &str) -> Result<()> {
        let mut looks = 0;
        loop {
            let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
            let Err(cause) = self.remove_container(id, Some(options)).await else { return Ok(()) };
            match status_of(&cause) {
                Some(404) => return Ok(()),
                // It may be removing itself.
                Some(409) if looks < 300 => tokio::time::sleep(Duration::from_millis(100)).await,
                _ => return Err(self.failed(Attempt::Change, "remove the container", cause)),
            }
            looks += 1;
        }
    }
}

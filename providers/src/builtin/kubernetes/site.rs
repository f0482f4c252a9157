//! A namespace as a site.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use kube::api::ListParams;

use super::access::Cluster;
use super::cluster::{Pod, Slot};
use super::{pod_name, readiness};
use crate::site::{OWNER, STAMP, Stamp};
use crate::{Found, Result, Site};

const PAGE: u32 = 500;

pub(super) struct Namespace {
    pub(super) cluster: Arc<Cluster>,
    pub(super) name: String,
    /// How long a Pod may take to go.
    pub(super) patience: Duration,
}

impl Namespace {
    fn slot(&self, pod: String) -> Slot {
        Slot::new(self.cluster.clone(), Some(self.name.clone()), pod)
    }
}

#[async_trait]
impl Site for Namespace {
    fn name(&self) -> String {
        format!(
            "Kubernetes at {} (namespace {})",
            self.cluster.url.trim_end_matches('/'),
            self.name
        )
    }

    async fn list(self: Arc<Self>) -> Result<Vec<Found>> {
        let every = self.slot("*".into());
        let found = |pod: &Pod| {
            let stamp = Stamp::read(pod.metadata.annotations.as_ref()?.get(STAMP)?)?;
            // A copy, such as `kubectl debug` makes, has another name.
            pod.metadata.name.as_ref().filter(|name| **name == pod_name(&stamp.environment_id))?;
            let created = pod.metadata.creation_timestamp.as_ref()?.0.into();
            Some(stamp.found(self.clone(), every.id_of(pod), readiness::is_running(pod), created))
        };
        let mut all = Vec::new();
        let mut asked = ListParams::default().labels(OWNER).limit(PAGE);
        loop {
            let page = every.ask("list", every.pods.list(&asked)).await?;
            all.extend(page.items.iter().filter_map(found));
            asked.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if asked.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    async fn remove(&self, found: &Found) -> Result<()> {
        let slot = self.slot(pod_name(&found.environment_id));
        let Some(pod) = slot.get().await?.filter(|pod| slot.id_of(pod) == found.id) else {
            return Ok(());
        };
        slot.delete(&pod).await?;
        slot.wait_until_gone(pod, self.patience).await
    }
}

//! `kubernetes`: a Pod for each environment.

mod borrowed;
mod cluster;
mod config;
mod exec;
mod readiness;

use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Value, json};

pub(crate) use self::borrowed::BorrowedPod;
use self::cluster::{Backend, Pod, Slot};
use self::config::{Config, HOME, WORKSPACE};
use crate::claim::Claim;
use crate::guest::{self, scripted::Scripted};
use crate::settings::Seconds;
use crate::{
    Arrival, Category, Connection, Error, Options, Place, Progress, Provider, Result, Role, Spec,
    Status, remote, settings,
};

/// A label, and an annotation too: an id can be longer than a label.
const ENVIRONMENT: &str = "a13n.environment";
const CONFIGURATION: &str = "a13n.configuration";

pub(crate) struct Kubernetes;

struct Managed {
    config: Config,
    claim: Claim,
    backend: Backend,
}

impl Provider for Kubernetes {
    fn keys(&self) -> Vec<&str> {
        vec!["kubernetes"]
    }

    fn role(&self) -> Role {
        Role::RunsElsewhere
    }

    fn schema(&self) -> Value {
        settings::schema::<Config>()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        Config::read(spec).map(drop)
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        let (config, backend) = (Config::read(spec)?, settings::backend(&options)?);
        let claim = Claim::new(spec.provider_key(), "pod_id", config.fingerprint(), options)?;
        Ok(Box::new(Managed { config, claim, backend }))
    }
}

#[async_trait]
impl Place for Managed {
    async fn connect(&self) -> Result<Connection> {
        self.config.require_image()?;
        self.claim.check_unchanged()?;
        let (slot, mut arrival) = (self.slot().await?, Arrival::Found);
        let pod = match self.find(&slot).await? {
            Some(pod) if pod.metadata.deletion_timestamp.is_none() => pod,
            leaving => {
                arrival = self.claim.may_create()?;
                if let Some(pod) = leaving {
                    slot.wait_until_gone(pod, self.patience()).await?;
                }
                self.create(&slot).await?
            }
        };
        self.claim.check_unchanged()?;
        let uid = pod.metadata.uid.clone().unwrap_or_default();
        readiness::wait(&slot, pod, self.config.wait_for_capacity, self.patience()).await?;
        if self.claim.options.watches_image() {
            let statuses = slot.get().await?.and_then(|pod| pod.status?.container_statuses);
            if let Some(main) =
                statuses.into_iter().flatten().find(|status| status.name == config::CONTAINER)
            {
                self.claim
                    .options
                    .saw_image(self.config.image.as_deref().unwrap_or_default(), &main.image_id);
            }
        }
        let reaching = async {
            let guest = Scripted::survey(
                exec::Exec { slot, uid, container: Some(config::CONTAINER.into()) },
                HOME,
            )
            .await?;
            guest.resident(json!({ "default_working_directory": WORKSPACE })).await
        };
        let device =
            remote::within(self.patience(), "no daemon answered in the Pod", reaching).await?;
        Ok(guest::open(device).await?.arrived(arrival))
    }

    async fn reconcile(&self) -> Result<Status> {
        let slot = self.slot().await?;
        let Some(pod) = self.get(&slot).await? else { return Ok(Status::Absent) };
        self.adopt(&slot, &pod)?;
        Ok(if readiness::is_running(&pod) { Status::Running } else { Status::Stopped })
    }

    async fn stop(&self) -> Result<()> {
        Err(Error::unsupported(
            "a Pod cannot be stopped; destroy it, and keep its files on a `workspace_claim`",
        ))
    }

    async fn destroy(&self) -> Result<()> {
        let slot = self.slot().await?;
        if let Some(pod) = self.find(&slot).await? {
            slot.delete(&pod).await?;
            slot.wait_until_gone(pod, self.patience()).await?;
        }
        self.claim.forget()
    }
}

impl Managed {
    fn patience(&self) -> Duration {
        self.claim
            .options
            .start_timeout
            .unwrap_or(self.config.timeout_seconds.unwrap_or(Seconds(300.0)).duration())
    }

    /// The state knows the namespace, whatever has become of the spec and the credentials.
    async fn slot(&self) -> Result<Slot> {
        let (namespace, marks) = match self.claim.saved()? {
            Some((id, marks)) => (id.split('.').next().map(String::from), marks),
            None => (self.config.namespace.clone(), self.claim.own.clone()),
        };
        Slot::connect(&self.backend, namespace, pod_name(&marks.environment_id)).await
    }

    /// Only its own cluster can say that a Pod is absent.
    async fn get(&self, slot: &Slot) -> Result<Option<Pod>> {
        let pod = slot.get().await?;
        if pod.is_none() && self.claim.saved()?.is_some_and(|(id, _)| !id.ends_with(&slot.cluster))
        {
            return Err(Error::conflict(format_args!(
                "Pod {slot} was made in another cluster; choose that context, or delete the state if that cluster is gone"
            )));
        }
        Ok(pod)
    }

    /// Only [`Place::reconcile`] takes a Pod other than the one in the state.
    async fn find(&self, slot: &Slot) -> Result<Option<Pod>> {
        let Some(pod) = self.get(slot).await? else { return Ok(None) };
        if self.claim.saved()?.is_some_and(|(id, _)| id != slot.id_of(&pod)) {
            let why = format!(
                "another Pod has taken the name {slot}, and was left alone; to take it over, reconcile (`eip env info`)"
            );
            return Err(Error::conflict(why).with_recovery(crate::Recovery::Reconcile));
        }
        self.adopt(slot, &pod).map(|()| Some(pod))
    }

    fn adopt(&self, slot: &Slot, pod: &Pod) -> Result<()> {
        let (labels, annotations) =
            (pod.metadata.labels.as_ref(), pod.metadata.annotations.as_ref());
        let marks = [
            annotations.and_then(|all| all.get(ENVIRONMENT)),
            labels.and_then(|all| all.get(CONFIGURATION)),
        ];
        self.claim
            .adopt(&slot.id_of(pod), marks)
            .map_err(|error| error.within(format_args!("Pod {slot}")))
    }

    async fn create(&self, slot: &Slot) -> Result<Pod> {
        let own = &self.claim.own;
        let name = pod_name(&own.environment_id);
        let metadata = json!({
            "name": name,
            "labels": { "app.kubernetes.io/managed-by": "eip", ENVIRONMENT: name, CONFIGURATION: own.fingerprint },
            "annotations": { ENVIRONMENT: own.environment_id },
        });
        self.claim.options.report(Progress::Creating);
        let pod = match slot.create(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.config.pod_spec() })).await {
            // The reply was lost, or another host was quicker. A name is unique, so there is no second Pod.
            Err(error) if matches!(error.category(), Category::UnknownOutcome | Category::Conflict) => {
                slot.get().await.ok().flatten().ok_or(error)?
            }
            created => created?,
        };
        self.adopt(slot, &pod).map(|()| pod)
    }
}

fn pod_name(environment_id: &str) -> String {
    let plain = environment_id.to_lowercase().replace(['.', '_'], "-");
    format!("eip-{plain:.40}-{:.12}", crate::sha256_hex(environment_id))
}

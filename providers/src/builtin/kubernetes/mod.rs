//! `kubernetes`: a Pod for each environment.

mod access;
mod borrowed;
mod cluster;
mod config;
mod exec;
mod readiness;
mod site;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use envd_client::Session;
use k8s_openapi::api::core::v1::ContainerStatus;
use serde_json::{Value, json};

use self::access::{Backend, Cluster};
pub(crate) use self::borrowed::BorrowedPod;
use self::cluster::{Pod, Slot};
use self::config::{Config, HOME, WORKSPACE};
use self::site::Namespace;
use crate::backoff::Backoff;
use crate::claim::Claim;
use crate::guest::{self, scripted::Scripted};
use crate::settings::Seconds;
use crate::site::{STAMP, Stamp};
use crate::{
    Arrival, Category, Connection, Error, Options, Place, Progress, Provider, Recovery, Result,
    Role, Site, Spec, Status, remote, settings,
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
        options.refuse_idle_limit()?;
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
        if self.claim.options.starts_nothing && !readiness::is_running(&pod) {
            return Err(Error::not_running("stopped"));
        }
        let container =
            readiness::wait(&slot, pod, self.config.wait_for_capacity, self.patience()).await?;
        self.claim
            .options
            .saw_image(self.config.image.as_deref().unwrap_or_default(), &container.image_id);
        let reaching = async {
            let guest = Scripted::survey(
                exec::Exec { slot, uid, container: Some(config::CONTAINER.into()) },
                HOME,
            )
            .await?;
            let former = json!({ "default_working_directory": WORKSPACE });
            guest.resident_in_place_of(self.config.daemon_settings(), Some(former)).await
        };
        let device =
            remote::within(self.patience(), "no daemon answered in the Pod", reaching).await?;
        let mut connection = guest::open(device).await?;
        if arrival == Arrival::Found && is_restart_news(&container, connection.session()).await {
            arrival = Arrival::Replaced;
            connection.loss = Some(format!(
                "its container {}, and was restarted without its commands, or its files outside volumes such as {WORKSPACE}",
                readiness::last_ending(&container).unwrap_or("ended".into())
            ));
        }
        Ok(connection.arrived(arrival))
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

    async fn site(&self) -> Result<Option<Arc<dyn Site>>> {
        let Slot { cluster, namespace, .. } = self.slot().await?;
        Ok(Some(Arc::new(Namespace { cluster, name: namespace, patience: self.patience() })))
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
        Ok(Slot::new(
            Cluster::get(&self.backend).await?,
            namespace,
            pod_name(&marks.environment_id),
        ))
    }

    /// Only its own cluster can say that a Pod is absent.
    async fn get(&self, slot: &Slot) -> Result<Option<Pod>> {
        let pod = slot.get().await?;
        if pod.is_none()
            && self.claim.saved()?.is_some_and(|(id, _)| !id.ends_with(&slot.cluster.id))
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
            return Err(Error::conflict(why).with_recovery(Recovery::Reconcile));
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

    /// A name is unique, so a second attempt makes no second Pod.
    async fn create(&self, slot: &Slot) -> Result<Pod> {
        self.claim.options.report(Progress::Creating);
        let blueprint = self.blueprint();
        let mut backoff = Backoff::new(self.patience());
        let pod = loop {
            let error = match slot.create(&blueprint).await {
                Ok(pod) => break pod,
                Err(error) => error,
            };
            // The reply was lost, or another host was quicker, or two Pods were charged to a quota at once.
            let may_exist =
                matches!(error.category(), Category::UnknownOutcome | Category::Conflict);
            if may_exist && let Ok(Some(pod)) = slot.get().await {
                break pod;
            }
            let can_pass = may_exist
                || error.recovery() == Recovery::RetrySameOperation
                || self.config.wait_for_capacity && error.to_string().contains("exceeded quota");
            if !(can_pass && backoff.pause().await) {
                return Err(error);
            }
        };
        self.adopt(slot, &pod).map(|()| pod)
    }

    fn blueprint(&self) -> Value {
        let Claim { own, options, .. } = &self.claim;
        let name = pod_name(&own.environment_id);
        let mut labels = Stamp::labels_for(options);
        let stamp = labels.remove(STAMP);
        let mut metadata = json!(self.config.metadata.clone().unwrap_or_default());
        settings::merge(&mut metadata, json!({ "labels": labels }));
        let marks = json!({
            "name": name,
            "labels": { "app.kubernetes.io/managed-by": "eip", ENVIRONMENT: name, CONFIGURATION: own.fingerprint },
            "annotations": { ENVIRONMENT: own.environment_id, STAMP: stamp },
        });
        settings::merge(&mut metadata, marks);
        let mut spec = self.config.pod_spec();
        if let Some(ttl) = options.ttl {
            spec["activeDeadlineSeconds"] = ttl.as_secs().into();
        }
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec })
    }
}

/// Whether no host has been told of the container's latest restart. Our volume outlasts one.
async fn is_restart_news(container: &ContainerStatus, session: &Session) -> bool {
    let mark = format!("{HOME}/restart-{}", container.restart_count);
    let is_news = container.restart_count > 0 && session.stat(&mark).await.is_err();
    if is_news && let Err(cause) = session.write(&mark, "").await {
        tracing::debug!(%cause, "the next entry will tell of the restart again");
    }
    is_news
}

fn pod_name(environment_id: &str) -> String {
    let plain = environment_id.to_lowercase().replace(['.', '_'], "-");
    format!("eip-{plain:.40}-{:.12}", crate::sha256_hex(environment_id))
}

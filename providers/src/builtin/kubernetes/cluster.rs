//! One Pod's name in a cluster, and the requests about it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{DeleteParams, PostParams, Preconditions, WatchEvent, WatchParams};
use kube::client::UpgradeConnectionError;
use kube::core::{ApiResource, NotUsed, Object};
use serde_json::Value;

use super::access::Cluster;
use crate::backoff::Backoff;
use crate::{Category, Certainty, Error, Recovery, Result};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// We never read a Pod's `spec`, and the code that would is most of what a whole Pod costs to compile.
pub(super) type Pod = Object<NotUsed, core::PodStatus>;

pub(super) struct Slot {
    pub(super) pods: Api<Pod>,
    pub(super) exec: Api<core::Pod>,
    pub(super) name: String,
    pub(super) namespace: String,
    pub(super) cluster: Arc<Cluster>,
}

impl Slot {
    /// The default namespace is that of the credentials.
    pub(super) fn new(cluster: Arc<Cluster>, namespace: Option<String>, name: String) -> Self {
        let client = cluster.client.clone();
        let namespace = namespace.unwrap_or_else(|| client.default_namespace().into());
        let pods =
            Api::namespaced_with(client.clone(), &namespace, &ApiResource::erase::<core::Pod>(&()));
        Self { pods, exec: Api::namespaced(client, &namespace), name, namespace, cluster }
    }

    /// What a state knows a Pod by: `NAMESPACE.UID.CLUSTER`.
    pub(super) fn id_of(&self, pod: &Pod) -> String {
        format!(
            "{}.{}.{}",
            self.namespace,
            pod.metadata.uid.as_deref().unwrap_or_default(),
            self.cluster.id
        )
    }

    pub(super) async fn get(&self) -> Result<Option<Pod>> {
        let mut backoff = Backoff::new(REQUEST_TIMEOUT);
        loop {
            match self.ask("read", self.pods.get_opt(&self.name)).await {
                Err(error)
                    if error.recovery() == Recovery::RetrySameOperation
                        && backoff.pause().await => {}
                answer => return answer,
            }
        }
    }

    /// Strictly: a mistyped field of `pod_spec` may have been a restriction.
    pub(super) async fn create(&self, pod: &Value) -> Result<Pod> {
        let request = kube::core::Request::new(self.pods.resource_url())
            .create(&PostParams::default(), pod.to_string().into());
        let mut request = request.map_err(Error::failure)?;
        *request.uri_mut() = format!("{}?fieldValidation=Strict", self.pods.resource_url())
            .parse()
            .map_err(Error::failure)?;
        self.ask("create", self.pods.clone().into_client().request(request)).await
    }

    /// Only this very Pod, and not one that has taken its name.
    pub(super) async fn delete(&self, pod: &Pod) -> Result<()> {
        let only = Preconditions { uid: pod.metadata.uid.clone(), resource_version: None };
        let deleting = async {
            match self.pods.delete(&self.name, &DeleteParams::default().preconditions(only)).await {
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
                deleted => deleted.map(drop),
            }
        };
        self.ask("delete", deleting).await
    }

    pub(super) async fn wait_until_gone(&self, pod: Pod, patience: Duration) -> Result<()> {
        let gone =
            tokio::time::timeout(patience, self.watch(pod, |pod| pod.is_none().then_some(())))
                .await;
        gone.unwrap_or_else(|_| {
            let late = Error::timeout(format_args!(
                "Pod {self} is being deleted, and is still there after {patience:?}"
            ));
            Err(late.with_certainty(Certainty::Known).with_recovery(Recovery::RetrySameOperation))
        })
    }

    /// Shows `judge` each state of this Pod, or `None` once it is gone, until that gives a verdict. It
    /// outlasts any outage, so the caller sets the limit.
    pub(super) async fn watch<T>(
        &self,
        pod: Pod,
        mut judge: impl FnMut(Option<&Pod>) -> Option<T>,
    ) -> Result<T> {
        let uid = pod.metadata.uid.clone();
        let mut judge = |pod: Option<&Pod>| judge(pod.filter(|pod| pod.metadata.uid == uid));
        let mut backoff = Backoff::new(Duration::MAX);
        let mut now = Ok(Some(pod));
        loop {
            match async { self.watch_from(now?, &mut judge).await }.await {
                Ok(Some(verdict)) => return Ok(verdict),
                Err(error) if error.category() != Category::Unavailable => return Err(error),
                _ => backoff.pause().await,
            };
            now = self.get().await;
        }
    }

    /// Gives `None` if the watch ends first.
    async fn watch_from<T>(
        &self,
        pod: Option<Pod>,
        judge: &mut impl FnMut(Option<&Pod>) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut verdict = judge(pod.as_ref());
        if verdict.is_some() {
            return Ok(verdict);
        }
        let this = WatchParams::default().fields(&format!("metadata.name={}", self.name));
        let version = pod.and_then(|pod| pod.metadata.resource_version).unwrap_or_default();
        let mut events = self.ask("watch", self.pods.watch(&this, &version)).await?.boxed();
        while verdict.is_none() {
            verdict = match events.try_next().await {
                Ok(Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod))) => judge(Some(&pod)),
                Ok(Some(WatchEvent::Deleted(_))) => judge(None),
                Ok(Some(WatchEvent::Bookmark(_))) => None,
                // The Pod's version is too old to watch from. An empty one starts from the present.
                Ok(Some(WatchEvent::Error(status))) if status.code == 410 => {
                    events = self.ask("watch", self.pods.watch(&this, "")).await?.boxed();
                    judge(self.get().await?.as_ref())
                }
                Err(cause @ kube::Error::Api(_)) => return Err(self.failed("watch", cause)),
                _ => break,
            };
        }
        Ok(verdict)
    }

    pub(super) async fn ask<T>(
        &self,
        verb: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let answer = tokio::time::timeout(REQUEST_TIMEOUT, request).await;
        answer
            .unwrap_or_else(|late| Err(kube::Error::Service(late.into())))
            .map_err(|cause| self.failed(verb, cause))
    }

    fn failed(&self, verb: &str, cause: kube::Error) -> Error {
        let (code, reason) = match &cause {
            kube::Error::Api(status) => (status.code, status.message.clone()),
            kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(status)) => {
                (status.as_u16(), status.to_string())
            }
            kube::Error::Auth(_) => (401, "the credentials cannot be got".into()),
            _ => (0, eip_tls::explain(&cause)),
        };
        let why = format!("cannot {verb} Pod {self}: {reason:.1000}");
        match code {
            // A new namespace has neither its quota's figures nor its service account at first.
            403 if why.contains("status unknown for quota")
                || why.contains(r#"serviceaccount "default" not found"#) =>
            {
                Error::denied(why).with_recovery(Recovery::RetrySameOperation)
            }
            401 | 403 => Error::denied(why),
            404 => Error::lacks(why),
            409 => Error::conflict(why),
            400 | 422 => Error::refused(why),
            429 => Error::unavailable(why).with_recovery(Recovery::RetrySameOperation),
            _ if matches!(verb, "create" | "delete") => Error::unknown(why),
            500.. => Error::unavailable(why).with_recovery(Recovery::RetrySameOperation),
            _ => Error::unavailable(why),
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

//! One Pod's name in a cluster, and the requests about it.

use std::fmt;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1 as core;
use kube::api::{DeleteParams, PostParams, Preconditions, WatchEvent, WatchParams};
use kube::client::UpgradeConnectionError;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::core::{ApiResource, NotUsed, Object};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::settings::HostPath;
use crate::{Certainty, Error, Recovery, Result};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Backend {
    kubeconfig: Option<HostPath>,
    context: Option<String>,
}

/// We never read a Pod's `spec`, and the code that would is most of what a whole Pod costs to compile.
pub(super) type Pod = Object<NotUsed, core::PodStatus>;

pub(super) struct Slot {
    pods: Api<Pod>,
    pub(super) exec: Api<core::Pod>,
    pub(super) name: String,
    namespace: String,
    /// A short hash that tells one cluster from another.
    pub(super) cluster: String,
}

impl Slot {
    pub(super) async fn connect(
        backend: &Backend,
        namespace: Option<String>,
        name: String,
    ) -> Result<Self> {
        let mut config = credentials(backend).await?;
        if config.cluster_url.host().is_some_and(is_spared_the_proxy) {
            config.proxy_url = None;
        }
        // Its authority is the same from inside the cluster and from outside.
        let identity = config.root_cert.as_ref().map_or_else(
            || config.cluster_url.to_string().into(),
            |certificates| certificates.concat(),
        );
        let cluster = format!("{:.8}", crate::sha256_hex(identity));
        let namespace = namespace.unwrap_or_else(|| config.default_namespace.clone());
        // It may run a credential plugin. The library's message would quote what that printed.
        let client = crate::blocking(|| {
            Client::try_from(config).map_err(|cause| match cause {
                kube::Error::Auth(_) => {
                    Error::denied("the kubeconfig's credential plugin or token cannot be used")
                }
                _ => Error::lacks("the kubeconfig's certificates or proxy cannot be used"),
            })
        });
        let client = crate::remote::within(REQUEST_TIMEOUT, "no credentials came", client).await?;
        let pods =
            Api::namespaced_with(client.clone(), &namespace, &ApiResource::erase::<core::Pod>(&()));
        Ok(Self { pods, exec: Api::namespaced(client, &namespace), name, namespace, cluster })
    }

    /// What a state knows a Pod by: `NAMESPACE.UID.CLUSTER`.
    pub(super) fn id_of(&self, pod: &Pod) -> String {
        format!(
            "{}.{}.{}",
            self.namespace,
            pod.metadata.uid.as_deref().unwrap_or_default(),
            self.cluster
        )
    }

    pub(super) async fn get(&self) -> Result<Option<Pod>> {
        self.ask("read", self.pods.get_opt(&self.name)).await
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

    /// Shows `judge` each state of this Pod, or `None` once it is gone, until that gives a verdict.
    pub(super) async fn watch<T>(
        &self,
        pod: Pod,
        mut judge: impl FnMut(Option<&Pod>) -> Option<T>,
    ) -> Result<T> {
        let (uid, mut now) = (pod.metadata.uid.clone(), Some(pod));
        let mut judge = |pod: Option<&Pod>| judge(pod.filter(|pod| pod.metadata.uid == uid));
        let this = WatchParams::default().fields(&format!("metadata.name={}", self.name));
        loop {
            if let Some(verdict) = judge(now.as_ref()) {
                return Ok(verdict);
            }
            let version = now.and_then(|pod| pod.metadata.resource_version).unwrap_or_default();
            let mut events = self.ask("watch", self.pods.watch(&this, &version)).await?.boxed();
            loop {
                let verdict = match events.try_next().await {
                    Ok(Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod))) => {
                        judge(Some(&pod))
                    }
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
                if let Some(verdict) = verdict {
                    return Ok(verdict);
                }
            }
            // A server that ends every watch at once is not to be hammered.
            tokio::time::sleep(Duration::from_millis(200)).await;
            now = self.get().await?;
        }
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
            401 | 403 => Error::denied(why),
            404 => Error::lacks(why),
            409 => Error::conflict(why),
            400 | 422 => Error::refused(why),
            429 => Error::unavailable(why).with_recovery(Recovery::RetrySameOperation),
            _ if matches!(verb, "create" | "delete") => Error::unknown(why),
            _ => Error::unavailable(why),
        }
    }
}

async fn credentials(backend: &Backend) -> Result<kube::Config> {
    let unusable =
        |why: &str| Error::lacks(format_args!("there are no usable Kubernetes credentials: {why}"));
    let file =
        match backend.kubeconfig.as_deref().map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
            Ok(file) => file,
            Err(_)
                if backend.kubeconfig.is_none()
                    && backend.context.is_none()
                    && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() =>
            {
                return kube::Config::incluster().map_err(|cause| unusable(&cause.to_string()));
            }
            Err(KubeconfigError::ReadConfig(cause, path)) => {
                return Err(unusable(&format!("{path:?}: {cause}")));
            }
            // The library's message would quote the file.
            Err(_) => {
                return Err(unusable(
                    "the kubeconfig is not valid; `kubectl config view` says why",
                ));
            }
        };
    let choice = KubeConfigOptions { context: backend.context.clone(), ..Default::default() };
    kube::Config::from_custom_kubeconfig(file, &choice)
        .await
        .map_err(|cause| unusable(&cause.to_string()))
}

/// Loopback, and the names that `NO_PROXY` lists.
fn is_spared_the_proxy(host: &str) -> bool {
    let listed =
        std::env::var("NO_PROXY").or_else(|_| std::env::var("no_proxy")).unwrap_or_default();
    let mut names = listed
        .split(',')
        .chain(["localhost", "127.0.0.1", "[::1]"])
        .map(|name| name.trim().trim_start_matches('.'));
    names.any(|name| {
        name == "*" || host == name || host.ends_with(&format!(".{name}")) && !name.is_empty()
    })
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

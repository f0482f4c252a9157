//! A client for the cluster that `kubectl` would use.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use kube::Client;
use kube::client::{AuthError, ConfigExt};
use kube::config::{ExecInteractiveMode, KubeConfigOptions, Kubeconfig, KubeconfigError};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::runtime::{Handle, Id};
use tokio::time::Instant;
use tower::Layer;

use crate::settings::{HostPath, host_path, variable};
use crate::{Error, Result};

/// A certificate that is renewed in its file is read again after this long.
const SHARING_TIME: Duration = Duration::from_secs(600);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Backend {
    kubeconfig: Option<HostPath>,
    context: Option<String>,
}

/// The environments that are in use at one time share it, with its login and its connections.
pub(super) struct Cluster {
    pub(super) client: Client,
    pub(super) url: String,
    /// A short hash that tells one cluster from another.
    pub(super) id: String,
    /// A client works only on its own runtime. The text is a hash of its settings.
    made_for: (Id, String),
    made_at: Instant,
}

impl Cluster {
    pub(super) async fn get(backend: &Backend) -> Result<Arc<Self>> {
        static IN_USE: tokio::sync::Mutex<Vec<Weak<Cluster>>> =
            tokio::sync::Mutex::const_new(Vec::new());
        let file = kubeconfig(backend)?;
        let made_for =
            (Handle::current().id(), crate::sha256_hex(json!([file, backend.context]).to_string()));
        let mut in_use = IN_USE.lock().await;
        in_use.retain(|cluster| cluster.strong_count() > 0);
        let is_fit =
            |it: &Arc<Self>| it.made_for == made_for && it.made_at.elapsed() < SHARING_TIME;
        if let Some(cluster) = in_use.iter().filter_map(Weak::upgrade).find(is_fit) {
            return Ok(cluster);
        }
        let mut config = match file {
            Some(file) => {
                let choice =
                    KubeConfigOptions { context: backend.context.clone(), ..Default::default() };
                kube::Config::from_custom_kubeconfig(file, &choice).await.map_err(unusable)?
            }
            None => kube::Config::incluster().map_err(unusable)?,
        };
        if config.cluster_url.host().is_some_and(is_spared_the_proxy) {
            config.proxy_url = None;
        }
        let url = config.cluster_url.to_string();
        // Its authority is the same from inside the cluster and from outside.
        let identity =
            config.root_cert.as_ref().map_or_else(|| url.clone().into(), |all| all.concat());
        let id = format!("{:.8}", crate::sha256_hex(identity));
        let client = crate::blocking(|| client(config));
        let client = crate::remote::within(LOGIN_TIMEOUT, "no credentials came", client).await?;
        let cluster = Arc::new(Self { client, url, id, made_for, made_at: Instant::now() });
        in_use.push(Arc::downgrade(&cluster));
        Ok(cluster)
    }
}

fn unusable(why: impl std::fmt::Display) -> Error {
    Error::lacks(format_args!("there are no usable Kubernetes credentials: {why}"))
}

/// Gives `None` in a Pod that has no kubeconfig.
fn kubeconfig(backend: &Backend) -> Result<Option<Kubeconfig>> {
    let paths: Vec<PathBuf> = match (&backend.kubeconfig, variable("KUBECONFIG")) {
        (Some(path), _) => vec![path.to_path_buf()],
        (None, Some(list)) => std::env::split_paths(&list).collect(),
        (None, None) => host_path("~/.kube/config").into_iter().collect(),
    };
    let present: Vec<_> = paths.iter().filter(|path| path.exists()).collect();
    if present.is_empty() {
        let is_in_a_pod = backend.kubeconfig.is_none()
            && backend.context.is_none()
            && variable("KUBERNETES_SERVICE_HOST").is_some();
        return if is_in_a_pod {
            Ok(None)
        } else {
            Err(unusable(format_args!("no kubeconfig is at {paths:?}")))
        };
    }
    let add = |merged: Kubeconfig, path| merged.merge(Kubeconfig::read_from(path)?);
    match present.into_iter().try_fold(Kubeconfig::default(), add) {
        Ok(merged) => Ok(Some(merged)),
        Err(KubeconfigError::ReadConfig(cause, path)) => {
            Err(unusable(format_args!("{path:?}: {cause}")))
        }
        // The library's message would quote the file.
        Err(_) => Err(unusable("the kubeconfig is not valid; `kubectl config view` says why")),
    }
}

/// It may run a credential plug-in, and so block.
fn client(mut config: kube::Config) -> Result<Client> {
    if let Some(plugin) = config.auth_info.exec.as_mut().filter(|_| !io::stdin().is_terminal()) {
        // It would read what is meant for this program.
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }
    let plugin = config.auth_info.exec.clone().unwrap_or_default();
    let name = plugin.command.as_deref().unwrap_or_default();
    // The library's message would quote what the plug-in has printed.
    let failed = |cause| match cause {
        kube::Error::Auth(AuthError::AuthExecStart(cause)) => Error::lacks(format_args!(
            "the kubeconfig's credential plug-in {name:?} cannot be run: {cause}. {}",
            plugin.install_hint.as_deref().unwrap_or("Install it, or put it on PATH.").trim()
        )),
        kube::Error::Auth(_) if !name.is_empty() => Error::denied(format_args!(
            "the kubeconfig's credential plug-in {name:?} failed; `kubectl get pods` shows why"
        )),
        kube::Error::Auth(_) => Error::denied("the kubeconfig's token cannot be used"),
        _ => Error::lacks("the kubeconfig's certificates or proxy cannot be used"),
    };
    // The library would run the plug-in twice more, to see whether it gives a certificate.
    let token = if name.is_empty() { None } else { config.auth_layer().map_err(failed)? };
    let Some(token) = token else { return Client::try_from(config).map_err(failed) };
    config.auth_info.exec = None;
    let namespace = config.default_namespace.clone();
    let bare = Client::try_from(config).map_err(failed)?;
    let send = tower::service_fn(move |request| {
        let bare = bare.clone();
        async move { bare.send(request).await.map_err(tower::BoxError::from) }
    });
    Ok(Client::new(token.layer(send), namespace))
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

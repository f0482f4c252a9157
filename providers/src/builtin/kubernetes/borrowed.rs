//! `pod:[NAMESPACE/]NAME[/CONTAINER]`: a Pod that someone else has started. It is never deleted.

use async_trait::async_trait;
use serde_json::json;

use super::access::{Backend, Cluster};
use super::cluster::Slot;
use super::exec::Exec;
use crate::guest::scripted::{BORROWED_HOME, Scripted};
use crate::{Category, Connection, Error, Place, Result, guest};

pub(crate) struct BorrowedPod(pub(crate) String);

#[async_trait]
impl Place for BorrowedPod {
    async fn connect(&self) -> Result<Connection> {
        let is_name = |part: &&str| {
            part.starts_with(|it: char| it.is_ascii_alphanumeric())
                && part.bytes().all(|it| it.is_ascii_alphanumeric() || b".-".contains(&it))
        };
        let parts: Vec<_> = self.0.split('/').collect();
        // Two parts may be a Pod and its container, or a namespace and its Pod.
        let readings = match parts[..] {
            _ if !parts.iter().all(is_name) => Vec::new(),
            [name] => vec![(None, name, None)],
            [first, second] => vec![(Some(first), second, None), (None, first, Some(second))],
            [namespace, name, container] => vec![(Some(namespace), name, Some(container))],
            _ => Vec::new(),
        };
        let mut fault = Error::spec("a Pod is named as pod:[NAMESPACE/]NAME[/CONTAINER]");
        for (namespace, name, container) in readings {
            let slot = Slot::new(
                Cluster::get(&Backend::default()).await?,
                namespace.map(Into::into),
                name.into(),
            );
            match slot.get().await {
                Ok(Some(pod)) => {
                    let exec = Exec {
                        slot,
                        uid: pod.metadata.uid.unwrap_or_default(),
                        container: container.map(Into::into),
                    };
                    let guest = Scripted::survey(exec, BORROWED_HOME).await?;
                    return guest::open(guest.resident(json!({ "login_profile": true })).await?)
                        .await;
                }
                Ok(None) => {
                    fault = Error::lacks(format_args!(
                        "there is no Pod {:?}; `kubectl get pods` lists them",
                        self.0
                    ))
                }
                Err(error) if error.category() == Category::Denied => fault = error,
                Err(error) => return Err(error),
            }
        }
        Err(fault)
    }
}

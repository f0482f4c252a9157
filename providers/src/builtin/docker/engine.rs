//! The Docker engine: reaching it, and what its errors mean.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bollard::errors::Error as Cause;
use bollard::models::ContainerSummary;
use bollard::query_parameters::ListContainersOptions;

use super::client_files::ClientFiles;
use super::endpoint::{Backend, Endpoint};
use super::transport::Transport;
use crate::{Certainty, Error, Result};

#[derive(Clone)]
pub(super) struct Engine {
    client: bollard::Docker,
    transport: Arc<Transport>,
    pub(super) files: Arc<ClientFiles>,
}

/// Whether a request that got no answer may have had an effect.
#[derive(PartialEq)]
pub(super) enum Attempt {
    Look,
    Change,
}

pub(super) fn status_of(cause: &Cause) -> Option<u16> {
    match cause {
        Cause::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

impl Engine {
    pub(super) async fn connect(backend: &Backend, timeout: Duration) -> Result<Self> {
        let files = Arc::new(ClientFiles::read());
        let transport = Transport::new(Endpoint::choose(backend, &files)?);
        let connect = async {
            let transport = transport.clone();
            let send = move |request| transport.clone().send(request);
            let version = bollard::API_DEFAULT_VERSION;
            let address = Some("http://docker");
            let client = bollard::Docker::connect_with_custom_transport(send, address, 0, version)?
                .with_timeout(timeout);
            // The library's paths name no version, so the engine speaks its own.
            client.ping().await.map(|_| client)
        };
        match connect.await {
            Ok(client) => Ok(Self { client, transport, files }),
            Err(cause) => Err(Error::unavailable(format_args!(
                "cannot reach {}: {}",
                transport.endpoint,
                innermost(&cause)
            ))),
        }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.transport.endpoint
    }

    pub(super) fn failed(&self, attempt: Attempt, task: &str, cause: Cause) -> Error {
        let why = format!("cannot {task}: {}", innermost(&cause));
        match (status_of(&cause), attempt) {
            (Some(400), _) => Error::refused(why),
            (Some(401 | 403), _) => Error::denied(why),
            (Some(404), _) => Error::missing(why),
            (Some(409), _) => Error::conflict(why).with_certainty(Certainty::Known),
            (Some(..502), _) => Error::failure(why),
            (_, Attempt::Change) => {
                Error::unknown(format_args!("{why}; it may have happened all the same"))
            }
            _ if matches!(cause, Cause::RequestTimeoutError) => Error::timeout(why),
            _ => Error::unavailable(format_args!("{}: {why}", self.endpoint())),
        }
    }

    /// The containers that have this label, given as `NAME` or `NAME=VALUE`, in one `status` or in any.
    pub(super) async fn labelled(
        &self,
        label: String,
        status: Option<&str>,
    ) -> Result<Vec<ContainerSummary>> {
        let mut filters = HashMap::from([("label".into(), vec![label])]);
        filters.extend(status.map(|status| ("status".into(), vec![status.into()])));
        let options =
            ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        let listed = self.list_containers(Some(options)).await;
        listed.map_err(|cause| self.failed(Attempt::Look, "list the containers", cause))
    }
}

impl Deref for Engine {
    type Target = bollard::Docker;

    fn deref(&self) -> &bollard::Docker {
        &self.client
    }
}

/// The outer errors only name the layers of the library.
pub(super) fn innermost(cause: &Cause) -> String {
    match cause {
        Cause::DockerResponseServerError { message, .. }
        | Cause::DockerStreamError { error: message } => message.trim().into(),
        Cause::IOError { err } => eip_tls::explain(err),
        Cause::HyperResponseError { err } => eip_tls::explain(err),
        _ => eip_tls::explain(cause),
    }
}

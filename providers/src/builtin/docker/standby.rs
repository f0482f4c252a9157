//! A container's standby: which calls share one, and how it is started.

use std::path::Path;
use std::time::Duration;

use bollard::models::ContainerStateStatusEnum as Phase;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::process::Command;

use super::container::Container;
use super::endpoint::Backend;
use super::engine::Engine;
use crate::guest::standby::{self, Standby};
use crate::guest::{Daemon, Guest};
use crate::{Error, Result};

/// Calls wait for a standby that is starting, so it gives up early.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// All that `eip stand-by` is told. It is an argument, and holds no secret.
#[derive(Serialize, Deserialize)]
struct Orders {
    backend: Backend,
    container: String,
    /// Its path in the container.
    daemon: String,
}

impl Container {
    /// From now on its programs are started by its standby, if that is there and free. Without the program
    /// `eip` there is none.
    pub(super) async fn use_standby(&mut self, eip: Option<&Path>) -> Result<()> {
        let Some(eip) = eip else { return Ok(()) };
        let (endpoint, build) = (self.engine.endpoint(), &Daemon::get().await?.hash);
        // A login in the background might ask for the touch of a key.
        if !endpoint.needs_login() {
            self.standby = Standby::of(eip, &format!("{} {} {build}", endpoint.host, self.id));
        }
        Ok(())
    }

    /// Starts that standby for the next call, unless it runs.
    pub(super) async fn leave_standby(&self, daemon: String) {
        let Some(standby) = &self.standby else { return };
        let backend = self.engine.endpoint().backend();
        let orders = json!(Orders { backend, container: self.id.clone(), daemon });
        let mut command = Command::new(&standby.eip);
        command.arg("stand-by").arg(orders.to_string());
        // Any other may hold a secret, which must not outlast the call.
        let is_needed = |name: &[u8]| {
            matches!(name, b"HOME" | b"SSL_CERT_DIR" | b"SSL_CERT_FILE")
                || name.starts_with(b"DOCKER_")
        };
        let variables = std::env::vars_os().filter(|(name, _)| is_needed(name.as_encoded_bytes()));
        command.env_clear().envs(variables);
        if let Err(cause) = standby.leave(&mut command).await {
            tracing::debug!(%cause, "the next call will need an exec of its own");
        }
    }
}

/// The work of `eip stand-by`, which only [`Access::standby`](crate::Access::standby) starts.
#[doc(hidden)]
pub async fn stand_by(orders: &str) -> Result<()> {
    let Orders { backend, container, daemon } =
        serde_json::from_str(orders).map_err(Error::spec)?;
    let start = async {
        let engine = Engine::connect(&backend, REQUEST_TIMEOUT).await?;
        let container = Container::new(engine, container, String::new(), Phase::RUNNING);
        container.start(&[daemon, "stand-by".into()]).await
    };
    standby::serve(start).await.map_err(Error::failure)
}

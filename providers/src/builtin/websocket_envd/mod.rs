//! `a13n.websocket-envd`: a daemon that someone else runs, and that dials the host.

use std::time::Duration;

use async_trait::async_trait;
use envd_client::Host;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::remote::{self, SessionSettings};
use crate::settings::{self, Seconds};
use crate::{Category, Connection, Error, Options, Place, Provider, Result, Role, Spec};

pub(crate) struct WebSocketEnvd;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Backend {
    connection_timeout: Option<Seconds>,
}

struct Dialling {
    session: SessionSettings,
    patience: Duration,
    host: Host,
    device_id: String,
}

impl Provider for WebSocketEnvd {
    fn keys(&self) -> Vec<&str> {
        vec!["a13n.websocket-envd", "websocket_envd"]
    }

    fn role(&self) -> Role {
        Role::AwaitsDaemon
    }

    fn credential_variable(&self) -> Option<&str> {
        Some("EIP_TOKEN")
    }

    fn schema(&self) -> Value {
        settings::schema::<SessionSettings>()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        SessionSettings::read(spec).map(drop)
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        Ok(Box::new(Dialling {
            session: SessionSettings::read(spec)?,
            patience: remote::patience(
                &options,
                settings::backend::<Backend>(&options)?.connection_timeout,
            ),
            device_id: remote::expected_device(&options)?,
            host: options.host.ok_or_else(|| {
                Error::new(
                    Category::Unavailable,
                    "provider_runtime_required",
                    "this provider needs a host that daemons dial",
                )
            })?,
        }))
    }
}

#[async_trait]
impl Place for Dialling {
    async fn connect(&self) -> Result<Connection> {
        let opening = async { self.session.open(&self.host.wait_for(&self.device_id).await).await };
        let session = remote::within(
            self.patience,
            &format!("`{}` did not dial in", self.device_id),
            opening,
        )
        .await?;
        Ok(Connection { shares_device: true, ..Connection::new(session) })
    }
}

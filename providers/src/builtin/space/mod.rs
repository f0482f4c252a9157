//! `space`: a SPACE sandbox that someone else runs.
//!
//! Its API starts a command, streams its events and kills it. That is enough to carry EIP: see [`relay`].

mod api;
mod events;
mod relay;

use std::time::Duration;

use async_trait::async_trait;
use eip_spec::DevicePath;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::task::TaskTracker;

use self::api::Api;
use self::relay::Relays;
use crate::guest::scripted::{Scripted, USUAL_HOME};
use crate::settings::{self, Seconds};
use crate::{Category, Connection, Error, Options, Place, Provider, Result, Role, Spec, remote};

const START_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Space;

/// A running sandbox.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Config {
    /// Without it, the state names the sandbox, or else SPACE_SANDBOX_ID does.
    sandbox_id: Option<String>,
    /// Who commands run as.
    user: Option<String>,
    /// Where Sessions start. The default is `/`.
    working_directory: Option<DevicePath>,
    /// Seconds that a command gets unless it says otherwise. The default is 60.
    default_timeout: Option<Seconds>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Backend {
    api_url: Option<String>,
    data_plane_url: Option<String>,
    /// The longest timeout that the service gives a command.
    max_command_seconds: Option<Seconds>,
    request_timeout: Option<Seconds>,
    cleanup_timeout: Option<Seconds>,
}

struct Sandbox {
    config: Config,
    api: api::Settings,
    cleanup_timeout: Duration,
    patience: Duration,
}

impl Provider for Space {
    fn keys(&self) -> Vec<&str> {
        vec!["space"]
    }

    fn role(&self) -> Role {
        Role::Connects
    }

    fn credential_variable(&self) -> Option<&str> {
        Some("SPACE_TOKEN")
    }

    fn schema(&self) -> Value {
        settings::schema::<Config>()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        let Config { sandbox_id, .. } = settings::configuration(spec)?;
        settings::require(
            sandbox_id.is_none_or(|id| api::is_id("sbx_", &id)),
            "sandbox_id",
            "must be `sbx_` and then letters, digits, `_` and `-`",
        )
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        let (config, backend): (Config, Backend) =
            (settings::configuration(spec)?, settings::backend(&options)?);
        let saved = options
            .state
            .get()
            .and_then(|state| state.data()["sandbox_id"].as_str().map(String::from));
        let sandbox_id = match (config.sandbox_id.clone(), saved) {
            (Some(given), Some(saved)) if given != saved => {
                return Err(Error::conflict("the spec and the state name different sandboxes"));
            }
            (given, saved) => given
                .or(saved)
                .or_else(|| settings::variable("SPACE_SANDBOX_ID"))
                .filter(|id| api::is_id("sbx_", id)),
        };
        let prefix = |field, given: Option<String>, variable| {
            let missing = || {
                Error::spec(format_args!(
                    "`backend.{field}`: is required, unless {variable} is set"
                ))
            };
            api::prefix(field, &given.or_else(|| settings::variable(variable)).ok_or_else(missing)?)
        };
        let api = api::Settings {
            sandbox_id: sandbox_id.ok_or_else(|| {
                Error::spec("`configuration.sandbox_id`: is required, unless the state or SPACE_SANDBOX_ID has one")
            })?,
            management: prefix("api_url", backend.api_url, "SPACE_API_URL")?,
            data_plane: prefix("data_plane_url", backend.data_plane_url, "SPACE_DATA_PLANE_URL")?,
            credential: options.required_credential("a token")?,
            user: config.user.clone(),
longest_command: backend.max_command_seconds.unwrap_or(Seconds(3600.0)).duration(),
            timeout: backend.request_timeout.unwrap_or(Seconds(30.0)).duration(),
        };
        let cleanup_timeout = backend.cleanup_timeout.unwrap_or(Seconds(5.0)).duration();
        Ok(Box::new(Sandbox {
            config,
            api,
            cleanup_timeout,
            // Short of the caller's limit, to leave time for cleaning up.
            patience: options.start_timeout.map_or(START_TIMEOUT, |limit| limit.mul_f64(0.9)),
        }))
    }
}

#[async_trait]
impl Place for Sandbox {
    async fn connect(&self) -> Result<Connection> {
        let (feeders, cleanup_timeout) = (TaskTracker::new(), self.cleanup_timeout);
        let relays = Relays {
            api: Api::new(self.api.clone())?.into(),
            feeders: feeders.clone(),
            patience: self.patience,
        };
        let wind_up = async move {
            feeders.close();
            // A relay that is left ends when its host falls silent.
            _ = tokio::time::timeout(cleanup_timeout, feeders.wait()).await;
            Ok(())
        };
        let opening = async {
            let device = Scripted::survey(relays, USUAL_HOME).await?.resident(json!({})).await?;
            Ok(device
                .open_session_with(|open| {
                    open.working_directory.clone_from(&self.config.working_directory)
                })
                .await?)
        };
        match remote::within(self.patience, "no daemon answered in the sandbox", opening).await {
            Ok(session) => {
                session.set_default_timeout(
                    self.config.default_timeout.unwrap_or(Seconds(60.0)).duration(),
                );
                Ok(Connection::new(session).keeping_commands().then(wind_up))
            }
            Err(error) => wind_up.await.and(Err(error)),
        }
    }
}

fn broken(why: impl std::fmt::Display) -> Error {
    Error::new(
        Category::ProviderFailure,
        "provider_protocol_violation",
        format_args!("SPACE broke its protocol: {why}"),
    )
}

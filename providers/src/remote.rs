//! What the three envd routes share: the Session that a spec asks for, and the Device that a state names.

use std::time::Duration;

use eip_spec::DevicePath;
use eip_spec::types::*;
use envd_client::{Device, Session};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::settings::Seconds;
use crate::{Category, Error, Options, Result, Spec, settings};

/// The Session to open.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SessionSettings {
    /// Entering fails unless the Session offers these.
    #[schemars(length(max = 128))]
    required_methods: Vec<String>,
    /// The default is the Device's.
    pub(crate) working_directory: Option<DevicePath>,
    /// For a Device that controls egress.
    egress: Option<Egress>,
    /// Entering fails unless the Device is confined just so.
    expected_boundary: Option<ExpectedBoundary>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Egress {
    destinations: EgressDestinations,
    #[serde(default)]
    secrets: Vec<SecretReference>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SecretReference {
    env: String,
    source: SecretSource,
    inject_hosts: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
enum SecretSource {
    /// A variable of the host's.
    Environment { name: String },
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ExpectedBoundary {
    sandbox: Sandbox,
    egress: EgressMode,
    identity: Option<Identity>,
    privilege_gain_blocked: Option<bool>,
}

impl SessionSettings {
    pub(crate) fn read(spec: &Spec) -> Result<Self> {
        let read: Self = settings::configuration(spec)?;
        settings::require(
            read.required_methods.len() <= 128,
            "required_methods",
            "must be at most 128",
        )?;
        Ok(read)
    }

    pub(crate) async fn open(&self, device: &Device) -> Result<Session> {
        let actual = &device.descriptor().boundary;
        let holds = |expected: &ExpectedBoundary| {
            (&expected.sandbox, expected.egress) == (&actual.sandbox, actual.egress)
                && (expected.identity.is_none() || expected.identity == actual.identity)
                && expected
                    .privilege_gain_blocked
                    .is_none_or(|blocked| blocked == actual.privilege_gain_blocked)
        };
        if !self.expected_boundary.as_ref().is_none_or(holds) {
            return Err(Error::conflict("the Device is not confined as `expected_boundary` says"));
        }
        let egress = self.egress.as_ref().map(Egress::resolve).transpose()?;
        let opening = device.open_session_with(|open| {
            open.required_methods.clone_from(&self.required_methods);
            open.working_directory.clone_from(&self.working_directory);
            open.egress = egress;
        });
        Ok(opening.await?)
    }
}

impl Egress {
    fn resolve(&self) -> Result<EgressPolicy> {
        let resolve = |secret: &SecretReference| {
            let SecretSource::Environment { name } = &secret.source;
            let value = std::env::var(name).map_err(|_| {
                Error::new(
                    Category::Invalid,
                    "provider_credential_invalid",
                    format_args!("the variable {name} is not set"),
                )
            })?;
            Ok(EgressSecret::new(
                secret.env.clone(),
                SecretText(value),
                secret.inject_hosts.clone(),
            ))
        };
        let secrets = self.secrets.iter().map(resolve).collect::<Result<_>>()?;
        Ok(EgressPolicy { destinations: self.destinations.clone(), secrets })
    }
}

pub(crate) fn expected_device(options: &Options) -> Result<String> {
    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Named {
        #[serde(alias = "daemon_environment_id")]
        device_id: String,
    }
    let state = options.state.get().ok_or_else(|| {
        Error::new(
            Category::Invalid,
            "provider_state_required",
            "this provider needs a state that names the Device",
        )
    })?;
    let Named { device_id } = settings::read("state", state.data()).map_err(Error::state)?;
    if !(1..=128).contains(&device_id.chars().count()) || device_id.contains(char::is_whitespace) {
        return Err(Error::state(
            "`state`: a Device's id must be 1 to 128 characters, without spaces",
        ));
    }
    Ok(device_id)
}

/// How long a daemon may take to answer first.
pub(crate) fn patience(options: &Options, backends: Option<Seconds>) -> Duration {
    options.start_timeout.unwrap_or(backends.unwrap_or(Seconds(10.0)).duration())
}

pub(crate) async fn within<T>(
    patience: Duration,
    what: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(patience, work).await.unwrap_or_else(|_| {
        Err(Error::new(
            Category::Timeout,
            "provider_connection_timeout",
            format_args!("{what} within {patience:?}"),
        ))
    })
}

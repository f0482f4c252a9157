//! The spec and the backend settings of `a13n.local-envd`.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::remote::{self, SessionSettings};
use crate::settings::{self, GIB, HostPath, KIB, MIB, require};
use crate::{Egress, Error, Options, Result, Spec};

pub(super) fn schema() -> Value {
    settings::schema::<Form>()
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub(super) enum Form {
    Open(SessionSettings),
    Confined(Box<Confined>),
}

/// A sandbox around one folder.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Confined {
    workspace: Workspace,
    #[serde(default)]
    execution_network: Network,
    /// A gateway, in place of this machine's network.
    #[serde(skip_serializing_if = "Option::is_none")]
    egress: Option<Egress>,
    #[serde(default)]
    trusted_executable_roots: Vec<HostPath>,
    #[serde(default)]
    shell_profiles: Vec<Shell>,
    max_file_bytes: Option<NonZero<u64>>,
    max_output_preview_bytes: Option<NonZero<u64>>,
    max_output_bytes_per_stream: Option<NonZero<u64>>,
    max_spool_bytes: Option<NonZero<u64>>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Workspace {
    path: HostPath,
    #[serde(default)]
    read_only: bool,
}

#[derive(Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Network {
    #[default]
    Host,
    Deny,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Shell {
    profile_id: String,
    executable: HostPath,
    #[serde(default)]
    fixed_arguments: Vec<String>,
    #[serde(default)]
    allow_login: bool,
    max_script_bytes: Option<NonZero<u64>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Backend {
    executable: Option<HostPath>,
    /// The daemon checks these.
    #[serde(flatten)]
    daemon_keys: Map<String, Value>,
}

pub(super) struct Launch {
    pub(super) executable: Option<PathBuf>,
    pub(super) daemon_keys: Value,
    pub(super) session: SessionSettings,
    pub(super) egress: Option<Egress>,
    pub(super) patience: Duration,
}

impl Form {
    pub(super) fn read(spec: &Spec) -> Result<Self> {
        if spec.configuration().get("workspace").is_none() {
            return SessionSettings::read(spec).map(Self::Open);
        }
        let confined: Confined = settings::configuration(spec)?;
        let ids: BTreeSet<_> =
            confined.shell_profiles.iter().map(|shell| &shell.profile_id).collect();
        require(
            ids.len() == confined.shell_profiles.len(),
            "shell_profiles",
            "each needs its own `profile_id`",
        )?;
        if let Some(egress) = &confined.egress {
            let has_network = confined.execution_network != Network::Deny;
            require(has_network, "egress", "cannot go with `execution_network` `deny`")?;
            egress.check()?;
        }
        Ok(Self::Confined(confined.into()))
    }

    pub(super) fn launch(
        self,
        Backend { executable, mut daemon_keys }: Backend,
        options: &Options,
    ) -> Result<Launch> {
        let (session, egress) = match self {
            Self::Open(session) => (session, None),
            Self::Confined(confined) => {
                for (key, value) in confined.daemon_keys()? {
                    if daemon_keys.insert(key.into(), value).is_some() {
                        return Err(Error::spec(format_args!(
                            "`backend.{key}`: a spec with a `workspace` decides this"
                        )));
                    }
                }
                (SessionSettings::default(), confined.egress)
            }
        };
        daemon_keys.entry("device_id").or_insert(options.environment_id.clone().into());
        Ok(Launch {
            executable: executable.map(|path| path.to_path_buf()),
            daemon_keys: daemon_keys.into(),
            session,
            egress,
            patience: remote::patience(options, None),
        })
    }
}

impl Confined {
    /// The daemon enforces them, or does not start.
    fn daemon_keys(&self) -> Result<[(&'static str, Value); 6]> {
        let or = |given: Option<NonZero<u64>>, usual| given.map_or(usual, NonZero::get);
        let mut limits = settings::output_limits(
            or(self.max_output_preview_bytes, 64 * KIB),
            or(self.max_output_bytes_per_stream, GIB),
            or(self.max_spool_bytes, 64 * GIB),
        );
        limits["max_file_bytes"] = json!(self.max_file_bytes);
        let profiles = self.shell_profiles.iter().map(|shell| {
            let roots: Vec<&Path> = self
                .trusted_executable_roots
                .iter()
                .map(|root| &**root)
                .chain(shell.executable.parent())
                .collect();
            let arguments = if shell.fixed_arguments.is_empty() {
                &["-c".into()][..]
            } else {
                &shell.fixed_arguments
            };
            json!({
                "profile_id": shell.profile_id,
                "display_name": shell.profile_id,
                "native_executable": shell.executable,
                "executable_search_roots": roots,
                "fixed_arguments": arguments,
                "allow_login_mode": shell.allow_login,
                "max_script_bytes": or(shell.max_script_bytes, MIB),
            })
        });
        let Workspace { path, read_only } = &self.workspace;
        let grant =
            json!({ "path": path, "access": if *read_only { "read_only" } else { "read_write" } });
        let egress = match (&self.egress, &self.execution_network) {
            (Some(egress), _) => egress.daemon_keys()?,
            (None, Network::Deny) => json!({ "mode": "deny" }),
            (None, Network::Host) => json!({ "mode": "inherit" }),
        };
        Ok([
            ("default_working_directory", json!(path)),
            ("sandbox", json!({ "mode": "restricted", "grants": [grant] })),
            ("egress", egress),
            ("trusted_executable_roots", json!(self.trusted_executable_roots)),
            ("shell_profiles", profiles.collect()),
            ("limits", limits),
        ])
    }
}

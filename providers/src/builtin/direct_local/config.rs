//! The spec of `direct-local`, and the engine settings that enforce it.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::settings::{self, GIB, HostPath, KIB, MIB, Seconds, require};
use crate::{Result, Spec};

/// A folder on the host.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Config {
    root: Root,
    #[serde(default)]
    shell_profiles: Vec<ShellProfile>,
    /// The programs that may be run without a shell.
    #[serde(default)]
    allowed_executables: Vec<HostPath>,
    /// Whether commands get the host's variables.
    #[serde(default)]
    inherit_environment: bool,
    /// Variables for every command.
    #[serde(default)]
    pub(super) environment: BTreeMap<String, String>,
    /// The variables that a command may be given; null allows any.
    #[serde(default = "no_keys")]
    allowed_environment_keys: Option<Vec<String>>,
    #[serde(default)]
    allowed_ports: Vec<u16>,
    /// Bounds one request and one reply. The default is 64 MiB.
    max_value_bytes: Option<NonZeroU64>,
    /// The default is 128.
    max_concurrent_processes: Option<NonZeroU64>,
    /// The default is a day.
    max_wall_time_seconds: Option<Seconds>,
    /// The longest that a killed command may linger. It is killed at once.
    terminate_grace_seconds: Option<Seconds>,
    /// Bounds the output that comes with a command's status. The default is 1 MiB.
    max_buffer_bytes: Option<NonZeroU64>,
    /// Bounds all stored output. The default is 64 GiB.
    max_spool_bytes: Option<NonZeroU64>,
}

fn no_keys() -> Option<Vec<String>> {
    Some(Vec::new())
}

/// File calls stay inside it. Commands start in it, and can leave it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Root {
    path: HostPath,
    #[serde(default)]
    read_only: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ShellProfile {
    profile_id: String,
    executable: HostPath,
    /// They come before `-c` and the script.
    #[serde(default)]
    fixed_arguments: Vec<String>,
    #[serde(default)]
    dialect: Dialect,
    #[serde(default)]
    allow_login: bool,
}

#[derive(Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Dialect {
    #[default]
    Posix,
    /// Refused.
    Powershell,
}

impl Config {
    pub(super) fn read(spec: &Spec) -> Result<Self> {
        let config: Self = settings::configuration(spec)?;
        let runs = !config.shell_profiles.is_empty() || !config.allowed_executables.is_empty();
        require(
            !(config.root.read_only && runs),
            "root.read_only",
            "cannot be enforced on commands",
        )?;
        let is_posix =
            config.shell_profiles.iter().all(|profile| profile.dialect == Dialect::Posix);
        require(is_posix, "shell_profiles", "the dialect `powershell` is not supported")?;
        let fits_a_message = config.max_value_bytes.is_none_or(|most| most.get() >= 16 * KIB);
        require(fits_a_message, "max_value_bytes", "cannot be enforced below 16384")?;
        settings::check_variables("environment", &config.environment)?;
        Ok(config)
    }

    pub(super) fn root(&self) -> &Path {
        &self.root.path
    }

    pub(super) fn engine_keys(&self) -> Value {
        let or = |limit: Option<NonZeroU64>, default| limit.map_or(default, NonZeroU64::get);
        let mut limits = settings::output_limits(
            or(self.max_buffer_bytes, MIB),
            u64::MAX,
            or(self.max_spool_bytes, 64 * GIB),
        );
        let message = or(self.max_value_bytes, u64::MAX).min(16 * MIB);
        let wall_time = self.max_wall_time_seconds.unwrap_or(Seconds(86_400.0)).duration();
        limits["max_request_bytes"] = message.into();
        limits["max_response_bytes"] = message.into();
        limits["max_processes"] = or(self.max_concurrent_processes, 128).into();
        limits["max_operation_duration_ms"] = json!(wall_time.as_millis().max(1));

        let path = std::env::var_os("PATH").filter(|_| self.inherit_environment);
        let path = path.unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
        let is_usable =
            |folder: &PathBuf| folder.is_absolute() && folder.is_dir() && folder.to_str().is_some();
        let path: Vec<_> = std::env::split_paths(&path).filter(is_usable).collect();
        let profile = |profile: &ShellProfile| {
            json!({
                "profile_id": profile.profile_id,
                "display_name": profile.profile_id,
                "native_executable": profile.executable,
                "fixed_arguments": ([&profile.fixed_arguments[..], &["-c".into()]].concat()),
                "executable_search_roots": path,
                "max_script_bytes": MIB,
                "allow_login_mode": profile.allow_login,
            })
        };
        let access = if self.root.read_only { "read_only" } else { "read_write" };
        json!({
            "default_working_directory": self.root.path,
            "allowed_folders": [{ "path": self.root.path, "access": access }],
            "shell_profiles": self.shell_profiles.iter().map(profile).collect::<Vec<_>>(),
            "allowed_executables": self.allowed_executables,
            "inherit_environment": self.inherit_environment,
            "environment": self.environment,
            "allowed_variables": self.allowed_environment_keys,
            "allowed_ports": self.allowed_ports,
            "limits": limits,
        })
    }
}

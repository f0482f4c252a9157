//! The spec of `e2b`, and its fingerprint.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use eip_spec::DevicePath;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::settings::{self, KIB, MIB, Seconds, in_range, require};
use crate::{Result, Spec};

/// A sandbox. `template`, `environment`, `root`, `user`, `allow_internet_access` and `desktop` make its fingerprint.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Config {
    pub(super) template: String,
    pub(super) environment: BTreeMap<String, String>,
    /// Where Sessions start. It is made if need be.
    pub(super) root: DevicePath,
    pub(super) user: String,
    pub(super) allow_internet_access: bool,
    /// How long the sandbox lasts after an entry. Then it is paused.
    pub(super) timeout_seconds: u32,
    pub(super) request_timeout_seconds: Seconds,
    /// Offers no commands, and only reading, inside `root`.
    pub(super) read_only: bool,
    /// Bounds a file that is written through EIP. By default, only the disk does.
    max_file_bytes: Option<NonZeroU64>,
    /// Bounds the output that comes with a command's status.
    max_observation_bytes: Option<NonZeroU64>,
    /// Bounds the commands that run at once. The default is 128.
    max_active_observations: Option<NonZeroU64>,
    /// Bounds all stored output. The default is 1 GiB.
    max_retained_output_bytes: Option<NonZeroU64>,
    /// No effect: listings are paged.
    max_query_entries: Option<NonZeroU64>,
    /// No effect: the template needs no Python.
    python: String,
    /// Only `native`.
    execution: String,
    /// Turns the desktop on: the one that `DISPLAY` in `environment` names, or else an Xvfb of its own.
    desktop: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            template: "base".into(),
            environment: BTreeMap::new(),
            root: "/home/user".parse().expect("it is a path"),
            user: "user".into(),
            allow_internet_access: true,
            timeout_seconds: 3600,
            request_timeout_seconds: Seconds(30.0),
            read_only: false,
            max_file_bytes: None,
            max_observation_bytes: None,
            max_active_observations: None,
            max_retained_output_bytes: None,
            max_query_entries: None,
            python: "/usr/bin/python3".into(),
            execution: "native".into(),
            desktop: false,
        }
    }
}

impl Config {
    pub(super) fn read(spec: &Spec) -> Result<Self> {
        let config: Self = settings::configuration(spec)?;
        require((1..=256).contains(&config.template.len()), "template", "must be 1 to 256 bytes")?;
        let is_user = crate::envelope::is_name(config.user.trim_start_matches('_'));
        require(is_user, "user", "must be letters, digits, `.`, `_` and `-`")?;
        settings::check_variables("environment", &config.environment)?;
        in_range("timeout_seconds", config.timeout_seconds, 30..=86_400)?;
        in_range("request_timeout_seconds", config.request_timeout_seconds.0, 0.0..=300.0)?;
        require(
            config.execution == "native",
            "execution",
            "only `native` is supported; use `a13n.http-envd` for a daemon that the template starts",
        )?;
        require(!(config.desktop && config.read_only), "desktop", "cannot go with `read_only`")?;
        Ok(config)
    }

    pub(super) fn daemon_settings(&self) -> Value {
        let spool = self.max_retained_output_bytes;
        // One stream may fill half of a spool that was asked for.
        self.settings_with(settings::roomy_limits(
            self.preview_bytes(),
            spool,
            spool,
            self.max_file_bytes,
        ))
    }

    /// What the first release gave the daemon for `spec`.
    pub(super) fn former_daemon_settings(&self, spec: &Spec) -> Value {
        let spool = self.max_retained_output_bytes.map_or(128 * MIB, NonZeroU64::get);
        let file = if spec.is_in_later_dialect() { 100 * MIB } else { 16 * MIB };
        let mut limits = settings::output_limits(self.preview_bytes(), u64::MAX, spool);
        limits["max_file_bytes"] = self.max_file_bytes.map_or(file, NonZeroU64::get).into();
        self.settings_with(limits)
    }

    fn preview_bytes(&self) -> u64 {
        self.max_observation_bytes.map_or(64 * KIB, NonZeroU64::get)
    }

    fn settings_with(&self, mut limits: Value) -> Value {
        limits["max_processes"] = self.max_active_observations.map_or(128, NonZeroU64::get).into();
        let keys = json!({
            "default_working_directory": self.root,
            "full_control": !self.read_only,
            "allowed_folders": self.read_only.then(|| json!([{ "path": self.root, "access": "read_only" }])),
            "limits": limits,
        });
        if self.desktop { settings::with_desktop(keys, &self.environment) } else { keys }
    }

    /// The same as that of the published Python provider, so that its sandboxes can be entered.
    pub(super) fn fingerprint(&self) -> String {
        let Self { template, environment, root, user, allow_internet_access, .. } = self;
        let environment = if environment.is_empty() {
            String::new()
        } else {
            format!(r#""environment":{},"#, json!(environment))
        };
        let [template, root, user] = [json!(template), json!(root), json!(user)];
        let desktop = if self.desktop { r#","desktop":true"# } else { "" };
        crate::sha256_hex(format!(
            r#"{{"template":{template},{environment}"root":{root},"user":{user},"allow_internet_access":{allow_internet_access}{desktop}}}"#
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fingerprints_are_those_of_the_published_provider() {
        let fingerprint = |configuration| {
            Config::read(&Spec::new("e2b", configuration).unwrap()).unwrap().fingerprint()
        };
        assert_eq!(
            fingerprint(json!({ "timeout_seconds": 60 })),
            "eb7ed50983c2f823a21bfd3049a3cd5b60387717edaaf9537a7f1f04abd3cb54"
        );
        assert_eq!(
            fingerprint(json!({ "root": "/srv", "environment": { "Z": "zü", "A": "" } })),
            "8a8337969e4da1dccf7865fa1c4024d8fadcadfa8bd5248b525dc36093a875db"
        );
    }
}

//! The settings of an engine, as a config file spells them.

mod boundary;
mod checkpoints;
mod desktop;
mod egress;
mod identity;
mod keys;
mod monitoring;
mod mounts;
mod prepared;
#[cfg(test)]
mod reference;
mod shell;
pub(crate) mod tokens;
mod user;

use std::path::{Path, PathBuf};

use eip_settings::Refusal;
pub(crate) use eip_settings::unknown;
use eip_spec::DevicePath;
use eip_spec::types::{Boundary, Lifecycle, SecretText};
use serde_json::Value;

pub(crate) use self::boundary::Confined;
pub(crate) use self::checkpoints::Lent;
pub(crate) use self::egress::Gateway;
pub(crate) use self::identity::{has_identity, read_or_create};
pub(crate) use self::keys::{Form, ROWS};
use self::keys::{Keys, PATHS};
pub(crate) use self::monitoring::Monitoring;
pub(crate) use self::mounts::{Mount, Mounts};
pub(crate) use self::shell::{Execution, Profile};
use crate::Error;
use crate::base::fence::Fence;
use crate::base::{Limits, environment, runtime_dir};

/// What an [`Engine`](crate::Engine) offers, and within which limits.
///
/// The default serves files and runs no commands.
#[derive(Clone, Debug, Default)]
pub struct Config {
    keys: Keys,
    runtime_dir: Option<PathBuf>,
    helper: Option<PathBuf>,
    log_file: Option<PathBuf>,
    ends_with_connection: bool,
    private_files: Vec<PathBuf>,
}

impl Config {
    /// Files, and any command that this process could run itself.
    pub fn full_control() -> Self {
        Self { keys: Keys { full_control: true, ..Keys::default() }, ..Self::default() }
    }

    /// Takes the keys of a config file.
    ///
    /// ```
    /// let keys = serde_json::json!({ "full_control": true, "limits": { "max_processes": 8 } });
    /// eip_envd::Config::from_json(keys)?;
    /// # Ok::<(), eip_envd::Error>(())
    /// ```
    pub fn from_json(mut keys: Value) -> Result<Self, Error> {
        if !keys.is_object() {
            return Err(Error("the configuration must be a JSON object".into()));
        }
        for pattern in PATHS {
            eip_settings::visit(&mut keys, pattern, &mut |text| {
                // Without a home folder the path stays relative, and is refused as that.
                if let Ok(path) = eip_settings::expand_home(&*text) {
                    *text = path.to_string_lossy().into();
                }
            });
        }
        match eip_settings::from_value(&keys) {
            Ok(keys) => Ok(Self { keys, ..Self::default() }),
            Err(Refusal { key, why }) => Err(invalid(key, why)),
        }
    }

    /// Where Sessions start. The default is this process's working directory.
    #[must_use]
    pub fn working_directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.keys.default_working_directory = Some(path.into());
        self
    }

    /// The Device's id. Without one, and without a state directory, each start has a new id.
    #[must_use]
    pub fn device_id(mut self, id: impl Into<String>) -> Self {
        self.keys.device_id = Some(id.into());
        self
    }

    /// Where command output is kept. The default is a private temporary folder.
    #[must_use]
    pub fn runtime_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.runtime_dir = Some(path.into());
        self
    }

    /// The `envd` that commands and sandboxes are started through, which must be of this release. The
    /// default is this process's own executable, so only a shared library needs this.
    #[must_use]
    pub fn helper(mut self, envd: impl Into<PathBuf>) -> Self {
        self.helper = Some(envd.into());
        self
    }

    /// Sets one key of `limits`. [`Engine::start`](crate::Engine::start) checks it.
    #[must_use]
    pub fn limit(mut self, key: &str, value: u64) -> Self {
        self.keys.limits.insert(key.into(), Some(value));
        self
    }

    /// A container gives a user whom its image does not know the home `/`, where nothing can be written.
    pub(crate) fn give_a_home_to_a_stranger(&mut self) {
        let is_stranger = crate::sys::Account::of(crate::sys::identity().uid).is_none()
            && std::env::var_os("HOME").is_none_or(|home| home == "/")
            && crate::sys::may_create("/".as_ref()).is_err();
        let home =
            is_stranger.then(|| runtime_dir::own_folder(&std::env::temp_dir(), ".home").ok());
        for (name, value) in
            home.flatten().iter().flat_map(|home| environment::for_home(&home.to_string_lossy()))
        {
            if name == "HOME" || std::env::var_os(name).is_none() {
                self.keys.environment.entry(name.into()).or_insert(SecretText(value));
            }
        }
    }

    /// In a guest, those variables are the image's, and the daemon exports nothing.
    pub(crate) fn pass_telemetry_settings_on(&mut self) {
        for (name, value) in environment::telemetry() {
            self.keys.environment.entry(name).or_insert(SecretText(value));
        }
    }

    pub(crate) fn serve_log(&mut self, file: PathBuf) {
        self.log_file = Some(file);
    }

    pub(crate) fn state_directory(&self) -> Option<&Path> {
        self.keys.installation_state_directory.as_deref()
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.keys.name.as_deref()
    }

    pub(crate) fn keep_identity_in(&mut self, fallback: PathBuf) {
        self.keys.installation_state_directory.get_or_insert(fallback);
    }

    /// Names a file, such as a token's, that no sandbox may show and no mount may serve.
    #[must_use]
    pub fn private_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.private_files.push(path.into());
        self
    }

    /// Says that the engine will not outlive its client, so that `x.session.park` is not offered.
    #[must_use]
    pub fn without_parking(mut self) -> Self {
        self.ends_with_connection = true;
        self
    }

    /// What a start would need to write and cannot, each with the ways out.
    pub(crate) fn lacks(&self) -> Vec<String> {
        let state = (self.keys.installation_state_directory.as_deref())
            .filter(|folder| self.keys.device_id.is_none() && !has_identity(folder));
        let runtime = self.runtime_dir.clone().unwrap_or_else(runtime_dir::usual_parent);
        let for_runtime = match self.runtime_dir {
            Some(_) => "for the runtime directory; or name another in A13N_ENVD_RUNTIME_DIR",
            None => "for the output of commands; or name another folder in TMPDIR",
        };
        let needs = [
            (state, "for the Device's id; or give --device-id"),
            (Some(&runtime), for_runtime),
            (self.keys.audit_log.as_deref(), "for the audit log"),
        ];
        needs.into_iter().filter_map(|(path, purpose)| lack(path?, purpose)).collect()
    }

    /// Like a start, as far as that writes nothing.
    pub(crate) fn check(mut self) -> Result<(), Error> {
        self.keys.device_id.get_or_insert("unused".into());
        if let Some(log) = &self.keys.audit_log
            && !std::path::absolute(log)
                .is_ok_and(|log| log.parent().is_some_and(Path::is_dir) && !log.is_dir())
        {
            return Err(invalid("audit_log", "must be a file, in a folder that exists"));
        }
        self.resolve().map(drop)
    }

    #[cfg(feature = "otlp")]
    pub(crate) fn turn_monitoring_on(&mut self) {
        self.keys.monitoring.get_or_insert_default();
    }

    pub(crate) fn resolve(self) -> Result<Settings, Error> {
        let Self {
            mut keys,
            runtime_dir,
            helper,
            log_file,
            ends_with_connection,
            mut private_files,
        } = self;
        let is_confined =
            keys.sandbox.is_some() || keys.egress.is_some() || keys.execution.is_set();
        if is_confined && (keys.login_profile || !keys.entrypoint.is_empty()) {
            return Err(invalid(
                "execution",
                "no boundary goes with `login_profile` or `entrypoint`, which run outside it",
            ));
        }
        keys.monitoring.iter().try_for_each(Monitoring::check)?;
        let mounts = Mounts::resolve(&mut keys)?;
        let (limits, lifecycle) = (Limits::resolve(&keys.limits)?, keys.lifecycle()?);
        let (working_directory, execution) =
            (keys.working_directory()?, Execution::resolve(&keys)?);
        let fence = Fence::new(keys.allowed_folders.as_deref())
            .map_err(|cause| invalid("allowed_folders", cause))?;
        let (boundary, confined) = boundary::resolve(&keys, &working_directory, mounts.as_ref())?;
        private_files.extend(keys.installation_state_directory.clone());
        private_files.extend(keys.audit_log.clone());
        private_files.append(&mut keys.private_paths);
        let texts = [("name", &keys.name, 256), ("description", &keys.description, 4096)];
        for (key, text, most) in texts {
            if text.as_ref().is_some_and(|text| text.chars().count() > most) {
                return Err(invalid(key, format_args!("must be at most {most} characters")));
            }
        }
        if keys.checkpoint_directory.as_ref().is_some_and(|folder| folder.is_relative()) {
            return Err(invalid("checkpoint_directory", "must be an absolute path"));
        }
        if keys.computer_use_permission_timeout_ms == Some(0) {
            return Err(invalid("computer_use_permission_timeout_ms", "must be positive"));
        }
        Ok(Settings {
            virtual_screen: desktop::resolve(&keys, &boundary, confined.is_some())?,
            limits,
            lifecycle,
            working_directory,
            execution,
            fence,
            boundary,
            may_make_namespaces: confined.is_none(),
            confined,
            lent: None,
            mounts,
            private_files,
            directory_discovery: keys.directory_discovery.unwrap_or(true),
            monitoring: keys.monitoring.clone(),
            // Last, because it may write: a refused configuration leaves nothing behind.
            device_id: identity::resolve(&keys)?,
            keys,
            runtime_dir,
            helper,
            log_file,
            ends_with_connection,
        })
    }
}

/// A [`Config`] that has been checked and completed.
#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) device_id: String,
    /// As they were given. A setting that needs no check or completion is read here.
    pub(crate) keys: Keys,
    pub(crate) working_directory: DevicePath,
    pub(crate) directory_discovery: bool,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) limits: Limits,
    /// Absent on a Device that runs no commands.
    pub(crate) execution: Option<Execution>,
    pub(crate) fence: Fence,
    pub(crate) boundary: Boundary,
    /// Present where each Session needs a worker.
    pub(crate) confined: Option<Confined>,
    /// Present in a worker.
    pub(crate) lent: Option<Lent>,
    /// No process behind a boundary may.
    pub(crate) may_make_namespaces: bool,
    /// Present where the configuration lists them.
    pub(crate) mounts: Option<Mounts>,
    pub(crate) monitoring: Option<Monitoring>,
    /// Its width and height.
    #[cfg_attr(not(feature = "desktop"), expect(dead_code))]
    pub(crate) virtual_screen: Option<[u16; 2]>,
    pub(crate) private_files: Vec<PathBuf>,
    pub(crate) runtime_dir: Option<PathBuf>,
    pub(crate) helper: Option<PathBuf>,
    /// What `x.log.read` reads.
    pub(crate) log_file: Option<PathBuf>,
    pub(crate) ends_with_connection: bool,
}

impl Settings {
    pub(crate) fn real_private_files(&self) -> Vec<PathBuf> {
        self.private_files.iter().filter_map(|path| crate::sys::real_path(path)).collect()
    }
}

impl Keys {
    fn lifecycle(&self) -> Result<Lifecycle, Error> {
        let (idle, grace) = match (self.idle_timeout_ms, self.disconnect_grace_ms) {
            (Some(idle), Some(grace)) => (idle, grace),
            (Some(idle), None) => (idle, 30_000.min(idle / 2)),
            (None, Some(grace)) => (1_800_000.max(grace.saturating_mul(2)), grace),
            (None, None) => (1_800_000, 30_000),
        };
        if idle < 2 {
            return Err(invalid("idle_timeout_ms", "must be at least 2"));
        }
        if !(1..idle).contains(&grace) {
            return Err(invalid(
                "disconnect_grace_ms",
                "must be positive, and below idle_timeout_ms",
            ));
        }
        Ok(Lifecycle::new(idle, grace))
    }

    fn working_directory(&self) -> Result<DevicePath, Error> {
        const KEY: &str = "default_working_directory";
        let path = match &self.default_working_directory {
            Some(path) => path.components().collect(),
            None => std::env::current_dir().map_err(|cause| invalid(KEY, cause))?,
        };
        let text = path.to_str().ok_or_else(|| invalid(KEY, "a path must be UTF-8"))?;
        text.parse().map_err(|cause| invalid(KEY, cause))
    }
}

/// A line for [`Config::lacks`], if `path` can be neither written nor made.
pub(crate) fn lack(path: &Path, purpose: &str) -> Option<String> {
    let cause = eip_settings::in_words(crate::sys::may_create(path).err()?);
    Some(format!("{path:?} ({cause}), {purpose}"))
}

pub(crate) fn invalid(key: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Error::in_setting(key, cause)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refusal_names_the_key_and_the_cause() {
        for (keys, expected) in [
            (
                json!({ "ful_control": true }),
                "`ful_control`: unknown; did you mean `full_control`?",
            ),
            (json!({ "execution": { "uid": "me" } }), "`execution.uid`: expected a whole number"),
            (json!({ "limits": { "max_proceses": 1 } }), "did you mean `max_processes`?"),
            (
                json!({ "limits": { "max_sessions": 0 } }),
                "`limits.max_sessions`: must be at least 1",
            ),
            (json!({ "idle_timeout_ms": 9, "disconnect_grace_ms": 9 }), "`disconnect_grace_ms`"),
            (json!({ "default_working_directory": "src" }), "must be absolute"),
            (json!({ "egress": { "mode": "deny", "allow_hosts": ["a.test"] } }), "`controlled`"),
            (json!({ "computer_use": true, "egress": { "mode": "deny" } }), "`computer_use`"),
            (json!({ "virtual_screen": "800x600" }), "needs `computer_use`"),
            (json!({ "computer_use": true, "virtual_screen": "800x0" }), "such as 1280x800"),
            (json!({ "monitoring": { "sample_interval_ms": 5 } }), "must be from 1000"),
            (
                json!({ "monitoring": { "filesystems": { "a b": "/" } } }),
                "`monitoring.filesystems`",
            ),
            (json!({ "execution": { "uid": 4_000_000_000_u32, "gid": 0 } }), "`execution.uid`"),
            (json!({ "root_mount_id": "a", "mounts": [] }), "`root_mount_id`"),
            (json!({ "full_control": true, "trusted_executable_roots": ["/"] }), "excludes"),
        ] {
            let error = Config::from_json(keys).and_then(Config::resolve).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}

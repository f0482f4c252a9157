//! The table of settings. A row gives a key of the config file, its variable, its flag and its line in the
//! manual.

use std::collections::BTreeMap;
use std::path::PathBuf;

use eip_serving::audit::OnFailure;
use eip_spec::types::{Grant, Sandbox, SecretText};
use serde::{Deserialize, Serialize};

use super::boundary::ExecutionKeys;
use super::egress::EgressKeys;
use super::mounts::MountKeys;
use super::{Monitoring, Profile};

/// One setting.
#[derive(Debug)]
pub(crate) struct Row {
    /// With a `.` before each inner key.
    pub(crate) key: &'static str,
    pub(crate) about: &'static str,
    pub(crate) default: &'static str,
    /// Its name after `A13N_ENVD_`, and what it holds.
    pub(crate) variable: Option<(&'static str, Form)>,
    /// Whether it is also a flag, named after the variable.
    pub(crate) is_flag: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Form {
    Bool,
    Number,
    Path,
    Text,
}

/// A key of the file is a field, with its type. An inner key's field is in the type that holds it.
macro_rules! settings {
    (
        inner { $(#[doc = $inner_about:literal] $inner:literal = $inner_default:literal $inner_more:tt)* }
        keys { $(#[doc = $about:literal] $key:ident: $type:ty = $default:literal $more:tt)* }
    ) => {
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct Keys {
            $(#[doc = $about] pub(crate) $key: $type,)*
        }

        /// Of two rows with one key, the later wins.
        pub(crate) const ROWS: &[Row] = &[
            $(settings!(@row $inner, $inner_about, $inner_default, $inner_more),)*
            $(settings!(@row stringify!($key), $about, $default, $more),)*
        ];
    };
    (@row $key:expr, $about:expr, $default:expr, ;) => {
        Row { key: $key, about: $about.trim_ascii(), default: $default, variable: None, is_flag: false }
    };
    (@row $key:expr, $about:expr, $default:expr, [$form:ident $variable:ident]) => {
        Row {
            variable: Some((stringify!($variable), Form::$form)),
            ..settings!(@row $key, $about, $default, ;)
        }
    };
    (@row $key:expr, $about:expr, $default:expr, [$form:ident $variable:ident, flag]) => {
        Row { is_flag: true, ..settings!(@row $key, $about, $default, [$form $variable]) }
    };
}

settings! {
    inner {
        /// The Device's id, under the name that the mount dialect has for it
        "device_id" = "" [Text ENVIRONMENT_ID]
        /// The user that Sessions act as; another than the daemon's own needs root
        "execution.uid" = "the daemon's" [Number EXECUTION_UID, flag]
        /// That user's group
        "execution.gid" = "the daemon's" [Number EXECUTION_GID, flag]
        /// Whether commands may gain privilege, as through sudo
        "execution.allow_sudo" = "true" [Bool ALLOW_SUDO, flag]
        /// More paths that a sandbox may read
        "execution.extra_read_only_paths" = "";
        /// Paths that a sandbox may write, although Git or eip would run what is there
        "execution.unguarded_paths" = "";
        /// Paths in the grants that a sandbox can neither open nor move
        "execution.hidden_paths" = "";
        /// In the mount dialect: required, for a sandbox that grants the mounts
        "execution.isolation" = "" [Text EXECUTION_ISOLATION]
        /// In the mount dialect: host or deny
        "execution.network" = "" [Text EXECUTION_NETWORK]
        /// Whether Sessions have the daemon's network: inherit, deny or controlled
        "egress.mode" = "inherit" [Text EGRESS_MODE, flag]
        /// If controlled: all that any Session may reach, each as --allow-host takes it
        "egress.allow_hosts" = "every public name";
        /// Names that are pinned, each as HOST=ADDRESS
        "egress.resolve" = "";
        /// More roots for checking the servers that Sessions reach
        "egress.ca_file" = "";
        /// A file that gets a line for each connection
        "egress.log" = "";
        /// Whether a public host outside allow_hosts is reported, and let through
        "egress.record_only" = "false";
        /// Whether Sessions may have secrets, and so an authority that their commands trust
        "egress.allow_secrets" = "true";
    }
    keys {
        /// The Device's id, of 1 to 256 bytes
        device_id: Option<String> = "kept in the state directory; without one, `envd stdio` makes a new id each time" [Text DEVICE_ID, flag]
        /// The folder that holds the file device-id
        installation_state_directory: Option<PathBuf> = "the runtime directory with the extension .state, or else envd in XDG_STATE_HOME" [Text STATE_DIR]
        /// A name for people to know the Device by
        name: Option<String> = "" [Text NAME, flag]
        /// What the Device is for
        description: Option<String> = "" [Text DESCRIPTION, flag]
        /// Where Sessions start; it confines nothing
        default_working_directory: Option<PathBuf> = "the current folder" [Text DEFAULT_WORKING_DIRECTORY, flag]
        /// Whether directory.list is offered
        directory_discovery: Option<bool> = "true" [Bool DIRECTORY_DISCOVERY]
        /// Offers any program on PATH, and the shell profile named default
        full_control: bool = "true with a subcommand, unless other keys say which commands may run" [Bool FULL_CONTROL]
        /// In place of full control, the folders in which a program's name is sought
        trusted_executable_roots: Vec<PathBuf> = "";
        /// In place of full control, the shells on offer
        shell_profiles: Vec<Profile> = "";
        /// Under full control, the shell to use
        default_shell: Option<PathBuf> = "bash, or else /bin/sh";
        /// Whether commands get the daemon's variables
        inherit_environment: Option<bool> = "true";
        /// Whether commands get the variables that the login profile sets; it runs once, at the start
        login_profile: bool = "false";
        /// A program that runs once at the start, prepares variables, and runs its further arguments
        entrypoint: Vec<String> = "";
        /// More variables for every command
        environment: BTreeMap<String, SecretText> = "";
        /// In place of full control, the only programs that run without a shell
        allowed_executables: Option<Vec<PathBuf>> = "any";
        /// The only variables that a request may change
        allowed_variables: Option<Vec<String>> = "any";
        /// The folders that file calls stay inside, each with a path and an access; commands are not confined
        allowed_folders: Option<Vec<Grant>> = "any";
        /// Files and folders that no sandbox may show and no mount may serve, beside the daemon's own
        private_paths: Vec<PathBuf> = "";
        /// The only ports that a request may name
        allowed_ports: Option<Vec<u16>> = "any";
        /// A Session closes after this long without a request
        idle_timeout_ms: Option<u64> = "1800000" [Number IDLE_TIMEOUT_MS]
        /// A Session closes after this long without its pipe or WebSocket
        disconnect_grace_ms: Option<u64> = "30000" [Number DISCONNECT_GRACE_MS]
        /// How long commands get after SIGTERM, when the daemon is told to stop
        shutdown_grace_ms: Option<u64> = "5000" [Number SHUTDOWN_GRACE_MS, flag]
        /// A file that gets a JSON line for each command, change, transfer, tunnel and refusal
        audit_log: Option<PathBuf> = "none" [Path AUDIT_LOG, flag]
        /// What becomes of such a call while that file cannot be written: refuse or continue
        audit_failure: OnFailure = "refuse" [Text AUDIT_FAILURE, flag]
        /// The folder that holds checkpoints
        checkpoint_directory: Option<PathBuf> = "eip/.checkpoints in XDG_STATE_HOME or ~/.local/state; where that cannot be written, one in TMPDIR" [Path CHECKPOINT_DIRECTORY]
        /// The limits, which have a table of their own
        limits: BTreeMap<String, Option<u64>> = "";
        /// Who Sessions act as, and what a sandbox adds to its grants
        execution: ExecutionKeys = "";
        /// The sandbox: its mode, disabled or restricted, and its grants
        sandbox: Option<Sandbox> = "disabled";
        /// The network
        egress: Option<EgressKeys> = "";
        /// Lets hosts see and steer the X11 desktop that DISPLAY names
        computer_use: bool = "false" [Bool COMPUTER_USE, flag]
        /// With computer_use: starts an Xvfb of this size, such as 1280x800, and uses that
        virtual_screen: Option<String> = "none" [Text VIRTUAL_SCREEN, flag]
        /// Taken for the sake of hosts that set it, and unused
        computer_use_permission_timeout_ms: Option<u64> = "" [Number COMPUTER_USE_PERMISSION_TIMEOUT_MS]
        /// Turns metrics on, and says what to sample
        monitoring: Option<Monitoring> = "off";
        /// In the mount dialect: the folders that are served
        mounts: Option<Vec<MountKeys>> = "";
        /// In the mount dialect: the mount whose logical root is /
        root_mount_id: Option<String> = "";
    }
}

/// The keys whose values are paths, in which a leading `~` is the home folder.
pub(super) const PATHS: &[&str] = &[
    "allowed_executables.*",
    "allowed_folders.*.path",
    "audit_log",
    "checkpoint_directory",
    "default_shell",
    "default_working_directory",
    "egress.ca_file",
    "egress.log",
    "execution.extra_read_only_paths.*",
    "execution.hidden_paths.*",
    "installation_state_directory",
    "monitoring.cgroup_v2_directory",
    "monitoring.filesystems.*",
    "mounts.*.native_root",
    "private_paths.*",
    "sandbox.grants.*.path",
    "shell_profiles.*.executable_search_roots.*",
    "shell_profiles.*.native_executable",
    "trusted_executable_roots.*",
];

impl Row {
    pub(crate) fn flag(&self) -> Option<String> {
        let (variable, _) = self.variable.filter(|_| self.is_flag)?;
        Some(variable.to_lowercase().replace('_', "-"))
    }
}

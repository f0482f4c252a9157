//! Which programs and shells a Device runs, and the environment that they inherit.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use eip_spec::types::{CommandEnvironment, SecretText};
use serde::{Deserialize, Serialize};

use super::{Keys, invalid, prepared};
use crate::Error;
use crate::base::environment;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Profile {
    pub(crate) profile_id: String,
    pub(crate) display_name: String,
    pub(crate) native_executable: PathBuf,
    /// The script's `PATH`. Under full control it is empty, and `PATH` is inherited.
    pub(crate) executable_search_roots: Vec<PathBuf>,
    pub(crate) max_script_bytes: u64,
    #[serde(default)]
    pub(crate) fixed_arguments: Vec<String>,
    #[serde(default)]
    pub(crate) safe_base_environment: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) allow_login_mode: bool,
}

#[derive(Debug)]
pub(crate) struct Execution {
    /// Where a bare name is sought.
    pub(crate) roots: Vec<PathBuf>,
    /// Whether `roots` is just this process's `PATH`, and so confines nothing.
    pub(crate) full_control: bool,
    pub(crate) profiles: Vec<Profile>,
    pub(crate) inherited: BTreeMap<String, OsString>,
    /// Set by the configuration, over what is inherited and over a profile's own.
    pub(crate) environment: BTreeMap<String, SecretText>,
    /// The only programs that may be run without a shell.
    pub(crate) allowed_executables: Option<Vec<PathBuf>>,
    /// The only variables that a request may set or unset.
    pub(crate) allowed_variables: Option<Vec<String>>,
}

impl Execution {
    pub(super) fn resolve(keys: &Keys) -> Result<Option<Self>, Error> {
        let (mut roots, mut profiles) =
            (keys.trusted_executable_roots.clone(), keys.shell_profiles.clone());
        let programs = keys.allowed_executables.as_deref().unwrap_or_default();
        for program in programs {
            check_program("allowed_executables", program)?;
        }
        for (name, value) in &keys.environment {
            environment::check(name, &value.0).map_err(|cause| invalid("environment", cause))?;
        }
        if keys.default_shell.is_some() && !keys.full_control {
            return Err(invalid("default_shell", "needs `full_control`"));
        }
        let inherited = prepared::variables(keys)?;
        match (keys.full_control, roots.is_empty() && profiles.is_empty() && programs.is_empty()) {
            (false, true) => return Ok(None),
            (true, false) => {
                let cause = "excludes `trusted_executable_roots`, `shell_profiles` and `allowed_executables`";
                return Err(invalid("full_control", cause));
            }
            (true, true) => {
                let path = inherited.get("PATH").cloned();
                let path = path.unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
                roots = std::env::split_paths(&path).filter(|root| root.is_absolute()).collect();
                keys.default_shell
                    .iter()
                    .try_for_each(|shell| check_program("default_shell", shell))?;
                profiles.push(Profile::default_shell(keys.default_shell.clone(), &roots));
            }
            (false, false) => {
                check_roots("trusted_executable_roots", &roots)?;
                for (index, profile) in profiles.iter().enumerate() {
                    profile.check(&format!("shell_profiles[{index}]"), &profiles[..index])?;
                }
            }
        }
        let inherits = keys.inherit_environment.unwrap_or(true);
        Ok(Some(Self {
            roots,
            full_control: keys.full_control,
            profiles,
            inherited: if inherits { inherited } else { BTreeMap::new() },
            environment: keys.environment.clone(),
            allowed_executables: keys.allowed_executables.clone(),
            allowed_variables: keys.allowed_variables.clone(),
        }))
    }

    /// Gives a command on a terminal that terminal's type, and a UTF-8 locale unless it has some locale.
    pub(crate) fn suit_terminal(&self, changes: &mut CommandEnvironment) {
        let has_locale = ["LANG", "LC_ALL", "LC_CTYPE"].iter().any(|&name| {
            self.inherited.contains_key(name)
                || self.environment.contains_key(name)
                || changes.unset.iter().any(|it| it == name)
        });
        let usual =
            [Some(("TERM", "xterm-256color")), (!has_locale).then_some(("LANG", "C.UTF-8"))];
        for (name, value) in usual.into_iter().flatten() {
            if self
                .allowed_variables
                .as_ref()
                .is_none_or(|allowed| allowed.iter().any(|it| it == name))
            {
                changes.set.entry(name.into()).or_insert_with(|| value.into());
            }
        }
    }
}

impl Profile {
    /// Unless one is `chosen`, bash where there is one, because that is what models write.
    fn default_shell(chosen: Option<PathBuf>, path: &[PathBuf]) -> Self {
        let usual = ["/bin", "/usr/bin"].map(PathBuf::from);
        let mut bashes = usual.iter().chain(path).map(|folder| folder.join("bash"));
        let shell = chosen.or_else(|| bashes.find(|bash| crate::sys::is_executable_file(bash)));
        let shell = shell.unwrap_or_else(|| "/bin/sh".into());
        let (name, arguments): (_, &[_]) = match shell.ends_with("bash") {
            true => ("Bash", &["--noprofile", "--norc", "-c"]),
            false => ("POSIX shell", &["-c"]),
        };
        Self {
            profile_id: "default".into(),
            display_name: name.into(),
            native_executable: shell,
            executable_search_roots: Vec::new(),
            max_script_bytes: 1 << 20,
            fixed_arguments: arguments.iter().map(|&argument| argument.into()).collect(),
            safe_base_environment: BTreeMap::new(),
            allow_login_mode: false,
        }
    }

    fn check(&self, key: &str, earlier: &[Self]) -> Result<(), Error> {
        let refuse = |field, cause| Err(invalid(format_args!("{key}.{field}"), cause));
        let id = &self.profile_id;
        let is_id_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if !(1..=128).contains(&id.len()) || !id.bytes().all(is_id_byte) {
            return refuse("profile_id", "must be 1 to 128 of A-Z, a-z, 0-9, `.`, `_` and `-`");
        }
        if earlier.iter().any(|profile| profile.profile_id == *id) {
            return refuse("profile_id", "is used twice");
        }
        check_program(&format!("{key}.native_executable"), &self.native_executable)?;
        if self.max_script_bytes == 0 {
            return refuse("max_script_bytes", "must be positive");
        }
        if self.fixed_arguments.iter().any(|argument| argument.contains('\0')) {
            return refuse("fixed_arguments", "must not contain NUL");
        }
        for (name, value) in &self.safe_base_environment {
            if let Err(cause) = environment::check(name, value) {
                return refuse("safe_base_environment", &cause);
            }
        }
        if self.executable_search_roots.is_empty() {
            return refuse("executable_search_roots", "must not be empty");
        }
        check_roots(&format!("{key}.executable_search_roots"), &self.executable_search_roots)
    }
}

fn check_program(key: &str, path: &Path) -> Result<(), Error> {
    if !path.is_absolute() || !crate::sys::is_executable_file(path) {
        return Err(invalid(
            key,
            format_args!("{path:?} must be the absolute path of an executable file"),
        ));
    }
    Ok(())
}

fn check_roots(key: &str, roots: &[PathBuf]) -> Result<(), Error> {
    let is_usable =
        |root: &Path| root.is_absolute() && root.is_dir() && std::env::join_paths([root]).is_ok();
    match roots.iter().find(|root| !is_usable(root)) {
        Some(root) => Err(invalid(
            key,
            format_args!("{root:?} must be an absolute folder, with no `:` in its path"),
        )),
        None => Ok(()),
    }
}

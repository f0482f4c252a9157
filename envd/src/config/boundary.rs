//! The identity, sandbox and network that Sessions get.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eip_spec::types::{Access, Backend, Boundary, EgressMode, Grant, Identity, Sandbox};
use eip_spec::{DevicePath, Sha256Digest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::egress::{EgressKeys, Gate};
use super::{Keys, Mounts, invalid};
use crate::base::environment;
use crate::sys::confine::{Confinement, GitUser, Granted, HOME, PROGRAMS, SYSTEM_FOLDERS, User};
use crate::sys::real_path;
use crate::{Error, sys};

/// The variables that a sandbox inherits.
const HARMLESS: [&str; 7] = ["PATH", "TERM", "COLORTERM", "NO_COLOR", "LANG", "LC_ALL", "TZ"];
/// And these, in either case, if it has a network.
const PROXIES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ExecutionKeys {
    uid: Option<u32>,
    gid: Option<u32>,
    allow_sudo: Option<bool>,
    extra_read_only_paths: Vec<PathBuf>,
    unguarded_paths: Vec<PathBuf>,
    hidden_paths: Vec<PathBuf>,
    // How hosts of the mount dialect ask for a sandbox.
    isolation: Option<Isolation>,
    network: Option<Network>,
}

impl ExecutionKeys {
    pub(super) fn fixes_user(&self) -> bool {
        self.uid.is_some()
    }

    pub(super) fn is_set(&self) -> bool {
        json!(self) != json!(Self::default())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Isolation {
    Required,
    Disabled,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Network {
    Host,
    Deny,
}

/// What each worker is started with.
#[derive(Debug)]
pub(crate) struct Confined {
    confinement: Confinement,
    pub(crate) boundary: Boundary,
    pub(crate) keys: Value,
    pub(crate) variables: BTreeMap<String, OsString>,
    /// Present if egress is controlled.
    pub(crate) gate: Option<Arc<Gate>>,
    /// While a granted folder is open, no other can get its inode number.
    _granted: Vec<File>,
    /// The daemon's own files, which a Session may have moved by renaming their folders.
    hidden: Vec<File>,
}

pub(super) fn resolve(
    keys: &Keys,
    directory: &DevicePath,
    mounts: Option<&Mounts>,
) -> Result<(Boundary, Option<Confined>), Error> {
    let (identity, user) = identity(&keys.execution)?;
    let egress = match keys.egress.as_ref().map_or(EgressMode::Inherit, |egress| egress.mode) {
        EgressMode::Inherit if keys.execution.network != Some(Network::Deny) => EgressMode::Inherit,
        EgressMode::Inherit | EgressMode::Deny => EgressMode::Deny,
        EgressMode::Controlled if mounts.is_none() && keys.execution.network.is_none() => {
            EgressMode::Controlled
        }
        _ => {
            let why = "must be inherit, deny or controlled, which the mount dialect lacks";
            return Err(invalid("egress.mode", why));
        }
    };
    let grants = asked_grants(keys, directory, mounts)?
        .map(checked)
        .transpose()
        .map_err(|cause| invalid("sandbox", cause))?;
    let (granted, held) = grants.as_ref().map(|grants| pin(keys, grants)).transpose()?.unzip();
    let (gate, catch) = keys.egress.as_ref().map_or(Ok(None), EgressKeys::gate)?.unzip();
    let confinement = Confinement {
        identity: user,
        blocks_privilege_gain: grants.is_some() || keys.execution.allow_sudo == Some(false),
        denies_network: egress != EgressMode::Inherit,
        catch,
        unguarded: unguarded(&keys.execution, granted.as_deref().unwrap_or_default())?,
        git_user: GitUser::from_env(),
        grants: granted,
        hidden: hidden(&keys.execution, grants.is_some())?,
        working_directory: directory.as_str().into(),
    };
    let backend =
        if confinement.has_namespaces() { Backend::LinuxManaged } else { Backend::Native };
    let sandbox = grants.map_or(Sandbox::Disabled {}, |grants| Sandbox::Restricted {
        grants,
        full_disk_read: false,
    });
    let boundary = Boundary::new(
        sandbox,
        egress,
        confinement.blocks_privilege_gain,
        backend,
        Sha256Digest([0; 32]),
    );
    let needs_worker = confinement.has_namespaces()
        || confinement.blocks_privilege_gain
        || confinement.identity.is_some();
    let variables = needs_worker.then(|| variables(&confinement, identity.uid));
    let boundary = Boundary { identity: Some(identity), ..boundary }.sealed();
    let confined = variables.map(|variables| Confined {
        _granted: held.unwrap_or_default(),
        gate,
        ..Confined::new(
            confinement,
            boundary.clone(),
            &keys_for_a_worker(keys, directory),
            variables,
        )
    });
    Ok((boundary, confined))
}

/// The configuration, without what the daemon itself sees to.
pub(super) fn keys_for_a_worker(keys: &Keys, directory: &DevicePath) -> Keys {
    Keys {
        device_id: Some("worker".into()),
        default_working_directory: Some(directory.as_str().into()),
        execution: ExecutionKeys::default(),
        installation_state_directory: None,
        allowed_folders: None,
        sandbox: None,
        egress: None,
        monitoring: None,
        mounts: None,
        root_mount_id: None,
        ..keys.clone()
    }
}

/// Also gives the user to become, if that is another.
fn identity(keys: &ExecutionKeys) -> Result<(Identity, Option<User>), Error> {
    let own = sys::identity();
    match (keys.uid, keys.gid) {
        (Some(uid), Some(gid)) if (uid, gid) != (own.uid, own.gid) => {
            if own.uid != 0 {
                return Err(invalid(
                    "execution.uid",
                    "another identity than the daemon's own needs root",
                ));
            }
            let account = sys::Account::of(uid).ok_or_else(|| {
                invalid("execution.uid", format_args!("/etc/passwd has no uid {uid}"))
            })?;
            Ok((
                Identity::new(uid, gid),
                Some(User { uid, gid, groups: [vec![gid], account.groups()].concat() }),
            ))
        }
        (Some(_), None) | (None, Some(_)) => {
            Err(invalid("execution", "`uid` and `gid` go together"))
        }
        _ => Ok((own, None)),
    }
}

fn asked_grants(
    keys: &Keys,
    directory: &DevicePath,
    mounts: Option<&Mounts>,
) -> Result<Option<Vec<(PathBuf, Access)>>, Error> {
    Ok(match (&keys.sandbox, mounts) {
        (Some(Sandbox::Restricted { full_disk_read: true, .. }), _) => {
            return Err(invalid("sandbox.full_disk_read", "is for Windows only"));
        }
        (Some(Sandbox::Restricted { grants, .. }), _) => {
            Some(grants.iter().map(|grant| (grant.path.as_str().into(), grant.access)).collect())
        }
        _ if keys.execution.isolation != Some(Isolation::Required) => None,
        (_, Some(mounts)) => {
            Some(mounts.all.iter().map(|mount| (mount.root.clone().into(), mount.access)).collect())
        }
        (_, None) => Some(vec![(directory.as_str().into(), Access::ReadWrite)]),
    })
}

/// As they are published: real, distinct, and in the order of their bytes.
fn checked(asked: Vec<(PathBuf, Access)>) -> Result<Vec<Grant>, String> {
    let mut grants: Vec<Grant> = Vec::new();
    for (path, access) in asked {
        let path = real_folder(&path)?;
        let grant = Grant::new(path.parse().map_err(|cause| format!("{path:?}: {cause}"))?, access);
        if let Some(system) = SYSTEM_FOLDERS.into_iter().find(|system| overlap(system, &path)) {
            return Err(format!("{path:?} cannot be granted: it is above or below {system}"));
        }
        match grants.iter().find(|other| overlap(other.path.as_str(), &path)) {
            Some(other) if *other == grant => {}
            Some(other) => {
                return Err(format!(
                    "{path:?} and {:?} overlap; grant each folder once",
                    other.path.as_str()
                ));
            }
            None => grants.push(grant),
        }
    }
    grants.sort_by(|one, other| one.path.as_str().cmp(other.path.as_str()));
    Ok(grants)
}

/// The grants, and then the folders of the programs that the configuration names.
fn pin(keys: &Keys, grants: &[Grant]) -> Result<(Vec<Granted>, Vec<File>), Error> {
    let mut folders: Vec<_> =
        grants.iter().map(|grant| (grant.path.to_string(), grant.access)).collect();
    let searched = keys.shell_profiles.iter().flat_map(|profile| &profile.executable_search_roots);
    let extra = keys
        .execution
        .extra_read_only_paths
        .iter()
        .chain(&keys.trusted_executable_roots)
        .chain(searched);
    let refuse = |cause| invalid("execution.extra_read_only_paths", cause);
    // Sorted, so that a folder comes before those in it.
    for path in
        extra.map(|path| real_folder(path)).collect::<Result<BTreeSet<_>, _>>().map_err(refuse)?
    {
        let shown = || PROGRAMS.into_iter().chain(folders.iter().map(|(folder, _)| &**folder));
        if shown().any(|folder| Path::new(&path).starts_with(folder)) {
            continue;
        }
        if let Some(other) =
            shown().chain(["/proc", "/dev", HOME]).find(|other| overlap(other, &path))
        {
            return Err(refuse(format!(
                "{path:?} cannot be shown, because it is above or below {other:?}"
            )));
        }
        folders.push((path, Access::ReadOnly));
    }
    let pinned = folders.into_iter().map(|(path, access)| {
        let (held, _) = sys::pin(path.as_ref())?;
        let was = held.metadata().map(|folder| (folder.dev(), folder.ino()))?;
        Ok((Granted { path: path.into(), is_writable: access == Access::ReadWrite, was }, held))
    });
    pinned.collect::<std::io::Result<_>>().map_err(|cause| invalid("sandbox", cause))
}

/// The real paths at which a sandbox may write what the host would run.
fn unguarded(keys: &ExecutionKeys, grants: &[Granted]) -> Result<Vec<PathBuf>, Error> {
    let check = |path: &PathBuf| {
        let refuse = |why| invalid("execution.unguarded_paths", format_args!("{path:?} {why}"));
        let real = eip_settings::expand_home(path).ok().filter(|path| path.is_absolute());
        let real = real.and_then(|path| real_path(&path));
        let real = real.ok_or_else(|| refuse("must be an absolute path"))?;
        if !grants.iter().any(|grant| grant.is_writable && real.starts_with(&grant.path)) {
            return Err(refuse("is in no grant for writing"));
        }
        Ok(real)
    };
    keys.unguarded_paths.iter().map(check).collect()
}

fn hidden(keys: &ExecutionKeys, is_restricted: bool) -> Result<Vec<PathBuf>, Error> {
    let check = |path: &PathBuf| {
        let refuse = |why| invalid("execution.hidden_paths", format_args!("{path:?} {why}"));
        match fs::canonicalize(path) {
            _ if !is_restricted => Err(refuse("can be hidden only from a restricted sandbox")),
            Ok(real) if path.is_absolute() => Ok(real),
            _ => Err(refuse("must be an absolute path that exists")),
        }
    };
    keys.hidden_paths.iter().map(check).collect()
}

fn variables(confinement: &Confinement, uid: u32) -> BTreeMap<String, OsString> {
    let (mut variables, is_restricted) = (environment::inherited(), confinement.grants.is_some());
    let is_proxy =
        |name: &str| !confinement.denies_network && PROXIES.contains(&&*name.to_uppercase());
    variables.retain(|name, _| !is_restricted || HARMLESS.contains(&&**name) || is_proxy(name));
    // The gateway goes through the proxy, and commands cannot.
    variables
        .retain(|name, _| confinement.catch.is_none() || !PROXIES.contains(&&*name.to_uppercase()));
    if is_restricted || confinement.identity.is_some() {
        for (name, value) in &mut variables {
            if let Some(bare) = environment::proxy_without_login(name, value) {
                tracing::warn!(
                    "commands get {name} without its user and password; to give them those, set it for them"
                );
                *value = bare.into();
            }
        }
    }
    let mut set = |name: &str, value: &str| variables.insert(name.into(), value.into());
    if let Some(account) =
        sys::Account::of(uid).filter(|_| is_restricted || confinement.identity.is_some())
    {
        for (name, value) in [
            ("USER", &account.name),
            ("LOGNAME", &account.name),
            ("HOME", &account.home),
            ("SHELL", &account.shell),
        ] {
            set(name, value);
        }
    }
    if confinement.has_namespaces() {
        set("TMPDIR", "/tmp");
    }
    if is_restricted {
        environment::for_home(HOME).iter().for_each(|(name, value)| _ = set(name, value));
    }
    variables
}

impl Confined {
    pub(super) fn new(
        confinement: Confinement,
        boundary: Boundary,
        keys: &Keys,
        variables: BTreeMap<String, OsString>,
    ) -> Self {
        let keys = json!(keys);
        let (_granted, hidden) = Default::default();
        Self { confinement, boundary, keys, variables, gate: None, _granted, hidden }
    }

    /// `private` holds the real paths of the daemon's files, and `named` those that it was given.
    pub(crate) fn hide(&mut self, private: &[PathBuf], named: &[PathBuf]) -> Result<(), Error> {
        for grant in self.confinement.grants.iter().flatten() {
            if let Some(path) = private.iter().find(|path| overlap(&grant.path, path)) {
                return Err(invalid(
                    "sandbox",
                    format_args!(
                        "{:?} cannot be granted: {path:?}, which must stay private, would be in reach",
                        grant.path
                    ),
                ));
            }
        }
        // A secret can also be replaced by pointing its link elsewhere.
        let links =
            named.iter().filter(|path| path.is_symlink() && path.is_file()).filter_map(|link| {
                let link = std::path::absolute(link).ok()?;
                Some(real_path(link.parent()?)?.join(link.file_name()?))
            });
        self.confinement.hidden.extend(private.iter().cloned().chain(links));
        self.hidden = private.iter().filter_map(|path| Some(sys::pin(path).ok()?.0)).collect();
        Ok(())
    }

    pub(crate) fn trust_folder(&self) -> &'static str {
        self.confinement.trust_folder()
    }

    /// For a worker that starts now.
    pub(crate) fn confinement(&self) -> Confinement {
        let mut confinement = self.confinement.clone();
        let now = self.hidden.iter().filter_map(|file| fs::read_link(sys::path_of(file)).ok());
        confinement.hidden.extend(now.filter(|path| !self.confinement.hidden.contains(path)));
        confinement
    }
}

pub(super) fn overlap(one: impl AsRef<Path>, other: impl AsRef<Path>) -> bool {
    one.as_ref().starts_with(&other) || other.as_ref().starts_with(one)
}

pub(super) fn real_folder(path: &Path) -> Result<String, String> {
    if !path.is_absolute() {
        return Err(format!("{path:?} must be an absolute path"));
    }
    // The trailing slash makes a file an error.
    let real = fs::canonicalize(path.join("")).map_err(|cause| format!("{path:?}: {cause}"))?;
    real.into_os_string().into_string().map_err(|real| format!("{real:?} is not UTF-8"))
}

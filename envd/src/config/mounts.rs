//! The folders that a client of the mount dialect is given.

use std::path::{Path, PathBuf};

use eip_spec::types::Access;
use serde::{Deserialize, Serialize};

use super::boundary::real_folder;
use super::{Keys, Settings, invalid, unknown};
use crate::Error;
use crate::base::fence::{Fence, FenceRules};

const OPERATIONS: [&str; 15] = [
    "stat",
    "read_text",
    "open_reader",
    "list",
    "find",
    "search",
    "write_text",
    "open_writer",
    "mkdir",
    "patch_text",
    "copy",
    "remove",
    "move",
    "command_cwd",
    "executable_source",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MountKeys {
    mount_id: String,
    native_root: PathBuf,
    #[serde(default)]
    writable: bool,
    #[serde(default)]
    allow_command_execution: bool,
    max_file_bytes: Option<u64>,
    allowed_operations: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Mount {
    pub(crate) id: String,
    /// A real path.
    pub(crate) root: String,
    pub(crate) access: Access,
    operations: Vec<&'static str>,
}

#[derive(Clone, Debug)]
pub(crate) struct Mounts {
    pub(crate) all: Vec<Mount>,
    pub(crate) root_id: Option<String>,
}

impl Mount {
    pub(crate) fn allows(&self, operation: &str) -> bool {
        self.operations.contains(&operation)
    }

    fn new(keys: &MountKeys) -> Result<Self, String> {
        let named = keys.allowed_operations.as_ref();
        if let Some(name) =
            named.into_iter().flatten().find(|name| !OPERATIONS.contains(&name.as_str()))
        {
            return Err(format!("the operation `{name:.64}` is {}", unknown(name, OPERATIONS)));
        }
        if !(1..=128).contains(&keys.mount_id.len()) {
            return Err("a `mount_id` has 1 to 128 bytes".into());
        }
        let is_allowed = |operation: &&str| {
            named.is_none_or(|named| named.iter().any(|name| name == operation))
                && (keys.allow_command_execution
                    || !matches!(*operation, "command_cwd" | "executable_source"))
        };
        Ok(Self {
            id: keys.mount_id.clone(),
            root: real_folder(&keys.native_root)?,
            access: if keys.writable { Access::ReadWrite } else { Access::ReadOnly },
            operations: OPERATIONS.into_iter().filter(is_allowed).collect(),
        })
    }
}

impl Mounts {
    /// Also sets the keys that follow from the mounts.
    pub(super) fn resolve(keys: &mut Keys) -> Result<Option<Self>, Error> {
        let given = keys.mounts.as_deref().unwrap_or_default();
        let all: Vec<_> = given
            .iter()
            .map(Mount::new)
            .collect::<Result<_, _>>()
            .map_err(|cause| invalid("mounts", cause))?;
        let root =
            all.iter().find(|mount| keys.root_mount_id.as_ref().is_none_or(|id| *id == mount.id));
        if keys.root_mount_id.is_some() && root.is_none() {
            return Err(invalid("root_mount_id", "names no mount"));
        }
        if keys.mounts.is_none() {
            return Ok(None);
        }
        if keys.allowed_folders.is_some() {
            return Err(invalid("mounts", "excludes `allowed_folders`"));
        }
        for (at, mount) in all.iter().enumerate() {
            let clashes = |other: &Mount| {
                other.id == mount.id || super::boundary::overlap(&mount.root, &other.root)
            };
            if let Some(other) = all[..at].iter().find(|other| clashes(other)) {
                return Err(invalid(
                    "mounts",
                    format_args!("`{}` and `{}` share an id or a folder", other.id, mount.id),
                ));
            }
        }
        keys.default_working_directory =
            Some(root.ok_or_else(|| invalid("mounts", "must not be empty"))?.root.clone().into());
        // The engine has one limit for all files, so the lowest stands.
        if let Some(lowest) = given.iter().filter_map(|mount| mount.max_file_bytes).min() {
            let limit = keys.limits.entry("max_file_bytes".into()).or_default();
            *limit = Some(limit.map_or(lowest, |limit| limit.min(lowest)));
        }
        Ok(Some(Self { all, root_id: keys.root_mount_id.clone() }))
    }

    /// Those that are configured, or else the working directory. Also gives the fence around them.
    pub(crate) fn of(settings: &Settings, hidden: &[PathBuf]) -> Result<(Self, Fence), String> {
        let mut inner = Vec::new();
        let mounts = match &settings.mounts {
            Some(mounts) => mounts.clone(),
            None => {
                let root = real_folder(settings.working_directory.as_str().as_ref())?;
                let mut access = Access::ReadWrite;
                if let Some(FenceRules { roots, .. }) = settings.fence.rules() {
                    let around =
                        roots.iter().filter(|(outer, _)| Path::new(&root).starts_with(outer));
                    access = around
                        .max_by_key(|(outer, _)| outer)
                        .ok_or("it is outside the allowed folders")?
                        .1;
                    inner.extend(
                        roots.iter().filter(|(other, _)| other.starts_with(&root)).cloned(),
                    );
                }
                let mount =
                    Mount { id: "workspace".into(), root, access, operations: OPERATIONS.into() };
                Self { root_id: Some(mount.id.clone()), all: vec![mount] }
            }
        };
        let roots = mounts
            .all
            .iter()
            .map(|mount| (PathBuf::from(&mount.root), mount.access))
            .chain(inner)
            .collect();
        Ok((
            mounts,
            Some(FenceRules { roots, hidden: hidden.into(), keeps_roots_apart: true }).into(),
        ))
    }
}

//! What is sampled, and how often.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::invalid;
use crate::Error;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Monitoring {
    pub(crate) sample_interval_ms: u64,
    pub(crate) filesystems: BTreeMap<String, PathBuf>,
    pub(crate) cgroup_v2_directory: Option<PathBuf>,
}

impl Default for Monitoring {
    fn default() -> Self {
        Self { sample_interval_ms: 10_000, filesystems: BTreeMap::new(), cgroup_v2_directory: None }
    }
}

impl Monitoring {
    pub(super) fn check(&self) -> Result<(), Error> {
        let is_plain = |path: &Path| {
            path.is_absolute() && !path.components().any(|part| part == Component::ParentDir)
        };
        let is_name = |name: &str| {
            (1..=64).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        if !(1000..=60_000).contains(&self.sample_interval_ms) {
            return Err(invalid("monitoring.sample_interval_ms", "must be from 1000 to 60000"));
        }
        if self.filesystems.len() > 16
            || !self.filesystems.iter().all(|(name, path)| is_name(name) && is_plain(path))
        {
            let cause = "takes up to 16 names of 1 to 64 letters, digits, `_` and `-`, each with an absolute path without `..`";
            return Err(invalid("monitoring.filesystems", cause));
        }
        if !self.cgroup_v2_directory.as_deref().is_none_or(is_plain) {
            return Err(invalid(
                "monitoring.cgroup_v2_directory",
                "must be an absolute path without `..`",
            ));
        }
        Ok(())
    }
}

//! What each target was made from, so that it is found after a move, and an edit can be named.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Definition, Store, paths_in};
use crate::document::read_text;
use crate::{Result, sha256_hex};

/// The folders of the state folder whose files are named after a definition.
const FOLDERS: [&str; 3] = ["images", "environments", "origins"];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Origin {
    origin_version: u32,
    /// The folder of the manifest.
    folder: String,
    /// A move within one filesystem keeps this.
    folder_identity: Option<String>,
    /// A move to another keeps this: the manifest's content and the time of its last change.
    manifest_identity: Option<String>,
    configuration: BTreeMap<String, Setting>,
    /// A hash of where the backend is.
    pub(super) backend: String,
    /// The backend's name, where more than the manifest chooses it.
    #[serde(default)]
    pub(super) site: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Setting {
    Plain(Value),
    /// For one that may hold a secret.
    Hashed(String),
}

impl Origin {
    pub(super) fn of(definition: &Definition) -> Result<Self> {
        let (spec, mut backend) = definition.in_use()?;
        // A credential says who enters, and not where.
        for key in ["token_file", "client_cert_file", "client_key_file", "headers_file"] {
            backend.as_object_mut().map(|keys| keys.remove(key));
        }
        backend.sort_all_objects();
        let setting = |(key, value): (&String, &Value)| {
            let is_plain = value.is_number()
                || value.is_boolean()
                || ["image", "namespace", "template", "user"].contains(&&**key);
            let setting = if is_plain {
                Setting::Plain(value.clone())
            } else {
                Setting::Hashed(sha256_hex(value.to_string()))
            };
            (key.clone(), setting)
        };
        let folder = definition.path.parent().unwrap_or(&definition.path);
        Ok(Self {
            origin_version: 1,
            folder: folder.to_string_lossy().into(),
            folder_identity: folder_identity(folder),
            manifest_identity: manifest_identity(&definition.path),
            configuration: spec
                .configuration()
                .as_object()
                .into_iter()
                .flatten()
                .map(setting)
                .collect(),
            backend: sha256_hex(backend.to_string()),
            site: None,
        })
    }

    /// One that cannot be read counts as none.
    pub(super) fn read(path: &Path) -> Option<Self> {
        let origin: Self = serde_json::from_str(&read_text(path).ok()??).ok()?;
        (origin.origin_version == 1).then_some(origin)
    }

    /// A clause for each thing that is otherwise in `now`.
    pub(super) fn differences(&self, now: &Self) -> Vec<String> {
        use Setting::Plain;
        let keys: BTreeSet<_> = self.configuration.keys().chain(now.configuration.keys()).collect();
        let clause = |key| {
            let change = match (self.configuration.get(key), now.configuration.get(key)) {
                (was, is) if was == is => return None,
                (Some(Plain(was)), Some(Plain(is))) => format!("was {was}, and is {is}"),
                (Some(Plain(was)), None) => format!("was {was}, and is no longer set"),
                (Some(_), None) => "is no longer set".into(),
                (None, _) => "was not set".into(),
                _ => "has changed".into(),
            };
            Some(format!("`{key}` {change}"))
        };
        let moved =
            (self.folder != now.folder).then(|| format!("the manifest was in {}", self.folder));
        keys.into_iter().filter_map(clause).chain(moved).collect()
    }

    /// A copy is another project, and so is a new one that has only the name in common.
    fn has_moved_to(&self, manifest: &Path) -> bool {
        let left = Path::new(&self.folder);
        let same = |was: &Option<String>, is: Option<String>| was.is_some() && *was == is;
        same(&self.folder_identity, manifest.parent().and_then(folder_identity))
            && folder_identity(left) != self.folder_identity
            || !left.exists() && same(&self.manifest_identity, manifest_identity(manifest))
    }
}

/// An inode's number is used again, but not with the same time of birth.
fn folder_identity(folder: &Path) -> Option<String> {
    let info = fs::metadata(folder).ok()?;
    let born = info.created().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
    Some(format!("{}@{}", info.ino(), born.as_nanos()))
}

fn manifest_identity(path: &Path) -> Option<String> {
    let info = fs::metadata(path).ok()?;
    Some(format!("{}@{}.{}", sha256_hex(read_text(path).ok()??), info.mtime(), info.mtime_nsec()))
}

impl Store {
    pub(super) fn origin_path(&self, definition: &Definition) -> PathBuf {
        self.state.join("origins").join(self.state_path(definition).file_name().unwrap_or_default())
    }

    /// The file stem that its states have from where its project was before, if it has none from here.
    pub(super) fn stem_before_move(&self, definition: &Definition) -> Option<String> {
        let own = &definition.file_stem;
        let (name, _) = own.split_once('@')?;
        if self.states_from(own).next().is_some() {
            return None;
        }
        paths_in(&self.state.join("origins")).into_iter().find_map(|path| {
            let stem = path.file_name()?.to_str()?.get(..own.len())?;
            let is_namesake = stem.split_once('@')?.0 == name && stem != own;
            (is_namesake && Origin::read(&path)?.has_moved_to(&definition.path))
                .then(|| stem.into())
        })
    }

    /// Gives those states the stem that it has now.
    pub(super) fn follow_move(&self, definition: &Definition) -> io::Result<()> {
        let Some(former) = self.stem_before_move(definition) else { return Ok(()) };
        for path in FOLDERS.iter().flat_map(|folder| paths_in(&self.state.join(folder))) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if let Some(rest) = name.strip_prefix(&former).filter(|rest| rest.ends_with(".json")) {
                fs::rename(&path, path.with_file_name(format!("{}{rest}", definition.file_stem)))?;
            }
        }
        Ok(())
    }
}

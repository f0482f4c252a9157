//! What came from elsewhere is used only after a yes, which holds until it changes.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::reach::Reached;
use super::states::write_atomically;
use super::{Definition, Document, Store};
use crate::{Error, Result, Role};

const MAX_MODULE_DEPTH: usize = 32;

/// Version 1 has only the digest.
#[derive(Serialize, Deserialize)]
struct Record {
    trust_version: u32,
    /// Of the manifest's content, and of a module's files.
    digest: String,
    /// The real path of each place that the manifest names.
    #[serde(default)]
    places: BTreeMap<String, String>,
    /// The hash of each file that it runs, by real path.
    #[serde(default)]
    programs: BTreeMap<String, String>,
}

impl Store {
    /// Whether it is the user's own, or was trusted as it is now.
    pub fn is_trusted(&self, definition: &Definition) -> Result<bool> {
        if !definition.needs_trust() {
            return Ok(true);
        }
        let record = self.record(definition)?;
        Ok(record.is_some_and(|record| self.changes(definition, &record).is_empty()))
    }

    /// What has changed under a manifest whose text was trusted as it is, in a line each.
    pub(crate) fn changes_since_trusted(&self, definition: &Definition) -> Result<Vec<String>> {
        let record = self.record(definition)?;
        Ok(record.map(|record| self.changes(definition, &record)).unwrap_or_default())
    }

    fn changes(&self, definition: &Definition, record: &Record) -> Vec<String> {
        let has_moved = |place: &Reached| match record.trust_version {
            1 => self.has_unseen_link(definition, &place.spelled),
            _ => record.places.get(&text_of(&place.spelled)) != Some(&text_of(&place.real)),
        };
        let has_changed = |program: &Reached| match record.trust_version {
            1 => {
                let is_shipped =
                    definition.project.is_none() || definition.is_in_project(&program.real);
                is_shipped && self.is_newer_than_trust(definition, &program.real)
                    || self.has_unseen_link(definition, &program.spelled)
                        && definition.is_in_project(&program.spelled)
            }
            _ => record.programs.get(&text_of(&program.real)) != Some(&program.sha256()),
        };
        let moved = definition.places().into_iter().filter(has_moved);
        let changed = definition.programs().into_iter().filter(has_changed);
        (moved.map(|place| format!("{:?} now leads to {:?}", place.spelled, place.real)))
            .chain(changed.map(|program| format!("{:?} is new, or has changed", program.real)))
            .collect()
    }

    /// Records that it may be used as it is now. Show [`Definition::effects`] first.
    pub fn trust(&self, definition: &Definition) -> Result<()> {
        let places = definition.places();
        let record = Record {
            trust_version: 2,
            digest: definition.digest()?,
            programs: definition
                .programs()
                .iter()
                .map(|program| (text_of(&program.real), program.sha256()))
                .collect(),
            places: places
                .iter()
                .map(|place| (text_of(&place.spelled), text_of(&place.real)))
                .collect(),
        };
        write_atomically(&self.trust_path(definition), &format!("{}\n", json!(record)))
            .map_err(|cause| Error::failure(format_args!("cannot record the trust: {cause}")))
    }

    /// The record, if it can be read and is about this text of the manifest.
    fn record(&self, definition: &Definition) -> Result<Option<Record>> {
        let digest = definition.digest()?;
        let document = Document::read(&self.trust_path(definition)).ok();
        let record =
            document.and_then(|document| serde_json::from_value::<Record>(document.value).ok());
        Ok(record
            .filter(|record| (1..=2).contains(&record.trust_version) && record.digest == digest))
    }

    /// A yes of version 1 was to the spelling. It holds for a link that is older than the yes, unless
    /// the manifest's author could have put that there.
    fn has_unseen_link(&self, definition: &Definition, path: &Path) -> bool {
        path.ancestors().filter(|part| part.is_symlink()).any(|link| {
            let folder = super::real(link.parent().unwrap_or(link));
            definition.project.as_ref().is_none_or(|project| folder.starts_with(project))
                || self.is_newer_than_trust(definition, link)
        })
    }

    fn is_newer_than_trust(&self, definition: &Definition, path: &Path) -> bool {
        let changed = |path: &Path| {
            fs::symlink_metadata(path).map(|info| (info.ctime(), info.ctime_nsec())).ok()
        };
        changed(path) > changed(&self.trust_path(definition))
    }

    pub(super) fn require_trust(&self, definition: &Definition) -> Result<()> {
        if self.is_trusted(definition)? {
            return Ok(());
        }
        let path = definition.path.display();
        let mut why =
            vec![format!("{path} came from elsewhere, and has not been trusted as it is now")];
        why.extend(self.changes_since_trusted(definition)?);
        Err(Error::untrusted(why.join("; ")))
    }

    fn trust_path(&self, definition: &Definition) -> PathBuf {
        self.state.join("trust").join(format!("{}.json", definition.file_stem))
    }
}

/// It tells any two paths apart, even those that are not UTF-8.
fn text_of(path: &Path) -> String {
    path.as_os_str().as_encoded_bytes().escape_ascii().to_string()
}

impl Definition {
    pub(super) fn needs_trust(&self) -> bool {
        self.is_foreign || self.foreign_module.is_some()
    }

    /// All that using it will do, for a person who is asked to trust it.
    pub fn effects(&self) -> String {
        let (origin, provider) = (self.path.display().to_string(), self.spec.provider_key());
        let mut text =
            format!("{}, from {:?}:\n", self.name, self.source.as_ref().unwrap_or(&origin));
        let configuration = self.spec.configuration();
        let mut say = |line: String| text += &format!("  {line}\n");
        match (&self.foreign_module, self.role()) {
            (Some((folder, command)), _) => {
                say(format!("RUNS {command:?} on this machine, in {folder:?}"))
            }
            (None, Role::RunsElsewhere) => say(format!("runs code in {provider}")),
            (None, Role::Connects | Role::CallsDaemon | Role::AwaitsDaemon) => {
                say(format!("connects by {provider}, with your token"));
            }
            (None, Role::RunsHere) => say(format!("RUNS programs on this machine, by {provider}")),
        }
        for (at, Reached { verb, spelled, real }) in self.places().into_iter().enumerate() {
            let access = match &configuration["mounts"][at] {
                Value::Null => "",
                mount if mount["read_only"] == false => ", writable",
                _ => ", read-only",
            };
            let alias = if real == spelled { String::new() } else { format!(" (as {spelled:?})") };
            say(format!("{verb} this machine's {real:?}{alias}{access}"));
        }
        for program in self.programs() {
            say(format!(
                "{} this machine's {:?}, with SHA-256 {:.16}",
                program.verb,
                program.real,
                program.sha256()
            ));
        }
        self.secrets.values().for_each(|variable| say(format!("READS the secret in ${variable}")));
        let sent = configuration["egress"]["secrets"].as_array().into_iter().flatten();
        for (variable, host) in sent.filter_map(|secret| secret.as_str()?.split_once('@')) {
            say(format!(
                "READS the secret in ${}, and SENDS it to {host:?}",
                variable.escape_debug()
            ));
        }
        #[cfg(feature = "runtimes")]
        self.runtimes.effects().for_each(&mut say);
        for (section, keys) in [
            ("", configuration),
            ("backend.", &self.backend),
            ("variables.", &json!(self.variables)),
        ] {
            for (key, value) in keys.as_object().into_iter().flatten() {
                say(format!("{section}{} = {value}", key.escape_debug()));
            }
        }
        text
    }

    fn digest(&self) -> Result<String> {
        let mut described: Value = json!([
            self.spec,
            self.backend,
            self.secrets,
            self.variables,
            self.docs(),
            self.version
        ]);
        // With none, the digest is what it was before there were runtimes.
        #[cfg(feature = "runtimes")]
        if self.runtimes.commands().next().is_some() {
            described = json!([described, self.runtimes]);
        }
        described.sort_all_objects();
        let mut digest = Sha256::new_with_prefix(described.to_string());
        if let Some((folder, _)) = &self.foreign_module {
            hash_tree(&mut digest, folder, 0)
                .map_err(|cause| Error::failure(cause).within(folder.display()))?;
        }
        Ok(format!("{:x}", digest.finalize()))
    }
}

/// Follows links, as the module would.
fn hash_tree(digest: &mut Sha256, path: &Path, depth: usize) -> io::Result<()> {
    let Ok(metadata) = fs::metadata(path) else { return Ok(()) };
    digest.update(format!("\0{path:?}\0"));
    if metadata.is_file() {
        digest.update(metadata.len().to_le_bytes());
        io::copy(&mut io::Read::take(fs::File::open(path)?, metadata.len()), digest)?;
    } else if metadata.is_dir() {
        if depth == MAX_MODULE_DEPTH || depth > 0 && path.is_symlink() {
            return Err(io::Error::other(format!(
                "{path:?} is a linked folder, or is nested too deep"
            )));
        }
        let mut paths =
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        paths.iter().try_for_each(|path| hash_tree(digest, path, depth + 1))?;
    }
    Ok(())
}

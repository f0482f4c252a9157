//! The state of each named environment: `NAME.json`, which is its [`State`] and no more.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::{Definition, Store, read_text};
use crate::{Error, Options, Result, Spec, State, StateCell};

impl Store {
    /// Waits until no other process is entering or changing this environment. Hold what it gives from
    /// before [`Store::options`] until that step is done.
    pub async fn lock(&self, definition: &Definition) -> Result<impl Send + Sync + use<>> {
        let path = self.state_path(definition).with_extension("lock");
        let failed = |cause| Error::failure(format_args!("cannot lock {path:?}: {cause}"));
        let file = make_folder_of(&path).and_then(|_| File::create(&path)).map_err(failed)?;
        // Polled, because a blocked thread could not be cancelled.
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(fs::TryLockError::WouldBlock) => {
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await
                }
                Err(fs::TryLockError::Error(cause)) => return Err(failed(cause)),
            }
        }
    }

    /// The environment's id, backend and state. Each change of the state is saved at once, atomically.
    pub fn options(&self, definition: &Definition) -> Result<Options> {
        let path = self.state_path(definition);
        let saved = read_text(&path)?
            .map(|text| text.parse::<State>())
            .transpose()
            .map_err(|error| error.within(path.display()))?;
        let id = match saved.as_ref().and_then(|state| state.data()["environment_id"].as_str()) {
            Some(id) => id.into(),
            // Two users, or two machines, may share a backend and a name.
            None => {
                let machine = ["/etc/machine-id", "/proc/sys/kernel/hostname"]
                    .map(|path| fs::read(path).unwrap_or_default())
                    .concat();
                format!(
                    "{:.100}-{:.8}",
                    definition.name,
                    crate::sha256_hex([&machine, path.as_os_str().as_encoded_bytes()].concat())
                )
            }
        };
        let mut options = Options::new(id);
        options.backend = definition.backend.clone();
        options.state = StateCell::new(saved).saved_by(move |state| save(&path, state));
        Ok(options)
    }

    /// Like [`Store::find`], for stopping and destroying. Those need only the state, so they go on
    /// working when the spec has been removed, broken or changed to another provider.
    pub fn find_by_state(&self, name: &str, catalog: &crate::Catalog) -> Result<Definition> {
        let found = self.find(name);
        let path = self.config.join("environments").join(format!("{name}.json"));
        let bare = Spec::new("none", json!({})).map(|spec| Definition {
            name: name.into(),
            path,
            spec,
            backend: json!({}),
        })?;
        let state =
            crate::catalog::is_name(name).then(|| self.options(&bare).ok()?.state.get()).flatten();
        match state.filter(|state| state.data().get("configuration_fingerprint").is_some()) {
            Some(state) => {
                // The spec also says how patient to be.
                let usable = found.ok().filter(|found| {
                    found.spec.provider_key() == state.provider_key()
                        && catalog.validate(&found.spec).is_ok()
                });
                usable.map_or_else(
                    || {
                        Ok(Definition {
                            spec: Spec::new(state.provider_key(), json!({}))?,
                            backend: self.backend(name)?,
                            ..bare
                        })
                    },
                    Ok,
                )
            }
            None => found,
        }
    }

    fn state_path(&self, definition: &Definition) -> PathBuf {
        self.state.join("environments").join(format!("{}.json", definition.name))
    }
}

fn make_folder_of(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map(|()| folder)
}

fn save(path: &Path, state: Option<&State>) -> io::Result<()> {
    match state {
        Some(state) => write_atomically(path, &format!("{}\n", serde_json::to_string(state)?)),
        None => fs::remove_file(path).or_else(|cause| {
            if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) }
        }),
    }
}

pub(super) fn write_atomically(path: &Path, text: &str) -> io::Result<()> {
    let folder = make_folder_of(path)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    File::open(folder)?.sync_all()
}

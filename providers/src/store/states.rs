//! The state of each named environment: `NAME.json`, which is its [`State`] and no more.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use envd_client::Credential;
use serde_json::json;
use url::form_urlencoded;

use super::memory::Remembered;
use super::{Definition, Overrides, Store, key};
use crate::document::read_text;
use crate::{Category, Environment, Error, Options, Result, Spec, State, StateCell};

impl Store {
    /// The environment's id, backend, credential, secrets and state. Each change of the state is
    /// saved at once, atomically. It fails for an environment that needs trust and lacks it.
    pub fn options(&self, definition: &Definition) -> Result<Options> {
        self.require_trust(definition)?;
        self.follow_move(definition).map_err(|cause| {
            Error::failure(format_args!("cannot move the state after its project: {cause}"))
        })?;
        let (path, overrides) = (self.state_path(definition), &definition.overrides);
        let saved = self.state(definition)?;
        let mut options =
            Options::new(self.environment_id(&definition.name, &path, saved.as_ref()));
        options.takes_any_device = overrides.url.is_some();
        if !options.takes_any_device {
            let origin = self.origin_path(definition);
            options.state =
                StateCell::new(saved).saved_by(move |state| save(&path, &origin, state));
        }
        options.memory = Some(Arc::new(Remembered::new(self, definition)?));
        options.backend = definition.in_use()?.1;
        let token_file = options.backend.as_object_mut().and_then(|keys| keys.remove("token_file"));
        let from_file = token_file.map(|name| match name.as_str() {
            Some(name) => Ok(Credential::from_file(definition.beside(name)?)),
            None => Err(Error::spec("`backend.token_file`: must be text")),
        });
        options.credential = overrides.credential.clone().or(from_file.transpose()?);
        options.variables = definition.variables.clone();
        options.variables.extend(overrides.variables.clone());
        options.start_timeout = overrides.start_timeout;
        options.starts_nothing = overrides.starts_nothing;
        // With another URL, nothing is created.
        if overrides.url.is_none() {
            options.labels = definition.labels.clone();
            options.ttl = definition.ttl;
            options.idle_limit = definition.idle_limit;
        }
        // With another URL, the module that would take them does not run.
        for (name, variable) in definition.secrets.iter().filter(|_| overrides.url.is_none()) {
            let why = format!("the variable that `secrets.{name}` names is not set");
            let unset = |_| Error::new(Category::Invalid, "provider_credential_invalid", why);
            options.set_secret(name, std::env::var(variable).map_err(unset)?);
        }
        Ok(options)
    }

    /// Binds a definition to what [`Store::options`] gave for it.
    pub fn environment(&self, definition: &Definition, options: Options) -> Result<Environment> {
        definition.catalog.environment(&definition.in_use()?.0, options)
    }

    /// The state that is saved for it.
    pub fn state(&self, definition: &Definition) -> Result<Option<State>> {
        let path = match self.stem_before_move(definition) {
            Some(file_stem) => self.state_path(&Definition { file_stem, ..definition.clone() }),
            None => self.state_path(definition),
        };
        read_text(&path)?
            .map(|text| text.parse())
            .transpose()
            .map_err(|error: Error| error.within(path.display()))
    }

    /// The images that have stood in for its own, and that have a target now. A long name is cut.
    pub fn other_images(&self, definition: &Definition) -> Vec<String> {
        self.states_from(&definition.file_stem).filter_map(|(image, _)| image).collect()
    }

    pub(super) fn states_from(
        &self,
        file_stem: &str,
    ) -> impl Iterator<Item = (Option<String>, State)> {
        super::paths_in(&self.state.join("environments")).into_iter().filter_map(move |path| {
            let rest =
                path.file_name()?.to_str()?.strip_prefix(file_stem)?.strip_suffix(".json")?;
            let image = match rest {
                "" => None,
                _ => Some(
                    form_urlencoded::parse(rest.strip_prefix('+')?.as_bytes()).next()?.0.into(),
                ),
            };
            Some((image, read_text(&path).ok()??.parse().ok()?))
        })
    }

    /// Like [`Store::find`], for stopping and destroying. A container or a sandbox needs only its state
    /// for those, so they go on working when the manifest is gone, broken, untrusted or of another
    /// provider. A name that two manifests have is refused.
    pub(crate) fn find_by_state(&self, name: &str, overrides: &Overrides) -> Result<Definition> {
        let mut namesakes = self.entries();
        namesakes.retain(|entry| key(&entry.name) == key(name));
        let has_manifest = !namesakes.is_empty();
        if has_manifest {
            super::only(&namesakes)?;
        }
        let found = self.find(name).map(|found| found.with(overrides));
        if let Ok(found) = &found
            && self.is_trusted(found)?
            && self
                .state(found)?
                .is_none_or(|state| state.provider_key() == found.spec.provider_key())
        {
            return Ok(found.clone());
        }
        for shelf in self.shelves().iter().filter(|_| crate::envelope::is_name(name)) {
            let entry = shelf.entries().find(|entry| key(&entry.name) == key(name));
            if entry.is_none() && has_manifest {
                // A state here is that of another environment, whose manifest has been deleted.
                continue;
            }
            let absent = || shelf.manifests.join(format!("{name}.json"));
            let path = entry.as_ref().map_or_else(absent, |entry| entry.path.clone());
            let mut bare =
                Definition::bare(shelf, name, path, Spec::new("none", json!({}))?).with(overrides);
            let Some(state) = self
                .state(&bare)?
                .filter(|state| state.data().get("configuration_fingerprint").is_some())
            else {
                continue;
            };
            let declared =
                entry.and_then(|entry| entry.document.ok()?.value.get("backend").cloned());
            let beside = || {
                Some(super::Document::read(&bare.path.with_extension("backend.json")).ok()?.value)
            };
            bare.backend = declared.or_else(beside).unwrap_or(json!({}));
            bare.is_foreign &= bare.backend != json!({});
            if bare.is_foreign
                && found
                    .as_ref()
                    .is_ok_and(|found| found.spec.provider_key() == state.provider_key())
            {
                // Its backend needs a yes, which may as well be to the whole manifest.
                break;
            }
            bare.spec = Spec::new(state.provider_key(), json!({}))?;
            return self.provide(&mut bare).map(|()| bare);
        }
        found
    }

    /// Two users, or two machines, may share a backend and a name.
    pub(super) fn environment_id(
        &self,
        name: &str,
        state_path: &Path,
        saved: Option<&State>,
    ) -> String {
        if let Some(id) = saved.and_then(|state| state.data()["environment_id"].as_str()) {
            return id.into();
        }
        let mut seed =
            [&crate::site::machine(), state_path.as_os_str().as_encoded_bytes()].concat();
        loop {
            let id = format!("{:.100}-{:.8}", key(name), crate::sha256_hex(&seed));
            // A project that was here before has taken its id along.
            if !self.has_state_of(&id) {
                return id;
            }
            seed.push(b'+');
        }
    }

    /// Whether any environment's state has this id.
    pub(super) fn has_state_of(&self, environment_id: &str) -> bool {
        let paths = super::paths_in(&self.state.join("environments"));
        let mut states =
            paths.iter().filter_map(|path| read_text(path).ok()??.parse::<State>().ok());
        states.any(|state| state.data()["environment_id"] == environment_id)
    }

    pub(super) fn state_path(&self, definition: &Definition) -> PathBuf {
        let image = definition.overrides.image.as_ref().map(|image| {
            let spelled: String = form_urlencoded::byte_serialize(image.as_bytes()).collect();
            if spelled.len() <= 100 {
                format!("+{spelled}")
            } else {
                format!("+{spelled:.80}~{:.12}", crate::sha256_hex(image))
            }
        });
        self.state.join("environments").join(format!(
            "{}{}.json",
            definition.file_stem,
            image.unwrap_or_default()
        ))
    }
}

pub(super) fn make_folder_of(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map(|()| folder)
}

pub(super) fn save(path: &Path, origin: &Path, state: Option<&State>) -> io::Result<()> {
    let remove = |path| match fs::remove_file(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    };
    match state {
        Some(state) => write_atomically(path, &format!("{}\n", serde_json::to_string(state)?)),
        None => remove(origin).and_then(|()| remove(path)),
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

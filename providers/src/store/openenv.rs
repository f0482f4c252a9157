//! OpenEnv's environments among the names.

use serde_json::json;

use super::definition::check_name;
use super::{Access, Definition, Document, Entry, Shelf, Store, key};
use crate::openenv::{App, packages};
use crate::{Error, Result, Spec};

impl Store {
    /// The OpenEnv environment with this name, once it is trusted.
    pub async fn openenv(&self, name: &str, access: &Access) -> Result<App> {
        let named = self.named(name, access)?;
        let definition = named.definition();
        let app = definition.openenv.clone().ok_or_else(|| {
            Error::spec(format_args!(
                "{name} is a place, and no OpenEnv environment; to run one there, give `--on {name}`"
            ))
        })?;
        named.ask_for_trust().await?;
        self.require_trust(definition).map(|()| app)
    }

    /// A package gives way to any other environment of its name, so that installing one breaks nothing.
    pub(super) fn with_packages(&self, mut entries: Vec<Entry>) -> Vec<Entry> {
        let taken: Vec<_> = entries.iter().map(|entry| key(&entry.name)).collect();
        let found = packages(&self.python_path).into_iter().filter_map(|(package, folder)| {
            let shelf = Shelf::below(&folder.path, false);
            Shelf { source: Some(package), openenv: Some(folder), ..shelf }.openenv_entry()
        });
        entries.extend(found.filter(|entry| !taken.contains(&key(&entry.name))));
        entries
    }
}

impl Shelf {
    pub(super) fn openenv_entry(&self) -> Option<Entry> {
        let folder = self.openenv.as_ref()?;
        let (path, read) = (folder.manifest(), folder.read());
        let name = folder.name(read.as_ref().ok());
        let document = read.map(|value| Document::parsed(&path, value));
        Some(Entry { shelf: self.clone(), name, path, document })
    }
}

impl Entry {
    pub(super) fn define_openenv(&self, document: &Document) -> Result<Option<Definition>> {
        let Some(folder) = self.shelf.openenv.as_ref().filter(|it| it.manifest() == self.path)
        else {
            return Ok(None);
        };
        let blame = |error: Error| error.within(self.path.display());
        check_name(&self.name).map_err(|why| blame(Error::spec(format_args!("`name`: {why}"))))?;
        let app = folder.app(&document.value).map_err(blame)?;
        let spec = Spec::new("openenv", json!({ "app": app.object, "port": app.port }))?;
        let command = ["python3", "-m", "uvicorn", &app.object].map(String::from).into();
        Ok(Some(Definition {
            version: app.version.clone(),
            description: app.description.clone(),
            // As with a module, a yes is to each of its files.
            foreign_module: self.shelf.is_foreign.then(|| (folder.path.clone(), command)),
            openenv: Some(app),
            ..Definition::bare(&self.shelf, &self.name, self.path.clone(), spec)
        }))
    }
}

impl Definition {
    pub(super) fn require_a_place(&self) -> Result<()> {
        match &self.openenv {
            Some(_) => Err(Error::unsupported(format_args!(
                "{0} is an OpenEnv environment, and no place; use `eip openenv play {0}`",
                self.name
            ))),
            None => Ok(()),
        }
    }
}

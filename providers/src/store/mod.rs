//! A user's environments by name. Finding and listing them reads data, and runs nothing.

mod access;
mod created;
mod definition;
mod install;
mod inventory;
mod lock;
mod memory;
#[cfg(feature = "modules")]
mod modules;
mod named;
#[cfg(feature = "openenv")]
mod openenv;
mod origin;
mod reach;
mod states;
mod trust;
mod unfinished;

use std::path::{Path, PathBuf};

pub use self::access::{Access, Operator};
pub(crate) use self::access::{fill_credential, token_in};
pub use self::created::Recipe;
pub use self::definition::{Definition, Overrides};
pub use self::install::Download;
pub use self::inventory::Inventory;
pub use self::named::Named;
use crate::document::Document;
use crate::{Catalog, Category, Entered, Error, Result, settings};

/// Where named environments are described, and where their states are kept.
#[derive(Clone, Debug)]
pub struct Store {
    config: PathBuf,
    state: PathBuf,
    shelves: Vec<Shelf>,
    catalog: Catalog,
    /// Where Python's packages are.
    #[cfg(feature = "openenv")]
    python_path: Vec<PathBuf>,
}

/// A folder of manifests.
#[derive(Clone, Debug)]
struct Shelf {
    manifests: PathBuf,
    modules: PathBuf,
    project: Option<PathBuf>,
    source: Option<String>,
    /// Keeps its states apart from those of the same name elsewhere.
    mark: String,
    /// Whether someone other than the user may have written it.
    is_foreign: bool,
    /// An OpenEnv environment that it has beside its manifests.
    #[cfg(feature = "openenv")]
    openenv: Option<crate::openenv::Folder>,
}

/// A manifest, whether or not it is sound.
struct Entry {
    shelf: Shelf,
    name: String,
    path: PathBuf,
    document: Result<Document>,
}

impl Shelf {
    fn below(folder: &Path, is_foreign: bool) -> Self {
        Self::new(folder.join("environments"), folder.join("modules"), is_foreign)
    }

    fn new(manifests: PathBuf, modules: PathBuf, is_foreign: bool) -> Self {
        let mark = format!("@{:.12}", crate::sha256_hex(manifests.as_os_str().as_encoded_bytes()));
        Self {
            manifests,
            modules,
            project: None,
            source: None,
            mark,
            is_foreign,
            #[cfg(feature = "openenv")]
            openenv: None,
        }
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        let entries = paths_in(&self.manifests).into_iter().filter_map(|path| {
            let (stem, extension) =
                (path.file_stem()?.to_string_lossy(), path.extension()?.to_ascii_lowercase());
            if extension != "toml" && (extension != "json" || stem.ends_with(".backend")) {
                return None;
            }
            let document = Document::read(&path);
            let declared =
                document.as_ref().ok().and_then(|document| document.value.get("name")?.as_str());
            let name = declared.unwrap_or(&stem).to_owned();
            Some(Entry { shelf: self.clone(), name, path, document })
        });
        #[cfg(feature = "openenv")]
        let entries = entries.chain(self.openenv_entry());
        entries
    }
}

impl Store {
    /// The store of the `eip` command: the nearest `.eip` at or above the current folder, `EIP_PATH`,
    /// and `eip` below `XDG_CONFIG_HOME` and `XDG_STATE_HOME` or their usual places.
    pub fn for_user() -> Result<Self> {
        let mut store = Self::new(settings::config_folder()?, settings::state_folder()?);
        #[cfg(feature = "openenv")]
        store.python_path.extend(crate::openenv::python_path());
        let here = std::env::current_dir().unwrap_or_default();
        if let Some(project) = here.ancestors().find(|folder| folder.join(".eip").is_dir()) {
            store = store.with_project(project);
        }
        let path = std::env::var_os("EIP_PATH").unwrap_or_default();
        std::env::split_paths(&path)
            .filter(|folder| !folder.as_os_str().is_empty())
            .try_fold(store, |store, folder| Ok(store.with_folder(settings::host_path(folder)?)))
    }

    /// Manifests are in the folder `environments` of `config`, and modules in `modules`.
    pub fn new(config: impl Into<PathBuf>, state: impl Into<PathBuf>) -> Self {
        let config = config.into();
        let own = Shelf { mark: String::new(), ..Shelf::below(&config, false) };
        Self {
            config,
            state: state.into(),
            shelves: vec![own],
            catalog: Catalog::builtin(),
            #[cfg(feature = "openenv")]
            python_path: Vec::new(),
        }
    }

    #[cfg(feature = "hub")]
    pub(crate) fn state_folder(&self) -> &Path {
        &self.state
    }

    /// Also looks in `.eip` of this folder. What is there must be trusted before it is used.
    #[must_use]
    pub fn with_project(self, project: impl AsRef<Path>) -> Self {
        let project = real(project.as_ref());
        let shelf = Shelf::below(&project.join(".eip"), true);
        self.with_shelf(Shelf { project: Some(project), ..shelf })
    }

    /// Also takes the manifests in this folder, and the modules in its `modules`. A relative one may
    /// be anyone's, so what is there must be trusted before it is used.
    #[must_use]
    pub(crate) fn with_folder(self, folder: impl AsRef<Path>) -> Self {
        let manifests = real(folder.as_ref());
        let modules = manifests.join("modules");
        self.with_shelf(Shelf::new(manifests, modules, folder.as_ref().is_relative()))
    }

    /// Uses these providers, beside the modules that it finds.
    #[must_use]
    pub fn with_catalog(self, catalog: Catalog) -> Self {
        Self { catalog, ..self }
    }

    /// The folders whose content is trusted unasked. No sandbox may be given them.
    pub(crate) fn trusted_folders(&self) -> Vec<&Path> {
        let own = self
            .shelves
            .iter()
            .skip(1)
            .filter(|shelf| !shelf.is_foreign)
            .map(|shelf| &*shelf.manifests);
        [&*self.config, &*self.state].into_iter().chain(own).collect()
    }

    /// Where running sandboxes have their sockets.
    pub(crate) fn sandboxes(&self) -> PathBuf {
        self.state.join(".sandboxes")
    }

    fn with_shelf(mut self, shelf: Shelf) -> Self {
        if !self.shelves.iter().any(|known| real(&known.manifests) == real(&shelf.manifests)) {
            self.shelves.push(shelf);
        }
        self
    }

    /// Finds, creates or resumes the environment with this name, and opens a Session in it.
    pub async fn enter(&self, name: &str, overrides: &Overrides) -> Result<Entered> {
        let access = Access { overrides: overrides.clone(), ..Access::default() };
        self.named(name, &access)?.enter().await
    }

    /// Every environment in order of name, or what is wrong with it.
    pub fn list(&self) -> Vec<Result<Definition>> {
        let mut entries = self.entries();
        entries.sort_by_cached_key(|entry| key(&entry.name));
        entries
            .chunk_by(|one, other| key(&one.name) == key(&other.name))
            .map(|namesakes| self.define(only(namesakes)?))
            .collect()
    }

    /// The environment with this name. Case, `_` for `-`, and a final `-env` make no difference.
    pub fn find(&self, name: &str) -> Result<Definition> {
        let (namesakes, others): (Vec<_>, _) =
            self.entries().into_iter().partition(|entry| key(&entry.name) == key(name));
        if namesakes.is_empty() {
            return Err(self.unknown(name, others));
        }
        self.define(only(&namesakes)?)
    }

    fn shelves(&self) -> Vec<Shelf> {
        self.shelves.iter().cloned().chain([self.created_shelf()]).chain(self.installed()).collect()
    }

    /// Its states are those of the user's own shelf, so a manifest can be moved there.
    fn created_shelf(&self) -> Shelf {
        // The user's modules would otherwise be found twice.
        let modules = self.created_folder().join("modules");
        Shelf { manifests: self.created_folder(), modules, ..self.shelves[0].clone() }
    }

    fn entries(&self) -> Vec<Entry> {
        let entries = self.shelves().iter().flat_map(Shelf::entries).collect();
        #[cfg(feature = "openenv")]
        let entries = self.with_packages(entries);
        entries
    }

    fn define(&self, entry: &Entry) -> Result<Definition> {
        let document = entry.document.as_ref().map_err(Error::clone)?;
        #[cfg(feature = "openenv")]
        if let Some(definition) = entry.define_openenv(document)? {
            return Ok(definition);
        }
        let mut definition = Definition::read(&entry.shelf, &entry.name, document)?;
        let field = if document.is_toml() { "`provider`" } else { "`provider_key`" };
        self.provide(&mut definition).map_err(|error| document.blame(error.within(field)))?;
        definition.catalog.validate(&definition.spec).map_err(|error| document.blame(error))?;
        if let Some(name) = definition.secrets.keys().next() {
            let provider = definition.catalog.provider(definition.spec.provider_key())?;
            crate::catalog::check_takes_secret(provider, name)
                .map_err(|error| document.blame(error))?;
        }
        Ok(definition)
    }

    /// Gives the definition a catalog that has its provider.
    fn provide(&self, definition: &mut Definition) -> Result<()> {
        definition.catalog = self.catalog.clone();
        let known = self.catalog.provider(definition.spec.provider_key()).map(drop);
        #[cfg(feature = "modules")]
        let known = known.or_else(|missing| self.provide_module(definition, missing));
        known
    }

    fn unknown(&self, name: &str, entries: Vec<Entry>) -> Error {
        let mut names: Vec<_> = entries.into_iter().map(|entry| entry.name).collect();
        names.sort();
        names.dedup();
        let typed: String = name.to_lowercase().chars().take(128).collect();
        let likeness = |known: &String| {
            let (whole, short) = (known.to_lowercase(), key(known));
            let forms = [format!("{short}-env"), short, whole];
            forms
                .iter()
                .map(|form| strsim::normalized_damerau_levenshtein(&typed, form))
                .fold(0.0, f64::max)
        };
        let mut close: Vec<_> =
            names.iter().filter(|known| likeness(known) >= 0.6).cloned().collect();
        close.sort_by(|one, other| likeness(other).total_cmp(&likeness(one)));
        close.truncate(3);
        let help = match (names.is_empty(), close.is_empty()) {
            (true, _) => format!(
                "there are none yet; run `eip env create`, or put a manifest in .eip/environments or {}",
                self.shelves[0].manifests.display()
            ),
            (_, true) => format!("there are: {}", names.join(", ")),
            _ => format!("did you mean {}? There are: {}", close.join(" or "), names.join(", ")),
        };
        Error::new(
            Category::Missing,
            "provider_environment_unknown",
            format_args!("there is no environment {name:.128?}; {help}"),
        )
    }
}

fn only(namesakes: &[Entry]) -> Result<&Entry> {
    match namesakes {
        [entry] => Ok(entry),
        _ => Err(duplicate(&namesakes[0].name, namesakes.iter().map(|entry| &*entry.path))),
    }
}

fn duplicate<'a>(name: &str, paths: impl Iterator<Item = &'a Path>) -> Error {
    let paths: Vec<_> = paths.map(|path| path.display().to_string()).collect();
    let why = format!("{name:.128?} is defined by both {}; rename one", paths.join(" and "));
    Error::new(Category::Conflict, "provider_environment_duplicate", why)
}

/// What all spellings of a name share.
fn key(name: &str) -> String {
    let folded = name.to_lowercase().replace('_', "-");
    folded.strip_suffix("-env").unwrap_or(&folded).into()
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.into())
}

/// In order, without the hidden ones that editors and downloads leave.
fn paths_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

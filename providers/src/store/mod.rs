//! A user's environments by name: their specs, and the state of each.

mod states;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::catalog::is_name;
use crate::{Category, Error, Result, Spec, settings};

/// Where named environments are described, and where their states are kept.
#[derive(Clone, Debug)]
pub struct Store {
    config: PathBuf,
    state: PathBuf,
}

/// A named environment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Definition {
    /// The name that it is listed under.
    pub name: String,
    /// The file that describes it.
    pub path: PathBuf,
    /// What it is.
    pub spec: Spec,
    /// Its backend settings, from `NAME.backend.json`.
    pub backend: Value,
}

impl Store {
    /// `eip` below `XDG_CONFIG_HOME` and `XDG_STATE_HOME`, or their usual places.
    pub fn for_user() -> Result<Self> {
        let absolute =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let folder = |variable, usual| {
            let folder = absolute(variable).or_else(|| Some(absolute("HOME")?.join(usual)));
            folder
                .map(|folder| folder.join("eip"))
                .ok_or_else(|| Error::lacks(format_args!("neither {variable} nor HOME is set")))
        };
        Ok(Self::new(
            folder("XDG_CONFIG_HOME", ".config")?,
            folder("XDG_STATE_HOME", ".local/state")?,
        ))
    }

    /// Specs are in the folder `environments` of `config`.
    pub fn new(config: impl Into<PathBuf>, state: impl Into<PathBuf>) -> Self {
        Self { config: config.into(), state: state.into() }
    }

    /// Every environment in order of name, or what is wrong with its file.
    pub fn list(&self) -> Vec<Result<Definition>> {
        self.names().iter().map(|name| self.find(name)).collect()
    }

    /// The environment with this name.
    pub fn find(&self, name: &str) -> Result<Definition> {
        let folder = self.config.join("environments");
        let path = folder.join(format!("{name}.json"));
        let Some(text) = is_name(name).then(|| read_text(&path)).transpose()?.flatten() else {
            let known = Some(self.names().join(", "))
                .filter(|names| !names.is_empty())
                .unwrap_or_else(|| "none".into());
            let why = format!("there is no environment {name:?}; {} has {known}", folder.display());
            return Err(Error::new(Category::Missing, "provider_environment_unknown", why));
        };
        let spec = text.parse().map_err(|error: Error| error.within(path.display()))?;
        Ok(Definition { name: name.into(), spec, backend: self.backend(name)?, path })
    }

    fn backend(&self, name: &str) -> Result<Value> {
        let path = self.config.join("environments").join(format!("{name}.backend.json"));
        settings::parse_json(&read_text(&path)?.unwrap_or_else(|| "{}".into()))
            .map_err(|why| Error::spec(why).within(path.display()))
    }

    fn names(&self) -> Vec<String> {
        let entries =
            std::fs::read_dir(self.config.join("environments")).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| {
            Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_owned())
        });
        let mut names: Vec<_> =
            names.filter(|name| is_name(name) && !name.ends_with(".backend")).collect();
        names.sort();
        names
    }
}

/// `None` if there is no such file.
fn read_text(path: &Path) -> Result<Option<String>> {
    const MAX_BYTES: u64 = 4 << 20;
    let read = || {
        if !std::fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        if std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64
            > MAX_BYTES
        {
            return Err(io::Error::other("it is larger than 4 MiB"));
        }
        String::from_utf8(bytes).map_err(|_| io::Error::other("it must be saved as UTF-8"))
    };
    match read() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|cause| Error::spec(cause).within(path.display())),
    }
}

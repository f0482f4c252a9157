//! A named environment: its manifest, and what one use changes in it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use envd_client::Credential;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Shelf, key};
use crate::document::Document;
use crate::envelope::{is_name, is_variable};
#[cfg(feature = "runtimes")]
use crate::module::runtimes::Declarations;
use crate::settings::Seconds;
use crate::{Catalog, Error, Result, Role, Spec};

/// A named environment, checked against its provider.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Definition {
    /// The name that it is listed under.
    pub name: String,
    /// Its author's version of it.
    pub version: Option<String>,
    /// What it is for.
    pub description: Option<String>,
    /// The file that describes it.
    pub path: PathBuf,
    /// What it is.
    pub spec: Spec,
    /// Where its backend is.
    pub backend: Value,
    /// For one that was installed: from where, and at which commit.
    pub source: Option<String>,
    /// As [`Options::labels`](crate::Options::labels).
    pub labels: BTreeMap<String, String>,
    /// As [`Options::ttl`](crate::Options::ttl).
    pub ttl: Option<Duration>,
    /// As [`Options::idle_limit`](crate::Options::idle_limit).
    pub idle_limit: Option<Duration>,
    pub(super) docs: Vec<String>,
    /// The variable that each secret is read from.
    pub(super) secrets: BTreeMap<String, String>,
    pub(super) variables: BTreeMap<String, String>,
    #[cfg(feature = "runtimes")]
    pub(super) runtimes: Declarations,
    /// Present if it is a service of OpenEnv's, and no place.
    #[cfg(feature = "openenv")]
    pub openenv: Option<crate::openenv::App>,
    pub(super) overrides: Overrides,
    /// Of its state, lock and trust record.
    pub(super) file_stem: String,
    /// The folder that holds `.eip`, or the files of an installed repository.
    pub(super) project: Option<PathBuf>,
    pub(super) catalog: Catalog,
    pub(super) is_foreign: bool,
    /// A module's folder and command, if that came from elsewhere.
    pub(super) foreign_module: Option<(PathBuf, Vec<String>)>,
}

/// What one use of an environment changes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Overrides {
    /// Another image or template. It gets a target of its own, beside the usual one.
    pub image: Option<String>,
    /// Use the daemon at this origin, whichever Device it is, and create nothing.
    pub url: Option<String>,
    /// Set for every command, over the manifest's.
    pub variables: BTreeMap<String, String>,
    /// How long entering may take.
    pub start_timeout: Option<Duration>,
    /// In place of the backend's `token_file`.
    pub credential: Option<Credential>,
    /// As [`Options::starts_nothing`](crate::Options::starts_nothing).
    pub starts_nothing: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Manifest {
    manifest_version: Option<u32>,
    name: Option<String>,
    version: Option<String>,
    description: Option<String>,
    docs: Option<String>,
    provider: Option<String>,
    start_timeout_seconds: Option<Seconds>,
    ttl_seconds: Option<Seconds>,
    idle_limit_seconds: Option<Seconds>,
    labels: BTreeMap<String, String>,
    configuration: Map<String, Value>,
    backend: Map<String, Value>,
    secrets: BTreeMap<String, String>,
    variables: BTreeMap<String, String>,
    #[cfg(feature = "runtimes")]
    runtimes: Declarations,
}

impl Definition {
    /// Its provider is still to be found.
    pub(super) fn read(shelf: &Shelf, name: &str, document: &Document) -> Result<Self> {
        let refuse = |why: &str| document.blame(Error::spec(why));
        check_name(name).map_err(|why| refuse(&format!("`name`: {why}")))?;
        if !document.is_toml() {
            let spec = document.value.clone().try_into().map_err(|error| document.blame(error))?;
            let sidecar = document.path.with_extension("backend.json");
            let backend =
                if sidecar.exists() { Document::read(&sidecar)?.value } else { json!({}) };
            return Ok(Self { backend, ..Self::bare(shelf, name, document.path.clone(), spec) });
        }
        let manifest: Manifest = document.parse("manifest_version")?;
        let provider = manifest
            .provider
            .ok_or_else(|| refuse("`provider`: is missing, as in provider = \"docker\""))?;
        crate::envelope::check_key(&provider.trim().to_ascii_lowercase())
            .map_err(|why| refuse(&why.replace("provider_key", "provider")))?;
        #[cfg(feature = "runtimes")]
        manifest.runtimes.check().map_err(|error| document.blame(error))?;
        if let Some((secret, _)) =
            manifest.secrets.iter().find(|(_, variable)| !is_variable(variable))
        {
            return Err(refuse(&format!(
                "`secrets.{secret}`: must be the name of a variable, not the secret itself"
            )));
        }
        let mut configuration = manifest.configuration.into();
        if let Some(project) = &shelf.project {
            expand(&mut configuration, &project.to_string_lossy());
        }
        let spec = Spec::new(&provider, configuration).map_err(|error| document.blame(error))?;
        Ok(Self {
            version: manifest.version,
            description: manifest.description,
            backend: manifest.backend.into(),
            docs: manifest.docs.into_iter().collect(),
            secrets: manifest.secrets,
            variables: manifest.variables,
            #[cfg(feature = "runtimes")]
            runtimes: manifest.runtimes,
            labels: manifest.labels,
            ttl: manifest.ttl_seconds.map(Seconds::duration),
            idle_limit: manifest.idle_limit_seconds.map(Seconds::duration),
            overrides: Overrides {
                start_timeout: manifest.start_timeout_seconds.map(Seconds::duration),
                ..Overrides::default()
            },
            ..Self::bare(shelf, name, document.path.clone(), spec)
        })
    }

    pub(super) fn bare(shelf: &Shelf, name: &str, path: PathBuf, spec: Spec) -> Self {
        Self {
            name: name.into(),
            version: None,
            description: None,
            path,
            spec,
            backend: json!({}),
            source: shelf.source.clone(),
            docs: Vec::new(),
            secrets: BTreeMap::new(),
            variables: BTreeMap::new(),
            #[cfg(feature = "runtimes")]
            runtimes: Declarations::default(),
            #[cfg(feature = "openenv")]
            openenv: None,
            labels: BTreeMap::new(),
            ttl: None,
            idle_limit: None,
            overrides: Overrides::default(),
            file_stem: key(name) + &shelf.mark,
            project: shelf.project.clone(),
            catalog: Catalog::default(),
            is_foreign: shelf.is_foreign,
            foreign_module: None,
        }
    }

    /// The same environment, changed for one use.
    #[must_use]
    pub fn with(mut self, overrides: &Overrides) -> Self {
        let start_timeout = overrides.start_timeout.or(self.overrides.start_timeout);
        self.overrides = Overrides { start_timeout, ..overrides.clone() };
        self
    }

    /// Markdown for a model: its name and description, and what its manifest and module say.
    pub fn docs(&self) -> String {
        let paragraphs =
            self.description.iter().chain(&self.docs).map(|text| format!("{}\n\n", text.trim()));
        format!("# {}\n\n{}", self.name, paragraphs.collect::<String>())
    }

    /// Those that its manifest and its module declare, for [`Toolbox::add_runtimes`](envd_client::tools::Toolbox::add_runtimes).
    #[cfg(feature = "runtimes")]
    pub fn runtimes(&self) -> Vec<envd_client::tools::Runtime> {
        self.runtimes.to_runtimes()
    }

    /// That of the manifest's own provider, whatever the overrides.
    pub(super) fn role(&self) -> Role {
        self.catalog.provider(self.spec.provider_key()).map_or(Role::RunsHere, |it| it.role())
    }

    /// The file that the manifest means by `name`.
    pub(super) fn beside(&self, name: &str) -> Result<PathBuf> {
        Ok(self.path.with_file_name(crate::settings::host_path(name)?))
    }

    /// The spec and the backend settings, with the overrides.
    pub(super) fn in_use(&self) -> Result<(Spec, Value)> {
        let provider = self.catalog.provider(self.spec.provider_key())?;
        let (mut spec, mut backend) = (json!(self.spec), self.backend.clone());
        let settings = backend
            .as_object_mut()
            .ok_or_else(|| Error::spec("`backend`: it must be an object"))?;
        match (&self.overrides.image, &self.overrides.url) {
            (Some(_), Some(_)) => {
                return Err(Error::spec("give another image or another URL, not both"));
            }
            (Some(image), None) => {
                let field = self.catalog.image_key(self.spec.provider_key())?;
                spec["configuration"][field] = json!(image);
            }
            (None, Some(url)) => {
                if provider.role() != Role::CallsDaemon {
                    spec = json!(Spec::new("a13n.http-envd", json!({}))?);
                    settings.clear();
                }
                settings.insert("endpoint".into(), json!(url));
            }
            (None, None) => {}
        }
        Ok((spec.try_into()?, backend))
    }
}

/// Gives the rule that an environment's name breaks.
pub(super) fn check_name(name: &str) -> Result<(), &'static str> {
    if !name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        Err("must start with a letter or a digit")
    } else if name.chars().count() > 128 {
        Err("must have at most 128 characters")
    } else if !is_name(name) {
        Err("must be letters, digits, `.`, `_` and `-`")
    } else if key(name) == "local" {
        Err("cannot be `local`, which is this machine; case and a final `-env` make no difference")
    } else {
        Ok(())
    }
}

/// `${project}`, at the start of a text, is the folder that holds `.eip`.
fn expand(value: &mut Value, project: &str) {
    match value {
        Value::String(text) if text.starts_with("${project}") => {
            *text = text.replacen("${project}", project, 1)
        }
        Value::Array(items) => items.iter_mut().for_each(|item| expand(item, project)),
        Value::Object(keys) => keys.values_mut().for_each(|item| expand(item, project)),
        _ => {}
    }
}

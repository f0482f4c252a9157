//! A provider that is a program of its own, described by `module.toml`.

mod log;
mod place;
mod redact;
#[cfg(feature = "runtimes")]
pub(crate) mod runtimes;
mod schema;
mod secrets;
mod step;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::redact::Redactor;
use self::schema::Schema;
use self::step::Step;
use crate::document::Document;
use crate::settings::Seconds;
use crate::{Catalog, Category, Error, Options, Place, Provider, Result, Spec};

/// A provider that is a program in any language. Loading one reads data, and runs nothing.
#[derive(Clone)]
pub struct Module(Arc<Loaded>);

struct Loaded {
    folder: PathBuf,
    manifest: Manifest,
    configuration: Schema,
    secrets: Schema,
    redactor: Redactor,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    module_version: Option<u32>,
    key: String,
    version: Option<String>,
    description: Option<String>,
    docs: Option<String>,
    command: Vec<String>,
    #[serde(default)]
    steps: Vec<Step>,
    step_timeout_seconds: Option<Seconds>,
    #[serde(default)]
    redact: Vec<String>,
    #[serde(default = "nothing")]
    configuration_schema: Value,
    #[serde(default = "nothing")]
    secrets_schema: Value,
    #[cfg(feature = "runtimes")]
    #[serde(default)]
    runtimes: runtimes::Declarations,
}

fn nothing() -> Value {
    json!({ "type": "object", "additionalProperties": false })
}

impl Module {
    /// Reads `module.toml` in `folder`.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = std::path::absolute(folder).map_err(Error::spec)?;
        let document = Document::read(&folder.join("module.toml"))?;
        let manifest: Manifest = document.parse("module_version")?;
        let refuse = |field: &str, why: &dyn fmt::Display| {
            document.blame(Error::spec(format_args!("`{field}`: {why}")))
        };
        if manifest.command.is_empty() {
            return Err(refuse("command", &"must name a program"));
        }
        #[cfg(feature = "runtimes")]
        manifest.runtimes.check().map_err(|error| document.blame(error))?;
        let compile = |field, schema| Schema::compile(schema).map_err(|why| refuse(field, &why));
        let module = Self(Arc::new(Loaded {
            configuration: compile("configuration_schema", &manifest.configuration_schema)?,
            secrets: compile("secrets_schema", &manifest.secrets_schema)?,
            redactor: Redactor::new(&manifest.redact).map_err(|why| refuse("redact", &why))?,
            folder,
            manifest,
        }));
        Catalog::default().with(module.clone()).map_err(|why| refuse("key", &why))?;
        Ok(module)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0.folder
    }

    pub(crate) fn command(&self) -> &[String] {
        &self.0.manifest.command
    }

    #[cfg(feature = "runtimes")]
    pub(crate) fn runtimes(&self) -> &runtimes::Declarations {
        &self.0.manifest.runtimes
    }

    pub(crate) fn docs(&self) -> Option<&str> {
        self.0.manifest.docs.as_deref()
    }
}

impl Provider for Module {
    fn keys(&self) -> Vec<&str> {
        vec![&self.0.manifest.key]
    }

    fn schema(&self) -> Value {
        self.0.manifest.configuration_schema.clone()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        self.0
            .configuration
            .check("configuration", &place::configuration(spec))
            .map_err(Error::spec)
    }

    fn takes_secrets(&self) -> bool {
        true
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        self.0
            .secrets
            .check_secrets(&secrets(&options))
            .map_err(|why| Error::new(Category::Invalid, "provider_credential_invalid", why))?;
        Ok(Box::new(place::Use::new(self.clone(), spec, options)?))
    }
}

fn secrets(options: &Options) -> Value {
    options.secrets.iter().map(|(name, value)| (name.clone(), value.expose_secret())).collect()
}

/// The error holds no value, since that may be a secret.
impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Module").field(&self.0.folder).finish()
    }
}

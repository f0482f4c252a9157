//! The runtimes that a manifest or a module declares, with their schemas and their redaction.

use std::collections::BTreeMap;
use std::sync::Arc;

use envd_client::tools::{Execution, Rules, Runtime};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::redact::{MASK, Redactor};
use super::schema::Schema;
use super::secrets::Secrets;
use crate::envelope::{is_name, is_variable};
use crate::{Error, Result};

/// The table `runtimes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Declarations(BTreeMap<String, Declaration>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Declaration {
    command: Vec<String>,
    docs: String,
    tool_docs: String,
    settings_schema: Option<Value>,
    secrets_schema: Option<Value>,
    /// The variable that each secret is read from.
    secrets: BTreeMap<String, String>,
    redact: Vec<String>,
}

struct Compiled {
    settings: Schema,
    secrets: Schema,
    variables: BTreeMap<String, String>,
    redactor: Redactor,
}

impl Declarations {
    pub(crate) fn check(&self) -> Result<()> {
        for (name, declared) in &self.0 {
            if !is_name(name) || *name != name.to_lowercase() {
                return Err(Error::spec(format_args!(
                    "`runtimes.{name:.128}`: a name must be small letters, digits, `.`, `_` and `-`"
                )));
            }
            declared.compile().map_err(|(field, why)| {
                Error::spec(format_args!("`runtimes.{name}.{field}`: {why}"))
            })?;
        }
        Ok(())
    }

    /// A manifest's own declaration counts before its module's.
    pub(crate) fn add_missing(&mut self, others: &Self) {
        for (name, declared) in &others.0 {
            self.0.entry(name.clone()).or_insert_with(|| declared.clone());
        }
    }

    pub(crate) fn commands(&self) -> impl Iterator<Item = &Vec<String>> {
        self.0.values().map(|declared| &declared.command)
    }

    /// Lines for a person who is asked to trust them.
    pub(crate) fn effects(&self) -> impl Iterator<Item = String> {
        self.0.iter().flat_map(|(name, Declaration { command, secrets, .. })| {
            let reads = secrets.values().map(|variable| format!("READS the secret in ${variable}"));
            [format!("runs {command:?} there, as the runtime {name}")].into_iter().chain(reads)
        })
    }

    /// They have been checked.
    pub(crate) fn to_runtimes(&self) -> Vec<Runtime> {
        let runtimes = self.0.iter().filter_map(|(name, declared)| {
            let mut runtime = Runtime::new(name, declared.command.clone());
            runtime.rules = Some(Arc::new(declared.compile().ok()?));
            runtime.tool_docs = declared.tool_docs.clone();
            runtime.docs = declared.docs.trim().into();
            if let Some(schema) = &declared.settings_schema {
                runtime.docs += &format!("\n\nIts `settings` have this JSON Schema: `{schema}`");
            }
            Some(runtime)
        });
        runtimes.collect()
    }
}

impl Declaration {
    /// A fault is a field, and what is wrong with it.
    fn compile(&self) -> Result<Compiled, (&'static str, String)> {
        if self.command.first().is_none_or(String::is_empty) {
            return Err(("command", "must name a program".into()));
        }
        if !self.secrets.values().all(|variable| is_variable(variable)) {
            let why = "each must be the name of a variable, not the secret itself";
            return Err(("secrets", why.into()));
        }
        let compile = |field, schema: &Option<Value>| {
            Schema::compile(schema.as_ref().unwrap_or(&json!({}))).map_err(|why| (field, why))
        };
        Ok(Compiled {
            settings: compile("settings_schema", &self.settings_schema)?,
            secrets: compile("secrets_schema", &self.secrets_schema)?,
            variables: self.secrets.clone(),
            redactor: Redactor::new(&self.redact).map_err(|why| ("redact", why))?,
        })
    }
}

impl Rules for Compiled {
    fn admit(&self, settings: &Map<String, Value>) -> Result<Map<String, Value>, String> {
        self.settings.check("settings", &settings.clone().into())?;
        let read = |(name, variable): (&String, &String)| match std::env::var(variable) {
            Ok(secret) => Ok((name.clone(), secret.into())),
            Err(_) => {
                Err(format!("the variable that the runtime's `secrets.{name}` names is not set"))
            }
        };
        let secrets: Map<_, _> = self.variables.iter().map(read).collect::<Result<_, _>>()?;
        self.secrets.check_secrets(&secrets.clone().into())?;
        Ok(secrets)
    }

    fn redact(&self, execution: &mut Execution, secrets: &Map<String, Value>) {
        let secrets = Secrets::new(secrets.values().filter_map(Value::as_str));
        // Where the secrets are too long to look for, nothing can be shown.
        let mask = |text: &str| secrets.as_ref().map_or(MASK.into(), |it| it.mask(text, MASK));
        let Execution { stdout, stderr, value, error, output, .. } = execution;
        for text in [stdout, stderr].into_iter().chain(value).chain(error) {
            *text = mask(text);
        }
        let mut object = std::mem::take(output).into();
        self.redactor.redact(&mut object, &mask);
        if let Value::Object(redacted) = object {
            *output = redacted;
        }
    }
}

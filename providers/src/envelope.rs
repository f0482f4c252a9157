//! The two documents that a host stores: a spec and a state. Neither holds a credential or an endpoint.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Category, Error, Result};

const VERSION: &str = "1";
const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;
const MAX_NODES: usize = 10_000;

/// What a host wants: a provider, and that provider's configuration.
///
/// ```json
/// {"provider_key": "docker", "schema_version": "1", "configuration": {"image": "alpine:3"}}
/// ```
/// Without `schema_version` it is in the later of the two published dialects, and is version 1 too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Spec(SpecFields);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SpecFields {
    configuration: Value,
    provider_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema_version: Option<String>,
}

/// Which target an environment has. A host saves it, to enter the same target again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct State(StateFields);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StateFields {
    provider_key: String,
    state: Value,
    #[serde(default = "first_version")]
    state_version: String,
}

fn first_version() -> String {
    VERSION.into()
}

impl Spec {
    /// A spec of the current version. Its provider checks `configuration` later.
    pub fn new(provider_key: &str, configuration: Value) -> Result<Self> {
        json!({ "provider_key": provider_key, "schema_version": VERSION, "configuration": configuration }).try_into()
    }

    /// The provider's key, as it was spelled but in lower case.
    pub fn provider_key(&self) -> &str {
        &self.0.provider_key
    }

    /// Always an object.
    pub fn configuration(&self) -> &Value {
        &self.0.configuration
    }

    pub(crate) fn is_in_later_dialect(&self) -> bool {
        self.0.schema_version.is_none()
    }
}

impl State {
    /// A state of the current version. `data` must be an object, and hold no secret.
    pub fn new(provider_key: &str, data: Value) -> Result<Self> {
        json!({ "provider_key": provider_key, "state": data }).try_into()
    }

    /// Names the Device for a connect-only provider, in the dialect of the spec's key.
    pub fn for_device(spec: &Spec, device_id: &str) -> Result<Self> {
        let key = spec.provider_key();
        let field = if key.starts_with("a13n.") { "daemon_environment_id" } else { "device_id" };
        Self::new(key, json!({ field: device_id }))
    }

    /// The provider's key, as it was spelled.
    pub fn provider_key(&self) -> &str {
        &self.0.provider_key
    }

    /// Whether it stands for more than the name of someone else's Device.
    pub(crate) fn has_target(&self) -> bool {
        !self.provider_key().ends_with("envd")
    }

    /// Always an object.
    pub fn data(&self) -> &Value {
        &self.0.state
    }
}

impl TryFrom<Value> for Spec {
    type Error = Error;

    fn try_from(document: Value) -> Result<Self> {
        let mut fields: SpecFields = read("", &document).map_err(Error::spec)?;
        check_version("schema_version", fields.schema_version.as_deref().unwrap_or(VERSION))?;
        fields.provider_key = fields.provider_key.trim().to_ascii_lowercase();
        check_key(&fields.provider_key)
            .and_then(|()| check_payload("configuration", &mut fields.configuration))
            .map_err(Error::spec)?;
        Ok(Self(fields))
    }
}

impl TryFrom<Value> for State {
    type Error = Error;

    fn try_from(document: Value) -> Result<Self> {
        let mut fields: StateFields = read("", &document).map_err(Error::state)?;
        check_version("state_version", &fields.state_version)?;
        check_key(&fields.provider_key)
            .and_then(|()| check_payload("state", &mut fields.state))
            .map_err(Error::state)?;
        Ok(Self(fields))
    }
}

/// Whether `text` is safe in a URL, a label and a file name.
pub(crate) fn is_name(text: &str) -> bool {
    text.len() <= 128
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

pub(crate) fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|next| next.is_ascii_alphanumeric() || next == '_')
}

/// `root` names `value` in an error.
pub(crate) fn read<T: serde::de::DeserializeOwned>(root: &str, value: &Value) -> Result<T, String> {
    eip_settings::from_value(value).map_err(|eip_settings::Refusal { key, why }| {
        match [root, &key].join(".").trim_matches('.') {
            "" => why,
            key => format!("`{key}`: {why}"),
        }
    })
}

impl FromStr for Spec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        eip_settings::parse_json(text).map_err(Error::spec)?.try_into()
    }
}

impl FromStr for State {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        eip_settings::parse_json(text).map_err(Error::state)?.try_into()
    }
}

fn check_version(field: &str, version: &str) -> Result<()> {
    if version == VERSION {
        return Ok(());
    }
    let why = format!("`{field}` is {version:.64?}, and this release reads only {VERSION:?}");
    Err(Error::new(Category::Unsupported, "provider_schema_unsupported", why))
}

/// Takes the keys of both dialects.
pub(crate) fn check_key(key: &str) -> Result<(), String> {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
    };
    if key.len() > 128 || !key.split(['.', '_', '-']).all(is_word) {
        return Err(
            "`provider_key`: must be words of a-z and 0-9, joined by `.`, `_` or `-`".into()
        );
    }
    Ok(())
}

/// Also sorts its keys, so that equal documents are written alike.
fn check_payload(field: &str, payload: &mut Value) -> Result<(), String> {
    let refuse = |why: std::fmt::Arguments| Err(format!("`{field}`: {why}"));
    if !payload.is_object() {
        return refuse(format_args!("must be an object"));
    }
    let (mut unseen, mut nodes) = (vec![(&*payload, 1)], 0);
    while let Some((value, depth)) = unseen.pop() {
        nodes += 1;
        if depth > MAX_DEPTH || nodes > MAX_NODES {
            return refuse(format_args!(
                "must have at most {MAX_NODES} values, nested at most {MAX_DEPTH} deep"
            ));
        }
        let inner = value
            .as_array()
            .into_iter()
            .flatten()
            .chain(value.as_object().into_iter().flat_map(Map::values));
        unseen.extend(inner.map(|value| (value, depth + 1)));
    }
    if payload.to_string().len() > MAX_BYTES {
        return refuse(format_args!("must be at most 1 MiB"));
    }
    payload.sort_all_objects();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_documents_of_both_dialects_are_written_back_unchanged() {
        for text in [
            r#"{"configuration":{"image":"debian:12"},"provider_key":"docker","schema_version":"1"}"#,
            r#"{"configuration":{},"provider_key":"local_envd"}"#,
        ] {
            assert_eq!(
                serde_json::to_string(&format!("\u{feff}{text}\r\n").parse::<Spec>().unwrap())
                    .unwrap(),
                text
            );
        }
        for (key, text) in [
            (
                "a13n.http-envd",
                r#"{"provider_key":"a13n.http-envd","state":{"daemon_environment_id":"rig"},"state_version":"1"}"#,
            ),
            (
                "http_envd",
                r#"{"provider_key":"http_envd","state":{"device_id":"rig"},"state_version":"1"}"#,
            ),
        ] {
            let state = State::for_device(&Spec::new(key, json!({})).unwrap(), "rig").unwrap();
            assert_eq!(
                (serde_json::to_string(&state).unwrap(), text.parse::<State>().unwrap()),
                (text.into(), state)
            );
        }
    }

    #[test]
    fn a_refusal_names_the_field() {
        let deep = (0..MAX_DEPTH).fold(json!(1), |inner, _| json!({ "a": inner }));
        for (document, expected) in [
            (json!({ "provider_key": "docker" }), "`configuration` is missing"),
            (json!([{}, "docker", "1"]), "expected keys with values"),
            (
                json!({ "provider_key": "docker", "configuraton": {} }),
                "did you mean `configuration`",
            ),
            (json!({ "provider_key": "my box", "configuration": {} }), "`provider_key`"),
            (
                json!({ "provider_key": "docker", "configuration": {}, "schema_version": 1 }),
                "`schema_version`",
            ),
            (
                json!({ "provider_key": "docker", "configuration": {}, "schema_version": "2" }),
                "reads only",
            ),
            (json!({ "provider_key": "docker", "configuration": deep }), "nested"),
            (
                json!({ "provider_key": "docker", "configuration": { "a": vec![0; MAX_NODES] } }),
                "10000 values",
            ),
            (
                json!({ "provider_key": "docker", "configuration": { "a": "x".repeat(MAX_BYTES) } }),
                "1 MiB",
            ),
        ] {
            let error = Spec::try_from(document).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}

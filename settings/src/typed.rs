//! From a value to a type.
//!
//! Serde's own errors speak of `u64` and of structs, and quote what was given. So the value is read
//! through [`Given`], whose errors are worded here.

use std::fmt::{self, Display};

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Expected, IntoDeserializer, Unexpected, Visitor};
use serde_json::Value;

/// Why a value does not fit.
#[derive(Debug)]
pub struct Refusal {
    /// The setting at fault, such as `mounts[0].source`. It is empty for the value as a whole.
    pub key: String,
    /// What is wrong with it.
    pub why: String,
}

/// Reads `value` exactly: a list is no object, and text is no number.
pub fn from_value<T: DeserializeOwned>(value: &Value) -> Result<T, Refusal> {
    serde_path_to_error::deserialize(Given(value)).map_err(|error| Refusal {
        key: error.path().to_string().trim_matches('.').into(),
        why: error.into_inner().0,
    })
}

/// Says that a name is unknown, with the nearest of `known` if one is close.
pub fn unknown<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    match eip_spec::nearest(&name.to_lowercase(), known) {
        Some(meant) => format!("unknown; did you mean `{meant}`?"),
        None => "unknown".into(),
    }
}

#[derive(Debug)]
struct Why(String);

impl de::Error for Why {
    fn custom<T: Display>(why: T) -> Self {
        Self(why.to_string())
    }

    fn invalid_type(given: Unexpected, expected: &dyn Expected) -> Self {
        let expected = described(expected);
        match given {
            Unexpected::Str(_) => Self(format!("expected {expected}, not text in quotes")),
            _ => Self(format!("expected {expected}")),
        }
    }

    fn invalid_value(_: Unexpected, expected: &dyn Expected) -> Self {
        Self(format!("expected {}", described(expected)))
    }

    fn unknown_variant(_: &str, known: &'static [&'static str]) -> Self {
        Self(format!("must be one of {}", listed(known)))
    }

    fn unknown_field(name: &str, known: &'static [&'static str]) -> Self {
        let is_near = eip_spec::nearest(&name.to_lowercase(), known.iter().copied()).is_some();
        match is_near || known.is_empty() {
            true => Self(unknown(name, known.iter().copied())),
            false => Self(format!("unknown; the keys here are {}", listed(known))),
        }
    }

    fn missing_field(name: &'static str) -> Self {
        Self(format!("`{name}` is missing"))
    }
}

/// Serde names what it expects by its Rust type.
fn described(expected: &dyn Expected) -> String {
    let name = expected.to_string();
    let described = match &*name {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number from 0",
        "i32" | "i64" => "a whole number",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a string" | "path string" | "variant identifier" => "text in quotes",
        "a sequence" => "a list, in [ ]",
        "a map" => OBJECT,
        _ if name.starts_with("a nonzero") => "a whole number from 1",
        _ if name.contains("struct ") || name.contains("enum ") => OBJECT,
        other => other,
    };
    described.into()
}

const OBJECT: &str = "keys with values, in { }";

fn listed(names: &[&str]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

impl Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Why {}

#[derive(Clone, Copy)]
struct Given<'a>(&'a Value);

impl<'a> IntoDeserializer<'a, Why> for Given<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn entries(keys: &serde_json::Map<String, Value>) -> impl Iterator<Item = (&str, Given<'_>)> {
    keys.iter().map(|(key, value)| (&**key, Given(value)))
}

impl<'a> de::Deserializer<'a> for Given<'a> {
    type Error = Why;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Why> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(switch) => visitor.visit_bool(*switch),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(whole), _) => visitor.visit_u64(whole),
                (_, Some(negative)) => visitor.visit_i64(negative),
                _ => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(items) => {
                SeqDeserializer::new(items.iter().map(Given)).deserialize_any(visitor)
            }
            Value::Object(keys) => MapDeserializer::new(entries(keys)).deserialize_any(visitor),
        }
    }

    /// Some programs write every number with a point.
    fn deserialize_u64<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Why> {
        match self.0.as_f64().filter(|_| self.0.is_f64()).map(|number| number.to_string().parse()) {
            Some(Ok(whole)) => visitor.visit_u64(whole),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_u32<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Why> {
        self.deserialize_u64(visitor)
    }

    fn deserialize_u16<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Why> {
        self.deserialize_u64(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Why> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Why> {
        visitor.visit_newtype_struct(self)
    }

    /// Serde would fill a struct from a list as well.
    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Why> {
        match self.0 {
            Value::Object(_) => self.deserialize_any(visitor),
            _ => Err(Why(format!("expected {OBJECT}"))),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Why> {
        match self.0 {
            Value::String(name) => visitor.visit_enum(name.as_str().into_deserializer()),
            Value::Object(keys) if keys.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(MapDeserializer::new(entries(keys))))
            }
            _ => Err(de::Error::unknown_variant("", variants)),
        }
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Garden {
        beds: Vec<Bed>,
        gate: Option<u16>,
        seeds: Option<NonZeroU64>,
        watered: bool,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    struct Bed {
        path: std::path::PathBuf,
        soil: Option<Soil>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum Soil {
        Clay,
        Sand,
    }

    #[test]
    fn what_fits_is_read() {
        let given =
            json!({ "beds": [{ "path": "/a", "soil": "sand" }], "gate": 8.0, "seeds": null });
        let beds = vec![Bed { path: "/a".into(), soil: Some(Soil::Sand) }];
        let expected = Garden { beds, gate: Some(8), ..Garden::default() };
        assert_eq!(from_value::<Garden>(&given).unwrap(), expected);
    }

    #[test]
    fn a_refusal_names_the_key_and_neither_a_type_nor_the_value() {
        for (given, expected) in [
            (json!([]), ": expected keys with values, in { }"),
            (json!({ "gate": 70_000 }), "gate: expected a whole number from 0 to 65535"),
            (json!({ "gate": 8.5 }), "gate: expected a whole number from 0 to 65535"),
            (json!({ "seeds": 0 }), "seeds: expected a whole number from 1"),
            (
                json!({ "watered": "hunter2" }),
                "watered: expected true or false, not text in quotes",
            ),
            (json!({ "beds": {} }), "beds: expected a list, in [ ]"),
            (json!({ "beds": [["/a", "clay"]] }), "beds[0]: expected keys with values, in { }"),
            (json!({ "beds": [{}] }), "beds[0]: `path` is missing"),
            (json!({ "beds": [{ "path": 1 }] }), "beds[0].path: expected text in quotes"),
            (
                json!({ "beds": [{ "soil": "hunter2" }] }),
                "beds[0].soil: must be one of `clay`, `sand`",
            ),
            (json!({ "GATES": 1 }), "GATES: unknown; did you mean `gate`?"),
            (json!({ "x": 1 }), "x: unknown; the keys here are `beds`, `gate`, `seeds`, `watered`"),
        ] {
            let Refusal { key, why } = from_value::<Garden>(&given).unwrap_err();
            assert_eq!(format!("{key}: {why}"), expected);
        }
    }
}

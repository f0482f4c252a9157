//! A method's params and their `context`: two values here, one object on the wire.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, MapAccess, Visitor};
use serde::{Deserializer as _, Serialize};

use crate::object::{self, Key};
use crate::types::Context;
use crate::{Call, Class, Error, ErrorType};

#[derive(Serialize)]
pub(crate) struct Joined<'a, P, C = Context> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) context: Option<&'a C>,
    #[serde(flatten)]
    pub(crate) params: &'a P,
}

pub(crate) fn split<P: Call>(json: &str) -> Result<(Option<Context>, P), Error> {
    serde_json::Deserializer::from_str(json).deserialize_map(Split(PhantomData)).map_err(explain)
}

struct Split<P>(PhantomData<P>);

impl<'de, P: Call> Visitor<'de> for Split<P> {
    type Value = (Option<Context>, P);

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        if P::METHOD.class() == Class::Exempt {
            return Ok((None, P::deserialize(MapAccessDeserializer::new(map))?));
        }
        let mut context = None;
        let rest = WithoutContext { map, context: &mut context };
        let params = P::deserialize(MapAccessDeserializer::new(rest))?;
        Ok((Some(context.ok_or_else(|| object::missing("context"))?), params))
    }
}

/// Passes on every entry but `context`, which it keeps.
struct WithoutContext<'a, A> {
    map: A,
    context: &'a mut Option<Context>,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for WithoutContext<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        while let Some(Key(key)) = self.map.next_key()? {
            if key != "context" {
                return seed.deserialize(StrDeserializer::new(&key)).map(Some);
            }
            object::read(&mut self.map, &key, self.context)?;
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.map.next_value_seed(seed)
    }
}

fn explain(error: serde_json::Error) -> Error {
    let mut message = error.to_string();
    if let Some(position) = message.rfind(" at line ") {
        message.truncate(position);
    }
    // serde quotes a misplaced string, which may be a secret or megabytes long.
    if let (Some(start), Some(end)) = (message.find("string \""), message.rfind(", expected "))
        && start < end
    {
        message.replace_range(start..end, "a string");
    }
    message.truncate(message.floor_char_boundary(512));
    let field = message.split_once(": ").map(|(field, _)| field.to_owned());
    let mut error = Error::new(ErrorType::InvalidParams, message);
    error.data.field = field;
    error
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{FileList, SessionClose, ShellExec};

    fn refusal<P: Call + fmt::Debug>(json: &str) -> (String, String) {
        let error = split::<P>(json).unwrap_err();
        assert_eq!(error.kind(), ErrorType::InvalidParams);
        (error.data.field.unwrap(), error.message)
    }

    #[test]
    fn an_error_names_the_parameter_and_the_cause() {
        let list =
            |rest| refusal::<FileList>(&format!(r#"{{"context":{{"operation_id":"1"}}{rest}}}"#));
        for (rest, field, message) in [
            ("", "path", "path: required"),
            (r#","path":{"path":"etc"}"#, "path", "path: path: a path must be absolute"),
            (r#","path":["/"]"#, "path", "path: invalid type: sequence, expected an object"),
            (r#","max_results":0"#, "max_results", "max_results: must be at least 1"),
            (r#","ofset":1"#, "ofset", "ofset: unknown field; did you mean `offset`?"),
        ] {
            assert_eq!(list(rest), (field.to_owned(), message.to_owned()));
        }
    }

    #[test]
    fn context_goes_with_the_class() {
        assert_eq!(refusal::<FileList>(r#"{"path":{"path":"/"}}"#).1, "context: required");
        assert_eq!(refusal::<SessionClose>(r#"{"context":{}}"#).1, "context: unknown field");
    }

    #[test]
    fn a_misplaced_string_is_not_repeated() {
        let (_, message) = refusal::<ShellExec>(r#"{"request":{"environment":{"set":"KEY=s3"}}}"#);
        assert_eq!(message, "request: environment: set: invalid type: a string, expected a map");
    }
}

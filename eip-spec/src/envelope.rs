//! Requests and replies: JSON-RPC 2.0, with `eip_session` to select a Session.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::object::Key;
use crate::params::{self, Joined};
use crate::scan::{self, Flaw};
use crate::types::Context;
use crate::{Call, Error, ErrorType};

/// Pairs a reply with its request.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
pub enum Id {
    Number(i64),
    /// 1 to 128 bytes.
    Text(String),
}

impl Id {
    fn parse(json: &RawValue) -> Option<Self> {
        match string(json) {
            Some(text) => (1..=128).contains(&text.len()).then(|| Self::Text(text.into())),
            None => json.get().parse().ok().map(Self::Number),
        }
    }
}

/// A request whose envelope is sound. Its params are still text.
#[derive(Debug)]
#[non_exhaustive]
pub struct Request<'a> {
    pub id: Id,
    pub method: Cow<'a, str>,
    pub session: Option<Cow<'a, str>>,
    pub params: &'a RawValue,
}

/// Why a message is not a request, and its id if one could be read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Malformed {
    pub id: Option<Id>,
    pub error: Error,
}

impl<'a> Request<'a> {
    pub fn parse(message: &'a str) -> Result<Self, Malformed> {
        let unreadable =
            |why: String| Malformed { id: None, error: Error::new(ErrorType::ParseError, why) };
        let invalid = |id: Option<&Id>, why: &str| Malformed {
            id: id.cloned(),
            error: Error::new(ErrorType::InvalidRequest, why),
        };
        let members = match serde_json::from_str::<Members>(message) {
            Ok(members) => Some(members),
            Err(_) => match serde_json::from_str::<&RawValue>(message) {
                Ok(_) => None,
                Err(error) => return Err(unreadable(format!("the message is not JSON: {error}"))),
            },
        };
        let id = members.as_ref().and_then(|members| Id::parse(members.id?));
        match scan::scan(message) {
            Ok(()) => {}
            Err(Flaw::TooDeep) => {
                return Err(unreadable(format!("JSON may nest {} deep", scan::MAX_DEPTH)));
            }
            Err(Flaw::TooWide) => {
                let why = format!("a request may hold {} values", scan::MAX_VALUES);
                return Err(invalid(id.as_ref(), &why));
            }
            Err(Flaw::RepeatedKey) => return Err(invalid(id.as_ref(), "an object repeats a key")),
        }
        let members = members.ok_or_else(|| invalid(None, "a request must be one JSON object"))?;
        let id = id.ok_or_else(|| {
            invalid(None, "`id` must be a 64-bit integer, or a string of 1 to 128 bytes")
        })?;
        let invalid = |why| invalid(Some(&id), why);
        if members.jsonrpc.and_then(string).as_deref() != Some("2.0") {
            return Err(invalid("`jsonrpc` must be \"2.0\""));
        }
        if members.has_unknown_eip_key {
            return Err(invalid("`eip_session` is the only key that may start with `eip_`"));
        }
        let method = (members.method.and_then(string))
            .ok_or_else(|| invalid("`method` must be a string"))?;
        let params = (members.params.filter(|params| params.get().starts_with('{')))
            .ok_or_else(|| invalid("`params` must be an object"))?;
        let session = (members.session.filter(|session| session.get() != "null"))
            .map(|session| {
                (string(session).filter(|session| (1..=1024).contains(&session.len())))
                    .ok_or_else(|| invalid("`eip_session` must be a string of 1 to 1024 bytes"))
            })
            .transpose()?;
        Ok(Self { id, method, session, params })
    }

    /// The typed params, and the `context` that every class but [`Exempt`] requires.
    ///
    /// [`Exempt`]: crate::Class::Exempt
    pub fn params<P: Call>(&self) -> Result<(Option<Context>, P), Error> {
        read_params(self.params)
    }
}

/// [`Request::params`], for params that have left their envelope.
pub fn read_params<P: Call>(params: &RawValue) -> Result<(Option<Context>, P), Error> {
    params::split(params.get())
}

/// A reply whose envelope is sound. Its result is still text.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reply<'a> {
    /// Absent when the daemon could not read the request's.
    pub id: Option<Id>,
    pub session: Option<Cow<'a, str>>,
    pub outcome: Result<&'a RawValue, Error>,
}

impl<'a> Reply<'a> {
    pub fn parse(message: &'a str) -> Result<Self, serde_json::Error> {
        let members: Members = serde_json::from_str(message)?;
        let outcome = match (members.result, members.error) {
            (Some(result), None) => Ok(result),
            (None, Some(error)) => Err(crate::read_tolerantly(error.get())?),
            _ => return Err(serde::de::Error::custom("a reply has either `result` or `error`")),
        };
        let (id, session) = (members.id.and_then(Id::parse), members.session.and_then(string));
        Ok(Self { id, session, outcome })
    }
}

/// The `params` of a request, with `context` among them.
pub fn params(context: Option<&Context>, params: &impl Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(&Joined { context, params }).expect("params are a JSON object")
}

/// The text of a request.
pub fn request(id: &Id, method: &str, session: Option<&str>, params: &RawValue) -> String {
    let method = serde_json::Value::from(method);
    write(Some(id), session, &[",\"method\":", &method.to_string(), ",\"params\":", params.get()])
}

/// The text of a reply.
pub fn reply(id: Option<&Id>, session: Option<&str>, outcome: Result<&RawValue, &Error>) -> String {
    match outcome {
        Ok(result) => write(id, session, &[",\"result\":", result.get()]),
        Err(error) => write(id, session, &[",\"error\":", &text(error)]),
    }
}

fn write(id: Option<&Id>, session: Option<&str>, rest: &[&str]) -> String {
    let mut message = String::with_capacity(96 + rest.iter().map(|part| part.len()).sum::<usize>());
    message.extend(["{\"jsonrpc\":\"2.0\",\"id\":", &text(&id)]);
    if let Some(session) = session {
        message.extend([",\"eip_session\":", &text(&session)]);
    }
    message.extend(rest.iter().copied());
    message.push('}');
    message
}

fn text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("wire types have string keys")
}

fn string(json: &RawValue) -> Option<Cow<'_, str>> {
    let quoted = json.get().starts_with('"').then_some(json.get())?;
    serde_json::from_str(quoted).ok().map(|Key(text)| text)
}

/// The members of an envelope, whatever their types, so that a bad one can still be answered by id.
#[derive(Default)]
struct Members<'a> {
    jsonrpc: Option<&'a RawValue>,
    id: Option<&'a RawValue>,
    method: Option<&'a RawValue>,
    session: Option<&'a RawValue>,
    params: Option<&'a RawValue>,
    result: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    has_unknown_eip_key: bool,
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members::default())
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Key(key), value)) = map.next_entry()? {
            match &*key {
                "jsonrpc" => self.jsonrpc = Some(value),
                "id" => self.id = Some(value),
                "method" => self.method = Some(value),
                "eip_session" => self.session = Some(value),
                "params" => self.params = Some(value),
                "result" => self.result = Some(value),
                "error" => self.error = Some(value),
                other => self.has_unknown_eip_key |= other.starts_with("eip_"),
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::types::FileStat;

    #[test]
    fn a_malformed_request_keeps_its_id_where_it_has_one() {
        use ErrorType::{InvalidRequest, ParseError};
        let deep = format!(r#"{{"id":1,"x":{}{}}}"#, "[".repeat(200), "]".repeat(200));
        for (message, kind, has_id) in [
            ("", ParseError, false),
            ("{} {}", ParseError, false),
            (&deep, ParseError, false),
            ("[]", InvalidRequest, false),
            (r#"{"jsonrpc":"2.0","id":1.0,"method":"m","params":{}}"#, InvalidRequest, false),
            (r#"{"jsonrpc":"2.0","id":"","method":"m","params":{}}"#, InvalidRequest, false),
            (r#"{"jsonrpc":2.0,"id":1,"method":"m","params":{}}"#, InvalidRequest, true),
            (r#"{"jsonrpc":"2.0","id":1,"method":"m","params":[]}"#, InvalidRequest, true),
            (
                r#"{"jsonrpc":"2.0","id":1,"method":"m","params":{"a":1,"a":1}}"#,
                InvalidRequest,
                true,
            ),
            (
                r#"{"jsonrpc":"2.0","id":1,"method":"m","params":{},"eip_x":1}"#,
                InvalidRequest,
                true,
            ),
        ] {
            let malformed = Request::parse(message).unwrap_err();
            assert_eq!(
                (malformed.error.kind(), malformed.id.is_some()),
                (kind, has_id),
                "{message}"
            );
        }
    }

    proptest! {
        #[test]
        fn a_request_survives_the_wire(id in "\\PC{1,30}", session in "\\PC{1,30}", name in "[^/\0.]+") {
            let (id, context) = (Id::Text(id), Context::new(session.clone()));
            let stat = FileStat::new(format!("/{name}").parse().unwrap());
            let text = request(&id, "file.stat", Some(&session), &params(Some(&context), &stat));
            let parsed = Request::parse(&text).unwrap();
            prop_assert_eq!(parsed.params::<FileStat>().unwrap(), (Some(context), stat));
            prop_assert_eq!((parsed.id, parsed.session.unwrap()), (id, session.into()));
        }

        #[test]
        fn any_text_has_a_well_formed_answer(text in r#"[\[\]{}":,\\a1é ]{0,24}"#) {
            let Malformed { id, error } = Request::parse(&text).unwrap_err();
            let answer = reply(id.as_ref(), None, Err(&error));
            prop_assert_eq!(Reply::parse(&answer).unwrap().outcome.unwrap_err(), error);
        }
    }
}

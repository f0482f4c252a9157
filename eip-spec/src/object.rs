//! The macros that declare wire types.
//!
//! EIP asks more of an object than serde's derive gives: a field equal to its default is left out,
//! bounds are checked, an array never stands in for an object, and an error names its field. One
//! declaration gives the struct, all of that, and the JSON Schema.

use std::fmt;
use std::ops::{Bound, RangeBounds};

use schemars::{Schema, json_schema};
use serde::de::{self, Deserialize, MapAccess};
use serde_json::{Map, Value};

/// Declares JSON objects. `[1..=8]` bounds a number, or the length of a string or collection.
macro_rules! objects {
    ($(
        $(#[doc = $doc:literal])*
        $(@$attribute:ident)?
        struct $name:ident {
            $($(#[doc = $req_doc:literal])* $req:ident: $req_ty:ty $([$req_bounds:expr])?,)*
        } $(optional {
            $($(#[doc = $opt_doc:literal])*
            $opt:ident: $opt_ty:ty $([$opt_bounds:expr])? = $default:expr,)*
        })?
    )*) => {$(
        $(#[doc = $doc])*
        #[derive(Clone, Debug, PartialEq)]
        $(#[$attribute])?
        pub struct $name {
            $($(#[doc = $req_doc])* pub $req: $req_ty,)*
            $($($(#[doc = $opt_doc])* pub $opt: $opt_ty,)*)?
        }

        impl $name {
            /// Takes the required fields, and gives every other its default.
            #[allow(clippy::new_without_default, clippy::too_many_arguments)]
            pub fn new($($req: $req_ty),*) -> Self {
                Self { $($req,)* $($($opt: $default,)*)? }
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                use serde::ser::SerializeMap;
                #[allow(unused_mut)]
                let mut map = serializer.serialize_map(None)?;
                $(map.serialize_entry(stringify!($req), &self.$req)?;)*
                $($(
                    let default: $opt_ty = $default;
                    if self.$opt != default {
                        map.serialize_entry(stringify!($opt), &self.$opt)?;
                    }
                )*)?
                map.end()
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Fields;
                impl<'de> serde::de::Visitor<'de> for Fields {
                    type Value = $name;

                    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                        f.write_str("an object")
                    }

                    fn visit_map<A: serde::de::MapAccess<'de>>(
                        self,
                        mut map: A,
                    ) -> Result<$name, A::Error> {
                        use $crate::object::*;
                        const KNOWN: &[&str] = &[$(stringify!($req),)* $($(stringify!($opt),)*)?];
                        $(let mut $req: Option<$req_ty> = None;)*
                        $($(let mut $opt: Option<$opt_ty> = None;)*)?
                        while let Some(Key(key)) = map.next_key()? {
                            match &*key {
                                $(stringify!($req) => {
                                    read(&mut map, &key, &mut $req)?;
                                    $(check(&key, &$req, $req_bounds)?;)?
                                })*
                                $($(stringify!($opt) => {
                                    read(&mut map, &key, &mut $opt)?;
                                    $(check(&key, &$opt, $opt_bounds)?;)?
                                })*)?
                                _ => skip_unknown(&mut map, &key, KNOWN)?,
                            }
                        }
                        Ok($name {
                            $($req: $req.ok_or_else(|| missing(stringify!($req)))?,)*
                            $($($opt: $opt.unwrap_or($default),)*)?
                        })
                    }
                }
                deserializer.deserialize_map(Fields)
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            // Inline, so that only a crate that asks for a schema has it compiled.
            #[inline]
            #[allow(unused_mut, unused_variables)]
            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                use $crate::object::*;
                let mut properties = serde_json::Map::new();
                $(
                    let mut schema = describe(generator.subschema_for::<$req_ty>(), &[$($req_doc),*]);
                    $(bound::<$req_ty>(&mut schema, $req_bounds);)?
                    properties.insert(stringify!($req).into(), schema.into());
                )*
                $($(
                    let mut schema = describe(generator.subschema_for::<$opt_ty>(), &[$($opt_doc),*]);
                    $(bound::<$opt_ty>(&mut schema, $opt_bounds);)?
                    let default: $opt_ty = $default;
                    schema.insert("default".into(), serde_json::json!(default));
                    properties.insert(stringify!($opt).into(), schema.into());
                )*)?
                describe(closed_object(properties, &[$(stringify!($req)),*]), &[$($doc),*])
            }
        }
    )*};
}

/// Like `objects!`, for params that may gain optional fields.
macro_rules! extension_params {
    ($($(#[doc = $doc:literal])* struct $name:ident $required:tt $(optional $optional:tt)?)*) => {
        objects! { $($(#[doc = $doc])* @non_exhaustive struct $name $required $(optional $optional)?)* }
    };
}

/// Declares results whose reader ignores the fields that it does not know.
macro_rules! extension_results {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $ty:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[non_exhaustive]
        pub struct $name { $($(#[$field_meta])* pub $field: $ty,)* }

        impl $name {
            /// Takes the fields that it has had from the start.
            #[allow(clippy::new_without_default, clippy::too_many_arguments)]
            pub fn new($($field: $ty),*) -> Self {
                Self { $($field,)* }
            }
        }
    )*};
}

/// Declares enums that are one string on the wire.
///
/// A tolerant reader takes an unknown word as the variant after `else`, or as the one that `+` adds.
macro_rules! words {
    ($(
        $(#[$meta:meta])*
        enum $name:ident { $($(#[$word_meta:meta])* $word:ident,)* }
        $(else $other:ident)? $(+ $added:ident)?
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, schemars::JsonSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($(#[$word_meta])* $word,)*
            $(
                // A plain doc comment would change the shape of the schema.
                #[cfg_attr(doc, doc = "A word that this version does not know.")]
                #[schemars(skip)]
                $added,
            )?
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                #[derive(serde::Deserialize)]
                #[serde(rename_all = "snake_case")]
                enum Known { $($(#[$word_meta])* $word,)* }

                let fallback: Option<Self> = None $(.or(Some(Self::$other)))? $(.or(Some(Self::$added)))?;
                let known = match fallback.filter(|_| $crate::tolerance::is_tolerant()) {
                    None => Known::deserialize(deserializer)?,
                    Some(fallback) => match $crate::object::known_word(deserializer)? {
                        Some(known) => known,
                        None => return Ok(fallback),
                    },
                };
                Ok(match known { $(Known::$word => Self::$word,)* })
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }
    )*};
}

/// Declares enums that are an object with a tag, and that a result may hold.
macro_rules! tagged {
    ($(enum $name:ident by $tag:tt $variants:tt)*) => {$(
        #[derive(Clone, Debug, PartialEq, serde::Serialize, schemars::JsonSchema)]
        #[serde(tag = $tag, rename_all = "snake_case", deny_unknown_fields)]
        pub enum $name $variants

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                type This = $name;
                #[derive(serde::Deserialize)]
                #[serde(remote = "This", tag = $tag, rename_all = "snake_case", deny_unknown_fields)]
                enum Strict $variants
                #[derive(serde::Deserialize)]
                #[serde(remote = "This", tag = $tag, rename_all = "snake_case")]
                enum Tolerant $variants

                match $crate::tolerance::is_tolerant() {
                    true => Tolerant::deserialize(deserializer),
                    false => Strict::deserialize(deserializer),
                }
            }
        }
    )*};
}

pub(crate) fn known_word<'de, T: de::DeserializeOwned, D: de::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let Key(word) = Key::deserialize(deserializer)?;
    Ok(T::deserialize(de::value::StrDeserializer::<D::Error>::new(&word)).ok())
}

/// An object key, borrowed from the input unless it has escapes.
#[derive(serde::Deserialize)]
#[serde(transparent)]
pub(crate) struct Key<'a>(#[serde(borrow)] pub(crate) std::borrow::Cow<'a, str>);

/// Every error starts with its field and `: `, so nested objects spell out the whole path.
fn at<E: de::Error>(field: &str, cause: impl fmt::Display) -> E {
    E::custom(format_args!("{field:.64}: {cause}"))
}

pub(crate) fn read<'de, A: MapAccess<'de>, T: Deserialize<'de>>(
    map: &mut A,
    field: &str,
    slot: &mut Option<T>,
) -> Result<(), A::Error> {
    match slot.replace(map.next_value().map_err(|cause| at(field, cause))?) {
        Some(_) => Err(at(field, "given twice")),
        None => Ok(()),
    }
}

pub(crate) fn missing<E: de::Error>(field: &str) -> E {
    at(field, "required")
}

/// Passes over the value of a field that is not among the `known`, if the reader is tolerant.
pub(crate) fn skip_unknown<'de, A: MapAccess<'de>>(
    map: &mut A,
    field: &str,
    known: &[&str],
) -> Result<(), A::Error> {
    match crate::tolerance::is_tolerant() {
        true => map.next_value::<de::IgnoredAny>().map(drop),
        false => Err(unknown(field, known)),
    }
}

fn unknown<E: de::Error>(field: &str, known: &[&str]) -> E {
    match crate::nearest(field, known.iter().copied()) {
        Some(meant) => at(field, format_args!("unknown field; did you mean `{meant}`?")),
        None if known.is_empty() => at(field, "unknown field"),
        None => at(field, format_args!("unknown field; expected one of {}", known.join(", "))),
    }
}

/// A value that bounds apply to.
pub(crate) trait Measured {
    /// The JSON Schema keywords for the lower and the upper bound.
    const KEYWORDS: [&'static str; 2];
    const UNIT: &'static str;

    fn measure(&self) -> Option<u64>;
}

macro_rules! measured {
    ($($([$($generic:tt)*])? for $ty:ty, $keywords:expr, $unit:literal, $measure:expr;)*) => {$(
        impl$(<$($generic)*>)? Measured for $ty {
            const KEYWORDS: [&'static str; 2] = $keywords;
            const UNIT: &'static str = $unit;

            fn measure(&self) -> Option<u64> {
                let measure: fn(&Self) -> u64 = $measure;
                Some(measure(self))
            }
        }
    )*};
}

measured! {
    for u16, ["minimum", "maximum"], "", |&n| n.into();
    for u32, ["minimum", "maximum"], "", |&n| n.into();
    for u64, ["minimum", "maximum"], "", |&n| n;
    for String, ["minLength", "maxLength"], " characters", |text| text.chars().count() as u64;
    [T] for Vec<T>, ["minItems", "maxItems"], " items", |items| items.len() as u64;
}

impl<T: Measured> Measured for Option<T> {
    const KEYWORDS: [&'static str; 2] = T::KEYWORDS;
    const UNIT: &'static str = T::UNIT;

    fn measure(&self) -> Option<u64> {
        self.as_ref()?.measure()
    }
}

pub(crate) fn check<T: Measured, E: de::Error>(
    field: &str,
    value: &T,
    bounds: impl RangeBounds<u64>,
) -> Result<(), E> {
    match (value.measure(), bounds.start_bound(), bounds.end_bound()) {
        (Some(found), Bound::Included(&least), _) if found < least => {
            Err(at(field, format_args!("must be at least {least}{}", T::UNIT)))
        }
        (Some(found), _, Bound::Included(&most)) if found > most => {
            Err(at(field, format_args!("must be at most {most}{}", T::UNIT)))
        }
        _ => Ok(()),
    }
}

pub(crate) fn bound<T: Measured>(schema: &mut Schema, bounds: impl RangeBounds<u64>) {
    for (keyword, bound) in T::KEYWORDS.into_iter().zip([bounds.start_bound(), bounds.end_bound()])
    {
        if let Bound::Included(&bound) = bound {
            schema.insert(keyword.into(), bound.into());
        }
    }
}

pub(crate) fn describe(mut schema: Schema, doc_lines: &[&str]) -> Schema {
    if !doc_lines.is_empty() {
        schema.insert("description".into(), doc_lines.concat().trim().into());
    }
    schema
}

pub(crate) fn closed_object(properties: Map<String, Value>, required: &[&str]) -> Schema {
    json_schema!({
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": false,
    })
}

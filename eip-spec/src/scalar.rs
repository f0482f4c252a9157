//! Values with a syntax of their own. Each is checked once, as it is parsed.

use std::borrow::Cow;
use std::fmt;
use std::io::Write as _;
use std::str::FromStr;
use std::time::SystemTime;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};
use time::format_description::well_known::Rfc3339;
use time::{OffsetDateTime, UtcOffset};

macro_rules! schema {
    ($name:ident, $($schema:tt)*) => {
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($($schema)*)
            }
        }
    };
}

/// An absolute path on a Device, with no NUL, no `.`, `..` or empty segment, and no trailing `/`
/// except on a root.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct DevicePath(String);

/// Why a string is not a [`DevicePath`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a path must {0}")]
pub struct InvalidPath(&'static str);

impl DevicePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The last segment, which a root does not have.
    pub fn file_name(&self) -> Option<&str> {
        self.0.rsplit('/').next().filter(|name| !name.is_empty())
    }

    /// Resolves `path` from this directory. `.` and `..` are folded by their spelling alone, without
    /// regard to symbolic links.
    ///
    /// ```
    /// let home: eip_spec::DevicePath = "/home/dev".parse()?;
    /// assert_eq!(home.join("../ops/./notes/")?.as_str(), "/home/ops/notes");
    /// assert_eq!(home.join("/etc")?.as_str(), "/etc");
    /// # Ok::<(), eip_spec::InvalidPath>(())
    /// ```
    pub fn join(&self, path: &str) -> Result<Self, InvalidPath> {
        if is_root(path) {
            return path.parse();
        }
        let base = if path.starts_with('/') { "" } else { self.as_str() };
        let mut segments = Vec::new();
        for segment in base.split('/').chain(path.split('/')) {
            match segment {
                "" | "." => {}
                ".." => drop(segments.pop()),
                name => segments.push(name),
            }
        }
        format!("/{}", segments.join("/")).try_into()
    }
}

fn is_root(path: &str) -> bool {
    match path.as_bytes() {
        b"/" => true,
        [b'/', drive, b':', b'/'] => drive.is_ascii_alphabetic(),
        _ => path.starts_with("/UNC/") && path.ends_with('/') && path.matches('/').count() == 4,
    }
}

impl TryFrom<String> for DevicePath {
    type Error = InvalidPath;

    fn try_from(path: String) -> Result<Self, InvalidPath> {
        let Some(below_root) = path.strip_prefix('/') else {
            return Err(InvalidPath("be absolute"));
        };
        if path.contains('\0') {
            return Err(InvalidPath("not contain NUL"));
        }
        if path.ends_with('/') && !is_root(&path) {
            return Err(InvalidPath("not end with `/`"));
        }
        if below_root.split_terminator('/').any(|segment| matches!(segment, "" | "." | "..")) {
            return Err(InvalidPath("not have an empty, `.` or `..` segment"));
        }
        Ok(Self(path))
    }
}

impl FromStr for DevicePath {
    type Err = InvalidPath;

    fn from_str(path: &str) -> Result<Self, InvalidPath> {
        path.to_owned().try_into()
    }
}

impl AsRef<str> for DevicePath {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for DevicePath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

schema!(DevicePath, { "type": "string", "format": "eip-absolute-path", "pattern": "^/" });

/// Bytes inside a JSON message, as canonical base64 without padding.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Data(pub Bytes);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Encoded<'a> {
    encoding: Encoding,
    #[serde(borrow)]
    data: Cow<'a, str>,
}

#[derive(Deserialize)]
#[serde(remote = "Encoded")]
struct TolerantlyEncoded<'a> {
    encoding: Encoding,
    #[serde(borrow)]
    data: Cow<'a, str>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    Base64,
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let data = STANDARD_NO_PAD.encode(&self.0).into();
        Encoded { encoding: Encoding::Base64, data }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let encoded = match crate::tolerance::is_tolerant() {
            true => TolerantlyEncoded::deserialize(deserializer)?,
            false => Encoded::deserialize(deserializer)?,
        };
        match STANDARD_NO_PAD.decode(&*encoded.data) {
            Ok(bytes) => Ok(Self(bytes.into())),
            Err(_) => Err(de::Error::custom("must be canonical base64 without padding")),
        }
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Data({} bytes)", self.0.len())
    }
}

schema!(Data, {
    "type": "object",
    "properties": {
        "encoding": { "const": "base64" },
        "data": { "type": "string", "pattern": "^[A-Za-z0-9+/]*$" },
    },
    "required": ["encoding", "data"],
    "additionalProperties": false,
});

/// A SHA-256 hash, as 64 lower-case hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sha256Digest(pub [u8; 32]);

impl fmt::Display for Sha256Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Sha256Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Sha256Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Sha256Digest {
    /// Hashes `prefix`, then `value` with sorted keys and no spaces.
    pub(crate) fn of_json(prefix: &str, mut value: serde_json::Value) -> Self {
        // Keys are sorted already, unless another crate turns on serde_json's `preserve_order`.
        value.sort_all_objects();
        let mut hasher = std::io::BufWriter::new(Sha256::new_with_prefix(prefix));
        serde_json::to_writer(&mut hasher, &value).expect("a hasher takes every byte");
        hasher.flush().expect("a hasher takes every byte");
        Self(hasher.into_parts().0.finalize().into())
    }

    /// Takes 64 lower-case digits.
    pub(crate) fn from_hex(text: &str) -> Option<Self> {
        let nibble = |digit: u8| match digit {
            b'0'..=b'9' => Some(digit - b'0'),
            b'a'..=b'f' => Some(digit - b'a' + 10),
            _ => None,
        };
        let bytes: Option<Vec<u8>> = (text.as_bytes().chunks(2))
            .map(|pair| Some(nibble(pair[0])? << 4 | nibble(*pair.get(1)?)?))
            .collect();
        bytes?.try_into().ok().map(Self)
    }
}

impl<'de> Deserialize<'de> for Sha256Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_hex(&String::deserialize(deserializer)?)
            .ok_or_else(|| de::Error::custom("must be 64 lower-case hexadecimal digits"))
    }
}

schema!(Sha256Digest, { "type": "string", "pattern": "^[0-9a-f]{64}$" });

/// A moment in the years 1 to 9999, as RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(OffsetDateTime);

impl From<SystemTime> for Timestamp {
    /// A time that RFC 3339 cannot spell becomes the nearest one that it can.
    fn from(time: SystemTime) -> Self {
        const FIRST: time::Duration = time::Duration::seconds(-62_135_596_800);
        let signed = |span| time::Duration::try_from(span).unwrap_or(time::Duration::MAX);
        let since_epoch = match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => signed(after),
            Err(before) => -signed(before.duration()),
        };
        Self(OffsetDateTime::UNIX_EPOCH.saturating_add(since_epoch.max(FIRST)))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(timestamp: Timestamp) -> Self {
        timestamp.0.into()
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.format(&Rfc3339).map_err(|_| fmt::Error)?.fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        OffsetDateTime::parse(&String::deserialize(deserializer)?, &Rfc3339)
            .ok()
            .and_then(|time| time.checked_to_offset(UtcOffset::UTC))
            .filter(|time| (1..=9999).contains(&time.year()))
            .map(Self)
            .ok_or_else(|| de::Error::custom("must be an RFC 3339 time"))
    }
}

schema!(Timestamp, { "type": "string", "format": "date-time" });

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn paths_are_refused_rather_than_normalized() {
        for path in ["/", "/a", "/a b/-c\\d\n", "/...", "/C:/", "/UNC/host/share/"] {
            assert_eq!(path.parse::<DevicePath>().unwrap().as_str(), path);
        }
        for path in ["", "a", "//", "/a/", "/a//b", "/.", "/a/../b", "/a\0", "/UNC//share/"] {
            assert!(path.parse::<DevicePath>().is_err(), "{path:?}");
        }
    }

    proptest::proptest! {
        #[test]
        fn a_path_is_valid_just_when_joining_leaves_it_alone(path in "(/|\\.|a|é|\0){0,8}") {
            let joined = "/base".parse::<DevicePath>().unwrap().join(&path);
            let is_unchanged = joined.is_ok_and(|joined| joined.as_str() == path);
            proptest::prop_assert_eq!(path.parse::<DevicePath>().is_ok(), is_unchanged);
        }
    }

    #[test]
    fn base64_is_canonical_and_unpadded() {
        let decode = |data| from_value::<Data>(json!({ "encoding": "base64", "data": data })).ok();
        assert_eq!(decode("eW8"), Some(Data("yo".into())));
        for data in ["eW8=", "eW9", "e", "-_-_"] {
            assert_eq!(decode(data), None, "{data}");
        }
    }

    #[test]
    fn every_system_time_has_a_spelling() {
        let spell = |time| Timestamp::from(time).to_string();
        let (epoch, eons) = (SystemTime::UNIX_EPOCH, Duration::from_secs(1 << 60));
        assert_eq!(spell(epoch - Duration::from_millis(1500)), "1969-12-31T23:59:58.5Z");
        assert_eq!(spell(epoch - eons), "0001-01-01T00:00:00Z");
        assert_eq!(spell(epoch + eons), "9999-12-31T23:59:59.999999999Z");
    }
}

//! Reading a provider's settings exactly, with errors that name the field.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use crate::envelope::read;
use crate::{Error, Options, Result, Spec};

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

pub(crate) fn configuration<T: DeserializeOwned>(spec: &Spec) -> Result<T> {
    read("configuration", spec.configuration()).map_err(Error::spec)
}

pub(crate) fn backend<T: DeserializeOwned>(options: &Options) -> Result<T> {
    read("backend", &options.backend).map_err(Error::spec)
}

/// A program or a file that a user named, in which a leading `~` is the home folder.
pub(crate) fn host_path(named: impl AsRef<Path>) -> Result<PathBuf> {
    eip_settings::expand_home(named).map_err(Error::spec)
}

pub(crate) fn schema<T: JsonSchema>() -> Value {
    schemars::schema_for!(T).into()
}

pub(crate) fn require(holds: bool, field: &str, cause: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::spec(format_args!("`configuration.{field}`: {cause}"))) }
}

pub(crate) fn in_range<T: PartialOrd + Display>(
    field: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    require(
        range.contains(&value),
        field,
        format_args!("must be from {} to {}", range.start(), range.end()),
    )
}

pub(crate) fn check_variables(field: &str, variables: &BTreeMap<String, String>) -> Result<()> {
    let is_valid = |(name, value): (&String, &String)| {
        !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
    };
    require(
        variables.iter().all(is_valid),
        field,
        "a name must not be empty or hold `=`, and nothing may hold NUL",
    )
}

/// The `limits` of a daemon. A spec's figures are ceilings, so each gives way to one that is lower.
pub(crate) fn output_limits(preview: u64, stream: u64, spool: u64) -> Value {
    let spool = spool.max(2);
    let stream = stream.min(spool / 2);
    let mut limits = json!({ "max_output_bytes_per_stream": stream, "max_spool_bytes": spool });
    // The daemon's own is lower than the usual one, and setting it would shrink pages of text too.
    if preview < 16 * KIB {
        limits["max_output_preview_bytes"] = preview.min(stream).into();
    }
    limits
}

/// The `limits` of a guest's daemon. Unless its spec says otherwise, it takes files of any size.
pub(crate) fn roomy_limits(
    preview: u64,
    stream: Option<NonZeroU64>,
    spool: Option<NonZeroU64>,
    file: Option<NonZeroU64>,
) -> Value {
    /// More than any disk holds.
    const ANY_SIZE: u64 = 1 << 50;
    let stream = stream.map_or(256 * MIB, NonZeroU64::get);
    let spool = spool.map_or(GIB.max(stream.saturating_mul(2)), NonZeroU64::get);
    let mut limits = output_limits(preview, stream, spool);
    limits["max_file_bytes"] = file.map_or(ANY_SIZE, NonZeroU64::get).into();
    limits["max_staged_file_bytes"] = ANY_SIZE.into();
    limits
}

/// The settings of a guest's daemon, with the desktop on. It has a screen of its own, unless the spec's
/// `environment` names one.
pub(crate) fn with_desktop(mut keys: Value, environment: &BTreeMap<String, String>) -> Value {
    keys["computer_use"] = true.into();
    if !environment.contains_key("DISPLAY") {
        keys["virtual_screen"] = "1280x800".into();
    }
    keys
}

/// An absolute path on the host. A leading `~` is the home folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub(crate) struct HostPath(PathBuf);

impl TryFrom<String> for HostPath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let path = eip_settings::expand_home(&text).map_err(|_| "`~` needs the variable HOME")?;
        if !path.is_absolute() || text.contains('\0') {
            return Err("must be an absolute path");
        }
        Ok(Self(path.components().collect()))
    }
}

impl std::ops::Deref for HostPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

/// A positive number of seconds, of at most a year.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
pub(crate) struct Seconds(pub(crate) f64);

impl TryFrom<f64> for Seconds {
    type Error = &'static str;

    fn try_from(seconds: f64) -> Result<Self, &'static str> {
        let is_valid = seconds > 0.0 && seconds <= 366.0 * 86_400.0;
        is_valid
            .then_some(Self(seconds))
            .ok_or("must be a positive number of seconds, of at most a year")
    }
}

impl Seconds {
    pub(crate) fn duration(self) -> Duration {
        Duration::from_secs_f64(self.0)
    }
}

/// Whether a secret may be sent to `url` in the clear.
pub(crate) fn is_loopback(url: &url::Url) -> bool {
    match url.host() {
        Some(url::Host::Domain(name)) => name == "localhost",
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// An `https://` origin, or an `http://` one where that is safe. The error does not repeat it.
pub(crate) fn origin(field: &str, text: &str, allows_plaintext: bool) -> Result<String> {
    let refuse = |why| Err(Error::spec(format_args!("`backend.{field}`: {why}")));
    let is_bare =
        |url: &url::Url| url.as_str() == format!("{}/", url.origin().ascii_serialization());
    match url::Url::parse(text).ok().filter(is_bare) {
        Some(url)
            if url.scheme() == "https"
                || url.scheme() == "http" && (allows_plaintext || is_loopback(&url)) =>
        {
            Ok(url.origin().ascii_serialization())
        }
        Some(url) if url.scheme() == "http" => {
            refuse("plain HTTP beyond loopback would expose the credential")
        }
        _ => refuse("must be https://HOST[:PORT], and no more"),
    }
}

/// A variable of this process. One that is empty counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Objects merge by key, and lists of named things by name, or mounts by path. Null removes, and
/// anything else replaces.
pub(crate) fn merge(ours: &mut Value, theirs: Value) {
    let identity = |item: &Value| item.get("mountPath").or(item.get("name")).cloned();
    match (ours, theirs) {
        (Value::Object(ours), Value::Object(theirs)) => {
            for (key, value) in theirs {
                merge(ours.entry(key).or_insert(Value::Null), value);
            }
            ours.retain(|_, value| !value.is_null());
        }
        (Value::Array(ours), Value::Array(theirs))
            if theirs.iter().chain(&*ours).all(|item| identity(item).is_some()) =>
        {
            for item in theirs {
                match ours.iter_mut().find(|own| identity(own) == identity(&item)) {
                    Some(own) => merge(own, item),
                    None => ours.push(item),
                }
            }
        }
        (ours, theirs) => *ours = theirs,
    }
}

pub(crate) fn config_folder() -> Result<PathBuf> {
    users_folder("XDG_CONFIG_HOME", ".config")
}

pub(crate) fn state_folder() -> Result<PathBuf> {
    users_folder("XDG_STATE_HOME", ".local/state")
}

fn users_folder(variable: &str, usual: &str) -> Result<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let folder = absolute(variable).or_else(|| Some(absolute("HOME")?.join(usual)));
    folder
        .map(|folder| folder.join("eip"))
        .ok_or_else(|| Error::lacks(format_args!("neither {variable} nor HOME is set")))
}

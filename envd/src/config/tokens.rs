//! The two files that list tokens: plain hashes, and named tokens with their terms.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use eip_settings::Refusal;
use eip_spec::{Timestamp, TokenHash};
use serde::{Deserialize, Serialize};

use crate::Error;

const MAX_FILE_BYTES: u64 = 64 << 10;

/// A token, and the terms on which it is taken.
#[derive(Clone, Debug)]
pub(crate) struct Pass {
    pub(crate) name: Arc<str>,
    pub(crate) hash: TokenHash,
    pub(crate) expires_at: Option<SystemTime>,
    pub(crate) is_read_only: bool,
}

impl Pass {
    pub(crate) fn new(name: &str, hash: TokenHash) -> Self {
        Self { name: name.into(), hash, expires_at: None, is_read_only: false }
    }

    pub(crate) fn has_expired(&self, now: SystemTime) -> bool {
        self.expires_at.is_some_and(|end| end <= now)
    }
}

/// A file that is gone lists none.
pub(crate) fn read_hashes(path: &Path) -> Result<Vec<Pass>, Error> {
    let file = format!("hash file {path:?}");
    let text = match eip_settings::read_text(path, MAX_FILE_BYTES) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => String::new(),
        text => text.map_err(Error::during(&file))?,
    };
    (text.lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..))
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| {
            let hash = line.parse().map_err(Error::during(format!("{file}, line {number}")))?;
            Ok(Pass::new(&format!("line {number}"), hash))
        })
        .collect()
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    tokens_version: Option<u64>,
    tokens: Vec<Named>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Named {
    name: String,
    sha256: String,
    expires_at: Option<String>,
    #[serde(default)]
    read_only: bool,
}

/// A file that is gone lists none.
pub(crate) fn read_named(path: &Path) -> Result<Vec<Pass>, Error> {
    let file = format!("tokens file {path:?}");
    match eip_settings::read_text(path, MAX_FILE_BYTES) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        text => parse_named(&text.map_err(Error::during(&file))?).map_err(Error::during(file)),
    }
}

fn parse_named(text: &str) -> Result<Vec<Pass>, String> {
    let value = eip_settings::parse_json(text).map_err(|cause| cause.to_string())?;
    let listing: Listing = eip_settings::from_value(&value)
        .map_err(|Refusal { key, why }| format!("`{key}`: {why}"))?;
    if listing.tokens_version.is_some_and(|version| version != 1) {
        return Err("`tokens_version`: this envd reads only version 1; install a newer one".into());
    }
    let mut passes: Vec<Pass> = Vec::new();
    for (index, named) in listing.tokens.into_iter().enumerate() {
        let fault = |key, why: &dyn std::fmt::Display| format!("`tokens[{index}].{key}`: {why}");
        if !(1..=64).contains(&named.name.len()) || named.name.contains(char::is_control) {
            return Err(fault("name", &"must be 1 to 64 bytes of text"));
        }
        let hash = named.sha256.parse().map_err(|cause| fault("sha256", &cause))?;
        if let Some(twin) = passes.iter().find(|pass| pass.hash == hash) {
            return Err(fault("sha256", &format_args!("`{}` has the same one", twin.name)));
        }
        let forms = "must be a day or a time, such as 2030-01-31 or 2030-01-31T18:00:00Z";
        let expires_at =
            named.expires_at.map(|text| moment(&text).ok_or_else(|| fault("expires_at", &forms)));
        let expires_at = expires_at.transpose()?;
        passes.push(Pass {
            name: named.name.into(),
            hash,
            expires_at,
            is_read_only: named.read_only,
        });
    }
    Ok(passes)
}

/// A day stands for its start, in UTC.
fn moment(text: &str) -> Option<SystemTime> {
    let read = |text: String| serde_json::from_value::<Timestamp>(text.into()).ok();
    read(text.into()).or_else(|| read(format!("{text}T00:00:00Z"))).map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(more: &str) -> Result<Vec<Pass>, String> {
        let first = format!(r#"{{"name": "a", "sha256": "{}"}}"#, "a".repeat(64));
        let second = format!(r#"{{"name": "b", "sha256": "{}"{more}}}"#, "B".repeat(64));
        parse_named(&format!(r#"{{"tokens_version": 1, "tokens": [{first}, {second}]}}"#))
    }

    #[test]
    fn terms_are_read_and_a_mistake_in_them_grants_nothing() {
        let passes = parse(r#", "read_only": true, "expires_at": "1970-01-02""#).unwrap();
        let day = std::time::UNIX_EPOCH + std::time::Duration::from_secs(86_400);
        let terms = passes.iter().map(|pass| (pass.is_read_only, pass.expires_at));
        assert!(terms.eq([(false, None), (true, Some(day))]));
        for (more, expected) in [
            (r#", "readonly": true"#, "did you mean `read_only`?"),
            (r#", "expires_at": "31.1.2030""#, "`tokens[1].expires_at`: must be a day"),
        ] {
            let error = parse(more).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}

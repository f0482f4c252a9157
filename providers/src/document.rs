//! A TOML or JSON file that a user wrote, and the line of a fault in it.

use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;
use toml::de::{DeTable, DeValue};

use crate::{Category, Error, Result, settings};

#[derive(Clone, Debug)]
pub(crate) struct Document {
    pub(crate) path: PathBuf,
    text: String,
    pub(crate) value: Value,
}

impl Document {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?
            .ok_or_else(|| Error::lacks("there is no such file").within(path.display()))?;
        let mut document = Self { path: path.into(), text, value: Value::Null };
        // Neither message quotes the file, which may hold a secret in the wrong place.
        let parsed = match document.is_toml() {
            true => toml::from_str(&document.text).map_err(|fault| {
                let line = document.line_at(fault.span().map_or(0, |span| span.start));
                let why =
                    match document.text.lines().nth(line - 1).and_then(eip_settings::pasted_into) {
                        Some(pasted) => format!("line {line} has {pasted}"),
                        None => fault.message().into(),
                    };
                (line, format!("it is not TOML: {why}"))
            }),
            false => eip_settings::parse_json(&document.text)
                .map_err(|fault| (fault.line(), fault.to_string())),
        };
        document.value = parsed.map_err(|(line, why)| {
            Error::spec(why).within(format_args!("{}:{line}", path.display()))
        })?;
        Ok(document)
    }

    /// One in another format, which its caller has parsed.
    #[cfg(feature = "openenv")]
    pub(crate) fn parsed(path: &Path, value: Value) -> Self {
        Self { path: path.into(), text: String::new(), value }
    }

    pub(crate) fn is_toml(&self) -> bool {
        self.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
    }

    /// The field `version` says which format it is in.
    pub(crate) fn parse<T: DeserializeOwned>(&self, version: &str) -> Result<T> {
        if self.value.get(version).is_some_and(|given| given != 1) {
            let why = format!("`{version}`: this release reads only the number 1");
            return Err(self.blame(Error::new(
                Category::Unsupported,
                "provider_schema_unsupported",
                why,
            )));
        }
        settings::read("", &self.value).map_err(|why| self.blame(Error::spec(why)))
    }

    /// Adds the file, and the line of the field that the error begins with.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let message = error.to_string();
        let field =
            message.strip_prefix('`').and_then(|rest| rest.split('`').next()).unwrap_or_default();
        let segments = field.split(['.', '[', ']']).filter(|segment| !segment.is_empty());
        let offset = match DeTable::parse(&self.text) {
            Ok(table) if self.is_toml() => {
                toml_offset(&DeValue::Table(table.into_inner()), segments)
            }
            _ => segments.fold(0, |from, key| {
                from + self.text[from..].find(&format!("{key:?}")).unwrap_or(0)
            }),
        };
        error.within(format_args!("{}:{}", self.path.display(), self.line_at(offset)))
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }
}

/// Of the deepest of `segments` that is there.
fn toml_offset<'a>(mut value: &DeValue, segments: impl Iterator<Item = &'a str>) -> usize {
    let mut offset = 0;
    for segment in segments {
        let Some(inner) = value.get(segment).or_else(|| value.get(segment.parse::<usize>().ok()?))
        else {
            break;
        };
        (offset, value) = (inner.span().start, inner.get_ref());
    }
    offset
}

/// `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    match eip_settings::read_text(path, 4 << 20) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|cause| Error::spec(cause).within(path.display())),
    }
}

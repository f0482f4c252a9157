//! The `A13N_ENVD_*` variables. Each must be used by something, or the start stops.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::Error;

const PREFIX: &str = "A13N_ENVD_";

#[derive(Debug, Default)]
pub(super) struct Variables {
    unused: BTreeMap<String, String>,
    asked_for: Vec<&'static str>,
}

pub(super) fn invalid(name: &str, cause: impl std::fmt::Display) -> Error {
    Error(format!("variable {PREFIX}{name}: {cause}"))
}

/// Kubernetes tells every Pod of each Service, in variables named after it. For a Service named
/// `a13n-envd`, or `a13n-envd-` and more, those have our prefix.
fn is_service_link(name: &str, value: &str) -> bool {
    let words: Vec<_> = name.split('_').collect();
    words.windows(2).any(|pair| matches!(pair, ["SERVICE", "HOST" | "PORT"]))
        || words.windows(3).any(|three| matches!(three, ["PORT", _, "TCP" | "UDP" | "SCTP"]))
        || words.ends_with(&["PORT"]) && value.contains("://")
}

impl Variables {
    pub(super) fn from_env() -> Result<Self, Error> {
        let mut variables = Self::default();
        for (name, value) in std::env::vars_os() {
            if let Some(name) = name.to_string_lossy().strip_prefix(PREFIX) {
                let value = value.into_string().map_err(|_| invalid(name, "must be UTF-8"))?;
                if !is_service_link(name, &value) {
                    variables.unused.insert(name.into(), value);
                }
            }
        }
        // It tells a host where to find us, and some hosts pass it on.
        variables.take("EXECUTABLE");
        Ok(variables)
    }

    pub(super) fn take(&mut self, name: &'static str) -> Option<String> {
        self.asked_for.push(name);
        self.unused.remove(name)
    }

    pub(super) fn require(&mut self, name: &'static str) -> Result<String, Error> {
        self.take(name).ok_or_else(|| invalid(name, "is required for this transport"))
    }

    pub(super) fn path(&mut self, name: &'static str) -> Result<Option<PathBuf>, Error> {
        let path = self.take(name).map(eip_settings::expand_home).transpose();
        match path.map_err(|cause| invalid(name, cause))? {
            Some(path) if !path.is_absolute() => Err(invalid(name, "must be an absolute path")),
            path => Ok(path),
        }
    }

    pub(super) fn require_path(&mut self, name: &'static str) -> Result<PathBuf, Error> {
        self.path(name)?.ok_or_else(|| invalid(name, "is required for this transport"))
    }

    pub(super) fn refuse_unused(self) -> Result<(), Error> {
        let Some(name) = self.unused.keys().next() else { return Ok(()) };
        let is_transport =
            name == "TRANSPORT" || name.starts_with("HTTP_") || name.starts_with("REVERSE_WS_");
        Err(match eip_spec::nearest(name, self.asked_for) {
            Some(meant) => invalid(name, format_args!("unknown; did you mean {PREFIX}{meant}?")),
            None if is_transport => invalid(name, "does not apply to the transport in use"),
            None => invalid(name, "unknown"),
        })
    }
}

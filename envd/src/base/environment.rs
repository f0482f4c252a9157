//! Which variables a command may have.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

/// The daemon's own settings, where tokens may be.
pub(crate) fn is_reserved(name: &OsStr) -> bool {
    ["A13N_ENVD_", "EIP_"].iter().any(|prefix| {
        let start = name.as_encoded_bytes().get(..prefix.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
    })
}

/// Settings that would make a command report as the daemon.
fn is_telemetry(name: &str) -> bool {
    name.strip_prefix("OTEL_").is_some_and(|rest| {
        rest.starts_with("EXPORTER_OTLP_")
            || matches!(
                rest,
                "SERVICE_NAME"
                    | "SDK_DISABLED"
                    | "METRICS_EXPORTER"
                    | "RESOURCE_ATTRIBUTES"
                    | "METRIC_EXPORT_INTERVAL"
            )
    })
}

pub(crate) fn check(name: &str, value: &str) -> Result<(), String> {
    let is_identifier = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_identifier {
        // `NAME=secret` is a likely mistake, so the name is not quoted past its `=`.
        let name = name.split_inclusive('=').next().unwrap_or_default();
        return Err(format!("`{name:.64}` is not a variable name: use letters, digits and `_`"));
    }
    if is_reserved(name.as_ref()) {
        return Err(format!("`{name:.64}` is reserved, like all of A13N_ENVD_* and EIP_*"));
    }
    if value.contains('\0') {
        return Err(format!("the value of `{name:.64}` contains NUL"));
    }
    Ok(())
}

/// A proxy's URL less its user and password, if this variable is such a URL and has those.
pub(crate) fn proxy_without_login(name: &str, value: &OsStr) -> Option<String> {
    let url = value.to_str().filter(|_| name.to_ascii_lowercase().ends_with("_proxy"))?;
    let (before, address) = url.rsplit_once('@')?;
    Some(
        before
            .split_once("://")
            .map_or(address.into(), |(scheme, _)| format!("{scheme}://{address}")),
    )
}

/// The variables that name a home. Java looks in `/etc/passwd`, and not at `HOME`.
pub(crate) fn for_home(home: &str) -> [(&'static str, String); 3] {
    [
        ("HOME", home.into()),
        ("MAVEN_OPTS", format!("-Duser.home={home}")),
        ("GRADLE_USER_HOME", format!("{home}/.gradle")),
    ]
}

/// The part of this process's environment that commands inherit.
pub(crate) fn inherited() -> BTreeMap<String, OsString> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
        .filter(|(name, _)| !is_reserved(name.as_ref()) && !is_telemetry(name))
        .collect()
}

/// What [`inherited`] leaves out because it may be meant for the daemon's own metrics.
pub(crate) fn telemetry() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .filter(|(name, _)| is_telemetry(name))
}

//! What a line of the audit log says. Only the fields that are named here get into it.

use std::collections::HashMap;
use std::time::SystemTime;

use eip_spec::types::{CommandSpec, Executable, ProcessStatus};
use eip_spec::{Error, ErrorType, Timestamp};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::Caller;

const VERSION: u64 = 1;
const PATHS: [&str; 5] = ["path", "source", "destination", "root", "cwd"];
const PARAMS: [&str; 10] = [
    "port",
    "handle",
    "signal",
    "writer",
    "transferred_bytes",
    "recursive",
    "script",
    "setup",
    "session_id",
    "user",
];
const RESULTS: [&str; 3] = ["writer", "exit_code", "timed_out"];

/// A JSON object, whose values are parsed only if they are asked for.
#[derive(Default)]
struct Fields<'a>(HashMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    fn of(object: &'a RawValue) -> Self {
        Self(serde_json::from_str(object.get()).unwrap_or_default())
    }

    fn inner(&self, key: &str) -> Self {
        self.0.get(key).map(|&object| Self::of(object)).unwrap_or_default()
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.0.get(key)?.get()).ok()
    }

    /// A mistaken object may hold anything, so it is left out.
    fn scalar(&self, key: &str) -> Option<Value> {
        self.get(key).filter(|value: &Value| !value.is_object() && !value.is_array())
    }
}

/// A line of the log, but for its time and its outcome.
#[derive(Clone, Debug, Default)]
pub struct Entry(Map<String, Value>);

impl Entry {
    /// It names the token and the address.
    pub fn of(caller: &Caller) -> Self {
        (Self::default().with("token", caller.token.as_deref()))
            .with("peer", caller.peer)
            .with("forwarded_for", &caller.forwarded_for)
    }

    /// Null is left out.
    pub fn with(mut self, key: &str, value: impl Serialize) -> Self {
        self.0.extend(Some((key.into(), json!(value))).filter(|(_, value)| !value.is_null()));
        self
    }

    pub(super) fn operation(&self) -> Option<&str> {
        self.0.get("operation")?.as_str()
    }

    pub(super) fn with_params(self, params: &RawValue) -> Self {
        let params = Fields::of(params);
        let request = params.inner("request");
        let mut entry = self.with("operation", params.inner("context").scalar("operation_id"));
        for fields in [&params, &request] {
            entry =
                PATHS.iter().fold(entry, |it, key| it.with(key, fields.inner(key).scalar("path")));
            let mut names: Vec<_> =
                fields.inner("environment").inner("set").0.into_keys().collect();
            names.sort();
            // `NAME=secret` is a likely mistake.
            names.iter_mut().for_each(|name| name.truncate(name.find('=').unwrap_or(name.len())));
            entry = entry.with("variables", Some(names).filter(|names| !names.is_empty()));
        }
        entry = PARAMS.iter().fold(entry, |it, key| it.with(key, params.scalar(key)));
        match request.get("command") {
            Some(CommandSpec::Shell { script, .. }) => entry.with("script", script),
            Some(CommandSpec::Argv { executable_spec, mut arguments }) => {
                arguments.insert(
                    0,
                    match executable_spec {
                        Executable::Name { name } => name,
                        Executable::Path { path } => path.as_str().into(),
                    },
                );
                entry.with("argv", arguments)
            }
            None => entry,
        }
    }

    pub(super) fn with_result(self, result: &RawValue) -> Self {
        let result = Fields::of(result);
        let mut entry = RESULTS.iter().fold(self, |it, key| it.with(key, result.scalar(key)));
        // A commit names its file only here.
        if !entry.0.contains_key("path") {
            entry = entry.with("path", result.inner("info").inner("path").scalar("path"));
        }
        entry = entry.with("handle", result.inner("process").scalar("handle"));
        entry = entry.with("session", result.inner("descriptor").scalar("session_id"));
        result.get("status").iter().fold(entry, Self::with_status)
    }

    pub(super) fn with_status(self, status: &ProcessStatus) -> Self {
        self.with("ending", status.termination_reason)
            .with("exit_code", status.exit_code)
            .with("signal", status.signal)
    }

    /// The error's message may quote a file, so only its kind is given.
    pub(super) fn failure(self, error: &Error) -> String {
        let field = error.data.field.as_deref();
        let outcome = match error.kind() {
            // That is how EIP says that a program or its folder is not there.
            ErrorType::Denied if matches!(field, Some("executable_spec" | "cwd")) => "failed",
            ErrorType::Denied
            | ErrorType::Unsupported
            | ErrorType::Busy
            | ErrorType::QuotaExceeded => "refused",
            ErrorType::UnknownOutcome => "unknown",
            _ => "failed",
        };
        error
            .data
            .process_status
            .iter()
            .fold(self.with("error", error.kind()), Self::with_status)
            .line(outcome)
    }

    pub(super) fn line(self, outcome: &str) -> String {
        let entry =
            self.with("audit_version", VERSION).with("time", Timestamp::from(SystemTime::now()));
        format!("{}\n", Value::Object(entry.with("outcome", outcome).0))
    }
}

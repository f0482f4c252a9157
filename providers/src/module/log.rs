//! A module's stderr, as records that the host has stamped and redacted.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use secrecy::ExposeSecret;
use serde_json::{Map, Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::ChildStderr;
use tokio::task::JoinHandle;

use super::place::Use;
use super::redact;
use super::step::Step;

const MAX_LINE_BYTES: usize = 64 << 10;
/// Something that the module has left running may hold its stderr open.
const DRAIN_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Log {
    reading: JoinHandle<()>,
    last_message: Arc<Mutex<String>>,
}

impl Log {
    pub(super) fn follow(using: Use, step: Step, request_id: String, stderr: ChildStderr) -> Self {
        let last_message = Arc::new(Mutex::new(String::new()));
        let last = last_message.clone();
        let reading = tokio::spawn(async move {
            let mut stderr = BufReader::new(stderr);
            while let Some(line) = next_line(&mut stderr).await {
                let record = using.record(step, &request_id, &line);
                *last.lock() = record["message"].as_str().unwrap_or_default().into();
                (using.options.log)(&record);
            }
        });
        Self { reading, last_message }
    }

    /// Waits for the rest of an ended program's log. Gives a clause for an error.
    pub(super) async fn last_words(self) -> String {
        // What comes later is logged still, and is only no part of the error.
        _ = tokio::time::timeout(DRAIN_PATIENCE, self.reading).await;
        let last = self.last_message.lock();
        if last.is_empty() { String::new() } else { format!("; it last logged: {last:.500}") }
    }
}

fn level_named(name: &str) -> &'static str {
    match &*name.to_lowercase() {
        "trace" => "trace",
        "debug" => "debug",
        "warn" | "warning" => "warn",
        "error" => "error",
        "fatal" | "critical" => "fatal",
        _ => "info",
    }
}

/// A long line is dropped whole: cutting it could leave half a secret that nothing recognizes.
async fn next_line(stderr: &mut BufReader<ChildStderr>) -> Option<String> {
    let (mut line, mut is_long) = (Vec::new(), false);
    loop {
        line.clear();
        let len = stderr.take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line).await.ok()?;
        match len == MAX_LINE_BYTES && !line.ends_with(b"\n") {
            true => is_long = true,
            false if is_long => return Some("(a line of over 64 KiB was dropped)".into()),
            false => return (len > 0).then(|| String::from_utf8_lossy(&line).trim_end().into()),
        }
    }
}

impl Use {
    /// What the module says stays below `fields`, where it cannot pass for the host's.
    fn record(&self, step: Step, request_id: &str, line: &str) -> Value {
        let said: Map<_, _> = serde_json::from_str(line)
            .unwrap_or_else(|_| Map::from_iter([("message".into(), line.into())]));
        let mut fields = said.into();
        self.module.0.redactor.redact(&mut fields, &|text| self.scrub(text));
        let mut take = |key| fields.as_object_mut().and_then(|keys| keys.remove(key));
        let (level, message) = (take("level"), take("message"));
        json!({
            "type": "module",
            "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            "module": self.module.0.manifest.key,
            "environment_id": self.options.environment_id,
            "step": step,
            "request_id": request_id,
            "level": level_named(level.as_ref().and_then(Value::as_str).unwrap_or_default()),
            "message": message.filter(Value::is_string).unwrap_or("".into()),
            "fields": fields,
        })
    }

    pub(super) fn secret_texts(&self) -> impl Iterator<Item = &str> {
        self.options
            .secrets
            .values()
            .map(ExposeSecret::expose_secret)
            .filter(|secret| !secret.is_empty())
    }

    pub(super) fn scrub(&self, text: &str) -> String {
        redact::scrub(text, &self.secrets)
    }

    pub(super) fn holds_secret(&self, value: &Value) -> bool {
        let holds = |text: &str| self.secrets.are_in(text);
        match value {
            Value::String(text) => holds(text),
            Value::Array(items) => items.iter().any(|item| self.holds_secret(item)),
            Value::Object(keys) => {
                keys.iter().any(|(key, item)| holds(key) || self.holds_secret(item))
            }
            _ => false,
        }
    }
}

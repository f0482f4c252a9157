//! Params, and the steps that many cases share. Scripts are for any POSIX shell.

use eip_spec::Data;
use serde_json::{Value, json};

use super::{Host, Sent};
use crate::verdict::Check;

impl Host {
    pub(crate) fn spelled(&self, name: &str) -> String {
        if name.is_empty() { self.folder.clone() } else { format!("{}/{name}", self.folder) }
    }

    /// A file operand in the case's folder.
    pub(crate) fn path(&self, name: &str) -> Value {
        json!({ "path": self.spelled(name) })
    }

    /// The params of a method that takes a `path`, with `more`.
    pub(crate) fn at(&self, name: &str, more: Value) -> Value {
        with(json!({ "path": self.path(name) }), more)
    }

    pub(crate) fn write(&self, name: &str, mode: &str, text: &str) -> Value {
        self.at(name, json!({ "mode": mode, "text": text }))
    }

    pub(crate) fn page(&self, name: &str, more: Value) -> Value {
        with(self.at(name, json!({ "line_limit": 1000, "max_line_length": 1000 })), more)
    }

    pub(crate) fn pair(&self, source: &str, destination: &str, replace: bool) -> Value {
        json!({ "source": self.path(source), "destination": self.path(destination), "replace": replace })
    }

    /// Writes a text file through the daemon.
    pub(crate) fn save(&mut self, name: &str, text: &str) -> Check {
        self.ok("file.write_text", self.write(name, "upsert", text)).map(drop)
    }

    /// Reads one through the daemon.
    pub(crate) fn reads(&mut self, name: &str, text: &str) -> Check {
        self.gives("file.read_text", self.page(name, json!({})), json!({ "text": text })).map(drop)
    }

    pub(crate) fn finds(&mut self, more: Value, expected: &str) -> Check {
        let page =
            self.ok("file.find", with(json!({ "root": self.path(""), "pattern": "*" }), more))?;
        self.same(
            items(&page["entries"])
                .iter()
                .map(|entry| text(&entry["relative_path"]))
                .collect::<Vec<_>>()
                .join(" "),
            expected,
        )
    }

    pub(crate) fn script(&self, source: &str) -> Value {
        let profile = &self.descriptor["shell_profiles"][0]["profile_id"];
        let command = match profile {
            Value::Null => argv("/bin/sh", &["-c", source])["request"]["command"].take(),
            _ => json!({ "kind": "shell", "profile_id": profile, "script": source }),
        };
        json!({ "request": { "command": command } })
    }

    pub(crate) fn script_with(&self, source: &str, more: Value) -> Value {
        with(self.script(source), json!({ "request": more }))
    }

    /// Runs a command that must succeed, and gives its stdout.
    pub(crate) fn stdout(&mut self, params: Value) -> Check<String> {
        // The room of the command before may come free a moment after its end.
        let reply =
            self.until("shell.exec", params, "room", |reply| error_type(reply) != "busy")?;
        self.fit(&reply, json!({ "result": { "status": { "exit_code": 0 } } }))
            .map(|()| preview(&reply["result"]["output"]["stdout"]))
    }

    pub(crate) fn sh(&mut self, source: &str) -> Check<String> {
        self.stdout(self.script(source))
    }

    pub(crate) fn prints(&mut self, params: Value, expected: &str) -> Check {
        let printed = self.stdout(params)?;
        self.same(printed, expected)
    }

    /// Starts a script with its stdin open, and gives its record.
    pub(crate) fn start(&mut self, source: &str) -> Check<Value> {
        Ok(
            self.ok("process.start", self.script_with(source, json!({ "keep_stdin_open": true })))?
                ["process"]
                .clone(),
        )
    }

    /// Sends a `shell.exec` under `id`, and waits until `before` has run. Then it sleeps.
    pub(crate) fn begin(&mut self, id: &str, before: &str) -> Check<(Value, Sent)> {
        let params = named(id, self.script(&format!("{before}; : > {id}.started; exec sleep 600")));
        let sent = self.send("shell.exec", params.clone())?;
        self.await_file(&format!("{id}.started")).map(|()| (params, sent))
    }

    pub(crate) fn first_output(&mut self, process: &Value) -> Check<String> {
        let read = read(&process["output"]["stdout"], json!({ "wait_ms": 1000 }));
        let page = self.until("output.read", read, "some output", |reply| {
            reply["result"]["next_offset"] != 0
        })?;
        Ok(String::from_utf8_lossy(&bytes(&page["result"]["data"])).into())
    }

    /// Waits until a process's tree is gone, and gives its record.
    pub(crate) fn finish(&mut self, process: &Value) -> Check<Value> {
        Ok(self.ok("process.wait", of(process, json!({ "condition": "tree_cleaned" })))?["process"]
            .clone())
    }

    pub(crate) fn read_all(&mut self, stream: &Value) -> Check<Vec<u8>> {
        let mut all = Vec::new();
        while (all.len() as u64) < number(&stream["retained_bytes"]) {
            let page =
                self.ok("output.read", read(stream, json!({ "start_offset": all.len() })))?;
            let data = bytes(&page["data"]);
            all.extend(&data);
            self.that(
                !data.is_empty() && page["next_offset"] == all.len(),
                "the next page",
                &page,
            )?;
        }
        Ok(all)
    }

    /// A zombie counts as gone: some machines have nobody to reap it.
    pub(crate) fn is_alive(&mut self, pid: &str, expected: bool) -> Check {
        let pid: u32 = pid.trim().parse().map_err(|_| self.fault("a process id", pid))?;
        let look = format!(
            "if kill -0 {pid} && ! grep -q '^State:.Z' /proc/{pid}/status; then echo alive; else echo gone; fi"
        );
        self.prints(self.script(&look), if expected { "alive\n" } else { "gone\n" })
    }

    pub(crate) fn limit(&self, name: &str) -> u64 {
        number(&self.descriptor["limits"][name])
    }
}

pub(crate) fn hello() -> Value {
    json!({ "supported_protocol_versions": ["0.3"], "client": { "name": "eip-conformance", "version": env!("CARGO_PKG_VERSION") } })
}

pub(crate) fn argv(name: &str, arguments: &[&str]) -> Value {
    let executable = match name.starts_with('/') {
        true => json!({ "kind": "path", "path": { "path": name } }),
        false => json!({ "kind": "name", "name": name }),
    };
    json!({ "request": { "command": { "kind": "argv", "executable_spec": executable, "arguments": arguments } } })
}

/// The params of a method that takes a `handle`, with `more`.
pub(crate) fn of(process: &Value, more: Value) -> Value {
    with(json!({ "handle": process["handle"] }), more)
}

pub(crate) fn read(stream: &Value, more: Value) -> Value {
    with(json!({ "reference": stream["reference"], "start_offset": 0 }), more)
}

/// `base`, with `more` merged into it at every depth.
pub(crate) fn with(mut base: Value, more: Value) -> Value {
    let (Value::Object(fields), Value::Object(added)) = (&mut base, &more) else { return more };
    for (key, value) in added {
        let merged = with(fields.remove(key).unwrap_or_default(), value.clone());
        fields.insert(key.clone(), merged);
    }
    base
}

pub(crate) fn named(operation_id: &str, params: Value) -> Value {
    with(params, json!({ "context": { "operation_id": operation_id } }))
}

pub(crate) fn within(timeout_ms: u64, params: Value) -> Value {
    with(params, json!({ "context": { "timeout_ms": timeout_ms } }))
}

/// The pattern of a reply that is an error of this type.
pub(crate) fn error(kind: &str) -> Value {
    json!({ "error": { "data": { "error_type": kind } } })
}

pub(crate) fn error_type(reply: &Value) -> &str {
    reply["error"]["data"]["error_type"].as_str().unwrap_or_default()
}

pub(crate) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub(crate) fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn data(bytes: impl Into<Vec<u8>>) -> Value {
    json!(Data(bytes.into().into()))
}

pub(crate) fn bytes(encoded: &Value) -> Vec<u8> {
    serde_json::from_value::<Data>(encoded.clone()).unwrap_or_default().0.into()
}

pub(crate) fn preview(stream: &Value) -> String {
    String::from_utf8_lossy(&bytes(&stream["preview"])).into()
}

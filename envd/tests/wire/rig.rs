//! A daemon in a scratch folder, and a host that sends whatever a test tells it to.

use std::collections::VecDeque;
use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use bytes::BytesMut;
use eip_spec::frame::{Address, Frame, Kind, Message};
use eip_spec::{Class, Data, Method, Scope, stdio};
use serde_json::{Value, json};

/// Only a hang reaches this.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const ENVD: &str = env!("CARGO_BIN_EXE_envd");
pub(crate) const TOKEN: &str = "wire-test-token";

/// Holds `work`, `runtime`, `config.json` and `token`.
pub(crate) struct Scratch(tempfile::TempDir);

impl Scratch {
    pub(crate) fn new(config: &Value) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        fs::create_dir(scratch.join("work")).unwrap();
        fs::write(scratch.join("config.json"), config.to_string()).unwrap();
        fs::write(scratch.join("token"), TOKEN).unwrap();
        scratch
    }

    pub(crate) fn join(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    /// `envd`, as a host launches it.
    pub(crate) fn envd(&self) -> Command {
        let mut command = Command::new(ENVD);
        command.arg("--config").arg(self.join("config.json")).current_dir(self.join("work"));
        command.env("A13N_ENVD_RUNTIME_DIR", self.join("runtime"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }
}

/// Killed on drop.
pub(crate) struct Daemon(pub(crate) Child);

impl Daemon {
    pub(crate) fn signal(&self, signal: &str) {
        let script = format!("kill -{signal} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
    }

    /// The exit status, and all of stderr.
    pub(crate) fn wait(&mut self) -> (ExitStatus, String) {
        let mut log = String::new();
        self.0.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        (self.0.wait().unwrap(), log)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// A way to send and receive messages.
pub(crate) trait Wire {
    fn send(&mut self, message: Message);
    /// `None` when the daemon has closed the connection.
    fn receive(&mut self) -> Option<Message>;
}

pub(crate) struct Pipes {
    pub(crate) stdin: Option<ChildStdin>,
    messages: mpsc::Receiver<Message>,
}

impl Pipes {
    fn of(child: &mut Child) -> Self {
        let (mut stdout, (sender, messages)) = (child.stdout.take().unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            // The published client's ceiling: anything larger fails the test that caused it.
            let (mut decoder, mut input) = (stdio::Decoder::new(1 << 20, 1 << 20), BytesMut::new());
            let mut piece = vec![0; 1 << 16];
            while let Ok(len @ 1..) = stdout.read(&mut piece) {
                input.extend_from_slice(&piece[..len]);
                while let Some(message) = decoder.decode(&mut input).unwrap() {
                    _ = sender.send(message);
                }
            }
        });
        Self { stdin: child.stdin.take(), messages }
    }
}

impl Wire for Pipes {
    fn send(&mut self, message: Message) {
        let mut bytes = Vec::new();
        let rest = stdio::encode(&message, &mut bytes);
        bytes.extend_from_slice(rest);
        self.stdin.as_mut().unwrap().write_all(&bytes).unwrap();
    }

    fn receive(&mut self) -> Option<Message> {
        let message = self.messages.recv_timeout(PATIENCE);
        assert_ne!(message, Err(mpsc::RecvTimeoutError::Timeout), "the daemon hangs");
        message.ok()
    }
}

pub(crate) struct Host<W = Pipes> {
    pub(crate) wire: W,
    pub(crate) daemon: Daemon,
    pub(crate) scratch: Scratch,
    /// The Device's descriptor.
    pub(crate) device: Value,
    /// The Session that calls go to.
    pub(crate) session: String,
    replies: Vec<Value>,
    pub(crate) frames: VecDeque<Frame>,
    sent: u64,
}

/// A ready Session with full control.
pub(crate) fn session() -> Host {
    session_with(json!({}))
}

pub(crate) fn session_with(limits: Value) -> Host {
    Host::launch(&json!({ "full_control": true, "limits": limits }), |_| {}).ready()
}

impl Host {
    pub(crate) fn launch(config: &Value, adjust: impl FnOnce(&mut Command)) -> Self {
        let scratch = Scratch::new(config);
        let mut command = scratch.envd();
        adjust(&mut command);
        let mut child = command.spawn().unwrap();
        Self::over(Pipes::of(&mut child), Daemon(child), scratch)
    }
}

impl<W: Wire> Host<W> {
    pub(crate) fn over(wire: W, daemon: Daemon, scratch: Scratch) -> Self {
        Self {
            wire,
            daemon,
            scratch,
            device: Value::Null,
            session: String::new(),
            replies: Vec::new(),
            frames: VecDeque::new(),
            sent: 0,
        }
    }

    pub(crate) fn ready(mut self) -> Self {
        self.initialize();
        self.open_session();
        self
    }

    pub(crate) fn initialize(&mut self) {
        self.device = self.ok("initialize", hello()).take()["descriptor"].take();
    }

    pub(crate) fn opening(&self) -> Value {
        json!({
            "expected_device_id": self.device["device_id"],
            "expected_generation": self.device["generation"],
            "protocol_version": "0.3",
        })
    }

    /// Makes a new Session the current one, and gives the id of the one before.
    pub(crate) fn open_session(&mut self) -> String {
        let opened = self.ok("session.open", self.opening());
        let before =
            std::mem::replace(&mut self.session, text(&opened["descriptor"]["session_id"]));
        assert_eq!(self.ok("environment.readiness", json!({}))["ready"], true);
        before
    }

    /// Sends a request without waiting. The selector and a `context` are added where they belong.
    pub(crate) fn send(&mut self, method: &str, mut params: Value) -> Value {
        self.sent += 1;
        let known = Method::from_name(method);
        if known.is_some_and(|method| method.class() != Class::Exempt)
            && params["context"]["operation_id"].is_null()
        {
            params["context"]["operation_id"] = format!("op-{}", self.sent).into();
        }
        let mut request =
            json!({ "jsonrpc": "2.0", "id": self.sent, "method": method, "params": params });
        if known.is_some_and(|method| method.scope() == Scope::Session) {
            request["eip_session"] = self.session.clone().into();
        }
        self.wire.send(Message::Control(request.to_string()));
        self.sent.into()
    }

    fn pump(&mut self) {
        match self.wire.receive().expect("the daemon closed the connection") {
            Message::Control(text) => self.replies.push(serde_json::from_str(&text).unwrap()),
            Message::Data(frame) => self.frames.push_back(frame),
        }
    }

    pub(crate) fn reply(&mut self, id: &Value) -> Value {
        loop {
            if let Some(at) = self.replies.iter().position(|reply| reply["id"] == *id) {
                return self.replies.remove(at);
            }
            self.pump();
        }
    }

    pub(crate) fn call(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params);
        self.reply(&id)
    }

    #[track_caller]
    pub(crate) fn ok(&mut self, method: &str, params: Value) -> Value {
        let mut reply = self.call(method, params);
        assert!(reply["error"].is_null(), "{method}: {:.600}", reply.to_string());
        reply["result"].take()
    }

    /// Expects an error of type `kind`, and gives its `data` with the `message` added.
    #[track_caller]
    pub(crate) fn fails(&mut self, method: &str, params: Value, kind: &str) -> Value {
        let mut reply = self.call(method, params.clone());
        assert_eq!(
            error_type(&reply),
            kind,
            "{method} {:.300}: {:.600}",
            params.to_string(),
            reply.to_string()
        );
        reply["error"]["data"]["message"] = reply["error"]["message"].take();
        reply["error"]["data"].take()
    }

    pub(crate) fn send_frame(&mut self, handle: &Value, offset: u64, kind: Kind) {
        let address = Address::new(&self.session, &text(handle)).unwrap();
        self.wire.send(Message::Data(address.frame(offset, kind)));
    }

    pub(crate) fn frame(&mut self) -> (u64, Kind) {
        loop {
            if let Some(frame) = self.frames.pop_front() {
                return (frame.offset, frame.kind);
            }
            self.pump();
        }
    }

    pub(crate) fn local(&self, name: &str) -> PathBuf {
        self.scratch.join("work").join(name).components().collect()
    }

    /// A file operand in the working folder.
    pub(crate) fn path(&self, name: &str) -> Value {
        json!({ "path": self.local(name) })
    }

    /// Writes a file behind the daemon's back, with its folders.
    pub(crate) fn put(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.local(name).parent().unwrap()).unwrap();
        fs::write(self.local(name), contents).unwrap();
    }

    pub(crate) fn get(&self, name: &str) -> String {
        fs::read_to_string(self.local(name)).unwrap()
    }

    /// The names in the working folder, in order.
    pub(crate) fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.local("")).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned())
            .collect();
        names.sort();
        names
    }

    /// Runs a script that must succeed, and gives its stdout.
    #[track_caller]
    pub(crate) fn sh(&mut self, source: &str) -> String {
        let result = self.ok("shell.exec", script(source));
        assert_eq!(result["status"]["exit_code"], 0, "{}", preview(&result["output"]["stderr"]));
        preview(&result["output"]["stdout"])
    }

    /// Starts a script with its stdin open, and gives its process record.
    pub(crate) fn start(&mut self, source: &str) -> Value {
        let mut params = script(source);
        params["request"]["keep_stdin_open"] = true.into();
        self.ok("process.start", params)["process"].take()
    }

    /// Waits for a process's first bytes on stdout.
    pub(crate) fn first_output(&mut self, process: &Value) -> String {
        let read = json!({ "reference": process["output"]["stdout"]["reference"], "start_offset": 0, "wait_ms": 60_000 });
        String::from_utf8(bytes(&self.ok("output.read", read)["data"])).unwrap()
    }

    /// Waits until a process's tree is gone, and gives its record.
    pub(crate) fn finish(&mut self, process: &Value) -> Value {
        self.ok("process.wait", json!({ "handle": process["handle"], "condition": "tree_cleaned" }))
            ["process"]
            .take()
    }
}

pub(crate) fn hello() -> Value {
    json!({ "supported_protocol_versions": ["0.3"], "client": { "name": "wire-tests", "version": "1" } })
}

pub(crate) fn script(source: &str) -> Value {
    json!({ "request": { "command": { "kind": "shell", "profile_id": "default", "script": source } } })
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

pub(crate) fn error_type(reply: &Value) -> &str {
    reply["error"]["data"]["error_type"].as_str().unwrap_or("no error")
}

#[track_caller]
pub(crate) fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

pub(crate) fn data(bytes: impl Into<Vec<u8>>) -> Value {
    json!(Data(bytes.into().into()))
}

pub(crate) fn bytes(encoded: &Value) -> Vec<u8> {
    serde_json::from_value::<Data>(encoded.clone()).unwrap().0.into()
}

pub(crate) fn preview(stream: &Value) -> String {
    String::from_utf8_lossy(&bytes(&stream["preview"])).into()
}

/// Whether the process with this pid exists, even as a zombie.
pub(crate) fn exists(pid: &str) -> bool {
    fs::exists(format!("/proc/{}", pid.trim().parse::<u32>().unwrap())).unwrap()
}

//! The agent inside an E2B sandbox, with the traps that its published behaviour has.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use base64::prelude::*;
use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStdin, Command};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::e2b::{query, refuse, reply};

pub(super) struct Guest {
    pub(super) token: String,
    id: String,
    variables: HashMap<String, String>,
    processes: Mutex<HashMap<u32, Arc<Process>>>,
    connections: Mutex<CancellationToken>,
}

struct Process {
    tag: Value,
    stdin: tokio::sync::Mutex<Option<ChildStdin>>,
}

fn signal(signal: &str, pids: impl IntoIterator<Item = String>) {
    _ = std::process::Command::new("sh")
        .args(["-c", &format!("kill -{signal} \"$@\""), "sh"])
        .args(pids)
        .output();
}

fn rpc_error(status: u16, code: &str) -> Response {
    reply(status, &json!({ "code": code, "message": code }))
}

fn frame(flag: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[flag][..], &u32::try_from(text.len()).unwrap().to_be_bytes(), text.as_bytes()]
        .concat()
        .into()
}

impl Guest {
    pub(super) fn new(id: &str, variables: &Value) -> Self {
        let variables = serde_json::from_value(variables.clone()).unwrap_or_default();
        Self {
            token: format!("token-of-{id}"),
            id: id.into(),
            variables,
            processes: Mutex::default(),
            connections: Mutex::default(),
        }
    }

    /// Whatever was started in this sandbox has its id among its variables.
    pub(super) fn signal_all(&self, name: &str) {
        let mark = format!("E2B_SANDBOX_ID={}", self.id);
        let has_mark = |pid: &String| {
            std::fs::read(format!("/proc/{pid}/environ"))
                .is_ok_and(|all| all.split(|&byte| byte == 0).any(|one| one == mark.as_bytes()))
        };
        signal(
            name,
            std::fs::read_dir("/proc")
                .unwrap()
                .flatten()
                .flat_map(|entry| entry.file_name().into_string())
                .filter(has_mark),
        );
    }

    pub(super) fn freeze(&self) {
        self.signal_all("STOP");
        std::mem::take(&mut *self.connections.lock()).cancel();
    }

    pub(super) fn end(&self) {
        self.freeze();
        self.signal_all("KILL");
        for entry in std::fs::read_dir("/tmp")
            .unwrap()
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().contains(&self.id))
        {
            _ = std::fs::remove_dir_all(entry.path());
        }
    }

    pub(super) fn process_count(&self) -> usize {
        self.processes.lock().len()
    }

    fn select(&self, body: &Value) -> Option<(u32, Arc<Process>)> {
        let (processes, asked) = (self.processes.lock(), &body["process"]);
        // Its look-up by tag stops at the first process that has any.
        let tagged =
            processes.iter().filter(|(_, process)| !process.tag.is_null()).min_by_key(|it| it.0);
        let tagged = tagged.filter(|(_, process)| process.tag == asked["tag"]);
        let found = processes.iter().find(|(pid, _)| asked["pid"] == **pid).or(tagged);
        found.map(|(&pid, process)| (pid, process.clone()))
    }

    /// A dropped stream does not end the process. Its output is then thrown away.
    fn start(self: Arc<Self>, request: &Value, deadline: Option<Duration>) -> Response {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let config = &request["process"];
        let mut command = Command::new(text(&config["cmd"]));
        command
            .args(config["args"].as_array().into_iter().flatten().map(text))
            .current_dir(config["cwd"].as_str().unwrap_or("/"));
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", "/nonexistent")
            .env("E2B_SANDBOX_ID", &self.id)
            .envs(&self.variables);
        command.envs(
            config["envs"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, value)| (name, text(value))),
        );
        command.stdin(if request["stdin"] == false { Stdio::null() } else { Stdio::piped() });
        let Ok(mut child) = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn() else {
            return rpc_error(400, "invalid_argument");
        };
        let pid = child.id().unwrap();
        self.processes.lock().insert(
            pid,
            Arc::new(Process { tag: request["tag"].clone(), stdin: child.stdin.take().into() }),
        );
        let ((frames, mut stream), dropped) = (mpsc::channel(1), self.connections.lock().clone());
        tokio::spawn(async move {
            let send =
                async |event: Value| _ = frames.send(frame(0, &json!({ "event": event }))).await;
            let relay = async |name: &str, pipe: &mut (dyn AsyncRead + Send + Unpin)| {
                let mut piece = vec![0; 32 << 10];
                while let Ok(len @ 1..) = pipe.read(&mut piece).await {
                    send(json!({ "data": { name: BASE64_STANDARD.encode(&piece[..len]) } })).await;
                }
            };
            send(json!({ "start": { "pid": pid } })).await;
            send(json!({ "keepalive": {} })).await;
            let (mut stdout, mut stderr) =
                (child.stdout.take().unwrap(), child.stderr.take().unwrap());
            let relayed = futures_util::future::join(
                relay("stdout", &mut stdout),
                relay("stderr", &mut stderr),
            );
            if tokio::time::timeout(deadline.unwrap_or(Duration::MAX), relayed).await.is_err() {
                _ = child.start_kill();
            }
            let status = child.wait().await.unwrap();
            self.processes.lock().remove(&pid);
            let mut end =
                json!({ "exited": status.signal().is_none(), "status": status.to_string() });
            if !status.success() {
                end["exitCode"] = status.code().unwrap_or(-1).into();
            }
            send(json!({ "end": end })).await;
            _ = frames.send(frame(2, &json!({}))).await;
        });
        let frames = futures_util::stream::poll_fn(move |cx| stream.poll_recv(cx))
            .take_until(dropped.cancelled_owned());
        (
            [("content-type", "application/connect+json")],
            Body::from_stream(frames.map(std::io::Result::Ok)),
        )
            .into_response()
    }
}

pub(super) async fn handle(guest: Arc<Guest>, head: &Parts, body: Bytes) -> Response {
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    assert_eq!(header("x-api-key"), None, "the API key must not reach a sandbox");
    if header("x-access-token") != Some(&guest.token) || header("e2b-sandbox-port") != Some("49983")
    {
        return refuse(401, "unauthorized");
    }
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    let path = query(head.uri.query().unwrap_or_default()).remove("path").unwrap_or_default();
    match (head.method.as_str(), head.uri.path()) {
        ("GET", "/health") => axum::http::StatusCode::NO_CONTENT.into_response(),
        ("GET", "/files") => std::fs::read(path)
            .map_or_else(|_| refuse(404, "no such file"), IntoResponse::into_response),
        // As an agent before 0.5.7, it takes only a form.
        ("POST", "/files") => {
            let Some((_, boundary)) =
                header("content-type").and_then(|it| it.split_once("boundary="))
            else {
                return refuse(400, "not multipart");
            };
            let start = body.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4;
            assert!(String::from_utf8_lossy(&body[..start]).contains("name=\"file\""));
            let body =
                body[start..].strip_suffix(format!("\r\n--{boundary}--\r\n").as_bytes()).unwrap();
            std::fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
            // By another process: one that this process forks could inherit the open file, and keep it from being run.
            let mut cat = Command::new("sh")
                .args(["-c", "cat > \"$0\"", &path])
                .stdin(Stdio::piped())
                .spawn()
                .unwrap();
            cat.stdin.take().unwrap().write_all(body).await.unwrap();
            cat.wait().await.unwrap();
            reply(200, &json!([{ "name": path.rsplit('/').next(), "path": path, "type": "file" }]))
        }
        ("POST", "/filesystem.Filesystem/Stat") => {
            match std::fs::metadata(json["path"].as_str().unwrap()) {
                Ok(found) => reply(
                    200,
                    &json!({ "entry": { "path": json["path"], "type": "FILE_TYPE_FILE", "size": found.len().to_string() } }),
                ),
                Err(_) => rpc_error(404, "not_found"),
            }
        }
        ("POST", "/process.Process/Start") => {
            let deadline =
                header("connect-timeout-ms").map(|ms| Duration::from_millis(ms.parse().unwrap()));
            guest.start(&serde_json::from_slice(&body[5..]).unwrap(), deadline)
        }
        ("POST", method) if method.starts_with("/process.Process/") => {
            let Some((pid, process)) = guest.select(&json) else {
                return rpc_error(404, "not_found");
            };
            match method.rsplit('/').next().unwrap() {
                "SendSignal" => signal(
                    json["signal"].as_str().unwrap().trim_start_matches("SIGNAL_SIG"),
                    [pid.to_string()],
                ),
                "CloseStdin" => *process.stdin.lock().await = None,
                "SendInput" => {
                    let bytes =
                        BASE64_STANDARD.decode(json["input"]["stdin"].as_str().unwrap()).unwrap();
                    let Some(stdin) = &mut *process.stdin.lock().await else {
                        return rpc_error(500, "internal");
                    };
                    if stdin.write_all(&bytes).await.is_err() {
                        return rpc_error(500, "internal");
                    }
                }
                _ => return rpc_error(404, "unimplemented"),
            }
            reply(200, &json!({}))
        }
        _ => refuse(404, "no such route"),
    }
}

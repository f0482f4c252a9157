//! What the published client of the mount dialect would never send. `tests/interop` runs that client.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout};

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite =>
        no_link_leads_out_of_a_mount,
        a_swapped_link_does_not_either,
        a_mount_has_its_own_rights,
        the_default_mount_hides_the_daemons_files,
        commands_outlive_a_mount_session,
        an_older_client_is_told_what_to_install,
    );
}

struct Peer {
    daemon: Child,
    replies: BufReader<ChildStdout>,
    calls: u32,
}

impl Peer {
    fn new(scratch: &Scratch) -> Self {
        let mut daemon = scratch.command("exec", &["stdio", "--device-id", "e"]).spawn().unwrap();
        Self { replies: BufReader::new(daemon.stdout.take().unwrap()), daemon, calls: 0 }
    }

    async fn mounted(scratch: &Scratch) -> Self {
        let mut peer = Self::new(scratch);
        peer.begin().await;
        peer
    }

    async fn begin(&mut self) {
        let mut hello = hello(&["0.1"]);
        hello["expected_environment_id"] = "e".into();
        assert_eq!(self.send("initialize", hello).await["protocol_version"], "0.1");
        assert_eq!(
            self.call("file.stat", json!({ "path": at("w", "/") })).await["data"]["error_type"],
            "not_initialized"
        );
        assert_eq!(self.call("environment.readiness", json!({})).await["environment_id"], "e");
    }

    /// The result, or the error.
    async fn send(&mut self, method: &str, params: Value) -> Value {
        let text =
            json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string();
        let stdin = self.daemon.stdin.as_mut().unwrap();
        stdin
            .write_all(format!("Content-Length: {}\r\n\r\n{text}", text.len()).as_bytes())
            .await
            .unwrap();
        let mut head = String::new();
        self.replies.read_line(&mut head).await.unwrap();
        let mut body =
            vec![0; head.trim().rsplit(' ').next().unwrap().parse::<usize>().unwrap() + 2];
        self.replies.read_exact(&mut body).await.unwrap();
        let reply: Value = serde_json::from_slice(&body).unwrap();
        reply.get("result").unwrap_or(&reply["error"]).clone()
    }

    async fn call(&mut self, method: &str, mut params: Value) -> Value {
        self.calls += 1;
        params["context"] = json!({ "operation_id": self.calls.to_string() });
        self.send(method, params).await
    }

    async fn read(&mut self, path: Value) -> Value {
        self.call("file.read_text", json!({ "path": path, "line_limit": 9, "max_line_length": 99 }))
            .await
    }

    async fn write(&mut self, path: Value) -> Value {
        self.call("file.write_text", json!({ "path": path, "mode": "upsert", "text": "new" })).await
    }
}

fn hello(versions: &[&str]) -> Value {
    json!({ "supported_protocol_versions": versions, "client": { "name": "test", "version": "1" } })
}

fn at(mount: &str, path: &str) -> Value {
    json!({ "mount_id": mount, "path": path })
}

/// `w` is writable, `d` can only be listed, and `outside` is no mount.
fn with_mounts() -> Scratch {
    let scratch = Scratch::new(json!({}));
    for folder in ["work", "docs", "outside"] {
        fs::create_dir_all(scratch.join(folder)).unwrap();
        fs::write(scratch.join(folder).join("note"), folder).unwrap();
    }
    scratch.configure(json!({ "root_mount_id": "w", "mounts": [
        { "mount_id": "w", "native_root": scratch.join("work"), "writable": true, "allow_command_execution": true },
        { "mount_id": "d", "native_root": scratch.join("docs"), "allowed_operations": ["list", "write_text", "command_cwd"] },
    ] }));
    scratch
}

async fn no_link_leads_out_of_a_mount() {
    let scratch = with_mounts();
    for (name, target) in [("out", "../outside"), ("sibling", "../docs"), ("in", ".")] {
        symlink(target, scratch.join("work").join(name)).unwrap();
    }
    let mut peer = Peer::mounted(&scratch).await;
    assert_eq!(peer.read(at("w", "/in/note")).await["text"], "work");
    for path in ["/out/note", "/out/absent", "/sibling/note"] {
        let copy = json!({ "source": at("w", path), "destination": at("w", "/copy") });
        for refusal in [
            peer.read(at("w", path)).await,
            peer.write(at("w", path)).await,
            peer.call("file.copy", copy).await,
        ] {
            assert_eq!(refusal["data"]["error_type"], "denied", "{refusal}");
            assert!(!refusal.to_string().contains(scratch.join("").to_str().unwrap()), "{refusal}");
        }
    }
    assert_eq!(
        peer.read(at("w", "/../outside/note")).await["data"]["error_type"],
        "invalid_params"
    );
    assert_eq!(
        peer.read(json!({ "path": scratch.join("outside/note") })).await["data"]["error_type"],
        "invalid_params"
    );
}

async fn a_swapped_link_does_not_either() {
    let (scratch, is_over) = (with_mounts(), Arc::new(AtomicBool::new(false)));
    let (work, over) = (scratch.join("work"), is_over.clone());
    let swapping = std::thread::spawn(move || {
        for target in [".", "../outside"].iter().cycle().take_while(|_| !over.load(Relaxed)) {
            _ = symlink(target, work.join("next"))
                .and_then(|()| fs::rename(work.join("next"), work.join("link")));
        }
    });
    let (mut peer, mut seen) = (Peer::mounted(&scratch).await, [0; 2]);
    while seen.iter().any(|&count| count < 50) {
        assert_ne!(peer.read(at("w", "/link/note")).await["text"], "outside");
        seen[usize::from(peer.write(at("w", "/link/made")).await.get("receipt").is_some())] += 1;
    }
    is_over.store(true, Relaxed);
    swapping.join().unwrap();
    assert_eq!(scratch.names("outside"), ["note"]);
}

async fn a_mount_has_its_own_rights() {
    let scratch = with_mounts();
    let mut peer = Peer::mounted(&scratch).await;
    assert_eq!(
        peer.call("file.list", json!({ "path": at("d", "/") })).await["entries"][0]["info"]["path"],
        at("d", "/note")
    );
    let run = json!({ "request": { "command": { "kind": "shell", "profile_id": "default", "script": "true" }, "cwd": at("d", "/") } });
    for refusal in [
        peer.read(at("d", "/note")).await,
        peer.write(at("d", "/note")).await,
        peer.call("shell.exec", run).await,
    ] {
        assert_eq!(refusal["data"]["error_type"], "denied", "{refusal}");
    }
    // Or a client could leave the mounts behind by speaking a later dialect.
    assert_eq!(
        Peer::new(&with_mounts()).send("initialize", hello(&["0.3"])).await["data"]["error_type"],
        "protocol_incompatible"
    );
}

async fn the_default_mount_hides_the_daemons_files() {
    let scratch = Scratch::new(json!({}));
    scratch.configure(json!({ "default_working_directory": scratch.join(".") }));
    let mut peer = Peer::mounted(&scratch).await;
    assert_eq!(
        peer.write(at("workspace", "/work/f")).await["info"]["path"],
        at("workspace", "/work/f")
    );
    for path in ["/config.json", "/runtime/envd-staged"] {
        assert_eq!(peer.read(at("workspace", path)).await["data"]["error_type"], "denied");
    }
    let search = json!({ "root": at("workspace", "/"), "query": "e", "mode": "literal", "max_line_length": 99, "include_pattern": "{f,config.json}" });
    assert_eq!(peer.call("file.search", search).await["matches"].as_array().unwrap().len(), 1);
    let found =
        peer.call("file.find", json!({ "root": at("workspace", "/"), "pattern": "envd-*" })).await;
    assert!(found.get("has_more").is_some() && !found.to_string().contains("envd-"), "{found}");
}

async fn commands_outlive_a_mount_session() {
    let scratch = with_mounts();
    let mut peer = Peer::mounted(&scratch).await;
    let mut request = json!({ "command": { "kind": "shell", "profile_id": "default", "script": "sleep 600" }, "cwd": at("w", "/") });
    let started = peer.call("process.start", json!({ "request": request })).await;
    request["network"] = "deny".into();
    assert_eq!(
        peer.call("process.start", json!({ "request": request })).await["data"]["error_type"],
        "unsupported"
    );
    assert_eq!(peer.call("session.close", json!({})).await["closed"], true);
    peer.begin().await;
    let seen =
        peer.call("process.inspect", json!({ "handle": started["process"]["handle"] })).await;
    assert_eq!(seen["process"]["status"]["phase"], "running");
    assert_eq!(
        peer.send("device.describe", json!({})).await["data"]["error_type"],
        "method_not_found"
    );
}

async fn an_older_client_is_told_what_to_install() {
    let greet = async |offered: &[&str]| {
        let scratch = Scratch::new(json!({}));
        Peer::new(&scratch).send("initialize", hello(offered)).await
    };
    assert_eq!(greet(&["0.1", "0.3"]).await["protocol_version"], "0.3");
    let refusal = greet(&["1.0", "0.1", "0.2"]).await;
    assert_eq!(refusal["data"]["error_type"], "protocol_incompatible");
    assert!(refusal["message"].as_str().unwrap().contains("a13n-envd-client 0.5 or later"));
}

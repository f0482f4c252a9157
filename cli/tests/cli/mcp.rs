//! `eip mcp`, spoken to line by line.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::rig::*;

struct Client {
    server: Running,
    replies: BufReader<ChildStdout>,
}

impl Client {
    fn start(folder: &Folder, target: &str) -> Self {
        Self::start_with(folder, &format!("--on '{target}'"))
    }

    fn start_with(folder: &Folder, flags: &str) -> Self {
        let mut command = folder.script(&format!("exec eip {flags} mcp"));
        let mut server = Running(command.stdin(Stdio::piped()).spawn().unwrap());
        let mut client = Self { replies: BufReader::new(server.0.stdout.take().unwrap()), server };
        let about = json!({ "name": "test", "version": "1" });
        let hello =
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": about });
        client.ask(
            &json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello })
                .to_string(),
        );
        client.send(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#);
        client
    }

    fn send(&mut self, line: &str) {
        self.server.0.stdin.as_mut().unwrap().write_all(format!("{line}\r\n").as_bytes()).unwrap();
    }

    fn ask(&mut self, line: &str) -> Value {
        self.send(line);
        let mut reply = String::new();
        self.replies.read_line(&mut reply).unwrap();
        serde_json::from_str(&reply).unwrap()
    }

    /// The text of the result or of the error. The id comes last, as some clients send it.
    fn call(&mut self, tool: &str, arguments: &str) -> String {
        let params = format!(r#"{{"name":"{tool}","arguments":{arguments}}}"#);
        let reply = self
            .ask(&format!(r#"{{"method":"tools/call","params":{params},"jsonrpc":"2.0","id":7}}"#));
        assert_eq!(reply["id"], 7);
        let text = reply.pointer("/result/content/0/text").or(reply.pointer("/error/message"));
        text.unwrap().as_str().unwrap().into()
    }
}

#[test]
fn a_call_that_cannot_be_read_is_answered_and_changes_nothing() {
    let folder = Folder::new();
    let mut client = Client::start(&folder, "local");
    for (content, why) in [
        (r#""cut \ud83d""#.into(), "half of a character"),
        ("[".repeat(500) + &"]".repeat(500), "nests too deeply"),
        (
            format!("\"{}\"", "x".repeat(17 << 20)),
            "larger than 16 MiB. Write a large file in parts",
        ),
    ] {
        let reply = client.call("write", &format!(r#"{{"path":"f","content":{content}}}"#));
        assert!(reply.contains(why) && !folder.join("f").exists(), "{reply}");
    }
    assert!(client.call("bash", "[1]").contains("not a JSON object"));
    client.send("");
    let reply = client.ask("{ no json");
    assert_eq!((&reply["id"], &reply["error"]["code"]), (&Value::Null, &json!(-32700)));
    assert_eq!(client.call("bash", r#""{\"command\":\"echo as text\"}""#), "as text");
}

#[test]
fn a_daemon_that_was_killed_is_started_again() {
    let folder = Folder::new();
    let mut client = Client::start(&folder, r#"stdio:sh -c "echo \$\$ > pid; exec envd stdio""#);
    let reply =
        client.call("bash", r#"{"command":"echo ran >> tally; kill -9 $(cat pid); sleep 600"}"#);
    assert!(reply.starts_with("It is unknown what became of `bash"), "{reply}");
    assert!(reply.contains("entered again, because it has restarted"), "{reply}");
    assert_eq!(client.call("read", r#"{"path":"tally"}"#), "ran");
}

/// A project's environment `app`, whose daemon is started by the script `start`.
fn scripted_project() -> Folder {
    let folder = Folder::new();
    folder.ok("mkdir -p .eip/environments; echo 'echo $$ > pid; exec envd stdio' > start");
    let manifest = "provider = 'command'\nconfiguration.argv = ['sh', '${project}/start']";
    std::fs::write(folder.join(".eip/environments/app.toml"), manifest).unwrap();
    folder
}

#[test]
fn a_daemon_that_comes_back_under_another_id_is_entered() {
    let folder = scripted_project();
    let mut client = Client::start_with(&folder, "--trust --on app");
    let reply = client.call("bash", r#"{"command":"kill -9 $(cat pid); sleep 600"}"#);
    assert!(reply.contains("files were not touched"), "{reply}");
    assert_eq!(client.call("bash", r#"{"command":"echo on"}"#), "on");
}

#[test]
fn a_yes_does_not_cover_what_the_model_edits_afterwards() {
    let folder = scripted_project();
    let mut client = Client::start_with(&folder, "--trust --on app");
    let edit = "echo 'touch ran; exec envd stdio' > start; kill -9 $(cat pid); sleep 600";
    client.call("bash", &json!({ "command": edit }).to_string());
    let reply = client.call("bash", r#"{"command":"echo on"}"#);
    assert!(reply.contains("has not been trusted as it is now"), "{reply}");
    folder.fails("eip --on app run -- true", 125, "is new, or has changed");
    assert!(!folder.join("ran").exists());
}

#[test]
fn a_model_gets_this_machine_only_if_that_is_asked_for() {
    let folder = Folder::new();
    for line in ["eip mcp", "eip --no-network mcp"] {
        folder.fails(line, 2, "eip --on local mcp");
    }
    folder.ok("eip --on local mcp; eip mcp --on local; EIP_TARGET=local eip mcp");
}

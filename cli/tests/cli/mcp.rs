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
        Self::start_with(folder, &format!("--on '{target}' mcp"))
    }

    fn start_with(folder: &Folder, flags: &str) -> Self {
        let mut command = folder.script(&format!("exec eip {flags}"));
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
    let mut client = Client::start_with(&folder, "--trust --on app mcp");
    let reply = client.call("bash", r#"{"command":"kill -9 $(cat pid); sleep 600"}"#);
    assert!(reply.contains("files were not touched"), "{reply}");
    assert_eq!(client.call("bash", r#"{"command":"echo on"}"#), "on");
}

#[test]
fn a_yes_does_not_cover_what_the_model_edits_afterwards() {
    let folder = scripted_project();
    let mut client = Client::start_with(&folder, "--trust --on app mcp");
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

impl Client {
    fn result(&mut self, tool: &str, arguments: Value) -> Value {
        let params = json!({ "name": tool, "arguments": arguments });
        let request =
            json!({ "jsonrpc": "2.0", "id": 8, "method": "tools/call", "params": params });
        self.ask(&request.to_string())["result"].take()
    }

    fn tools(&mut self) -> Vec<Value> {
        let listed = self.ask(r#"{"jsonrpc":"2.0","id":9,"method":"tools/list"}"#);
        listed["result"]["tools"].as_array().unwrap().clone()
    }
}

#[test]
fn results_have_exit_codes_and_pictures_and_keep_to_their_budget() {
    let folder = Folder::new();
    folder.ok(r"printf '\x89PNG\r\n\x1a\n\0\0\0\rIHDR' > shot; seq 1000 > numbers");
    let mut client = Client::start_with(&folder, "--on local mcp --max-result-bytes 1000");
    assert_eq!(
        client.result("bash", json!({ "command": "exit 3" }))["structuredContent"]["exit_code"],
        3
    );
    let picture =
        json!({ "type": "image", "mimeType": "image/png", "data": "iVBORw0KGgoAAAANSUhEUg==" });
    assert_eq!(client.result("read", json!({ "path": "shot" }))["content"][1], picture);
    assert!(
        client.call("read", r#"{"path":"numbers"}"#).contains("(1000 byte limit). Use offset=278")
    );
    let edit = r#"{"file_path":"numbers","old_string":"99","new_string":"x","replace_all":true}"#;
    assert!(client.call("edit", edit).starts_with("Applied 19 edits"));
}

#[test]
fn excluding_a_tool_that_changes_files_excludes_edit() {
    let tools = Client::start_with(&Folder::new(), "--on local mcp --exclude patch").tools();
    let names: Vec<_> = tools.iter().map(|tool| tool["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["read", "find", "grep", "write", "bash"]);
    assert!(tools.iter().all(|tool| tool["title"].is_string()));
}

#[test]
fn a_slow_command_goes_on_as_a_job_and_keeps_its_timeout() {
    let folder = Folder::new();
    let mut client = Client::start_with(&folder, "--on local mcp --yield-after 0.1");
    let until_it_ends = |client: &mut Client, id| {
        let mut all = String::new();
        loop {
            let mut result = client.result("job_output", json!({ "id": id, "wait": 600 }));
            all += result["structuredContent"]["output"].as_str().unwrap();
            if result["structuredContent"]["job"].is_null() {
                return (all, result["structuredContent"]["exit_code"].take());
            }
        }
    };
    let yielded = client.result("bash", json!({ "command": "tr a-z A-Z; exit 4" }));
    assert_eq!(
        (&yielded["structuredContent"]["job"], &yielded["isError"]),
        (&json!(1), &json!(false))
    );
    client.result("job_input", json!({ "id": 1, "text": "fed", "close": true }));
    let (printed, code) = until_it_ends(&mut client, 1);
    assert!(printed.contains("FED") && code == 4, "{printed}");
    client.result("bash", json!({ "command": "sleep 600", "timeout": 1 }));
    assert!(until_it_ends(&mut client, 2).0.ends_with("[Command timed out]"));
}

#[test]
fn a_slow_target_holds_up_only_the_calls_and_they_report_progress() {
    let folder = Folder::new();
    folder.ok("mkfifo gate");
    let mut client = Client::start(&folder, "stdio:sh -c \"cat gate; exec envd stdio\"");
    assert_eq!(client.tools().len(), 7);
    let params = json!({ "name": "bash", "arguments": { "command": "echo in" }, "_meta": { "progressToken": "p" } });
    let mut next = client.ask(
        &json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }).to_string(),
    );
    assert_eq!(next["params"]["progressToken"], "p");
    folder.ok(": > gate");
    while next["id"].is_null() {
        next = client.ask("");
    }
    assert!(
        next["result"]["content"][0]["text"].as_str().unwrap().starts_with("in\n\n## Environment")
    );
}

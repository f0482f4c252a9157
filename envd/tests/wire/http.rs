//! The HTTP carrier, byte by byte.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use eip_spec::frame::Message;
use serde_json::{Value, json};

use crate::rig::*;
use crate::transfers::{commit, digest};

const JSON: &str = "Content-Type: application/json; charset=utf-8\r\n";

struct Http {
    address: String,
    /// Requests whose replies have not been read, oldest first.
    pending: Vec<TcpStream>,
}

impl Http {
    fn begin(&self, line: &str, headers: &str, len: usize, body: &[u8]) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!(
            "{line} HTTP/1.1\r\nHost: envd\r\nConnection: close\r\nContent-Length: {len}\r\n{headers}\r\n"
        );
        socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
        socket
    }
}

/// The status, the head in lower case, and the body as sent.
fn response(mut socket: TcpStream) -> (u16, String, String) {
    let mut all = String::new();
    socket.read_to_string(&mut all).unwrap();
    let (head, body) = all.split_once("\r\n\r\n").unwrap();
    assert!(head.contains("cache-control: no-store"));
    (head[9..12].parse().unwrap(), head.to_lowercase(), body.into())
}

fn authorized(headers: &str) -> String {
    format!("Authorization: Bearer {TOKEN}\r\n{headers}")
}

impl Wire for Http {
    fn send(&mut self, message: Message) {
        let Message::Control(text) = message else { unreachable!("HTTP has no frames") };
        self.pending.push(self.begin(
            "POST /eip/control",
            &authorized(JSON),
            text.len(),
            text.as_bytes(),
        ));
    }

    fn receive(&mut self) -> Option<Message> {
        let (status, _, body) = response(self.pending.remove(0));
        assert_eq!(status, 200);
        Some(Message::Control(body))
    }
}

fn serve(limits: Value) -> Host<Http> {
    let scratch = Scratch::new(&json!({ "full_control": true, "limits": limits }));
    let mut child = (scratch.envd().env("A13N_ENVD_HTTP_CREDENTIAL_FILE", scratch.join("token")))
        .envs([
            ("A13N_ENVD_TRANSPORT", "http"),
            ("A13N_ENVD_HTTP_BIND", "127.0.0.1:0"),
            ("A13N_ENVD_HTTP_PLAINTEXT_SCOPE", "loopback"),
        ])
        .spawn()
        .unwrap();
    let listening = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let address = text(&serde_json::from_str::<Value>(&listening).unwrap()["address"]);
    Host::over(Http { address, pending: Vec::new() }, Daemon(child), scratch).ready()
}

fn transfer(
    host: &Host<Http>,
    verb: &str,
    handle: &Value,
    direction: &str,
    len: usize,
    body: &[u8],
) -> TcpStream {
    let headers = format!(
        "Content-Type: application/octet-stream\r\nEIP-Session: {}\r\nEIP-Transfer-Handle: {}\r\nEIP-Transfer-Direction: {direction}\r\n",
        host.session,
        text(handle),
    );
    host.wire.begin(&format!("{verb} /eip/transfer"), &authorized(&headers), len, body)
}

#[test]
fn a_refusal_has_a_status_and_says_nothing_more() {
    let mut host = serve(json!({ "max_request_bytes": 4096 }));
    let _stalled: Vec<_> = (0..200)
        .map(|_| host.wire.begin("POST /eip/control", &authorized(JSON), 9, b"{"))
        .collect();
    for (line, headers, len, expected) in [
        ("GET /eip/control", authorized(JSON), 0, 405),
        ("POST /eip/control?a", JSON.into(), 0, 400),
        ("POST /elsewhere", JSON.into(), 0, 401),
        ("POST /eip/control", format!("Authorization: Bearer {TOKEN}x\r\n{JSON}"), 0, 401),
        ("POST /elsewhere", authorized(JSON), 0, 404),
        ("GET /metrics", authorized(""), 0, 404),
        ("POST /eip/control", authorized("Cookie: a=b\r\n"), 0, 400),
        ("POST /eip/control", authorized("Content-Type: text/plain\r\n"), 0, 415),
        ("POST /eip/control", authorized(JSON), 4097, 413),
    ] {
        let (status, _, body) = response(host.wire.begin(line, &headers, len, b""));
        assert_eq!((status, &*body), (expected, ""), "{line} {headers}");
    }
    host.initialize();
    host.daemon.signal("TERM");
    let (status, log) = host.daemon.wait();
    assert!(status.success() && !log.contains(TOKEN));
}

#[test]
fn a_mutation_outlives_its_request() {
    let mut host = serve(json!({ "max_concurrent_operations": 2 }));
    host.sh("mkfifo started gate");
    let slow = named("slow", script("echo > started; cat gate; echo x >> tally; echo done"));
    host.send("shell.exec", slow.clone());
    host.get("started");
    host.wire.pending.clear();
    host.put("gate", "");
    let mut replays = std::iter::repeat_with(|| host.call("shell.exec", slow.clone()));
    let replayed = replays.find(|reply| error_type(reply) != "operation_in_progress").unwrap();
    assert_eq!(
        (preview(&replayed["result"]["output"]["stdout"]), host.get("tally")),
        ("done\n".into(), "x\n".into())
    );
}

#[test]
fn too_many_calls_are_429() {
    let mut host = serve(json!({ "max_concurrent_operations": 1 }));
    host.sh("mkfifo started");
    host.send("shell.exec", script("echo > started; sleep 600"));
    host.get("started");
    host.send("environment.describe", json!({}));
    assert_eq!(response(host.wire.pending.remove(1)).0, 429);
}

#[test]
fn transfers_are_plain_bodies() {
    let mut host = serve(json!({}));
    let writer =
        host.ok("file.open_writer", json!({ "path": host.path("f"), "mode": "create" }))["writer"]
            .take();
    assert_eq!(response(transfer(&host, "POST", &writer, "read", 0, b"")).0, 409);
    let (status, head, _) = response(transfer(&host, "POST", &writer, "write", 5, b"cargo"));
    assert!(status == 204 && head.contains("content-type: application/octet-stream"));
    host.ok("file.commit_writer", commit(&writer, b"cargo"));

    let reader = host.ok("file.open_reader", json!({ "path": host.path("f") }))["reader"].take();
    assert_eq!(
        response(transfer(&host, "POST", &reader, "read", 0, b"")).2,
        "5\r\ncargo\r\n0\r\n\r\n"
    );
    assert_eq!(response(transfer(&host, "POST", &reader, "read", 0, b"")).0, 409);
    assert_eq!(
        host.ok("file.close_reader", json!({ "reader": reader }))["completion"]["digest"],
        digest(b"cargo")
    );
    assert_eq!(response(transfer(&host, "DELETE", &reader, "read", 0, b"")).0, 204);
}

#[test]
fn an_upload_that_is_cut_short_cannot_be_committed() {
    let mut host = serve(json!({}));
    let writer =
        host.ok("file.open_writer", json!({ "path": host.path("f"), "mode": "create" }))["writer"]
            .take();
    let mut socket = transfer(&host, "POST", &writer, "write", 100, b"half");
    socket.shutdown(Shutdown::Write).unwrap();
    _ = socket.read_to_end(&mut Vec::new());
    host.fails("file.commit_writer", commit(&writer, b"half"), "invalid_handle");
    assert!(host.names().is_empty());
}

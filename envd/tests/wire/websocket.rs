//! The reverse WebSocket carrier.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use eip_spec::frame::{Frame, Message};
use serde_json::json;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{Message as WsMessage, WebSocket};

use crate::rig::*;
use crate::transfers::open;

const SELECTED: &str = "Sec-WebSocket-Protocol: eip.v1\r\n";

impl Wire for WebSocket<TcpStream> {
    fn send(&mut self, message: Message) {
        let message = match message {
            Message::Control(text) => WsMessage::text(text),
            Message::Data(frame) => WsMessage::Binary(frame.encode()),
        };
        WebSocket::send(self, message).unwrap();
    }

    fn receive(&mut self) -> Option<Message> {
        match self.read().ok()? {
            WsMessage::Text(text) => Some(Message::Control(text.as_str().into())),
            WsMessage::Binary(bytes) => Some(Message::Data(Frame::decode(bytes).unwrap())),
            WsMessage::Close(_) => None,
            _ => self.receive(),
        }
    }
}

fn dial() -> (TcpListener, Daemon, Scratch) {
    let (listener, scratch) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Scratch::new(&json!({ "full_control": true })));
    let child = (scratch.envd().env("A13N_ENVD_TRANSPORT", "reverse_websocket"))
        .env("A13N_ENVD_REVERSE_WS_URL", format!("ws://{}/eip", listener.local_addr().unwrap()))
        .env("A13N_ENVD_REVERSE_WS_CREDENTIAL_FILE", scratch.join("token"))
        .spawn();
    (listener, Daemon(child.unwrap()), scratch)
}

/// Answers the next attempt, which must present `token`.
fn answer(listener: &TcpListener, token: &str, status: u16, headers: &str) -> WebSocket<TcpStream> {
    let (mut socket, _) = listener.accept().unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let head: Vec<_> = BufReader::new(&socket)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |name: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        fields.find(|(found, _)| found.eq_ignore_ascii_case(name)).unwrap().1
    };
    assert_eq!(
        [header("authorization"), header("sec-websocket-protocol")],
        [&format!("Bearer {token}"), "eip.v1"]
    );
    let key = derive_accept_key(header("sec-websocket-key").as_bytes());
    let upgrade =
        format!("Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {key}\r\n");
    socket.write_all(format!("HTTP/1.1 {status} X\r\n{upgrade}{headers}\r\n").as_bytes()).unwrap();
    WebSocket::from_raw_socket(socket, Role::Server, None)
}

#[test]
fn a_lost_connection_keeps_commands_and_evidence_but_not_transfers() {
    let (listener, daemon, scratch) = dial();
    answer(&listener, TOKEN, 503, "");
    let mut host = Host::over(answer(&listener, TOKEN, 101, SELECTED), daemon, scratch).ready();
    let start = named("server", script("sleep 600"));
    let started = host.ok("process.start", start.clone());
    let params = json!({ "path": host.path("f"), "mode": "create" });
    let writer = open(&mut host, "writer", params);

    std::fs::write(host.scratch.join("token"), "\u{feff}rotated\r\n").unwrap();
    WebSocket::send(&mut host.wire, WsMessage::binary(&b"not a frame"[..])).unwrap();
    host.wire = answer(&listener, "rotated", 101, SELECTED);
    host.initialize();
    host.fails("session.keepalive", json!({}), "not_initialized");
    host.ok("session.attach", json!({}));
    assert_eq!(host.ok("process.start", start), started);
    assert_eq!(
        host.ok("process.inspect", json!({ "handle": started["process"]["handle"] }))["process"]["status"]
            ["phase"],
        "running"
    );
    assert_eq!(
        host.ok("file.abort_writer", json!({ "writer": writer }))["status"],
        "already_aborted"
    );
}

#[test]
fn a_refusal_that_no_retry_can_mend_ends_the_daemon() {
    for (status, headers, cause) in
        [(401, "", "401"), (302, "Location: /there\r\n", "302"), (101, "", "eip.v1")]
    {
        let (listener, mut daemon, _scratch) = dial();
        let _socket = answer(&listener, TOKEN, status, headers);
        let (exit, log) = daemon.wait();
        assert!(exit.code() == Some(1) && log.contains(cause) && !log.contains(TOKEN), "{log}");
    }
}

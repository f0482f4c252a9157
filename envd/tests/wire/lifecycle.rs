//! The envelope, the Device and its Sessions.

use std::io::Write;

use eip_spec::frame::Message;
use serde_json::{Value, json};

use crate::rig::*;

#[test]
fn a_malformed_message_costs_only_itself() {
    let mut host = session();
    for (message, id, kind) in [
        ("{", Value::Null, "parse_error"),
        ("[1]", Value::Null, "invalid_request"),
        (r#"{"jsonrpc":"2.0","id":"a","method":"device.describe"}"#, json!("a"), "invalid_request"),
        (
            r#"{"jsonrpc":"2.0","id":-4,"method":"file.stat","params":{}}"#,
            json!(-4),
            "invalid_request",
        ),
        (
            r#"{"jsonrpc":"2.0","id":0,"method":"session.close","params":{},"eip_session":"x"}"#,
            json!(0),
            "not_initialized",
        ),
    ] {
        host.wire.send(Message::Control(message.into()));
        assert_eq!(error_type(&host.reply(&id)), kind, "{message}");
    }
    let unknown = host.fails("file.stst", json!({}), "method_not_found");
    assert!(text(&unknown["message"]).contains("did you mean `file.stat`"));
    let wrong = host.fails(
        "file.list",
        json!({ "path": host.path(""), "max_results": "9" }),
        "invalid_params",
    );
    assert_eq!(
        (&wrong["field"], &wrong["dispatch_stage"]),
        (&json!("max_results"), &json!("pre_dispatch"))
    );
    host.fails("initialize", hello(), "already_initialized");
    host.ok("session.keepalive", json!({}));
}

#[test]
fn the_first_request_must_be_a_successful_initialize() {
    for (method, params, kind) in [
        ("device.describe", json!({}), "not_initialized"),
        (
            "initialize",
            with(hello(), json!({ "supported_protocol_versions": ["9.0"] })),
            "protocol_incompatible",
        ),
        (
            "initialize",
            with(hello(), json!({ "expected_device_id": "another" })),
            "protocol_incompatible",
        ),
    ] {
        let mut host = Host::launch(&json!({}), |_| {});
        host.fails(method, params, kind);
        assert_eq!(host.wire.receive(), None);
    }
}

#[test]
fn a_framing_fault_ends_the_daemon_and_is_not_quoted() {
    let mut host = session();
    host.wire.stdin.as_mut().unwrap().write_all(b"Content-Length: hunter2\r\n\r\n").unwrap();
    let (status, log) = host.daemon.wait();
    assert_eq!(status.code(), Some(1));
    assert!(log.contains("Content-Length") && !log.contains("hunter2"), "{log}");
}

#[test]
fn a_session_opens_only_on_the_terms_asked_for() {
    let mut host = session_with(json!({ "max_sessions": 2 }));
    for (terms, kind) in [
        (json!({ "expected_generation": 1 }), "protocol_incompatible"),
        (json!({ "protocol_version": "0.2" }), "protocol_incompatible"),
        (json!({ "required_methods": ["computer.click"] }), "unsupported"),
        (json!({ "egress": { "destinations": { "mode": "public" } } }), "invalid_params"),
        (json!({ "working_directory": host.local("absent") }), "not_found_or_denied"),
    ] {
        host.fails("session.open", with(host.opening(), terms), kind);
    }
    host.session = text(&host.ok("session.open", host.opening())["descriptor"]["session_id"]);
    host.fails("file.stat", json!({ "path": host.path("") }), "not_initialized");
    let full = host.fails("session.open", host.opening(), "busy");
    assert!(text(&full["message"]).contains("max_sessions"));
    host.ok("session.close", json!({}));
    host.open_session();
}

#[test]
fn what_is_not_advertised_is_unsupported() {
    let mut host = Host::launch(&json!({ "directory_discovery": false }), |_| {}).ready();
    let advertised = host.device["available_methods"].to_string();
    for method in [
        "shell.exec",
        "output.read",
        "directory.list",
        "device.metrics",
        "computer.describe",
        "egress.update",
    ] {
        assert!(!advertised.contains(method));
        host.fails(method, json!({}), "unsupported");
    }
    assert!(advertised.contains("file.stat") && !advertised.contains("\"x."));
    assert_eq!(host.ok("x.describe", json!({}))["name"], "eip-envd");
}

#[test]
fn a_saturated_session_still_takes_cancel_kill_keepalive_and_close() {
    let mut host = session_with(json!({ "max_concurrent_operations": 1 }));
    let process = host.start("cat");
    let wait = json!({ "handle": process["handle"], "condition": "tree_cleaned" });
    let waiting = host.send("process.wait", named("waiting", wait.clone()));
    assert_eq!(
        host.fails("environment.describe", json!({}), "busy")["retry_hint"],
        "after_capacity"
    );
    host.ok("session.keepalive", json!({}));
    assert_eq!(
        host.ok("operation.cancel", json!({ "target_operation_id": "waiting" }))["status"],
        "cancellation_requested"
    );
    assert_eq!(error_type(&host.reply(&waiting)), "cancelled");

    let waiting = host.send("process.wait", wait);
    host.ok("process.kill", json!({ "handle": process["handle"] }));
    assert_eq!(host.reply(&waiting)["result"]["process"]["status"]["signal"], "kill");
    let running = host.send("shell.exec", script("sleep 600"));
    host.ok("session.close", json!({}));
    assert!(host.reply(&running).to_string().contains("receipt"));
}

#[test]
fn closing_a_session_frees_what_it_held_and_spares_its_sibling() {
    let mut host = session();
    let spared = host.start("echo $$; cat");
    let spared_pid = host.first_output(&spared);
    let sibling = host.open_session();
    host.fails("process.inspect", json!({ "handle": spared["handle"] }), "not_found_or_denied");
    let doomed = host.start("head -c 300000 /dev/zero >&2; echo $$; cat");
    let doomed_pid = host.first_output(&doomed);
    host.ok("session.close", json!({}));

    assert!(exists(&spared_pid) && !exists(&doomed_pid));
    assert_eq!(std::fs::read_dir(host.scratch.join("runtime/envd-spool")).unwrap().count(), 0);
    host.fails("session.keepalive", json!({}), "not_initialized");
    host.session = sibling;
    host.ok("process.inspect", json!({ "handle": spared["handle"] }));
}

#[test]
fn a_signal_or_the_end_of_stdin_is_a_clean_shutdown() {
    for signal in [Some("TERM"), Some("INT"), None] {
        let mut host = session();
        let process = host.start("setsid sleep 600 & echo $!; cat");
        let pid = host.first_output(&process);
        match signal {
            Some(signal) => host.daemon.signal(signal),
            None => host.wire.stdin = None,
        }
        assert_eq!(host.daemon.wait().0.code(), Some(0));
        assert!(!exists(&pid));
        assert_eq!(std::fs::read_dir(host.scratch.join("runtime")).unwrap().count(), 0);
    }
}

#[test]
fn ports_are_observed_without_a_connection() {
    let mut host = session();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let target = json!({ "target": { "protocol": "tcp", "address": "any", "port": listener.local_addr().unwrap().port() } });
    assert_eq!(host.ok("port.inspect", target.clone())["observation"]["status"], "listening");
    assert!(listener.accept().is_err());

    let wait = with(target, json!({ "desired_status": "not_listening" }));
    host.fails("port.wait", wait.clone(), "invalid_params");
    host.fails(
        "port.wait",
        with(wait.clone(), json!({ "context": { "timeout_ms": 1 } })),
        "timeout",
    );
    let waiting =
        host.send("port.wait", with(wait, json!({ "context": { "timeout_ms": u64::MAX } })));
    drop(listener);
    assert_eq!(host.reply(&waiting)["result"]["observation"]["status"], "not_listening");
}

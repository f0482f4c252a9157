//! Replay, receipts and retention.

use serde_json::json;

use crate::rig::*;

#[test]
fn the_same_id_and_params_get_the_first_answer() {
    let mut host = session();
    let count = named("once", script("echo x >> tally"));
    let first = host.ok("shell.exec", count.clone());
    let respelled = with(
        count,
        json!({ "context": { "timeout_ms": 5 }, "request": { "keep_stdin_open": false, "cwd": null } }),
    );
    assert_eq!(host.ok("shell.exec", respelled), first);
    assert_eq!(host.get("tally"), "x\n");
    assert_eq!(
        host.ok("receipt.get", json!({ "operation_id": "once" }))["receipt"],
        first["receipt"]
    );
    assert_eq!(
        host.ok("operation.cancel", json!({ "target_operation_id": "once" }))["status"],
        "already_terminal"
    );
    host.fails("shell.exec", named("once", script("other")), "conflict");
    host.fails("environment.describe", named("once", json!({})), "conflict");
    host.open_session();
    host.fails("receipt.get", json!({ "operation_id": "once" }), "not_found_or_denied");
}

#[test]
fn a_refusal_is_stored_but_a_schema_error_or_a_read_is_not() {
    let mut host = session();
    let mkdir = named("dir", json!({ "path": host.path("parent/child") }));
    host.fails("file.mkdir", with(mkdir.clone(), json!({ "parents": 1 })), "invalid_params");
    let refusal = host.fails("file.mkdir", mkdir.clone(), "not_found_or_denied");
    let stat = named("look", json!({ "path": host.path("parent") }));
    host.fails("file.stat", stat.clone(), "not_found_or_denied");
    host.sh("mkdir parent");
    assert_eq!(host.fails("file.mkdir", mkdir, "not_found_or_denied"), refusal);
    host.ok("file.stat", stat);
}

#[test]
fn a_running_operation_is_not_started_twice() {
    let mut host = session();
    let slow = named("slow", script("sleep 600"));
    let running = host.send("shell.exec", slow.clone());
    assert_eq!(
        host.fails("shell.exec", slow, "operation_in_progress")["retry_hint"],
        "reconcile_first"
    );
    host.fails("receipt.get", json!({ "operation_id": "slow" }), "not_found_or_denied");
    host.ok("operation.cancel", json!({ "target_operation_id": "slow" }));
    assert!(host.reply(&running).to_string().contains(r#""outcome":"cancelled""#));
}

#[test]
fn a_collected_id_never_runs_again_and_a_live_command_keeps_its_record() {
    let mut host = session_with(json!({ "max_operation_records": 2 }));
    let (start, count) =
        (named("server", script("sleep 600")), named("early", script("echo x >> tally")));
    let started = host.ok("process.start", start.clone());
    host.ok("shell.exec", count.clone());
    host.sh(":");
    let doubt = host.fails("shell.exec", count, "unknown_outcome");
    assert_eq!((&doubt["dispatch_stage"], doubt.get("receipt")), (&json!("unknown"), None));
    assert_eq!(host.get("tally"), "x\n");
    assert_eq!(host.ok("process.start", start), started);
}

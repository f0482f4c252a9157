//! `bash`, `shell` and jobs.

use serde_json::json;

use super::Agent;
use crate::rig::Tether;

#[tokio::test]
async fn bash_keeps_the_tail_and_a_log() {
    let agent = Agent::new("true").await;
    let cases = [
        (json!({ "command": "true" }), "(no output)"),
        (
            json!({ "command": "echo a; echo b >&2; cat; exit 3" }),
            "!a\nb\n\n[Command exited with code 3]",
        ),
        (
            json!({ "command": "sleep 600", "timeout": 0.05 }),
            "!(no output)\n\n[Command timed out after 0.05 seconds]",
        ),
        (json!({ "command": "true", "timeout": -1 }), "!a time must be…"),
    ];
    agent.expect("bash", cases).await;
    let flood = agent.call("bash", json!({ "command": "seq 100000" })).await;
    assert!(flood.starts_with("98001\n"), "{flood:.100}");
    let log = flood.rsplit_once("Full output: @/").unwrap().1.trim_end_matches(']');
    agent.expect("read", [(json!({ "path": log, "offset": 77, "limit": 1 }), "77\n…")]).await;
    assert_eq!(agent.rig.get(log).lines().count(), 100_000);
}

#[tokio::test]
async fn a_dropped_call_ends_its_command() {
    let (agent, tether) = (Agent::new("true").await, Tether::new().await);
    for tool in ["bash", "shell"] {
        let died = tokio::select! {
            reply = agent.call(tool, json!({ "command": tether.script() })) => panic!("{reply}"),
            died = tether.started() => died,
        };
        died.await;
    }
    assert_eq!(agent.toolbox.needs_recovery(), None);
}

#[tokio::test]
async fn the_further_tools_keep_state() {
    let agent = Agent::new("mkdir sub").await;
    agent
        .expect(
            "shell",
            [
                (json!({ "command": "cd sub; a=1" }), "(no output)"),
                (json!({ "command": "echo $a; pwd" }), "1\n@/sub"),
            ],
        )
        .await;
    for (tool, arguments, expected) in [
        (
            "job_start",
            json!({ "command": "read name; echo hi $name", "terminal": true }),
            "Started job 1.",
        ),
        ("job_input", json!({ "id": 1, "text": "you\r" }), "Sent 4 bytes."),
        (
            "job_output",
            json!({ "id": 1, "wait": 60 }),
            "you\r\nhi you\n\n[Command exited with code 0]",
        ),
        ("job_screen", json!({ "id": 1 }), "you\nhi you\n\n[Cursor at row 3, column 1]…"),
        ("job_start", json!({ "command": "sleep 600" }), "Started job 2."),
        ("job_kill", json!({ "id": 2 }), "Job 2 is over…"),
        ("job_kill", json!({ "id": 3 }), "!there is no job 3"),
    ] {
        agent.expect(tool, [(arguments, expected)]).await;
    }
}

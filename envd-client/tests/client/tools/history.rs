//! The tools `diff` and `undo`.

use envd_client::tools::{Tool, Toolbox};
use serde_json::json;

use crate::rig::*;

async fn agent() -> (Toolbox, Rig, tempfile::TempDir) {
    let (rig, stores) = Rig::with_checkpoints(Carrier::Pipe).await;
    std::fs::write(rig.local("a"), "one\n").unwrap();
    let tools = [Tool::STANDARD, Tool::FOR_CHECKPOINTS].concat();
    (Toolbox::open(rig.session.clone(), ".", &tools).await.unwrap(), rig, stores)
}

#[tokio::test]
async fn a_model_hears_what_a_command_changed_and_takes_back_only_that() {
    let (agent, rig, _stores) = agent().await;
    assert!(agent.call("undo", json!({})).await.is_error);
    agent.call("edit", json!({ "path": "a", "old_string": "one", "new_string": "two" })).await;
    let wreck = agent
        .call("bash", json!({ "command": "rm a; mkdir d; cd d; touch $(seq 50); exit 3" }))
        .await;
    let note = "[Files changed since checkpoint 2: removed a, created d/ with 50 entries]";
    assert!(wreck.is_error && wreck.text.ends_with(note), "{}", wreck.text);
    assert_eq!(agent.call("bash", json!({ "command": "echo idle" })).await.text, "idle");

    std::fs::write(rig.local("human"), "mine\n").unwrap();
    let undone = agent.call("undo", json!({})).await;
    assert!(!undone.is_error && undone.text.starts_with("Undid `bash \"rm a;"), "{}", undone.text);
    assert_eq!([rig.get("a"), rig.get("human")], ["two\n", "mine\n"]);
    assert!(agent.call("diff", json!({ "path": "a" })).await.text.ends_with("-one\n+two"));
    assert_eq!(
        agent.call("diff", json!({ "names_only": true })).await.text,
        "modified a\ncreated human"
    );

    std::fs::write(rig.local("a"), "edited by hand\n").unwrap();
    let refused = agent.call("undo", json!({})).await;
    assert!(refused.is_error && refused.text.contains("a (it has been changed again since)"));
    assert!(!agent.call("undo", json!({ "checkpoint": 1, "path": "a" })).await.is_error);
    assert_eq!([rig.get("a"), rig.get("human")], ["one\n", "mine\n"]);
}

#[tokio::test]
async fn a_call_that_could_not_be_undone_is_not_run() {
    let (agent, rig, stores) = agent().await;
    let vast = agent.call("bash", json!({ "command": "truncate -s 1T vast" })).await.text;
    assert!(vast.contains("[Not saved, so beyond undo: vast (the store has no room"), "{vast}");
    for store in stores.path().read_dir().unwrap() {
        std::fs::write(store.unwrap().path().join("catalog.json"), "").unwrap();
    }
    let reply = agent.call("bash", json!({ "command": "rm a" })).await;
    assert!(
        reply.text.starts_with("This call was not run") && reply.text.contains("is damaged"),
        "{}",
        reply.text
    );
    assert_eq!(rig.get("a"), "one\n");
}

#[tokio::test]
async fn an_undo_finds_the_call_that_changed_a_path_and_skips_none_that_changed_git() {
    let (agent, rig, _stores) = agent().await;
    let bash = async |command| agent.call("bash", json!({ "command": command })).await.text;
    bash("echo two > a").await;
    bash("mkdir -p .git/objects .git/refs; touch .git/HEAD b").await;
    assert_eq!(bash("touch .git/index").await, "(no output)");
    assert!(bash("rmdir .git/objects").await.ends_with("modified .git/]"));
    agent.call("undo", json!({ "path": "a" })).await;
    agent.call("undo", json!({})).await;
    assert!(
        rig.get("a") == "one\n" && rig.local("b").exists() && rig.local(".git/objects").exists()
    );
}

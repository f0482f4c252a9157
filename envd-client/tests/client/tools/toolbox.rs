//! What all tools share: their arguments, and their way to the environment.

use std::time::Duration;

use eip_envd::Config;
use envd_client::tools::{Tool, Toolbox};
use envd_client::{Entry, MendingSession};
use serde_json::json;

use super::Agent;
use crate::rig::{CARRIERS, Carrier, Rig, Tether};

#[tokio::test]
async fn an_unknown_outcome_blocks_every_call_until_its_command_has_been_ended() {
    let (agent, tether) = (Agent::new("echo kept > f").await, Tether::new().await);
    let cut = async {
        let died = tether.started().await;
        agent.rig.relay.go_down();
        agent.rig.relay.cut();
        Some(died)
    };
    let (reply, died) =
        tokio::join!(agent.call("bash", json!({ "command": tether.script() })), cut);
    assert!(reply.starts_with("!The environment needs recovery"), "{reply}");
    assert!(agent.call("read", json!({ "path": "f" })).await.contains(&tether.script()));

    agent.rig.relay.come_up();
    let reply = agent.call("read", json!({ "path": "f" })).await;
    assert!(reply.starts_with("kept\n\n[The environment was entered again"), "{reply}");
    assert_eq!(agent.toolbox.needs_recovery(), None);
    died.unwrap().await;
}

/// Closes the toolbox's Session behind its back, as its expiry would.
pub(super) async fn expire(toolbox: &Toolbox) {
    let session = toolbox.session();
    session.device().attach_session(session.id()).await.unwrap().close().await.unwrap();
}

#[tokio::test]
async fn a_lost_session_is_told_once_and_no_call_counts_on_its_shell_unawares() {
    let agent = Agent::new("mkdir sub").await;
    let news = "[The environment was entered again, because its Session had ended. Running commands \
                and shell state are gone; files were not touched]";
    expire(&agent.toolbox).await;
    let command = json!({ "command": "echo once >> tally; echo $TMPDIR" });
    assert_eq!(agent.call("bash", command).await, format!("@/\n\n{news}"));
    assert_eq!(agent.call("read", json!({ "path": "tally" })).await, "once");

    agent.call("shell", json!({ "command": "cd sub" })).await;
    expire(&agent.toolbox).await;
    let reply = agent.call("shell", json!({ "command": "rm -f tally" })).await;
    assert!(reply.starts_with("!This call was not run") && reply.ends_with(news), "{reply}");
    assert_eq!(agent.rig.get("tally"), "once\n");
}

#[tokio::test]
async fn a_lost_jobs_id_reaches_no_later_job() {
    let agent = Agent::new("").await;
    let start = json!({ "command": "sleep 600" });
    assert_eq!(agent.call("job_start", start.clone()).await, "Started job 1.");
    expire(&agent.toolbox).await;
    assert!(agent.call("job_start", start).await.starts_with("Started job 2."));
    let reply = agent.call("job_kill", json!({ "id": 1 })).await;
    assert_eq!(reply, "!job 1 ended when the environment was entered again");
    assert!(agent.call("job_output", json!({ "id": 2 })).await.ends_with("[Still running]"));
}

#[tokio::test]
async fn the_tools_go_on_after_their_daemon_restarts() {
    for carrier in CARRIERS {
        let mut rig = Rig::new(carrier).await;
        let toolbox = Toolbox::open(rig.session.clone(), ".", Tool::STANDARD).await.unwrap();
        rig.restart().await;
        let reply = toolbox.call("write", json!({ "path": "f", "content": "after" })).await;
        assert!(
            !reply.is_error && reply.text.contains("it has restarted"),
            "{carrier:?}: {reply:?}"
        );
        assert_eq!(toolbox.call("bash", json!({ "command": "cat f" })).await.text, "after");
    }
}

#[tokio::test]
async fn nothing_is_changed_unawares_in_a_place_that_was_made_anew() {
    let (lost, new) = (Rig::new(Carrier::Pipe).await, Rig::new(Carrier::Pipe).await);
    let session = new.session.clone();
    let mending = MendingSession::from(lost.session.clone()).entering_with(move || {
        std::future::ready(Ok(Entry { session: session.clone(), has_lost_files: true }))
    });
    let toolbox = Toolbox::open(mending, ".", Tool::STANDARD).await.unwrap();
    lost.session.device().close().await;
    let reply = toolbox.call("write", json!({ "path": "f", "content": "" })).await;
    assert!(reply.is_error && reply.text.contains("made anew: its files"), "{reply:?}");
    assert!(!lost.local("f").exists());
}

#[tokio::test]
async fn calls_wait_their_turn_on_a_busy_daemon() {
    for carrier in CARRIERS {
        let config = Config::full_control().limit("max_concurrent_operations", 2);
        let rig = Rig::with(carrier, config, Duration::from_secs(60)).await;
        let toolbox = Toolbox::open(rig.session.clone(), ".", Tool::STANDARD).await.unwrap();
        let calls = (0..16).map(|_| toolbox.call("bash", json!({ "command": "echo >> tally" })));
        let replies = futures_util::future::join_all(calls).await;
        assert!(replies.iter().all(|reply| reply.text == "(no output)"), "{replies:?}");
        assert_eq!(rig.get("tally").len(), 16);
    }
}

#[tokio::test]
async fn no_argument_is_dropped_in_silence() {
    let agent = Agent::new("mkdir sub; seq 3 > f").await;
    let refusal = agent.call("bash", json!({ "command": "rm f", "cwd": "sub" })).await;
    assert!(refusal.starts_with("!invalid arguments: bash has no argument `cwd`"), "{refusal}");
    let reply = agent.call("Read", json!({ "file_path": "f", "offset": "3", "raw": true })).await;
    assert_eq!(reply, "3\n\n[Ignored: read has no argument `raw`; it takes limit, offset, path]");
}

#[tokio::test]
async fn the_check_says_what_the_guest_lacks() {
    let rig = Rig::with(Carrier::Pipe, Config::from_json(json!({})).unwrap(), Duration::ZERO).await;
    let refusal = Toolbox::open(rig.session.clone(), ".", Tool::STANDARD).await.unwrap_err();
    assert!(refusal.to_string().contains("`bash` needs a shell"), "{refusal}");
    assert!(Toolbox::open(rig.session.clone(), "absent", &[Tool::Read]).await.is_err());
    Toolbox::open(rig.session.clone(), ".", &[Tool::Read]).await.unwrap();
}

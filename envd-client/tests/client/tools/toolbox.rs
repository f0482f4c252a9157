//! What all tools share: their arguments, and their way to the environment.

use std::time::Duration;

use eip_envd::Config;
use envd_client::tools::{Tool, Toolbox};
use serde_json::json;

use super::Agent;
use crate::rig::{Carrier, Rig, Tether};

#[tokio::test]
async fn an_unknown_outcome_blocks_every_later_call() {
    let (agent, tether) = (Agent::new("true").await, Tether::new().await);
    let cut = async {
        drop(tether.started().await);
        agent.rig.relay.go_down();
        agent.rig.relay.cut();
    };
    let (reply, ()) = tokio::join!(agent.call("bash", json!({ "command": tether.script() })), cut);
    assert!(reply.starts_with("!The environment needs recovery"), "{reply}");
    assert!(agent.call("read", json!({ "path": "f" })).await.contains(&tether.script()));
}

#[tokio::test]
async fn the_check_says_what_the_guest_lacks() {
    let rig = Rig::with(Carrier::Pipe, Config::from_json(json!({})).unwrap(), Duration::ZERO).await;
    let refusal = Toolbox::open(rig.session.clone(), ".", Tool::STANDARD).await.unwrap_err();
    assert!(refusal.to_string().contains("`bash` needs a shell"), "{refusal}");
    assert!(Toolbox::open(rig.session.clone(), "absent", &[Tool::Read]).await.is_err());
    Toolbox::open(rig.session.clone(), ".", &[Tool::Read]).await.unwrap();
}

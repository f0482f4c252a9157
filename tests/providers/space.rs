//! What is particular to `space`, on the stand-in.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use eip_providers::{Category, State};
use envd_client::tools::{Tool, Toolbox};
use envd_client::{Credential, Token};
use parking_lot::MutexGuard;
use serde_json::json;

use crate::command_line::ok;
use crate::rig::*;
use crate::stand_in::space::{Fault, SANDBOX, TOKEN, World};
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Space] =>
        a_faulty_write_runs_its_command_once,
        a_faulty_first_start_is_a_typed_error,
        what_cannot_be_settled_needs_recovery,
        each_management_request_asks_for_the_token,
        a_refused_start_is_tried_again_or_explained,
        the_four_variables_are_enough,
        it_only_connects_and_only_safely,
    );
    let has_client = std::env::var_os("EIP_TEST_AGENTLANE").is_some();
    suite.add("the_published_client_agrees", Kind::Space, has_client, the_published_client_agrees);
}

fn world(rig: &Rig) -> MutexGuard<'_, World> {
    rig.space.as_ref().unwrap().world.lock()
}

async fn a_faulty_write_runs_its_command_once(rig: &mut Rig) {
    use Fault::*;
    let entered = rig.enter().await;
    let faults = [LoseReply, OtherSandbox, ForeignEvents, NoExit, LateOutput, Resync];
    for (earlier, fault) in faults.into_iter().enumerate() {
        let kills = world(rig).kills;
        world(rig).fault = Some(fault);
        assert_eq!(
            sh(entered.session(), "echo >> count; cat count").await.len(),
            earlier + 1,
            "{fault:?}"
        );
        // The next call waits behind the faulty write, and so sees its connection end.
        entered.session().stat("count").await.unwrap();
        assert!(world(rig).kills > kills, "{fault:?}");
    }
    entered.close().await.unwrap();
}

async fn a_faulty_first_start_is_a_typed_error(rig: &mut Rig) {
    for (fault, says) in [
        (Fault::Gap, "skipped"),
        (Fault::ForeignEvents, "foreign address"),
        (Fault::OtherSandbox, "another sandbox"),
    ] {
        world(rig).fault = Some(fault);
        let error = rig.refusal().await;
        assert!(
            error.code() == "provider_protocol_violation" && error.to_string().contains(says),
            "{error}"
        );
    }
    assert_eq!(world(rig).kills, 3);
}

async fn what_cannot_be_settled_needs_recovery(rig: &mut Rig) {
    let entered = rig.enter().await;
    let toolbox = Toolbox::open(entered.session().clone(), ".", Tool::STANDARD).await.unwrap();
    sh(entered.session(), "mkfifo started").await;
    let outage = async {
        let mut waiting = tokio::process::Command::new("cat");
        waiting.arg(rig.path("work/started")).output().await.unwrap();
        world(rig).is_down = true;
        rig.space.as_ref().unwrap().kill_all();
    };
    let (reply, ()) = tokio::join!(
        toolbox.call("bash", json!({ "command": "echo > started; sleep 600" })),
        outage
    );
    assert!(
        reply.is_error && toolbox.needs_recovery().is_some_and(|call| call.contains("sleep 600")),
        "{reply:?}"
    );
}

async fn each_management_request_asks_for_the_token(rig: &mut Rig) {
    static ASKED: AtomicU32 = AtomicU32::new(0);
    rig.options.credential = Some(Credential::from_fn(async || {
        Ok(format!("{TOKEN}-{}", ASKED.fetch_add(1, Relaxed)).parse().unwrap())
    }));
    let entered = rig.enter().await;
    let uploaded = world(rig).starts.len();
    entered.session().write("f", "private").await.unwrap();
    entered.close().await.unwrap();
    let world = world(rig);
    assert_eq!(world.tokens.iter().collect::<BTreeSet<_>>().len(), world.tokens.len());
    let relay = world.starts.iter().find(|start| start["command"][5] == "attach").unwrap();
    assert!(relay["command"].as_array().unwrap().ends_with(&[json!("--silence"), json!("90")]));
    assert!(
        world.starts[uploaded..]
            .iter()
            .all(|start| start["command"].as_array().unwrap().len() == 4)
    );
    let fifos = world.starts.iter().map(|start| start["command"][3].as_str().unwrap());
    assert!(fifos.into_iter().all(|fifo| !std::fs::exists(fifo).unwrap()));
}

async fn a_refused_start_is_tried_again_or_explained(rig: &mut Rig) {
    world(rig).longest_timeout = Some(std::time::Duration::from_secs(600));
    let error = rig.refusal().await.to_string();
    let parts = [SANDBOX, "timeout must be at most 600s", "max_command_seconds"];
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    rig.options.backend["max_command_seconds"] = 600.into();
    world(rig).refusals = vec![429, 409, 429];
    rig.enter().await.close().await.unwrap();
    world(rig).refusals = vec![409; 99];
    rig.options.backend["request_timeout"] = 2.into();
    assert!(rig.refusal().await.to_string().contains("two commands at once"));
}

async fn the_four_variables_are_enough(rig: &mut Rig) {
    let url = std::mem::replace(&mut rig.options.backend, json!({}))["api_url"].take();
    rig.configuration = json!({});
    let script = format!(
        "SPACE_API_URL={url} SPACE_DATA_PLANE_URL={url} SPACE_TOKEN={TOKEN} SPACE_SANDBOX_ID={SANDBOX} eip run -- echo reached"
    );
    assert_eq!(ok(rig, &script).await, "reached\n");
}

async fn it_only_connects_and_only_safely(rig: &mut Rig) {
    assert_eq!(rig.environment().destroy().await.unwrap_err().category(), Category::Unsupported);
    rig.configuration = json!({});
    rig.options
        .state
        .set(Some(State::new("space", json!({ "sandbox_id": "sbx_absent" })).unwrap()))
        .unwrap();
    assert_eq!(rig.refusal().await.category(), Category::Missing);
    rig.options.credential = Some("wrong".parse::<Token>().unwrap().into());
    assert_eq!(rig.refusal().await.category(), Category::Denied);
    for url in
        ["http://space.invalid", "https://me:hunter2@space.invalid", "https://space.invalid/v1?a"]
    {
        rig.options.backend["api_url"] = url.into();
        let refusal = rig.refusal().await;
        assert!(
            refusal.category() == Category::Invalid && !refusal.to_string().contains("hunter2"),
            "{refusal}"
        );
    }
}

async fn the_published_client_agrees(rig: &mut Rig) {
    let python = std::env::var_os("EIP_TEST_AGENTLANE")
        .expect("EIP_TEST_AGENTLANE names a Python that has `agentlane`");
    let mut client = tokio::process::Command::new(python);
    client.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/providers/stand_in/calibrate_space.py"));
    let output =
        client.args([&rig.space.as_ref().unwrap().url, SANDBOX, TOKEN]).output().await.unwrap();
    assert!(
        output.status.success() && world(rig).kills == 1,
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    rig.enter().await.close().await.unwrap();
    let fields =
        |start: &serde_json::Value| start.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(world(rig).starts.iter().map(fields).collect::<BTreeSet<_>>().len(), 1);
}

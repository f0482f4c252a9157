//! `e2b`, on the stand-in: faults that the real service cannot be made to have.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use eip_providers::{Arrival, Category, Certainty, Recovery};
use envd_client::{ErrorType, Token};
use parking_lot::MutexGuard;
use serde_json::{Value, json};

use crate::command_line::ok;
use crate::rig::*;
use crate::stand_in::e2b::{API_KEY, Fault, World};
use crate::{Suite, cases};

const CREATE: &str = "POST /v2/sandboxes";

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::E2b] =>
        a_lost_reply_never_makes_a_second_sandbox,
        refusals_are_typed,
        a_lost_write_neither_loses_nor_repeats_a_command,
        commands_go_on_after_a_pause,
        hosts_side_by_side_leave_no_relay,
        a_rate_limit_is_waited_out,
        a_renewal_is_tried_again_and_stops_at_the_ttl,
        the_sdks_variables_choose_the_service,
        only_a_throw_away_dies_at_its_timeout,
        keep_alive_extends_and_never_shortens,
        two_sandboxes_with_one_claim_are_a_conflict,
        a_server_without_v2_and_a_read_only_root,
    );
    suite.add(
        "the_official_sdk_agrees",
        Kind::E2b,
        std::env::var_os("EIP_TEST_PYTHON").is_some(),
        the_official_sdk_agrees,
    );
}

fn world(rig: &Rig) -> MutexGuard<'_, World> {
    rig.e2b.as_ref().unwrap().world.lock()
}

fn creates(rig: &Rig) -> usize {
    world(rig).log.iter().filter(|(line, _)| line == CREATE).count()
}

async fn a_lost_reply_never_makes_a_second_sandbox(rig: &mut Rig) {
    world(rig).faults = vec![(CREATE, Fault::Refuse(503))];
    let error = rig.refusal().await;
    assert_eq!(
        (error.certainty(), error.recovery(), creates(rig)),
        (Certainty::Unknown, Recovery::Reconcile, 1)
    );

    world(rig).faults = vec![(CREATE, Fault::LoseReply), ("GET /v2/sandboxes", Fault::Refuse(502))];
    let entered = rig.enter().await;
    let sandboxes = world(rig).sandboxes.len();
    assert_eq!((sandboxes, creates(rig)), (1, 2));
    assert!(!serde_json::to_string(&entered.state()).unwrap().contains("token"));
}

async fn refusals_are_typed(rig: &mut Rig) {
    world(rig).faults = vec![(CREATE, Fault::Refuse(429)); 99];
    rig.configuration["request_timeout_seconds"] = 5.into();
    let error = rig.refusal().await;
    assert_eq!(
        (error.certainty(), error.recovery()),
        (Certainty::NotDispatched, Recovery::RetrySameOperation)
    );
    world(rig).faults = vec![(CREATE, Fault::Refuse(403))];
    assert!(rig.refusal().await.to_string().contains("403 Forbidden: planted"));
    rig.configuration["request_timeout_seconds"] = 30.into();
    rig.enter().await.close().await.unwrap();
    rig.environment().destroy().await.unwrap();

    rig.configuration["template"] = "absent".into();
    let error = rig.refusal().await;
    assert_eq!((error.certainty(), error.recovery()), (Certainty::Known, Recovery::FixInput));
    rig.options.credential = Some("e2b_wrong".parse::<Token>().unwrap().into());
    let error = rig.refusal().await;
    assert!(
        error.category() == Category::Denied && !error.to_string().contains("e2b_wrong"),
        "{error}"
    );
}

async fn hosts_side_by_side_leave_no_relay(rig: &mut Rig) {
    ok(rig, "eip run -- mkfifo started gate").await;
    let script = "eip run -c 'echo > started; cat gate' & eip run -- cat started; eip run -c 'echo last > gate'; wait $!";
    assert_eq!(ok(rig, script).await, "\nlast\n");
    assert_eq!(world(rig).log.iter().filter(|(line, _)| line.ends_with("/SendSignal")).count(), 4);
    until(|| world(rig).sandboxes.values().all(|sandbox| sandbox.process_count() == 0)).await;
}

async fn a_rate_limit_is_waited_out(rig: &mut Rig) {
    world(rig).creates_one_a_second = true;
    rig.configuration["request_timeout_seconds"] = 120.into();
    let entries = (0..6).map(|n| {
        let mut options = rig.options.clone();
        (options.environment_id, options.state) = (format!("limited-{n}"), Default::default());
        rig.catalog.environment(&rig.spec(), options).unwrap().enter()
    });
    futures_util::future::try_join_all(entries).await.unwrap();
    let sandboxes = world(rig).sandboxes.len();
    assert!(sandboxes == 6 && creates(rig) > 6);
}

async fn a_renewal_is_tried_again_and_stops_at_the_ttl(rig: &mut Rig) {
    const MINUTE: Duration = Duration::from_secs(60);
    rig.options.ttl = Some(MINUTE * 90);
    let entered = rig.enter().await;
    let now = SystemTime::now();
    let set = |age| {
        let mut world = world(rig);
        let sandbox = world.sandboxes.values_mut().next().unwrap();
        (sandbox.started_at, sandbox.end_at) = (now - age, now + MINUTE * 20);
    };
    let end = || world(rig).sandboxes.values().next().unwrap().end_at;
    set(Duration::ZERO);
    // More than one request's own attempts.
    world(rig).faults = vec![("/timeout", Fault::Refuse(503)); 5];
    tokio::select! {
        ended = entered.stay_alive() => panic!("{ended:?}"),
        () = until(|| end() > now + MINUTE * 59) => {}
    }
    set(MINUTE * 60);
    assert_eq!(entered.stay_alive().await.unwrap_err().code(), "provider_ttl_reached");
    rig.enter().await.close().await.unwrap();
    assert!((now + MINUTE * 29..now + MINUTE * 31).contains(&end()));
}

async fn the_sdks_variables_choose_the_service(rig: &mut Rig) {
    let url = std::mem::replace(&mut rig.options.backend, json!({}))["api_url"].take();
    let script = format!(
        "E2B_DOMAIN=localhost E2B_API_URL={url} E2B_SANDBOX_URL={url} eip run -- echo reached"
    );
    assert_eq!(ok(rig, &script).await, "reached\n");
}

async fn a_lost_write_neither_loses_nor_repeats_a_command(rig: &mut Rig) {
    let entered = rig.enter().await;
    for fault in [Fault::LoseReply, Fault::Refuse(502)] {
        world(rig).faults = vec![("/SendInput", fault)];
        assert_eq!(sh(entered.session(), "echo x >> tally; echo result").await, "result\n");
    }
    assert!(world(rig).faults.is_empty());
    assert_eq!(sh(entered.session(), "cat tally").await, "x\nx\n");
}

async fn commands_go_on_after_a_pause(rig: &mut Rig) {
    let first = rig.enter().await;
    sh(first.session(), "mkfifo gate").await;
    first.session().command("cat").arg("gate").spawn().await.unwrap();
    first.close().await.unwrap();
    rig.environment().stop().await.unwrap();
    assert_eq!(
        rig.environment().keep_alive(Duration::ZERO).await.unwrap_err().code(),
        "provider_target_stopped"
    );

    let second = rig.enter().await;
    sh(second.session(), "echo awake > gate").await;
    let parked = second.session().device().parked_sessions().await.unwrap().remove(0);
    assert_eq!(
        first_line(
            &parked.child(parked.processes().await.unwrap().remove(0).handle).await.unwrap()
        )
        .await,
        "awake"
    );
}

async fn only_a_throw_away_dies_at_its_timeout(rig: &mut Rig) {
    for expected in [Arrival::Resumed, Arrival::Replaced] {
        rig.enter().await.close().await.unwrap();
        world(rig).time_out();
        let entered = rig.enter().await;
        assert_eq!(entered.arrival(), expected);
        entered.close().await.unwrap();
        rig.environment().destroy().await.unwrap();
        rig.options.throw_away_after(Duration::from_secs(30));
    }
}

async fn keep_alive_extends_and_never_shortens(rig: &mut Rig) {
    const HOUR: Duration = Duration::from_secs(3600);
    let (entered, now) = (rig.enter().await, SystemTime::now());
    let set = |started_at, end_at| {
        world(rig)
            .sandboxes
            .values_mut()
            .for_each(|found| (found.started_at, found.end_at) = (started_at, end_at))
    };
    set(now, now + HOUR * 3 / 2);
    assert!(entered.keep_alive(HOUR).await.unwrap().unwrap() > now + HOUR * 4 / 3);
    set(now, now + HOUR / 60);
    assert!(entered.keep_alive(HOUR / 2).await.unwrap().unwrap() > now + HOUR / 2);
    assert_eq!(entered.keep_alive(HOUR * 2).await.unwrap_err().code(), "provider_keepalive_limit");
    set(now - HOUR * 11 / 6, now + HOUR / 60);
    assert_eq!(
        entered.keep_alive(HOUR / 2).await.unwrap_err().code(),
        "provider_keepalive_unsatisfied"
    );
}

async fn two_sandboxes_with_one_claim_are_a_conflict(rig: &mut Rig) {
    let id = rig.options.environment_id.clone();
    for suffix in ["-twin", ""] {
        rig.options.environment_id = format!("{id}{suffix}");
        rig.enter().await.close().await.unwrap();
        rig.lose_state();
    }
    world(rig)
        .sandboxes
        .values_mut()
        .for_each(|sandbox| sandbox.metadata["a13n_environment"] = json!(id));
    assert!(rig.refusal().await.to_string().contains("all claim this environment"));
}

async fn a_server_without_v2_and_a_read_only_root(rig: &mut Rig) {
    world(rig).lacks_v2 = true;
    let writer = rig.enter().await;
    writer.session().write("page", "text").await.unwrap();
    rig.configuration["read_only"] = true.into();
    let reader = rig.enter().await;
    assert_eq!(reader.session().read("page").await.unwrap(), b"text");
    assert_eq!(
        reader.session().write("page", "").await.unwrap_err().error_type(),
        Some(ErrorType::Denied)
    );
    assert_eq!(
        reader.session().command("true").status().await.unwrap_err().error_type(),
        Some(ErrorType::Unsupported)
    );
}

/// The SDK works against the stand-in, and we send no route or field that it does not.
async fn the_official_sdk_agrees(rig: &mut Rig) {
    let url = &rig.e2b.as_ref().unwrap().url;
    let mut sdk = tokio::process::Command::new(
        std::env::var_os("EIP_TEST_PYTHON").expect("EIP_TEST_PYTHON names a Python that has `e2b`"),
    );
    sdk.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/providers/stand_in/calibrate_e2b.py"))
        .arg(rig.path("work"))
        .env_clear();
    sdk.envs([
        ("E2B_API_URL", &**url),
        ("E2B_SANDBOX_URL", url),
        ("E2B_API_KEY", API_KEY),
        ("E2B_DOMAIN", "localhost"),
    ]);
    let output = sdk.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let theirs = shapes(std::mem::take(&mut world(rig).log));

    rig.enter().await.stop().await.unwrap();
    rig.enter().await.close().await.unwrap();
    world(rig).sandboxes.values_mut().for_each(|sandbox| sandbox.end_at = SystemTime::now());
    rig.environment().keep_alive(Duration::from_secs(60)).await.unwrap();
    rig.environment().destroy().await.unwrap();
    let ours = shapes(std::mem::take(&mut world(rig).log));
    assert_eq!(ours.difference(&theirs).collect::<Vec<_>>(), [""; 0]);
}

/// Each route without its ids, and each with each of its fields.
fn shapes(log: Vec<(String, Value)>) -> BTreeSet<String> {
    let mut shapes = BTreeSet::new();
    for (line, body) in log {
        let route: String = line.chars().filter(|next| !next.is_ascii_digit()).collect();
        shapes.extend(
            body.as_object().into_iter().flatten().map(|(field, _)| format!("{route} {field}")),
        );
        shapes.insert(route);
    }
    shapes
}

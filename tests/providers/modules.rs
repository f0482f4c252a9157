//! Providers that are programs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use eip_providers::{Arrival, Catalog, Category, Certainty, Module, Status};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::rig::*;
use crate::{Suite, cases};

const SECRET: &str = "correct horse";

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Module] =>
        the_example_has_a_lifecycle,
        both_schemas_are_checked_before_it_starts,
        commands_get_a_timeout,
        its_faults_are_typed,
        a_hung_one_is_killed_with_its_children,
        its_log_is_stamped_and_redacted,
        an_encoded_secret_reaches_no_error_or_state,
        teardown_follows_every_setup,
    );
}

pub(crate) fn example() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../providers/examples/scratch")
}

/// Makes the rig's provider a script, which has the request in `$request`.
fn script(rig: &mut Rig, steps: &str, script: &str) {
    let manifest = format!(
        "key = 'test.script'\nsteps = [{steps}]\nredact = ['plan.*']\nsecrets_schema = {{}}\n\
         command = ['sh', '-c', '''read -r request; {script}\n''']"
    );
    std::fs::write(rig.path("work/module.toml"), manifest).unwrap();
    rig.catalog = Catalog::default().with(Module::load(rig.path("work")).unwrap()).unwrap();
    (rig.key, rig.configuration) = ("test.script", json!({}));
    rig.options.set_secret("phrase", SECRET);
}

async fn the_example_has_a_lifecycle(rig: &mut Rig) {
    let entered = rig.enter().await;
    assert_eq!(entered.arrival(), Arrival::Created);
    let folder = entered.state().unwrap().data()["folder"].as_str().unwrap().to_owned();
    entered.close().await.unwrap();
    assert_eq!(rig.environment().reconcile().await.unwrap(), Status::Running);
    assert_eq!(rig.environment().stop().await.unwrap_err().category(), Category::Unsupported);
    rig.environment().destroy().await.unwrap();
    assert!(!Path::new(&folder).exists() && rig.options.state.get().is_none());
}

async fn both_schemas_are_checked_before_it_starts(rig: &mut Rig) {
    rig.options.set_secret("other", SECRET);
    let refusal = rig.refusal().await;
    assert!(
        refusal.code() == "provider_credential_invalid" && !refusal.to_string().contains(SECRET),
        "{refusal}"
    );
    rig.configuration["parent"] = SECRET.into();
    let refusal = rig.refusal().await.to_string();
    assert!(
        refusal.starts_with("`configuration.parent`") && !refusal.contains(SECRET),
        "{refusal}"
    );
    assert_eq!(std::fs::read_dir(rig.path("work")).unwrap().count(), 0);
}

async fn commands_get_a_timeout(rig: &mut Rig) {
    for (given, millis) in [
        (Value::Null, 30_000),
        (json!(0), 30_000),
        (json!("9"), 30_000),
        (json!(1.5), 30_000),
        (json!(40), 40),
    ] {
        rig.configuration["timeout_ms"] = given;
        let entered = rig.enter().await;
        assert_eq!(entered.session().default_timeout(), Some(Duration::from_millis(millis)));
        assert!(
            millis > 40 || entered.session().shell("sleep 600").status().await.unwrap().timed_out()
        );
        entered.close().await.unwrap();
    }
}

async fn its_faults_are_typed(rig: &mut Rig) {
    for (does, code, says) in [
        (
            "echo out of cheese >&2; exit 3",
            "provider_module_crashed",
            "status: 3) without a reply; it last logged: out of cheese",
        ),
        ("echo starting up", "provider_module_protocol", "its stdout is for replies"),
        ("yes | tr -d '\\n'", "provider_module_protocol", "at most 1 MiB"),
        (
            r#"echo "{\"type\": \"state\", \"state\": $request}""#,
            "provider_module_protocol",
            "holds a secret",
        ),
        (
            r#"echo '{"type": "failed", "message": "not correct horse"}'"#,
            "provider_module_failed",
            "not ***REDACTED***",
        ),
        (
            r#"echo '{"type": "done"}'; exec nosuch"#,
            "provider_connection_failed",
            "nosuch: not found",
        ),
    ] {
        script(rig, "", does);
        let error = rig.refusal().await;
        assert!(error.code() == code && error.to_string().contains(says), "{does}: {error:?}");
        assert_eq!(rig.options.state.get(), None);
    }
}

async fn a_hung_one_is_killed_with_its_children(rig: &mut Rig) {
    script(
        rig,
        "'status'",
        r#"echo '{"type": "state", "state": {"vm": 7}}'; flock held sleep 600"#,
    );
    rig.options.start_timeout = Some(Duration::from_secs(3));
    let error = rig.environment().reconcile().await.unwrap_err();
    assert_eq!((error.category(), error.certainty()), (Category::Timeout, Certainty::Unknown));
    assert_eq!(rig.options.state.get().unwrap().data()["vm"], 7);
    let mut freed = tokio::process::Command::new("flock");
    assert!(freed.arg(rig.path("work/held")).arg("true").status().await.unwrap().success());
}

async fn its_log_is_stamped_and_redacted(rig: &mut Rig) {
    let said = r#"{"level": "WARNING", "message": "hi", "module": "docker", "plan": {"a": 1}, "github_token": "g"}"#;
    script(
        rig,
        "'stop'",
        &format!(r#"echo '{said}' >&2; echo "got $request" >&2; echo '{{"type": "done"}}'"#),
    );
    let records = Arc::new(Mutex::new(Vec::new()));
    let kept = records.clone();
    rig.options.on_log(move |record| kept.lock().push(record.clone()));
    rig.environment().stop().await.unwrap();
    let [first, second] = &records.lock()[..] else { panic!("two lines were logged") };
    assert_eq!(
        json!([
            first["module"],
            first["step"],
            first["level"],
            first["message"],
            first["environment_id"]
        ]),
        json!(["test.script", "stop", "warn", "hi", rig.options.environment_id])
    );
    let masked = "***REDACTED***";
    assert_eq!(
        first["fields"],
        json!({ "module": "docker", "plan": { "a": masked }, "github_token": masked })
    );
    let echoed = second["message"].as_str().unwrap();
    assert!(
        echoed.contains(first["request_id"].as_str().unwrap()) && !echoed.contains(SECRET),
        "{echoed}"
    );
}

async fn an_encoded_secret_reaches_no_error_or_state(rig: &mut Rig) {
    let forms = format!("$(printf 'me:{SECRET}' | base64) {}", SECRET.replace(' ', "%20"));
    script(rig, "", &format!(r#"echo "sent {forms}" >&2"#));
    let error = rig.refusal().await.to_string();
    assert!(error.ends_with("sent ***REDACTED*** ***REDACTED***"), "{error}");
    script(rig, "", &format!(r#"echo '{{"type": "state", "state": {{"auth": "'"{forms}"'"}}}}'"#));
    assert!(rig.refusal().await.to_string().contains("holds a secret"));
    assert_eq!(rig.options.state.get(), None);
}

async fn teardown_follows_every_setup(rig: &mut Rig) {
    for (daemon, connects) in [(program("envd"), true), ("false".into(), false)] {
        let does = format!(
            r#"step=$(echo "$request" | sed 's/.*"step":"\([a-z]*\)".*/\1/'); echo $step >> steps
            echo '{{"type": "done"}}'; [ $step != connect ] || exec {daemon:?} stdio"#
        );
        script(rig, "'setup', 'teardown'", &does);
        match rig.environment().enter().await {
            Ok(entered) => entered.close().await.unwrap(),
            Err(error) => assert!(!connects, "{error}"),
        }
    }
    // A first connection that is cut is made three more times.
    assert_eq!(
        std::fs::read_to_string(rig.path("work/steps")).unwrap(),
        format!("setup\nconnect\nteardown\nsetup\n{}teardown\n", "connect\n".repeat(4))
    );
}

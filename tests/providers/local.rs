//! `direct-local` and the three envd routes.

use std::os::unix::fs::symlink;

use eip_providers::State;
use envd_client::spec::types::*;
use envd_client::{ErrorType, Token};
use serde_json::json;

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    let probe =
        std::process::Command::new(program("envd")).args(["isolation", "probe"]).output().unwrap();
    suite.add(
        "a_workspace_is_a_sandbox",
        Kind::Local,
        probe.status.success(),
        a_workspace_is_a_sandbox,
    );
    cases!(suite, [Kind::Direct] => file_calls_stay_inside_the_root, a_read_only_root_is_only_read, commands_get_only_what_is_allowed);
    cases!(suite, [Kind::Local] => a_daemon_that_cannot_start_says_why);
    cases!(suite, [Kind::Http] => only_the_named_device_is_reached_and_only_safely);
    cases!(suite, [Kind::WebSocket] => a_device_that_does_not_dial_times_out);
    cases!(suite, [Kind::Local, Kind::Http, Kind::WebSocket] => requirements_on_the_session_are_checked);
}

fn kind<T: std::fmt::Debug>(result: envd_client::Result<T>) -> ErrorType {
    result.unwrap_err().error_type().unwrap()
}

async fn file_calls_stay_inside_the_root(rig: &mut Rig) {
    std::fs::create_dir_all(rig.path("outside/inner")).unwrap();
    std::fs::write(rig.path("outside/secret"), "hidden").unwrap();
    for (target, link) in
        [("outside", "work/door"), ("outside/secret", "work/window"), ("work", "work/loop")]
    {
        symlink(rig.path(target), rig.path(link)).unwrap();
    }
    let entered = rig.enter().await;
    let session = entered.session();
    session.write("loop/own", "mine\n").await.unwrap();
    let outside = rig.path("outside").display().to_string();
    let [secret, new] =
        ["secret", "new"].map(|name| [format!("door/{name}"), format!("{outside}/{name}")]);
    let mut refusals = vec![
        kind(session.read("window").await),
        kind(session.patch("window", "@@ -1 +1 @@\n-a\n+b\n").await),
    ];
    for (secret, new) in secret.iter().zip(&new) {
        refusals.extend([
            kind(session.stat(secret).await),
            kind(session.read(secret).await),
            kind(session.copy(secret, "stolen").await),
            kind(session.rename(secret, "stolen").await),
            kind(session.remove_file(secret).await),
            kind(session.write(new, "text").await),
            kind(session.write(new, "\0").await),
            kind(session.copy("own", new).await),
            kind(session.rename("own", new).await),
            kind(session.create_dir_all(format!("{new}/deep")).await),
        ]);
    }
    refusals.push(kind(session.list(FileList::new(session.resolve("door").unwrap())).all().await));
    refusals.push(kind(session.folder_copy().upload(rig.path("outside/inner"), "door").await));
    refusals.push(kind(session.folder_copy().download("door", rig.path("stolen")).await));
    refusals.push(kind(session.watch(XWatchOpen::new(session.resolve("door").unwrap())).await));
    refusals.push(kind(session.replace("window", "hidden", "").await));
    refusals.push(kind(session.device().open_session_in(&outside).await));
    assert!(refusals.iter().all(|&kind| kind == ErrorType::NotFoundOrDenied), "{refusals:?}");
    assert_eq!(kind(session.remove_dir_all(".").await), ErrorType::Denied);

    session.create_dir_all("a/b").await.unwrap();
    session.rename("door", "a/b/door").await.unwrap();
    session.patch("own", "@@ -1 +1 @@\n-mine\n+ours\n").await.unwrap();
    let search =
        FileSearch::new(session.resolve(".").unwrap(), "hidden|ours".into(), SearchMode::Regex, 80);
    assert_eq!(session.search(search).all().await.unwrap().len(), 1);
    session.remove_dir_all("a").await.unwrap();
    assert_eq!(std::fs::read_dir(outside).unwrap().count(), 2);
}

async fn a_read_only_root_is_only_read(rig: &mut Rig) {
    std::fs::write(rig.path("work/page"), "text").unwrap();
    rig.configuration["root"]["read_only"] = true.into();
    assert!(rig.refusal().await.to_string().contains("root.read_only"));
    rig.configuration = json!({ "root": rig.configuration["root"] });
    let entered = rig.enter().await;
    let session = entered.session();
    assert_eq!(session.read("page").await.unwrap(), b"text");
    assert_eq!(
        [
            kind(session.write("page", "").await),
            kind(session.remove_file("page").await),
            kind(session.create_dir_all("d").await)
        ],
        [ErrorType::Denied; 3]
    );
    assert_eq!(kind(session.command("cat").status().await), ErrorType::Unsupported);
}

async fn commands_get_only_what_is_allowed(rig: &mut Rig) {
    rig.configuration["environment"] = json!({ "FIXED": "set" });
    rig.configuration["allowed_ports"] = json!([7]);
    rig.configuration["max_concurrent_processes"] = 1.into();
    let entered = rig.enter().await;
    let session = entered.session();
    assert_eq!(sh(session, "echo $FIXED ${HOME-withheld}").await, "set withheld\n");
    let port = |port| {
        let target = serde_json::from_value(
            json!({ "protocol": "tcp", "address": "loopback", "port": port }),
        )
        .unwrap();
        session.call(PortInspect::new(target))
    };
    port(7).await.unwrap();
    let refusals = [
        kind(port(8).await),
        kind(session.connect(8).await),
        kind(session.command("true").status().await),
        kind(session.command("/bin/true").status().await),
        kind(session.command("cat").env("LD_PRELOAD", "x").status().await),
        kind(session.command("cat").current_dir("/").status().await),
    ];
    assert_eq!(refusals, [ErrorType::Denied; 6]);
    let _running = session.command("/bin/cat").pipe_stdin().spawn().await.unwrap();
    assert_eq!(kind(session.command("cat").status().await), ErrorType::Busy);
}

async fn a_daemon_that_cannot_start_says_why(rig: &mut Rig) {
    rig.options.backend["ful_control"] = true.into();
    assert!(rig.refusal().await.to_string().contains("did you mean `full_control`"));
    rig.options.backend = json!({ "executable": rig.path("absent") });
    assert_eq!(rig.refusal().await.code(), "provider_resource_missing");
}

async fn a_workspace_is_a_sandbox(rig: &mut Rig) {
    rig.configuration = json!({
        "workspace": { "path": rig.path("work"), "read_only": true },
        "execution_network": "deny",
        "trusted_executable_roots": ["/usr/bin"],
        "shell_profiles": [{ "profile_id": "sh", "executable": "/bin/sh", "fixed_arguments": ["-c"] }],
    });
    assert!(rig.refusal().await.to_string().contains("full_control"));
    rig.options.backend = json!({ "executable": program("envd") });
    let entered = rig.enter().await;
    let script = "touch f 2>/dev/null || echo read-only; test -e ../token || echo hidden; grep -c ' lo:' /proc/net/dev; grep -c eth /proc/net/dev || true";
    assert_eq!(sh(entered.session(), script).await, "read-only\nhidden\n1\n0\n");
    assert!(entered.session().write("f", "").await.is_err());
    entered.close().await.unwrap();
    let script = "eip --on local --sandbox --no-network run -c 'touch f; ls ..; test -e ../token || echo hidden'; ls";
    assert_eq!(crate::command_line::ok(rig, script).await, "work\nhidden\nf\n");
    crate::command_line::fails(
        rig,
        "cd ../config; eip --on local --sandbox run -- true",
        "must stay private",
    )
    .await;
    crate::command_line::fails(rig, "eip --sandbox run -- true", "are for `--on local`").await;
}

async fn only_the_named_device_is_reached_and_only_safely(rig: &mut Rig) {
    rig.options.state.set(Some(State::for_device(&rig.spec(), "other").unwrap())).unwrap();
    assert_eq!(rig.refusal().await.code(), "provider_target_conflict");
    rig.options.credential = Some("wrong".parse::<Token>().unwrap().into());
    assert_eq!(rig.refusal().await.code(), "provider_denied");
    rig.lose_state();
    assert_eq!(rig.refusal().await.code(), "provider_state_required");
    rig.options.backend["endpoint"] = "http://daemon.invalid".into();
    assert!(rig.refusal().await.to_string().contains("plain HTTP"));
}

async fn a_device_that_does_not_dial_times_out(rig: &mut Rig) {
    rig.options
        .state
        .set(Some(
            State::new("a13n.websocket-envd", json!({ "daemon_environment_id": "other" })).unwrap(),
        ))
        .unwrap();
    rig.options.backend = json!({ "connection_timeout": 0.05 });
    assert_eq!(rig.refusal().await.code(), "provider_connection_timeout");
}

async fn requirements_on_the_session_are_checked(rig: &mut Rig) {
    rig.configuration = json!({ "required_methods": ["computer.click"] });
    assert_eq!(rig.refusal().await.code(), "provider_methods_unsupported");
    rig.configuration =
        json!({ "expected_boundary": { "sandbox": { "mode": "disabled" }, "egress": "deny" } });
    assert_eq!(rig.refusal().await.code(), "provider_target_conflict");
    rig.configuration["expected_boundary"]["egress"] = "inherit".into();
    rig.enter().await.close().await.unwrap();
}

//! `docker`, on a real engine.

mod checkouts;
mod deployment;
mod ending;
pub(crate) mod engine;
mod reaching;
mod standby;
mod throwaway;

use std::sync::Arc;

use eip_providers::{Arrival, Category, Certainty, Progress};
use envd_client::ErrorType;
use parking_lot::Mutex;
use serde_json::json;

use self::engine::{Relay, containers, docker};
use crate::rig::*;
use crate::stand_in::registry::{self, Quirk};
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    checkouts::add(suite);
    deployment::add(suite);
    ending::add(suite);
    reaching::add(suite);
    standby::add(suite);
    throwaway::add(suite);
    cases!(suite, [Kind::Docker] =>
            a_container_of_the_first_release_keeps_its_daemon_and_takes_more,
            the_spec_shapes_the_container,
    the_engines_own_settings_can_be_given,
    an_images_variables_stay_and_its_health_check_goes,
    a_pause_loses_no_session,
            the_init_script_runs_once_for_two_hosts,
            the_init_script_outlives_a_host_that_leaves,
            a_failed_init_script_is_never_passed_over,
            the_guest_records_how_an_unwatched_init_script_ended,
            a_committed_image_carries_no_marks,
            a_container_killed_in_mid_command_is_an_unknown_outcome,
            a_cut_stream_neither_loses_nor_repeats_a_command,
            a_lost_create_reply_makes_one_container,
            a_foreign_container_under_our_name_is_left_alone,
            a_missing_image_is_pulled,
            at_its_pids_limit_a_read_names_the_limit,
            what_cannot_work_is_refused_before_anything_is_made,
            a_restart_policy_cannot_undo_a_ttl,
        );
}

fn name(rig: &Rig) -> String {
    format!("a13n-{}", rig.options.environment_id)
}

async fn through_a_relay(rig: &mut Rig) -> Relay {
    let relay = Relay::start().await;
    rig.options.backend = json!({ "docker_host": relay.host });
    relay
}

async fn the_spec_shapes_the_container(rig: &mut Rig) {
    let shared = rig.path("work");
    std::fs::set_permissions(&shared, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    rig.configuration = json!({
        "image": engine::image(),
        "user": "1234:567",
        "mounts": [{ "source": shared, "target": "/workspace/rw", "read_only": false }, { "source": shared, "target": "/ro" }],
        "cpus": 0.5,
        "memory_gb": 0.2,
        "pids_limit": 64,
        "disable_network": true,
        "max_file_bytes": 10,
    });
    let entered = rig.enter().await;
    let seen = sh(entered.session(), "touch here /tmp/there rw/made; ! touch /ro/no; id -u; id -g; ls /sys/class/net | grep -c eth; pwd").await;
    assert_eq!(seen, "1234\n567\n0\n/workspace\n");
    assert_eq!(
        entered.session().write("big", "eleven byte").await.unwrap_err().error_type(),
        Some(ErrorType::QuotaExceeded)
    );
    let format = "{{.HostConfig.NanoCpus}} {{.HostConfig.Memory}} {{.HostConfig.PidsLimit}} {{json .HostConfig.PortBindings}}";
    assert_eq!(docker(&["inspect", "-f", format, &name(rig)]), "500000000 200000000 64 null");
    entered.close().await.unwrap();
    rig.environment().destroy().await.unwrap();
    assert!(shared.join("made").exists());
}

async fn a_container_of_the_first_release_keeps_its_daemon_and_takes_more(rig: &mut Rig) {
    rig.configuration["init_script"] = "echo ran >> tally".into();
    // These are the marks and the daemon's folder as that release left them.
    let former = "mv /.eip/init-* /.eip/init; cd /.eip/run; mkdir -m 700 .envd-resident-c4d5a94e-0; echo device-former > .envd-resident-c4d5a94e-0/device-id";
    sh(rig.enter().await.session(), former).await;
    rig.environment().stop().await.unwrap();
    let entered = rig.enter().await;
    let session = entered.session();
    assert_eq!(
        (session.device().id(), &*sh(session, "cat tally").await),
        ("device-former", "ran\n")
    );
    session.write("large", vec![7; 17 << 20]).await.unwrap();
    assert!(session.shell("cat large large").status().await.unwrap().success());
}

async fn the_init_script_runs_once_for_two_hosts(rig: &mut Rig) {
    rig.configuration["init_script"] = "echo ran >> tally".into();
    let one = rig.environment();
    rig.lose_state();
    let (one, other) = tokio::try_join!(one.enter(), rig.environment().enter()).unwrap();
    assert_eq!(one.state(), other.state());
    other.close().await.unwrap();
    one.stop().await.unwrap();
    assert_eq!(sh(rig.enter().await.session(), "cat tally").await, "ran\n");
}

async fn the_init_script_outlives_a_host_that_leaves(rig: &mut Rig) {
    rig.configuration["init_script"] =
        "echo ran >> tally; touch /shared/started; until [ -e /shared/go ]; do sleep 0.01; done"
            .into();
    rig.configuration["mounts"] =
        json!([{ "source": rig.path("work"), "target": "/shared", "read_only": false }]);
    tokio::select! {
        entered = rig.environment().enter() => panic!("{entered:?}"),
        () = until(|| rig.path("work/started").exists()) => {}
    }
    std::fs::write(rig.path("work/go"), "").unwrap();
    assert_eq!(sh(rig.enter().await.session(), "cat tally; rm -r /workspace").await, "ran\n");
    assert_eq!(sh(rig.enter().await.session(), "pwd").await, "/workspace\n");
}

async fn the_guest_records_how_an_unwatched_init_script_ended(rig: &mut Rig) {
    rig.configuration["mounts"] =
        json!([{ "source": rig.path("work"), "target": "/shared", "read_only": false }]);
    for code in [0, 3] {
        rig.configuration["init_script"] = format!(
            "echo ran >> tally; cd /shared; touch started{code}; until [ -e go{code} ]; do sleep 0.01; done; exit {code}"
        )
        .into();
        tokio::select! {
            entered = rig.environment().enter() => panic!("{entered:?}"),
            () = until(|| rig.path(format!("work/started{code}")).exists()) => {}
        }
        std::fs::write(rig.path(format!("work/go{code}")), "").unwrap();
        let ended = "until [ -s /.eip/init-*/exit ]; do sleep 0.01; done";
        docker(&["exec", &name(rig), "timeout", "60", "sh", "-c", ended]);
        rig.environment().stop().await.unwrap();
        match rig.environment().enter().await {
            Ok(entered) => {
                assert_eq!((code, &*sh(entered.session(), "cat tally").await), (0, "ran\n"))
            }
            Err(error) => {
                assert!(code == 3 && error.to_string().contains("exit code 3"), "{error}")
            }
        }
        rig.environment().destroy().await.unwrap();
    }
}

async fn a_committed_image_carries_no_marks(rig: &mut Rig) {
    rig.configuration["init_script"] = "echo ran >> tally".into();
    let first = rig.enter().await;
    let image = docker(&["commit", &name(rig)]);
    rig.environment().destroy().await.unwrap();
    rig.configuration["image"] = image.clone().into();
    let second = rig.enter().await;
    let tally = sh(second.session(), "cat tally").await;
    rig.environment().stop().await.unwrap();
    let third = rig.enter().await;
    rig.environment().destroy().await.unwrap();
    docker(&["rmi", &image]);
    assert_eq!(tally, "ran\nran\n");
    let ids = [&first, &second, &third].map(|entered| entered.session().device().id());
    assert!(ids[0] != ids[1] && ids[1] == ids[2], "{ids:?}");
}

async fn a_failed_init_script_is_never_passed_over(rig: &mut Rig) {
    rig.configuration["init_script"] = "echo no such package >&2; exit 3".into();
    let error = rig.refusal().await.to_string();
    assert!(error.contains("exit code 3") && error.contains("no such package"), "{error}");
    assert!(rig.options.state.get().is_some());
    assert!(rig.refusal().await.to_string().contains("init script failed"));
}

async fn a_container_killed_in_mid_command_is_an_unknown_outcome(rig: &mut Rig) {
    let entered = rig.enter().await;
    let session = entered.session();
    sh(session, "mkfifo started").await;
    let long = session.shell("echo x >> tally; echo > started; sleep 600");
    let (ended, ()) = tokio::join!(long.status(), async {
        sh(session, "cat started").await;
        docker(&["kill", &name(rig)]);
    });
    assert_eq!(ended.unwrap_err().error_type(), Some(ErrorType::UnknownOutcome));
    assert_eq!(entered.check_ready().await.unwrap_err().category(), Category::Unavailable);
    let again = rig.enter().await;
    assert_eq!(
        (again.arrival(), &*sh(again.session(), "cat tally").await),
        (Arrival::Resumed, "x\n")
    );
}

async fn a_cut_stream_neither_loses_nor_repeats_a_command(rig: &mut Rig) {
    let relay = through_a_relay(rig).await;
    let entered = rig.enter().await;
    relay.cut_at("\"exit_code\"");
    assert_eq!(sh(entered.session(), "echo x >> tally; echo result").await, "result\n");
    assert!(relay.has_cut());
    assert_eq!(sh(entered.session(), "cat tally").await, "x\n");
}

async fn a_lost_create_reply_makes_one_container(rig: &mut Rig) {
    let relay = through_a_relay(rig).await;
    relay.cut_at("201 Created");
    let entered = rig.enter().await;
    assert!(relay.has_cut() && entered.arrival() == Arrival::Created);
    assert_eq!(containers(&rig.options.environment_id).len(), 1);
}

async fn a_foreign_container_under_our_name_is_left_alone(rig: &mut Rig) {
    docker(&["create", "--name", &name(rig), engine::image(), "true"]);
    let errors = [
        rig.refusal().await,
        rig.environment().stop().await.unwrap_err(),
        rig.environment().destroy().await.unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.code()), ["provider_target_conflict"; 3]);
    assert_eq!(
        (&*docker(&["inspect", "-f", "{{.State.Status}}", &name(rig)]), rig.options.state.get()),
        ("created", None)
    );
}

async fn a_missing_image_is_pulled(rig: &mut Rig) {
    let own = docker(&["version", "-f", "{{.Server.Arch}}"]);
    let address =
        registry::serve_image("eiptest/pulled", &own, Quirk::None, &rig.options.environment_id)
            .await;
    rig.configuration["image"] = format!("{address}/eiptest/absent").into();
    let error = rig.refusal().await;
    assert_eq!(error.code(), "provider_resource_missing", "{error}");

    let (image, steps) = (format!("{address}/eiptest/pulled"), Arc::new(Mutex::new(Vec::new())));
    rig.configuration["image"] = image.clone().into();
    let heard = steps.clone();
    rig.options.on_progress(move |step| heard.lock().push(step));
    let entered = rig.enter().await;
    let said = sh(entered.session(), "echo pulled").await;
    entered.close().await.unwrap();
    rig.environment().destroy().await.unwrap();
    docker(&["rmi", &image]);
    assert!(
        said == "pulled\n"
            && matches!(steps.lock()[..], [Progress::Pulling { .. }, .., Progress::Creating])
    );
}

async fn what_cannot_work_is_refused_before_anything_is_made(rig: &mut Rig) {
    rig.configuration["mounts"] = json!([{ "source": rig.path("absent"), "target": "/data" }]);
    let error = rig.refusal().await;
    assert_eq!(
        (error.category(), error.certainty()),
        (Category::Invalid, Certainty::Known),
        "{error}"
    );

    let address =
        registry::serve_image("eiptest/foreign", "s390x", Quirk::None, &rig.options.environment_id)
            .await;
    let foreign = format!("{address}/eiptest/foreign");
    rig.configuration = json!({ "image": foreign });
    let error = rig.refusal().await.to_string();
    docker(&["rmi", &foreign]);
    assert!(
        error.contains("--target s390x-unknown-linux-gnu") && error.contains("EIP_GUEST_DAEMON"),
        "{error}"
    );
    assert!(containers(&rig.options.environment_id).is_empty());

    rig.options.backend =
        json!({ "docker_host": format!("unix://{}", rig.path("no.sock").display()) });
    assert_eq!(rig.environment().reconcile().await.unwrap_err().category(), Category::Unavailable);
}

async fn at_its_pids_limit_a_read_names_the_limit(rig: &mut Rig) {
    rig.configuration = json!({ "image": engine::image(), "pids_limit": 40 });
    let entered = rig.enter().await;
    let session = entered.session();
    session.write("note", "there").await.unwrap();
    docker(&["update", "--pids-limit", "1", &name(rig)]);
    // A thread that the daemon has already serves until it has been idle for two seconds.
    let refusal = loop {
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
        // On the root filesystem, the answer may need no thread.
        if let Err(refusal) = session.stat("/proc/version").await {
            break refusal;
        }
    };
    assert!(refusal.to_string().contains("pids_limit"), "{refusal}");
    docker(&["update", "--pids-limit", "40", &name(rig)]);
    assert_eq!(session.read("note").await.unwrap(), b"there");
}

async fn the_engines_own_settings_can_be_given(rig: &mut Rig) {
    let volume = rig.options.environment_id.clone();
    rig.configuration = json!({
        "image": engine::image(),
        "platform": format!("linux/{}", docker(&["version", "-f", "{{.Server.Arch}}"])),
        "network": "none",
        "runtime": "runc",
        "shared_memory_gb": 0.268_435_456,
        "volumes": [{ "name": volume, "target": "/data" }],
        "pids_limit": 64,
        "host_config": { "PidsLimit": 99, "Ulimits": [{ "Name": "core", "Soft": 0, "Hard": 0 }] },
    });
    let script = "echo kept > /data/note; ulimit -Hc; df -m /dev/shm | awk 'END { print $2 }'";
    assert_eq!(sh(rig.enter().await.session(), script).await, "0\n256\n");
    let format = "{{with .HostConfig}}{{.PidsLimit}} {{.NetworkMode}} {{.Runtime}}{{end}}";
    assert_eq!(docker(&["inspect", "-f", format, &name(rig)]), "99 none runc");
    rig.environment().destroy().await.unwrap();
    let kept = sh(rig.enter().await.session(), "cat /data/note").await;
    rig.environment().destroy().await.unwrap();
    docker(&["volume", "rm", &volume]);
    assert_eq!(kept, "kept\n");

    // This engine has no GPU, so the request shows in the container that fails to start.
    rig.configuration = json!({ "image": engine::image(), "gpus": "all" });
    _ = rig.environment().enter().await;
    let format = "{{range .HostConfig.DeviceRequests}}{{.Count}} {{.Capabilities}}{{end}}";
    assert_eq!(docker(&["inspect", "-f", format, &name(rig)]), "-1 [[gpu]]");
}

async fn an_images_variables_stay_and_its_health_check_goes(rig: &mut Rig) {
    let source = format!("{}-source", name(rig));
    let variables = ["-eOTEL_SERVICE_NAME=shop", "-ediscovery.type=single-node"];
    docker(
        &[
            &["create", "--name", &source, "--health-cmd=false"],
            &variables[..],
            &[engine::image(), "true"],
        ]
        .concat(),
    );
    let image = docker(&["commit", &source]);
    rig.configuration["image"] = image.clone().into();
    let listed = rig.enter().await.session().command("env").output().await.unwrap().stdout;
    let health = docker(&["inspect", "-f", "{{json .State.Health}}", &name(rig)]);
    engine::remove_containers(&rig.options.environment_id);
    docker(&["rmi", &image]);
    let listed = String::from_utf8(listed).unwrap();
    assert!(variables.iter().all(|variable| listed.contains(&variable[2..])), "{listed}");
    assert_eq!(health, "null");
}

async fn a_pause_loses_no_session(rig: &mut Rig) {
    let relay = through_a_relay(rig).await;
    let entered = rig.enter().await;
    docker(&["pause", &name(rig)]);
    // The client gives its stream up, as it does after a long silence, and is refused another.
    relay.cut_all();
    let waking = async {
        relay.until_it_passes("is paused").await;
        docker(&["unpause", &name(rig)]);
    };
    assert_eq!(tokio::join!(sh(entered.session(), "echo awake"), waking).0, "awake\n");
}

async fn a_restart_policy_cannot_undo_a_ttl(rig: &mut Rig) {
    rig.configuration["host_config"] = json!({ "RestartPolicy": { "Name": "always" } });
    rig.options.ttl = Some(std::time::Duration::from_secs(600));
    let error = rig.refusal().await.to_string();
    assert!(error.contains("RestartPolicy`: would start the container again"), "{error}");
    assert!(containers(&rig.options.environment_id).is_empty());
    rig.options.ttl = None;
    rig.enter().await.close().await.unwrap();
}

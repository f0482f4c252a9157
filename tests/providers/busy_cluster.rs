//! `kubernetes`, on the stand-in for a busy cluster. An entry that reaches the exec has got through.

use std::sync::Arc;

use eip_providers::{Batch, Options};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::command_line::{fails, ok};
use crate::rig::*;
use crate::stand_in::busy_cluster::{self, World};
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Direct] =>
        a_busy_clusters_faults_are_waited_out,
        only_what_cannot_pass_fails_early,
        a_kubeconfig_is_read_as_kubectl_reads_it,
    );
}

async fn cluster(rig: &mut Rig, user: Value) -> Arc<Mutex<World>> {
    let world = Arc::<Mutex<World>>::default();
    let file = json!({
        "current-context": "a",
        "contexts": [{ "name": "a", "context": { "cluster": "a", "user": "a" } }],
        "clusters": [{ "name": "a", "cluster": { "server": busy_cluster::start(world.clone()).await } }],
        "users": [{ "name": "a", "user": user }],
    });
    std::fs::write(rig.path("kubeconfig"), file.to_string()).unwrap();
    rig.key = "kubernetes";
    rig.configuration = json!({ "image": "box" });
    rig.options.backend = json!({ "kubeconfig": rig.path("kubeconfig") });
    rig.lose_state();
    world
}

fn waiting(reason: &str, message: &str) -> Value {
    json!({ "state": { "waiting": { "reason": reason, "message": message } } })
}

async fn a_busy_clusters_faults_are_waited_out(rig: &mut Rig) {
    let world = cluster(rig, json!({})).await;
    world.lock().refusals = vec![
        ("get", 500, "etcdserver: leader changed"),
        (
            "create",
            409,
            r#"Operation cannot be fulfilled on resourcequotas "all": the object has been modified"#,
        ),
        ("create", 403, r#"pods "x" is forbidden: status unknown for quota: all"#),
        ("create", 500, "etcdserver: request timed out"),
        ("watch", 500, "etcdserver: leader changed"),
    ];
    world.lock().states.extend([
        waiting("ErrImagePull", "pull QPS exceeded"),
        waiting("ImagePullBackOff", r#"Back-off pulling image "box""#),
        waiting("CreateContainerConfigError", r#"secret "late" not found"#),
        json!({ "state": { "running": {} } }),
    ]);
    let error = rig.refusal().await;
    assert!(
        error.to_string().contains("cannot exec in") && world.lock().refusals.is_empty(),
        "{error}"
    );
}

async fn only_what_cannot_pass_fails_early(rig: &mut Rig) {
    let mut out_of_memory = waiting("CrashLoopBackOff", "back-off 10s");
    out_of_memory["lastState"] =
        json!({ "terminated": { "exitCode": 137, "reason": "OOMKilled" } });
    for (state, code, says, waits) in [
        (
            waiting("ErrImagePull", "box: not found"),
            "provider_image_unavailable",
            "box: not found",
            false,
        ),
        (waiting("ErrImagePull", "pull QPS exceeded"), "provider_image_unavailable", "QPS", true),
        (waiting("RunContainerError", "no `sh`"), "provider_target_failed", "no `sh`", false),
        (out_of_memory, "provider_target_failed", "ran out of memory", true),
    ] {
        cluster(rig, json!({})).await.lock().states.push_back(state);
        rig.configuration["timeout_seconds"] = (if waits { 3 } else { 600 }).into();
        let error = rig.refusal().await;
        let text = error.to_string();
        assert!(
            error.code() == code && text.contains(says) && text.contains("within") == waits,
            "{error:?}"
        );
    }
}

async fn a_kubeconfig_is_read_as_kubectl_reads_it(rig: &mut Rig) {
    let version = "client.authentication.k8s.io/v1";
    let credential =
        json!({ "apiVersion": version, "kind": "ExecCredential", "status": { "token": "fresh" } });
    let script = format!("echo >> {:?}; echo '{credential}'", rig.path("runs"));
    let world = cluster(
        rig,
        json!({ "exec": { "apiVersion": version, "command": "sh", "args": ["-c", script] } }),
    )
    .await;
    let bind = |n| {
        let mut options = Options::new(format!("pod-{n}"));
        options.backend = rig.options.backend.clone();
        rig.catalog.environment(&rig.spec(), options).unwrap()
    };
    assert!(Batch::default().destroy((0..5).map(bind)).await.iter().all(Result::is_ok));
    assert_eq!(std::fs::read(rig.path("runs")).unwrap(), b"\n");
    assert_eq!(world.lock().logins, ["Bearer fresh"; 5]);

    rig.options.backend = json!({});
    let info = "KUBECONFIG=$PWD/nowhere:$PWD/../kubeconfig eip env info $N";
    assert!(ok(rig, info).await.contains("absent"));
    cluster(rig, json!({ "exec": { "apiVersion": version, "command": "absent-plugin", "installHint": "Ask your admin." } })).await;
    fails(
        rig,
        "eip ls",
        "\"absent-plugin\" cannot be run: No such file or directory. Ask your admin.",
    )
    .await;
}

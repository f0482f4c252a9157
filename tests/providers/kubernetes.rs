//! What is particular to `kubernetes`, on the real cluster that `tests/cluster` brings up.
//!
//! The provider has only the role that the documentation gives. `kubectl` here is the administrator.

use std::process::Stdio;

use eip_providers::{Arrival, Category, Options, State, Status};
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Direct] => a_broken_kubeconfig_is_not_quoted);
    cases!(suite, [Kind::Kubernetes] =>
        the_pod_is_as_asked_and_goes_with_destroy,
        twenty_pods_are_entered_at_once,
        each_refusal_carries_the_clusters_reason,
        an_evicted_pod_says_why,
        a_pod_that_took_the_name_is_left_alone,
        a_claim_outlives_its_pod,
        the_images_workspace_and_a_working_directory_are_kept,
        a_restart_is_told_once,
        the_preset_passes_pod_security,
        a_pod_ends_at_its_ttl,
        the_sidecar_recipe_serves_its_agent_and_its_pod_can_be_borrowed,
    );
}

async fn a_broken_kubeconfig_is_not_quoted(rig: &mut Rig) {
    let plugin = json!({ "apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", "echo hunter2; false"] });
    let failing = json!({ "current-context": "a", "contexts": [{ "name": "a", "context": { "cluster": "a", "user": "a" } }],
        "clusters": [{ "name": "a", "cluster": { "server": "http://127.0.0.1:1" } }], "users": [{ "name": "a", "user": { "exec": plugin } }] });
    (rig.key, rig.configuration, rig.options.backend) =
        ("kubernetes", configuration(), json!({ "kubeconfig": rig.path("kubeconfig") }));
    for text in [failing.to_string(), "users: hunter2".into()] {
        std::fs::write(rig.path("kubeconfig"), text).unwrap();
        let refusal = rig.refusal().await.to_string();
        assert!(refusal.contains("kubeconfig") && !refusal.contains("hunter2"), "{refusal}");
    }
}

pub(crate) fn kubeconfig() -> Option<String> {
    std::env::var("EIP_TEST_KUBECONFIG").ok()
}

/// That cluster has no network plugin.
pub(crate) fn configuration() -> Value {
    json!({ "image": "eip.test/busybox:1", "pod_spec": { "hostNetwork": true, "dnsPolicy": "Default" } })
}

async fn kubectl(line: &str, input: &Value) -> String {
    let mut kubectl = tokio::process::Command::new("kubectl");
    let mut kubectl =
        kubectl.args(line.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    _ = kubectl.stdin.take().unwrap().write_all(input.to_string().as_bytes()).await;
    let output = kubectl.wait_with_output().await.unwrap();
    assert!(output.status.success(), "kubectl {line}");
    String::from_utf8(output.stdout).unwrap()
}

async fn pod(rig: &Rig) -> Option<Value> {
    let pods: Value =
        serde_json::from_str(&kubectl("get pods -o json", &Value::Null).await).unwrap();
    let is_ours = |pod: &&Value| {
        pod["metadata"]["annotations"]["a13n.environment"] == rig.options.environment_id
    };
    pods["items"].as_array().unwrap().iter().find(is_ours).cloned()
}

async fn the_pod_is_as_asked_and_goes_with_destroy(rig: &mut Rig) {
    assert_eq!(rig.environment().reconcile().await.unwrap(), Status::Absent);
    rig.configuration["environment"] = json!({ "A": "x", "B": "$(A) $$" });
    rig.configuration["memory_gb"] = json!(0.5);
    rig.configuration["pod_spec"]["securityContext"] = json!({ "runAsUser": 1000 });
    let entered = rig.enter().await;
    let script = "echo $B; id -u; pwd; touch f; test ! -e /var/run/secrets";
    assert_eq!(
        (entered.arrival(), &*sh(entered.session(), script).await),
        (Arrival::Created, "$(A) $$\n1000\n/workspace\n")
    );
    entered.close().await.unwrap();
    assert_eq!(
        pod(rig).await.unwrap()["spec"]["containers"][0]["resources"]["limits"],
        json!({ "memory": "500M" })
    );
    assert_eq!(rig.environment().stop().await.unwrap_err().category(), Category::Unsupported);
    let state = rig.options.state.get().unwrap();
    let mut elsewhere = state.data().clone();
    elsewhere["pod_id"] = "default.uid.0ther".into();
    (elsewhere["environment_id"], rig.options.is_external) = ("absent".into(), true);
    rig.options.state.set(Some(State::new("kubernetes", elsewhere).unwrap())).unwrap();
    assert!(rig.environment().destroy().await.unwrap_err().to_string().contains("another cluster"));
    rig.options.state.set(Some(state)).unwrap();
    (rig.configuration, rig.options.is_external) = (json!({}), false);
    rig.environment().destroy().await.unwrap();
    assert_eq!((pod(rig).await, rig.options.state.get()), (None, None));
}

async fn twenty_pods_are_entered_at_once(rig: &mut Rig) {
    let uses = (0..20).map(async |n| {
        let mut options = Options::new(format!("{}_N{n}", rig.options.environment_id));
        options.backend = rig.options.backend.clone();
        let environment = || rig.catalog.environment(&rig.spec(), options.clone()).unwrap();
        let entered = environment().enter().await.unwrap();
        assert_eq!(sh(entered.session(), &format!("touch {n}; ls")).await, format!("{n}\n"));
        (entered, environment())
    });
    let ends = join_all(uses).await.into_iter().map(|(entered, environment)| async move {
        entered.close().await.unwrap();
        environment.destroy().await.unwrap();
    });
    join_all(ends).await;
}

async fn each_refusal_carries_the_clusters_reason(rig: &mut Rig) {
    for (change, code, reason) in [
        (
            json!({ "image": "127.0.0.1:1/absent:1", "timeout_seconds": 45 }),
            "provider_image_unavailable",
            "127.0.0.1:1/absent",
        ),
        (json!({ "cpus": 999 }), "provider_target_unschedulable", "Insufficient cpu"),
        (
            json!({ "cpus": 999, "wait_for_capacity": true, "timeout_seconds": 5 }),
            "provider_timeout",
            "Insufficient cpu",
        ),
        (json!({ "pod_spec": { "hostNetwrk": true } }), "provider_spec_invalid", "spec.hostNetwrk"),
        (json!({ "namespace": "kube-system" }), "provider_denied", "cannot get resource \"pods\""),
    ] {
        rig.configuration = configuration();
        rig.configuration.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        let error = rig.refusal().await;
        assert!(error.code() == code && error.to_string().contains(reason), "{error:?}");
        rig.configuration = configuration();
        rig.environment().destroy().await.unwrap();
    }
}

async fn an_evicted_pod_says_why(rig: &mut Rig) {
    rig.configuration["pod_spec"]["volumes"] =
        json!([{ "name": "workspace", "emptyDir": { "sizeLimit": "1Mi" } }]);
    let entered = rig.enter().await;
    let filling =
        entered.session().shell("head -c 9000000 /dev/zero > big; sleep 600").status().await;
    assert!(!filling.is_ok_and(|status| status.success()));
    let name = pod(rig).await.unwrap()["metadata"]["name"].as_str().unwrap().to_owned();
    kubectl(
        &format!("wait pod/{name} --for=jsonpath={{.status.reason}}=Evicted --timeout=120s"),
        &Value::Null,
    )
    .await;
    let error = rig.refusal().await;
    assert!(
        error.code() == "provider_target_evicted"
            && error.to_string().contains("exceeds the limit"),
        "{error:?}"
    );
}

async fn a_pod_that_took_the_name_is_left_alone(rig: &mut Rig) {
    rig.enter().await.close().await.unwrap();
    let first = pod(rig).await.unwrap();
    let metadata = &first["metadata"];
    let twin = json!({ "apiVersion": "v1", "kind": "Pod", "spec": first["spec"],
        "metadata": { "name": metadata["name"], "labels": metadata["labels"], "annotations": metadata["annotations"] } });
    kubectl("delete -f -", &twin).await;
    kubectl("create -f -", &twin).await;
    assert_eq!(rig.refusal().await.code(), "provider_target_conflict");
    assert_eq!(rig.environment().destroy().await.unwrap_err().code(), "provider_target_conflict");
    assert!(pod(rig).await.unwrap()["metadata"]["deletionTimestamp"].is_null());
    rig.environment().reconcile().await.unwrap();
    rig.enter().await.close().await.unwrap();
}

async fn the_images_workspace_and_a_working_directory_are_kept(rig: &mut Rig) {
    rig.configuration["image"] = "eip.test/project:1".into();
    rig.configuration["restricted"] = true.into();
    rig.configuration["metadata"] =
        json!({ "labels": { "team": "a" }, "annotations": { "note": "b c" } });
    rig.configuration["pod_spec"]["containers"] =
        json!([{ "name": "main", "workingDir": "/workspace/app" }]);
    let entered = rig.enter().await;
    let script = "id -u; pwd; echo more >> notes; cat notes ../.hidden";
    assert_eq!(
        sh(entered.session(), script).await,
        "1000\n/workspace/app\nshipped\nmore\nshipped\n"
    );
    let metadata = pod(rig).await.unwrap()["metadata"].take();
    assert_eq!(
        json!([metadata["labels"]["team"], metadata["annotations"]["note"]]),
        json!(["a", "b c"])
    );
}

async fn a_restart_is_told_once(rig: &mut Rig) {
    let first = rig.enter().await;
    sh(first.session(), "touch kept /lost").await;
    first.close().await.unwrap();
    let name = pod(rig).await.unwrap()["metadata"]["name"].as_str().unwrap().to_owned();
    let mut kill = tokio::process::Command::new("kubectl");
    kill.args(["exec", &name, "-cmain", "--", "kill", "1"]).output().await.unwrap();
    let restarted = "--for=jsonpath={.status.containerStatuses[0].restartCount}=1";
    kubectl(&format!("wait pod/{name} {restarted} --timeout=120s"), &Value::Null).await;
    let second = rig.enter().await;
    assert!(
        second.loss().is_some_and(|loss| loss.contains("ended with 143")),
        "{:?}",
        second.loss()
    );
    assert_eq!(
        (second.arrival(), &*sh(second.session(), "test ! -e /lost && ls").await),
        (Arrival::Replaced, "kept\n")
    );
    assert_eq!(rig.enter().await.arrival(), Arrival::Found);
}

/// That level forbids the host's network, and there is no other, so the Pod is admitted and never starts.
async fn the_preset_passes_pod_security(rig: &mut Rig) {
    let role = eip_testing::root().join("docs/kubernetes-role.yaml");
    for line in [
        "create namespace strict",
        "label namespace strict pod-security.kubernetes.io/enforce=restricted",
        "-n strict create serviceaccount default",
        &format!("-n strict apply -f {}", role.display()),
        "-n strict create rolebinding eip --role eip --user host",
    ] {
        kubectl(line, &Value::Null).await;
    }
    rig.configuration =
        json!({ "image": "eip.test/busybox:1", "namespace": "strict", "timeout_seconds": 2 });
    while !rig.refusal().await.to_string().contains("violates PodSecurity") {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    rig.configuration["restricted"] = true.into();
    assert_eq!(rig.refusal().await.code(), "provider_timeout");
    kubectl("-n strict delete pods --all --force --grace-period=0", &Value::Null).await;
}

async fn a_pod_ends_at_its_ttl(rig: &mut Rig) {
    rig.options.ttl = Some(std::time::Duration::from_secs(5));
    // On a slow machine, the time is up before the entry is through.
    drop(rig.environment().enter().await);
    let name = pod(rig).await.unwrap()["metadata"]["name"].as_str().unwrap().to_owned();
    kubectl(
        &format!("wait pod/{name} --for=jsonpath={{.status.phase}}=Failed --timeout=150s"),
        &Value::Null,
    )
    .await;
    assert!(rig.refusal().await.to_string().contains("DeadlineExceeded"));
}

/// No controller runs there, so the claim is bound by hand.
async fn a_claim_outlives_its_pod(rig: &mut Rig) {
    let (name, size) = (rig.options.environment_id.clone(), json!({ "storage": "1Gi" }));
    let claim = json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim",
        "metadata": { "name": name, "annotations": { "pv.kubernetes.io/bind-completed": "yes" } },
        "spec": { "accessModes": ["ReadWriteOnce"], "resources": { "requests": size }, "volumeName": name } });
    let uid = kubectl("create -f - -o jsonpath={.metadata.uid}", &claim).await;
    let volume = json!({ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name },
        "spec": { "accessModes": ["ReadWriteOnce"], "capacity": size, "hostPath": { "path": rig.path("work") },
            "claimRef": { "namespace": "default", "name": name, "uid": uid } } });
    kubectl("create -f -", &volume).await;
    kubectl(
        &format!(r#"patch pvc {name} --subresource=status -p {{"status":{{"phase":"Bound"}}}}"#),
        &Value::Null,
    )
    .await;
    rig.configuration["workspace_claim"] = name.into();
    // The scheduler may not have heard of the claim yet.
    rig.configuration["wait_for_capacity"] = true.into();
    let entered = rig.enter().await;
    entered.session().write("kept", "yes").await.unwrap();
    entered.close().await.unwrap();
    rig.environment().destroy().await.unwrap();
    assert_eq!(std::fs::read(rig.path("work/kept")).unwrap(), b"yes");
}

/// The test's image has neither program, so both are mounted from the node.
async fn the_sidecar_recipe_serves_its_agent_and_its_pod_can_be_borrowed(rig: &mut Rig) {
    let recipe = eip_testing::root().join("envd/deploy/sidecar.yaml");
    let dry_run = format!("create --dry-run=client -o json -f {}", recipe.display());
    let mut pod: Value = serde_json::from_str(&kubectl(&dry_run, &Value::Null).await).unwrap();
    let spec = pod["spec"].as_object_mut().unwrap();
    spec.extend(configuration()["pod_spec"].as_object().unwrap().clone());
    spec.insert("terminationGracePeriodSeconds".into(), 1.into());
    spec["containers"][0]["command"] = json!(["sleep", "600"]);
    let volume = json!({ "name": "envd", "hostPath": { "path": program("envd") } });
    spec["volumes"].as_array_mut().unwrap().push(volume);
    let mount = json!({ "name": "envd", "mountPath": "/bin/envd" });
    spec["initContainers"][0]["volumeMounts"].as_array_mut().unwrap().push(mount);
    for kind in ["initContainers", "containers"] {
        spec[kind][0]["image"] = configuration()["image"].take();
    }
    std::fs::write(rig.path("work/pod.json"), pod.to_string()).unwrap();
    let script = r#"echo the-secret > token; export EIP_TARGET=http://127.0.0.1:7447 EIP_TOKEN=the-secret
        echo "{\"tokens\": [{\"name\": \"agent\", \"sha256\": \"$(sha256sum token | cut -c1-64)\"}]}" > tokens.json
        trap 'kubectl delete pod/agent secret/envd-token configmap/envd-tokens > /dev/null' EXIT
        {
            kubectl create secret generic envd-token --from-file=token
            kubectl create configmap envd-tokens --from-file=tokens.json
            kubectl create -f pod.json
            kubectl wait --for condition=Ready --timeout 120s pod/agent || { kubectl describe pod/agent; kubectl logs agent -c envd; exit 1; } >&2
        } > /dev/null
        eip run -c 'id -u > shared; test -e /run/secrets/envd/token || echo no token here'
        kubectl exec agent -c agent -- cat /workspace/shared /run/secrets/envd/token
        for name in agent/envd default/agent/envd; do eip --on pod:$name cat /workspace/shared; done
        eip --on pod:absent ls 2>&1 | grep -o 'there is no Pod' || true"#;
    assert_eq!(
        crate::command_line::ok(rig, script).await,
        "no token here\n10001\nthe-secret\n10001\n10001\nthere is no Pod\n"
    );
}

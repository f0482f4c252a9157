//! The spec of `kubernetes`, and the Pod that it describes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::settings::{self, Seconds, in_range, merge, require};
use crate::{Result, Spec};

pub(super) const CONTAINER: &str = "main";
pub(super) const HOME: &str = "/.eip";
pub(super) const WORKSPACE: &str = "/workspace";
/// The container's first process. It reaps orphans, and leaves at once when it is told to. If it
/// left with 0, an evicted Pod would count as succeeded, and lose the reason.
const IDLE: &str = "trap 'exit 143' TERM; while :; do sleep 86400 & wait $! || exit; done";
/// Copies what the image has in the workspace to the volume that will cover it.
const SEED: &str = concat!(
    r#"[ ! -e /.eip/seeded ] && cd /workspace 2>/dev/null || exit 0; for f in ./* ./.[!.]* ./..?*; do "#,
    r#"{ [ -e "$f" ] || [ -L "$f" ]; } && set -- "$@" "$f"; done; { [ $# = 0 ] || cp -af "$@" /.eip-seed; } && : > /.eip/seeded"#,
);

/// A Pod. All but the last two fields are in its fingerprint.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Config {
    /// Required. It must hold `sh` and a few usual programs.
    pub(super) image: Option<String>,
    image_pull_policy: Option<PullPolicy>,
    /// The default is that of the credentials.
    pub(super) namespace: Option<String>,
    /// Both the request and the limit.
    cpus: Option<f64>,
    /// Likewise, in units of 10^9 bytes.
    memory_gb: Option<f64>,
    environment: BTreeMap<String, String>,
    /// A PersistentVolumeClaim for the workspace. It outlives the Pod.
    workspace_claim: Option<String>,
    /// Merged over the Pod's `spec`. The container is named `main`.
    pod_spec: Map<String, Value>,
    /// Labels and annotations for the Pod.
    pub(super) metadata: Option<Metadata>,
    /// Meets Pod Security's level "restricted", as user 1000.
    restricted: bool,
    /// Turns the desktop on: the one that `DISPLAY` in `environment` names, or else an Xvfb of its own.
    desktop: bool,
    /// Wait when no node fits, as for an autoscaler, or when a quota is used up.
    pub(super) wait_for_capacity: bool,
    /// How long the Pod may take to start, or to go. The default is 300.
    pub(super) timeout_seconds: Option<Seconds>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Metadata {
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

impl Config {
    pub(super) fn read(spec: &Spec) -> Result<Self> {
        let config: Self = settings::configuration(spec)?;
        // An empty spec is enough to destroy a Pod whose state is known.
        if *spec.configuration() != json!({}) {
            config.require_image()?;
        }
        let is_label = |name: &str| {
            (1..=63).contains(&name.len())
                && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        require(
            config.namespace.as_deref().is_none_or(is_label),
            "namespace",
            "must be 1 to 63 of a-z, 0-9 and `-`",
        )?;
        for (field, figure) in [("cpus", config.cpus), ("memory_gb", config.memory_gb)] {
            figure.into_iter().try_for_each(|figure| in_range(field, figure, 0.001..=1e6))?;
        }
        settings::check_variables("environment", &config.environment)?;
        Ok(config)
    }

    pub(super) fn require_image(&self) -> Result<()> {
        require(
            self.image.as_ref().is_some_and(|image| !image.trim().is_empty()),
            "image",
            "is required",
        )
    }

    /// It leaves out what is unset, so that a field added later changes no fingerprint. It fits a label.
    pub(super) fn fingerprint(&self) -> String {
        let mut fields =
            json!(Self { wait_for_capacity: false, timeout_seconds: None, ..self.clone() });
        if let Some(fields) = fields.as_object_mut() {
            fields.retain(|_, value| ![json!(null), json!(false), json!({})].contains(value));
        }
        fields.sort_all_objects();
        format!("{:.32}", crate::sha256_hex(fields.to_string()))
    }

    pub(super) fn daemon_settings(&self) -> Value {
        if self.desktop { settings::with_desktop(json!({}), &self.environment) } else { json!({}) }
    }

    pub(super) fn pod_spec(&self) -> Value {
        let sizes = [
            ("cpu", self.cpus.map(|cpus| format!("{:.0}m", cpus * 1e3))),
            ("memory", self.memory_gb.map(|gb| format!("{:.0}", gb * 1e9))),
        ];
        let sizes: Value =
            sizes.into_iter().filter_map(|(name, size)| Some((name, size?))).collect();
        // The kubelet would expand `$(NAME)`.
        let variables = self
            .environment
            .iter()
            .map(|(name, value)| json!({ "name": name, "value": value.replace('$', "$$") }));
        let workspace = match &self.workspace_claim {
            Some(claim) => {
                json!({ "name": "workspace", "persistentVolumeClaim": { "claimName": claim } })
            }
            None => json!({ "name": "workspace", "emptyDir": {} }),
        };
        let mut spec = json!({
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "restartPolicy": "Always",
            "terminationGracePeriodSeconds": 10,
            "volumes": [workspace, { "name": "eip", "emptyDir": {} }],
            "containers": [{
                "name": CONTAINER,
                "image": self.image,
                "imagePullPolicy": self.image_pull_policy,
                "command": ["sh", "-c", IDLE],
                "workingDir": WORKSPACE,
                "env": variables.collect::<Value>(),
                "resources": { "requests": sizes, "limits": sizes },
                "volumeMounts": [{ "name": "workspace", "mountPath": WORKSPACE }, { "name": "eip", "mountPath": HOME }],
            }],
        });
        if self.restricted {
            spec["securityContext"] = json!({
                "runAsNonRoot": true,
                "runAsUser": 1000,
                "runAsGroup": 1000,
                "fsGroup": 1000,
                "seccompProfile": { "type": "RuntimeDefault" },
            });
            spec["containers"][0]["securityContext"] =
                json!({ "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } });
        }
        merge(&mut spec, self.pod_spec.clone().into());
        if let Some(seeder) = seeder(&spec) {
            let theirs = spec["initContainers"].as_array().cloned().unwrap_or_default();
            spec["initContainers"] = [seeder].into_iter().chain(theirs).collect();
        }
        spec
    }
}

/// A container that fills a new, empty workspace from the image. It runs as ours does.
fn seeder(spec: &Value) -> Option<Value> {
    let named = |list: &str, name| spec[list].as_array()?.iter().find(|item| item["name"] == name);
    named("volumes", "workspace")?.get("emptyDir")?;
    let main = named("containers", CONTAINER)?;
    Some(json!({
        "name": "seed",
        "image": main["image"],
        "imagePullPolicy": main["imagePullPolicy"],
        "command": ["sh", "-c", SEED.replace('$', "$$")],
        "resources": main["resources"],
        "securityContext": main["securityContext"],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{ "name": "workspace", "mountPath": "/.eip-seed" }, { "name": "eip", "mountPath": HOME }],
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(configuration: Value) -> Config {
        Config::read(&Spec::new("kubernetes", configuration).unwrap()).unwrap()
    }

    #[test]
    fn a_pod_spec_is_merged_by_name() {
        let theirs = json!({ "enableServiceLinks": null, "containers": [{ "name": "db" }, { "name": "main", "command": ["init"] }] });
        let spec = read(json!({ "image": "box", "cpus": 0.25, "pod_spec": theirs })).pod_spec();
        let [main, other] = [0, 1].map(|at| &spec["containers"][at]);
        assert_eq!(
            json!([main["image"], main["command"], main["resources"]["limits"], other]),
            json!(["box", ["init"], { "cpu": "250m" }, { "name": "db" }])
        );
        assert!(spec.get("enableServiceLinks").is_none());
    }

    #[test]
    fn a_stored_fingerprint_stays_valid() {
        let expected = &crate::sha256_hex(r#"{"cpus":2.0,"image":"box"}"#)[..32];
        assert_eq!(
            read(json!({ "image": "box", "cpus": 2, "timeout_seconds": 9 })).fingerprint(),
            expected
        );
    }
}

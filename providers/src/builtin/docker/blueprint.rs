//! What the engine is asked to create.

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, RestartPolicyNameEnum as Restart,
};
use serde_json::{Value, json};

use super::checkouts::Checkouts;
use super::config::{Config, WORKSPACE};
use super::container::ENTRYPOINT;
use super::engine::Engine;
use super::{Managed, lease};
use crate::{Error, Result, settings};

/// Keys of `host_config` that would undo what the provider, or a person's trust, relies on.
const RESERVED: [(&str, &str); 3] = [
    ("AutoRemove", "is the provider's to set"),
    ("Binds", "use `mounts` or `volumes`"),
    ("Mounts", "use `mounts` or `volumes`"),
];

impl Managed {
    /// Only creating needs this, so a container that exists can still be stopped and destroyed.
    pub(super) fn check_that_it_can_end(&self) -> Result<()> {
        let options = &self.claim.options;
        let ends = options.ttl.is_some() || options.idle_limit.is_some() || options.lease.is_some();
        let policy = host_config(&self.config, None)?.restart_policy.and_then(|it| it.name);
        // A container that reaches its limit exits with 0, which `on-failure` leaves alone.
        let restarts = matches!(policy, Some(Restart::ALWAYS | Restart::UNLESS_STOPPED));
        settings::require(
            !(ends && restarts),
            "host_config.RestartPolicy",
            "would start the container again after its ttl, its idle limit or its end as a throw-away; leave out one of them",
        )
    }

    pub(super) fn blueprint(
        &self,
        engine: &Engine,
        image: &str,
        checkouts: Option<&Checkouts>,
    ) -> Result<ContainerCreateBody> {
        let config = &self.config;
        let options = &self.claim.options;
        let mut variables = engine.files.proxies(&engine.endpoint().host);
        // The gateway goes through the proxy, and commands cannot.
        variables.retain(|_, _| config.egress.is_none());
        variables.extend(config.environment.clone());
        let mut host_config = host_config(config, checkouts)?;
        host_config.auto_remove = Some(options.lease.is_some());
        Ok(ContainerCreateBody {
            image: Some(image.into()),
            labels: Some(self.labels()),
            env: Some(variables.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            user: config
                .user
                .clone()
                .or(checkouts.map(|it| format!("{}:{}", it.user.0, it.user.1))),
            working_dir: Some(WORKSPACE.into()),
            entrypoint: Some(vec![ENTRYPOINT.into()]),
            cmd: Some(lease::idle_arguments(options)),
            // The image's check is for the program that the image would start.
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            }),
            stop_signal: Some("SIGTERM".into()),
            host_config: Some(host_config),
            ..Default::default()
        })
    }
}

pub(super) fn host_config(config: &Config, checkouts: Option<&Checkouts>) -> Result<HostConfig> {
    #[expect(clippy::cast_possible_truncation, reason = "the spec's figures are bounded")]
    let billions = |figure: f64| (figure * 1e9).round() as i64;
    let mount = |kind, source, target, read_only| json!({ "Type": kind, "Source": source, "Target": target, "ReadOnly": read_only });
    let binds = config.mounts.iter().chain(checkouts.iter().flat_map(|it| &it.mounts));
    let binds = binds.map(|it| mount("bind", &it.source, &it.target, it.read_only));
    let volumes =
        config.volumes.iter().map(|it| mount("volume", &it.name, &it.target, it.read_only));
    let gpus = config.gpus.as_ref().map(|gpus| {
        let count = gpus.as_u64().map_or(json!(-1), Value::from);
        [json!({ "Count": count, "Capabilities": [["gpu"]] })]
    });
    let is_closed = config.disable_network || config.egress.is_some();
    let mut fields = json!({
        "DeviceRequests": gpus,
        "Memory": config.memory_gb.map(billions),
        "Mounts": binds.chain(volumes).collect::<Value>(),
        "NanoCpus": config.cpus.map(billions),
        "NetworkMode": if is_closed { Some("none") } else { config.network.as_deref() },
        "PidsLimit": config.pids_limit,
        "Runtime": config.runtime,
        "ShmSize": config.shared_memory_gb.map(billions),
    });
    if config.egress.is_some() {
        fields["Dns"] = json!([eip_egress::Names::SERVER]);
        fields["DnsSearch"] = json!(["."]);
    }
    for (key, why) in RESERVED {
        settings::require(
            !config.host_config.contains_key(key),
            &format!("host_config.{key}"),
            why,
        )?;
    }
    settings::merge(&mut fields, config.host_config.clone().into());
    let refuse = |why| Error::spec(format_args!("`configuration.host_config`: {why}"));
    let taken: HostConfig =
        serde_json::from_value(fields.clone()).map_err(|why| refuse(why.to_string()))?;
    settings::require(
        !is_closed || taken.network_mode.as_deref() == Some("none"),
        "host_config.NetworkMode",
        "would undo `disable_network` or `egress`; leave out one of them",
    )?;
    settings::require(
        taken.readonly_rootfs != Some(true),
        "host_config.ReadonlyRootfs",
        "the daemon is copied into the container, and writes there; leave it out, and give a `user` other than root",
    )?;
    // The engine passes over a key that it does not know, and that may have been a restriction.
    match unknown_key(&fields, &json!(taken)) {
        Some(key) => {
            Err(refuse(format!("has no key `{key}`; they are spelled as in `docker inspect`")))
        }
        None => Ok(taken),
    }
}

fn unknown_key<'a>(given: &'a Value, taken: &Value) -> Option<&'a str> {
    match given {
        Value::Object(keys) => keys.iter().find_map(|(key, value)| match taken.get(key) {
            Some(taken) => unknown_key(value, taken),
            None => (!value.is_null()).then_some(key),
        }),
        Value::Array(items) => {
            (0..).zip(items).find_map(|(at, item)| unknown_key(item, &taken[at]))
        }
        _ => None,
    }
}

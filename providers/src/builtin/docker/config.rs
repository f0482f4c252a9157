//! The spec of `docker`, and its fingerprint.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::num::NonZeroU64;
use std::path::{Component, Path, PathBuf};

use bollard::models::ImageConfig;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::settings::{self, HostPath, KIB, MIB, in_range, require};
use crate::{Egress, Error, Result, Spec};

pub(super) const WORKSPACE: &str = "/workspace";
pub(super) const HOME: &str = "/.eip";
/// Begins the name of each volume that holds a daemon.
pub(super) const STOCK_PREFIX: &str = "eip-daemon-";
/// The published provider lacks these, so they are in a fingerprint only if they are set.
const OWN_KEYS: [&str; 16] = [
    "build_args",
    "build_context",
    "checkout",
    "dockerfile",
    "egress",
    "entrypoint",
    "gpus",
    "host_config",
    "login_profile",
    "network",
    "platform",
    "runtime",
    "shared_memory_gb",
    "unguarded",
    "volumes",
    "working_directory",
];
const DEFAULT_IMAGES: &str = "ghcr.io/converge-ai-labs";

/// A container. A change to any field but those in `egress` means another container.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Config {
    /// It is pulled if the engine lacks it.
    pub(super) image: Option<String>,
    /// As `docker run --platform` takes it.
    pub(super) platform: Option<String>,
    pub(super) mounts: Vec<Mount>,
    pub(super) volumes: Vec<Volume>,
    /// In place of `image`: a Dockerfile to build it from.
    pub(super) dockerfile: Option<HostPath>,
    /// The folder that the build copies from. The default is the Dockerfile's.
    pub(super) build_context: Option<HostPath>,
    /// The values of its `ARG` lines. They are no place for a secret.
    pub(super) build_args: BTreeMap<String, String>,
    /// Takes the writable mounts to be your checkouts: what Git would run there is read-only, and commands
    /// run as you and commit under your name.
    pub(super) checkout: bool,
    /// Paths of this machine that are writable all the same, such as a `.git/hooks`.
    pub(super) unguarded: Vec<HostPath>,
    /// Where Sessions start, or `image` for the image's WORKDIR. The default is /workspace.
    working_directory: Option<String>,
    /// Whether commands get the variables that the image's login profile sets.
    login_profile: bool,
    /// Whether they get those that its ENTRYPOINT prepares.
    entrypoint: bool,
    pub(super) environment: BTreeMap<String, String>,
    /// A script that runs once in each new container.
    pub(super) init_script: Option<String>,
    pub(super) disable_network: bool,
    /// With this, its only network is a gateway on this machine.
    pub(super) egress: Option<Egress>,
    /// A network of the engine's, or `host`.
    pub(super) network: Option<String>,
    /// One that the engine knows, such as `runsc`.
    pub(super) runtime: Option<String>,
    /// How many, or "all".
    pub(super) gpus: Option<Value>,
    /// The size of /dev/shm, in units of 10^9 bytes. The default is the engine's.
    pub(super) shared_memory_gb: Option<f64>,
    /// Merged over the container's `HostConfig`.
    pub(super) host_config: Map<String, Value>,
    /// The default is the image's.
    pub(super) user: Option<String>,
    /// The default is bash where the image has it, else /bin/sh.
    shell: Option<String>,
    /// No effect: the image needs no Python.
    python: String,
    pub(super) cpus: Option<f64>,
    /// In units of 10^9 bytes.
    pub(super) memory_gb: Option<f64>,
    pub(super) pids_limit: Option<u32>,
    pub(super) stop_grace_seconds: u16,
    pub(super) request_timeout_seconds: u16,
    /// Bounds a file that is written through EIP. By default, only the disk does.
    max_file_bytes: Option<NonZeroU64>,
    /// No effect: listings are paged.
    max_query_entries: NonZeroU64,
    max_output_preview_bytes: NonZeroU64,
    /// The default is 256 MiB.
    max_output_bytes_per_stream: Option<NonZeroU64>,
    /// Bounds all stored output. The default is 1 GiB, or two streams if that is more.
    max_spool_bytes: Option<NonZeroU64>,
    max_concurrent_processes: NonZeroU64,
    /// Only `native`.
    execution: String,
    /// Turns the desktop on: the one that `DISPLAY` in `environment` names, or else an Xvfb of its own.
    desktop: bool,
}

/// A host folder or file in the container. It outlives the container.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Mount {
    pub(super) source: String,
    pub(super) target: String,
    #[serde(default = "yes")]
    pub(super) read_only: bool,
}

/// A volume of the engine's. It is made if need be, and outlives the container.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Volume {
    pub(super) name: String,
    pub(super) target: String,
    #[serde(default)]
    pub(super) read_only: bool,
}

fn yes() -> bool {
    true
}

fn plain_target(field: &str, text: &str) -> Result<PathBuf> {
    let target: PathBuf = Path::new(text).components().collect();
    let is_plain =
        target.is_absolute() && !target.components().any(|part| part == Component::ParentDir);
    require(is_plain && !text.contains('\0'), field, "a target must be absolute, without `..`")?;
    Ok(target)
}

/// Whether the daemon can be built for it, and it is spelled as an image's manifest spells it.
fn is_platform(text: &str) -> bool {
    let is_variant = |part: &str| {
        !part.is_empty() && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"._".contains(&it))
    };
    let mut parts = text.splitn(3, '/');
    parts.next() == Some("linux")
        && matches!(parts.next(), Some("amd64" | "arm64" | "riscv64"))
        && parts.all(is_variant)
}

impl Default for Config {
    fn default() -> Self {
        let count = |count| NonZeroU64::new(count).expect("a default is positive");
        Self {
            image: None,
            platform: None,
            mounts: Vec::new(),
            volumes: Vec::new(),
            dockerfile: None,
            build_context: None,
            build_args: BTreeMap::new(),
            checkout: false,
            unguarded: Vec::new(),
            working_directory: None,
            login_profile: false,
            entrypoint: false,
            environment: BTreeMap::new(),
            init_script: None,
            disable_network: false,
            egress: None,
            network: None,
            runtime: None,
            gpus: None,
            shared_memory_gb: None,
            host_config: Map::new(),
            user: None,
            shell: None,
            python: "python3".into(),
            cpus: None,
            memory_gb: None,
            pids_limit: None,
            stop_grace_seconds: 10,
            request_timeout_seconds: 60,
            max_file_bytes: None,
            max_query_entries: count(100_000),
            max_output_preview_bytes: count(64 * KIB),
            max_output_bytes_per_stream: None,
            max_spool_bytes: None,
            max_concurrent_processes: count(128),
            execution: "native".into(),
            desktop: false,
        }
    }
}

impl Config {
    pub(super) fn read(spec: &Spec) -> Result<Self> {
        let mut config: Self = settings::configuration(spec)?;
        let default =
            if spec.is_in_later_dialect() { "a13n-sandbox" } else { "a13n-docker-environment" };
        require(
            config.dockerfile.is_none() || config.image.is_none(),
            "dockerfile",
            "takes the place of `image`",
        )?;
        require(
            config.dockerfile.is_some() || config.build_context.is_none(),
            "build_context",
            "needs `dockerfile`",
        )?;
        require(config.checkout || config.unguarded.is_empty(), "unguarded", "needs `checkout`")?;
        require(
            config.dockerfile.is_some() || config.build_args.is_empty(),
            "build_args",
            "needs `dockerfile`",
        )?;
        let is_directory = |text: &String| text == "image" || text.starts_with('/');
        require(
            config.working_directory.iter().all(is_directory),
            "working_directory",
            "must be an absolute path, or `image`",
        )?;
        let default = match &config.dockerfile {
            Some(path) => {
                format!("eip-built:{:.16}", crate::sha256_hex(path.as_os_str().as_encoded_bytes()))
            }
            None => format!("{DEFAULT_IMAGES}/{default}:dev"),
        };
        let image = config.image.get_or_insert(default);
        let is_part = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:@".contains(&byte))
        };
        require(
            image.len() <= 512 && image.split('/').all(is_part),
            "image",
            "is not the name of an image",
        )?;
        require(
            config.platform.as_deref().is_none_or(is_platform),
            "platform",
            "must be linux/amd64, linux/arm64 or linux/riscv64, perhaps with a variant such as /v8",
        )?;
        let mut targets = BTreeSet::new();
        for mount in &mut config.mounts {
            let source = HostPath::try_from(mount.source.clone()).map_err(|why| {
                Error::spec(format_args!("`configuration.mounts`: a source {why}"))
            })?;
            // Any other spelling stays as it is, because it is in the fingerprint.
            if mount.source.starts_with('~') {
                mount.source = source.to_string_lossy().into();
            }
            let target = plain_target("mounts", &mount.target)?;
            let is_taken = ["/", WORKSPACE, "/tmp"].iter().any(|taken| target == Path::new(taken))
                || ["/tmp/a13n", HOME].iter().any(|taken| target.starts_with(taken));
            require(
                !is_taken,
                "mounts",
                format_args!(
                    "{target:?} cannot be a target; use a folder such as /workspace/project"
                ),
            )?;
            mount.target = target.to_string_lossy().into();
            require(
                targets.insert(target),
                "mounts",
                format_args!("{:?} is a target twice", mount.target),
            )?;
        }
        for Volume { name, target, .. } in &config.volumes {
            require(
                crate::envelope::is_name(name),
                "volumes",
                "a name must be letters, digits, `.`, `_` and `-`",
            )?;
            require(
                !name.starts_with(STOCK_PREFIX),
                "volumes",
                "that name is kept for the daemon",
            )?;
            let target = plain_target("volumes", target)?;
            let is_free = target != Path::new("/")
                && !target.starts_with(HOME)
                && targets.insert(target.clone());
            require(
                is_free,
                "volumes",
                format_args!("{target:?} must be an absolute path that nothing else takes"),
            )?;
        }
        require(
            !config.disable_network || config.network.is_none(),
            "network",
            "cannot go with `disable_network`",
        )?;
        if let Some(egress) = &config.egress {
            let has_other = config.disable_network || config.network.is_some();
            require(!has_other, "egress", "cannot go with `disable_network` or `network`")?;
            egress.check()?;
            eip_egress::Rules::new(&egress.allow_hosts, &egress.resolve).map_err(Error::spec)?;
        }
        let is_count = |gpus: &Value| {
            gpus == "all" || gpus.as_u64().is_some_and(|count| (1..=1024).contains(&count))
        };
        require(
            config.gpus.iter().all(is_count),
            "gpus",
            "must be a number from 1 to 1024, or \"all\"",
        )?;
        config
            .shared_memory_gb
            .map_or(Ok(()), |size| in_range("shared_memory_gb", size, 0.001..=1e6))?;
        settings::check_variables("environment", &config.environment)?;
        require(
            config.shell.as_ref().is_none_or(|shell| shell.starts_with('/')),
            "shell",
            "must be an absolute path",
        )?;
        config.cpus.map_or(Ok(()), |cpus| in_range("cpus", cpus, 0.001..=1e6))?;
        config
            .memory_gb
            .map_or(Ok(()), |memory| in_range("memory_gb", memory, 0.006_291_456..=1e6))?;
        require(config.pids_limit != Some(0), "pids_limit", "must be positive")?;
        in_range("stop_grace_seconds", config.stop_grace_seconds, 0..=300)?;
        in_range("request_timeout_seconds", config.request_timeout_seconds, 1..=3600)?;
        require(
            config.execution == "native",
            "execution",
            "only `native` is supported; use `a13n.http-envd` for a daemon that the image starts",
        )?;
        super::blueprint::host_config(&config, None)?;
        Ok(config)
    }

    pub(super) fn image(&self) -> &str {
        self.image.as_deref().unwrap_or_default()
    }

    pub(super) fn needs_images_settings(&self) -> bool {
        self.entrypoint || self.working_directory.as_deref() == Some("image")
    }

    pub(super) fn daemon_settings(&self, image: ImageConfig) -> Value {
        let mut settings = self.settings_with(settings::roomy_limits(
            self.max_output_preview_bytes.get(),
            self.max_output_bytes_per_stream,
            self.max_spool_bytes,
            self.max_file_bytes,
        ));
        // A key is there only if it is set, because other settings would mean another daemon.
        let directory = match self.working_directory.as_deref() {
            Some("image") => image.working_dir.filter(|folder| folder.len() > "/".len()),
            given => given.map(String::from),
        };
        let entrypoint = image.entrypoint.filter(|words| self.entrypoint && !words.is_empty());
        for (key, value) in [
            ("default_working_directory", json!(directory)),
            ("login_profile", json!(self.login_profile.then_some(true))),
            ("entrypoint", json!(entrypoint)),
        ] {
            if !value.is_null() {
                settings[key] = value;
            }
        }
        settings
    }

    /// What the first release gave the daemon.
    pub(super) fn former_daemon_settings(&self) -> Value {
        let [file, stream, spool] = self.published_limits();
        let mut limits =
            settings::output_limits(self.max_output_preview_bytes.get(), stream, spool);
        limits["max_file_bytes"] = file.into();
        self.settings_with(limits)
    }

    fn settings_with(&self, mut limits: Value) -> Value {
        limits["max_processes"] = json!(self.max_concurrent_processes);
        let keys = json!({ "default_working_directory": WORKSPACE, "default_shell": self.shell, "limits": limits });
        if self.desktop { settings::with_desktop(keys, &self.environment) } else { keys }
    }

    /// The limits on a file, a stream and the spool, with the defaults of the published provider.
    fn published_limits(&self) -> [u64; 3] {
        [
            (self.max_file_bytes, 16 * MIB),
            (self.max_output_bytes_per_stream, 16 * MIB),
            (self.max_spool_bytes, 64 * MIB),
        ]
        .map(|(given, default)| given.map_or(default, NonZeroU64::get))
    }

    /// The same as that of the published Python provider, so that its containers can be entered.
    pub(super) fn fingerprint(&self) -> String {
        let mut fields = json!(self);
        let keys = ["max_file_bytes", "max_output_bytes_per_stream", "max_spool_bytes"];
        for (key, limit) in keys.into_iter().zip(self.published_limits()) {
            fields[key] = limit.into();
        }
        fields["shell"] = self.shell.as_deref().unwrap_or("/bin/sh").into();
        fields["egress"] = json!(self.egress.is_some().then_some(true));
        if let Some(fields) = fields.as_object_mut() {
            fields.retain(|key, _| key != "execution" && (key != "desktop" || self.desktop));
            let unset = json!(Self::default());
            fields.retain(|key, value| !OWN_KEYS.contains(&&**key) || *value != unset[key]);
        }
        fields.sort_all_objects();
        let mut text = Vec::new();
        // A vector takes every write.
        _ = fields
            .serialize(&mut serde_json::Serializer::with_formatter(&mut text, AsPythonWrites));
        crate::sha256_hex(text)
    }
}

/// A space after each separator, and nothing but ASCII.
struct AsPythonWrites;

impl serde_json::ser::Formatter for AsPythonWrites {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }

    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        text.encode_utf16().try_for_each(|unit| match u8::try_from(unit) {
            Ok(plain @ ..0x7f) => out.write_all(&[plain]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(configuration: Value) -> Result<Config> {
        Config::read(&Spec::new("docker", configuration)?)
    }

    #[test]
    fn only_a_spec_that_asks_for_a_desktop_has_a_trace_of_it() {
        let [plain, own, given] = [
            json!({ "desktop": false }),
            json!({ "desktop": true }),
            json!({ "desktop": true, "environment": { "DISPLAY": ":7" } }),
        ]
        .map(|configuration| read(configuration).unwrap());
        assert_eq!(plain.fingerprint(), read(json!({})).unwrap().fingerprint());
        assert_ne!(plain.fingerprint(), own.fingerprint());
        let keys = [plain, own, given].map(|config| {
            let settings = config.daemon_settings(ImageConfig::default());
            ["computer_use", "virtual_screen"].map(|key| settings.get(key).is_some())
        });
        assert_eq!(keys, [[false, false], [true, true], [true, false]]);
    }

    #[test]
    fn fingerprints_are_those_of_the_published_provider() {
        let full = json!({
            "image": "debian:12",
            "memory_gb": 3,
            "cpus": 0.25,
            "environment": { "MOTTO": "zü\u{7f}\n🌿" },
            "mounts": [{ "source": "/opt/cache/", "target": "/var//cache/", "read_only": false }],
        });
        assert_eq!(
            read(full).unwrap().fingerprint(),
            "ebbba7709b79b0bc05505ebd1ebaabdd9483ebf4b4244743e09f6b88f4940a90"
        );
        assert_eq!(
            read(json!({})).unwrap().fingerprint(),
            "5402632d4a6d5eb9e0aef6bcde61a9c8f4a107ec82caa6bd1a076f008f0d203c"
        );
    }

    /// These are from the states that it saved.
    #[test]
    fn fingerprints_are_those_of_the_first_release() {
        for (configuration, saved) in [
            (
                json!({ "image": "eiptest-fixed:1" }),
                "7a39bf6042b8f8335671449e7565b3d8c33b2a0d7a2a74e6197aa48a3419a4ee",
            ),
            (
                json!({ "image": "eiptest-fixed:1", "max_spool_bytes": 1_000_000, "pids_limit": 100 }),
                "8b250283cb1915bff61743a52f4ce632500485bafeb361c3dc3246bc826eb5dc",
            ),
        ] {
            assert_eq!(read(configuration).unwrap().fingerprint(), saved);
        }
    }

    #[test]
    fn what_undoes_nothing_is_taken() {
        let host_config = json!({ "NetworkMode": "none", "ReadonlyRootfs": false });
        read(json!({ "platform": "linux/arm64/v8", "disable_network": true, "host_config": host_config })).unwrap();
    }

    #[test]
    fn a_refusal_names_the_field() {
        let mount = |target| json!({ "mounts": [{ "source": "/opt", "target": target }] });
        let volume = |target| json!({ "volumes": [{ "name": "data", "target": target }] });
        for (configuration, expected) in [
            (json!({ "imag": "x" }), "`configuration.imag`: unknown; did you mean `image`?"),
            (json!({ "image": "../containers/x" }), "`configuration.image`"),
            (
                json!({ "mounts": [["/opt", "/opt"]] }),
                "`configuration.mounts[0]`: expected keys with values",
            ),
            (json!({ "mounts": [{ "source": "opt", "target": "/opt" }] }), "absolute"),
            (mount("/workspace/"), "cannot be a target"),
            (mount("/opt/../tmp"), "without `..`"),
            (json!({ "cpus": 0 }), "`configuration.cpus`: must be from 0.001"),
            (json!({ "environment": { "A=B": "" } }), "`configuration.environment`"),
            (json!({ "environment": "KEY=secret" }), "`configuration.environment`: expected keys"),
            (json!({ "gpus": "some" }), "`configuration.gpus`"),
            (json!({ "host_config": { "CapDropp": ["ALL"] } }), "has no key `CapDropp`"),
            (json!({ "host_config": { "Ulimits": [{ "Nme": "core" }] } }), "has no key `Nme`"),
            (json!({ "host_config": { "Binds": ["/:/host"] } }), "use `mounts`"),
            (json!({ "volumes": [{ "name": "/etc", "target": "/e" }] }), "a name must be"),
            (json!({ "volumes": [{ "name": "eip-daemon-1", "target": "/e" }] }), "is kept for"),
            (volume("/data/../.eip"), "without `..`"),
            (volume("/"), "that nothing else takes"),
            (json!({ "platform": "garbage" }), "`configuration.platform`"),
            (json!({ "platform": "windows/amd64" }), "`configuration.platform`"),
            (json!({ "platform": "linux/garbage" }), "`configuration.platform`"),
            (
                json!({ "disable_network": true, "host_config": { "NetworkMode": "host" } }),
                "would undo `disable_network`",
            ),
            (
                json!({ "host_config": { "ReadonlyRootfs": true } }),
                "`configuration.host_config.ReadonlyRootfs`",
            ),
            (json!({ "execution": "envd_http" }), "`configuration.execution`"),
        ] {
            let error = read(configuration).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}

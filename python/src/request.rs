//! The arguments of `eip.enter`, and the target that they describe.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use eip_providers::{Access, Options, Setup, Spec, State, StateCell, Target};
use envd_client::Token;
use serde::Deserialize;
use serde_json::Value;

use crate::failure::{Failure, Result};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Request {
    /// A name, or a spec.
    target: Value,
    id: Option<String>,
    state: Option<State>,
    create: Option<bool>,
    backend: Option<Value>,
    labels: BTreeMap<String, String>,
    ttl: Option<f64>,
    folder: Option<PathBuf>,
    env: BTreeMap<String, String>,
    mount: Vec<String>,
    entrypoint: bool,
    sandbox: bool,
    allow_read: Vec<PathBuf>,
    allow_write: Vec<PathBuf>,
    hide: Vec<String>,
    no_network: bool,
    allow_host: Vec<String>,
    secret: Vec<String>,
    resolve: Vec<String>,
    egress_log: Option<PathBuf>,
    egress_record_only: bool,
    desktop: bool,
    image: Option<String>,
    token: Option<String>,
    ca: Option<String>,
    ca_file: Option<PathBuf>,
    client_cert: Option<[PathBuf; 2]>,
    headers: BTreeMap<String, String>,
    allow_plaintext: bool,
    trust: bool,
    start_timeout: Option<f64>,
}

impl Request {
    pub(crate) fn target(self) -> Result<Target> {
        let (setup, access, name) = (self.setup(), self.access()?, self.target.as_str());
        setup.check(name.unwrap_or_default())?;
        let spec = match (name, name.and_then(|name| name.strip_prefix("docker:"))) {
            (_, Some(image)) if self.id.is_some() => setup.image(image).spec()?,
            (Some(name), _) if !self.is_about_a_lasting_one() => {
                return Ok(setup.target(name, access)?);
            }
            (Some(_), _) => {
                return Err(Failure::invalid(
                    "id, state, create, backend, labels and ttl are for a spec, or for \"docker:IMAGE\" with an id",
                ));
            }
            (None, _) => Spec::try_from(self.target)?,
        };
        let no_id = "a spec needs an id, which names its environment on the backend";
        let mut options = Options::new(self.id.ok_or_else(|| Failure::invalid(no_id))?);
        options.state = StateCell::new(self.state);
        options.creates_nothing = self.create == Some(false);
        options.backend = self.backend.unwrap_or(options.backend);
        options.labels = self.labels;
        options.ttl = self.ttl.map(seconds).transpose()?;
        Ok(Target::lasting(spec, options, access)?)
    }

    fn is_about_a_lasting_one(&self) -> bool {
        let Self { id, state, create, backend, labels, ttl, .. } = self;
        id.is_some()
            || state.is_some()
            || create.is_some()
            || backend.is_some()
            || !labels.is_empty()
            || ttl.is_some()
    }

    fn setup(&self) -> Setup {
        let mut setup = Setup::default();
        setup.mounts = self.mount.clone();
        setup.uses_entrypoint = self.entrypoint;
        setup.local.folder = self.folder.clone();
        setup.local.is_sandboxed = self.sandbox;
        setup.local.readable = self.allow_read.clone();
        setup.local.writable = self.allow_write.clone();
        setup.local.hidden = self.hide.clone();
        setup.local.has_no_network = self.no_network;
        let egress = &mut setup.local.egress;
        egress.allow_hosts = self.allow_host.clone();
        egress.secrets = self.secret.clone();
        egress.resolve = self.resolve.clone();
        egress.ca_file = self.ca_file.clone();
        egress.log = self.egress_log.clone();
        egress.record_only = self.egress_record_only;
        setup.local.has_desktop = self.desktop;
        setup
    }

    fn access(&self) -> Result<Access> {
        let is_url = self
            .target
            .as_str()
            .is_some_and(|name| name.starts_with("http") && name.contains("://"));
        if !is_url && (self.client_cert.is_some() || !self.headers.is_empty()) {
            return Err(Failure::invalid("headers and client_cert are for a target that is a URL"));
        }
        let token = self.token.as_deref().map(str::parse::<Token>).transpose();
        let token = token.map_err(|cause| Failure::invalid(format_args!("token: {cause}")))?;
        let mut access = Access::default();
        access.overrides.image = self.image.clone();
        access.overrides.variables = self.env.clone();
        access.overrides.start_timeout = self.start_timeout.map(seconds).transpose()?;
        access.overrides.credential = token.map(Into::into);
        access.trusted_pem = self.ca.clone().map(Into::into);
        access.client_certificate = self.client_cert.clone();
        access.headers = self.headers.clone().into_iter().collect();
        access.allows_plaintext = self.allow_plaintext;
        access.trusts_all = self.trust;
        Ok(access)
    }
}

pub(crate) fn seconds(count: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(count)
        .map_err(|_| Failure::invalid(format_args!("{count} is no number of seconds to wait")))
}

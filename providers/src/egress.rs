//! Where a guest may connect, and the secrets that it uses without seeing them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use eip_spec::types::{EgressDestinations, EgressPolicy, EgressSecret, SecretText};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Error, Result, settings};

/// The settings of a gateway. The default allows every public address, and has no secret.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Egress {
    /// Each is `HOST[:PORT]`, where the host may be `*.NAME`, an address, a range or `*`. With any,
    /// only these are allowed.
    pub allow_hosts: Vec<String>,
    /// Each is `NAME@HOST`. The value is that of this process's variable `NAME`.
    pub secrets: Vec<String>,
    /// Each is `HOST=ADDRESS`, and allows that address for that name.
    pub resolve: Vec<String>,
    /// More roots for checking servers.
    pub ca_file: Option<PathBuf>,
    /// A file that gets a line for each decision.
    pub log: Option<PathBuf>,
    /// Whether a public host outside `allow_hosts` is reported, and let through.
    pub record_only: bool,
}

impl Egress {
    /// Whether it asks for a gateway. Roots alone do not.
    pub fn is_set(&self) -> bool {
        let lists = [&self.allow_hosts, &self.secrets, &self.resolve];
        lists.iter().any(|list| !list.is_empty()) || self.log.is_some() || self.record_only
    }

    /// A gateway with no list would allow names alone, and no address.
    pub(crate) fn hosts_or_all(&self) -> Vec<String> {
        if self.allow_hosts.is_empty() { vec!["*".into()] } else { self.allow_hosts.clone() }
    }

    /// For one that a spec has, where a relative path would have nowhere to start.
    pub(crate) fn check(&self) -> Result<()> {
        let mut paths = self.ca_file.iter().chain(&self.log);
        let are_absolute = paths.all(|it| it.is_absolute() || it.starts_with("~"));
        settings::require(are_absolute, "egress", "`ca_file` and `log` must be absolute paths")?;
        self.secret_hosts().map(drop)
    }

    /// `ca_file` and `log`, with `~` expanded.
    pub(crate) fn paths(&self) -> Result<[Option<PathBuf>; 2]> {
        let expand = |path: &Option<PathBuf>| path.as_ref().map(settings::host_path).transpose();
        Ok([expand(&self.ca_file)?, expand(&self.log)?])
    }

    /// The value of `egress` for a daemon that is to be the gateway. No secret is in it.
    pub(crate) fn daemon_keys(&self) -> Result<Value> {
        let [ca_file, log] = self.paths()?.map(|path| Some(path?.to_string_lossy().into_owned()));
        Ok(json!({
            "mode": "controlled",
            "allow_hosts": self.hosts_or_all(),
            "resolve": self.resolve,
            "ca_file": ca_file,
            "log": log,
            "record_only": self.record_only,
            "allow_secrets": !self.secrets.is_empty(),
        }))
    }

    /// Each secret's variable, and its hosts.
    fn secret_hosts(&self) -> Result<BTreeMap<&str, Vec<String>>> {
        let mut hosts: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for text in &self.secrets {
            // The text may be the value, given by mistake.
            let (name, host) =
                text.split_once('@').filter(|(name, _)| !name.contains('=')).ok_or_else(|| {
                    Error::spec(
                        "a secret is given as NAME@HOST, with its value in the variable NAME",
                    )
                })?;
            hosts.entry(name).or_default().push(host.into());
        }
        Ok(hosts)
    }

    /// It reads the secrets.
    pub(crate) fn policy(&self) -> Result<EgressPolicy> {
        let secrets = self.secret_hosts()?.into_iter().map(|(name, hosts)| {
            let value = settings::variable(name).ok_or_else(|| {
                // Keys in hex or base32 are in capitals too, but have no `_`.
                let is_name = name.contains('_')
                    && name
                        .bytes()
                        .all(|it| it.is_ascii_uppercase() || b"_0123456789".contains(&it));
                let name = if is_name { name } else { "that it names" };
                Error::spec(format_args!(
                    "the secret for {} has no value: set the variable {name}",
                    hosts[0]
                ))
            })?;
            Ok(EgressSecret::new(name.into(), SecretText(value), hosts))
        });
        let secrets = secrets.collect::<Result<_>>()?;
        Ok(EgressPolicy { destinations: EgressDestinations::Public {}, secrets })
    }
}

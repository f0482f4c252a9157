//! One Session's destinations and secrets, as EIP 0.3 has them. They only ever narrow the operator's rules.

use std::collections::{BTreeMap, BTreeSet};

use eip_spec::types::{
    EgressDestinations, EgressPolicy, EgressSecret, EgressSecretStatus, EgressStatus, EgressUpdate,
};
use eip_spec::{Error, ErrorType};

use crate::host::{self, Host};
use crate::rules::Rules;
use crate::trust;

const MAX_HOSTS: usize = 256;
const MAX_SECRETS: usize = 64;
const MAX_VALUE_BYTES: usize = 8192;
const MAX_RETIRED: usize = 4096;

#[derive(Clone)]
pub(crate) struct Policy {
    revision: u64,
    /// `None` for every public name.
    hosts: Option<BTreeSet<String>>,
    /// By their variables.
    secrets: BTreeMap<String, Secret>,
    retired: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Secret {
    pub(crate) value: String,
    pub(crate) sentinel: String,
    hosts: BTreeSet<String>,
}

pub(crate) fn invalid(field: &str, why: impl Into<String>) -> Error {
    Error::new(ErrorType::InvalidParams, why.into()).with_field(field)
}

impl Policy {
    pub(crate) fn new(asked: EgressPolicy, rules: &Rules) -> Result<Self, Error> {
        let hosts = hosts(&asked.destinations)?;
        let empty = Self { revision: 1, hosts, secrets: BTreeMap::new(), retired: Vec::new() };
        empty.with(asked.secrets, rules)
    }

    pub(crate) fn updated(&self, update: EgressUpdate, rules: &Rules) -> Result<Self, Error> {
        if update.expected_revision != self.revision {
            let why = format!("the policy is at revision {}", self.revision);
            return Err(Error::new(ErrorType::Conflict, why).with_field("expected_revision"));
        }
        if update.set_secrets.iter().any(|secret| update.remove_secrets.contains(&secret.env)) {
            return Err(invalid("remove_secrets", "a secret cannot be both set and removed"));
        }
        let mut next = Self { revision: self.revision + 1, ..self.clone() };
        if let Some(destinations) = &update.destinations {
            next.hosts = hosts(destinations)?;
        }
        for name in &update.remove_secrets {
            next.retired.extend(next.secrets.remove(name).map(|secret| secret.sentinel));
        }
        if next.retired.len() > MAX_RETIRED {
            let why = format!("a Session can remove {MAX_RETIRED} secrets; open another");
            return Err(Error::new(ErrorType::QuotaExceeded, why));
        }
        next.with(update.set_secrets, rules)
    }

    fn with(mut self, secrets: Vec<EgressSecret>, rules: &Rules) -> Result<Self, Error> {
        let refuse = |why: String| invalid("secrets", why);
        let mut seen = BTreeSet::new();
        for EgressSecret { env, value, inject_hosts } in secrets {
            check_variable(&env).map_err(refuse)?;
            if !(1..=MAX_VALUE_BYTES).contains(&value.0.len()) || value.0.contains(char::is_control)
            {
                return Err(refuse(format!(
                    "the secret {env} must have 1 to {MAX_VALUE_BYTES} bytes, and no line break or other control character"
                )));
            }
            if !seen.insert(env.clone()) {
                return Err(refuse(format!("the secret {env} is given twice")));
            }
            let hosts = inject_hosts.iter().map(|host| host::name(host)).collect::<Result<_, _>>();
            let hosts = hosts.map_err(|why| {
                refuse(format!("the secret {env} needs an exact name, with no port: {why}"))
            })?;
            let sentinel = match self.secrets.remove(&env) {
                Some(earlier) => earlier.sentinel,
                None => {
                    format!("a13n_{:08x}_{env}", getrandom::u32().map_err(crate::trust::broken)?)
                }
            };
            self.secrets.insert(env, Secret { value: value.0, sentinel, hosts });
        }
        if self.secrets.len() > MAX_SECRETS {
            return Err(refuse(format!("a Session has at most {MAX_SECRETS} secrets")));
        }
        for (env, host) in
            self.secrets.iter().flat_map(|(env, it)| it.hosts.iter().map(move |host| (env, host)))
        {
            let why = format!("the secret {env} is for {host}, which is not allowed");
            if !rules.lists(host, None) {
                return Err(refuse(format!("{why}; add --allow-host {host}")));
            }
            if self.hosts.as_ref().is_some_and(|hosts| !hosts.contains(host)) {
                return Err(refuse(why));
            }
        }
        Ok(self)
    }

    pub(crate) fn status(&self) -> EgressStatus {
        let list = |hosts: &BTreeSet<String>| hosts.iter().cloned().collect();
        let secrets = self.secrets.iter().map(|(env, secret)| EgressSecretStatus {
            env: env.clone(),
            sentinel: secret.sentinel.clone(),
            inject_hosts: list(&secret.hosts),
        });
        let destinations = match &self.hosts {
            Some(hosts) => EgressDestinations::Allowlist { hosts: list(hosts) },
            None => EgressDestinations::Public {},
        };
        EgressStatus { revision: self.revision, destinations, secrets: secrets.collect() }
    }

    /// `None` if it has no list.
    pub(crate) fn lists(&self, host: &Host) -> Option<bool> {
        self.hosts.as_ref().map(|hosts| hosts.contains(&host.to_string()))
    }

    pub(crate) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.secrets.values()
    }

    pub(crate) fn has_secret_for(&self, host: &Host) -> bool {
        host.name().is_some_and(|name| self.secrets().any(|secret| secret.is_for(name)))
    }

    /// The sentinels that must not go to this host.
    pub(crate) fn misplaced<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a String> {
        let others = self.secrets().filter(move |secret| !secret.is_for(name));
        others.map(|secret| &secret.sentinel).chain(&self.retired)
    }
}

impl Secret {
    pub(crate) fn is_for(&self, name: &str) -> bool {
        self.hosts.contains(name)
    }
}

fn hosts(destinations: &EgressDestinations) -> Result<Option<BTreeSet<String>>, Error> {
    let refuse = |why: String| invalid("destinations", why);
    let hosts = match destinations {
        EgressDestinations::Public {} => return Ok(None),
        EgressDestinations::Allowlist { hosts } if hosts.len() <= MAX_HOSTS => hosts,
        _ => return Err(refuse(format!("an allowlist has at most {MAX_HOSTS} hosts"))),
    };
    let checked = hosts.iter().map(|text| match text.parse().map_err(refuse)? {
        Host::Address(address) if !host::is_public(address) => {
            Err(refuse(format!("{address} is not a public address")))
        }
        host => Ok(host.to_string()),
    });
    checked.collect::<Result<_, _>>().map(Some)
}

fn check_variable(name: &str) -> Result<(), String> {
    let is_identifier = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_identifier || name.len() > 128 {
        // It may be the value, given by mistake.
        return Err("a secret's name is that of a variable: letters, digits and `_`".into());
    }
    let upper = name.to_ascii_uppercase();
    let is_own = upper.starts_with("A13N_ENVD_") || upper.starts_with("EIP_");
    if is_own || name == "PATH" || trust::sets(name) {
        return Err(format!("the variable {name} is reserved, and cannot be a secret"));
    }
    Ok(())
}

//! What the `docker` command keeps in its folder: its contexts, logins and proxies.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use serde_json::Value;

use crate::{Error, Result};

/// The key under which a login to Docker Hub is kept.
const HUB: &str = "https://index.docker.io/v1/";

pub(super) struct ClientFiles {
    pub(super) folder: PathBuf,
    /// A fault in it stops only what needs it.
    config: Result<Value>,
}

pub(super) struct Context {
    pub(super) host: String,
    pub(super) skips_verifying: bool,
    /// Where its `ca.pem`, `cert.pem` and `key.pem` are, if it has any.
    pub(super) certificates: Option<PathBuf>,
}

impl ClientFiles {
    pub(super) fn read() -> Self {
        let folder = crate::settings::variable("DOCKER_CONFIG").unwrap_or("~/.docker".into());
        let Ok(folder) = eip_settings::expand_home(folder) else {
            return Self { folder: "/nonexistent".into(), config: Ok(Value::Null) };
        };
        Self { config: read_json(&folder.join("config.json")), folder }
    }

    /// Going on without the file, as `docker` does, could reach another engine than the user meant.
    pub(super) fn current_context(&self) -> Result<Option<String>> {
        let config = self.config.as_ref().map_err(|fault| {
            Error::spec(format_args!(
                "{fault}; it may say which Docker engine to use, so mend it, or set DOCKER_HOST or DOCKER_CONTEXT"
            ))
        })?;
        Ok(config["currentContext"].as_str().filter(|name| !name.is_empty()).map(Into::into))
    }

    pub(super) fn context(&self, name: &str) -> Result<Context> {
        let of_context =
            |kind| self.folder.join("contexts").join(kind).join(crate::sha256_hex(name));
        let record = read_json(&of_context("meta").join("meta.json"))?;
        let endpoint = &record["Endpoints"]["docker"];
        let host = endpoint["Host"].as_str().ok_or_else(|| {
            Error::lacks(format_args!(
                "there is no Docker context {name:.128?}; `docker context ls` lists them"
            ))
        })?;
        Ok(Context {
            host: host.into(),
            skips_verifying: endpoint["SkipTLSVerify"] == true,
            certificates: Some(of_context("tls").join("docker")).filter(|folder| folder.is_dir()),
        })
    }

    /// The variables that `docker run` gives a container at the engine `host`.
    pub(super) fn proxies(&self, host: &str) -> HashMap<String, String> {
        let all = match &self.config {
            Ok(config) => &config["proxies"],
            Err(fault) => {
                tracing::warn!("{fault}; the new container gets no proxies from that file");
                &Value::Null
            }
        };
        let chosen = all.get(host).unwrap_or(&all["default"]);
        let mut variables = HashMap::new();
        for kind in ["http", "https", "ftp", "no", "all"] {
            if let Some(value) = chosen[format!("{kind}Proxy")].as_str().filter(|it| !it.is_empty())
            {
                let name = format!("{kind}_proxy");
                variables.extend([name.to_uppercase(), name].map(|name| (name, value.into())));
            }
        }
        variables
    }

    /// The login for an image's registry. It may run a credential helper, and so block.
    pub(super) fn login(&self, image: &str) -> Result<Option<DockerCredentials>> {
        let registry = registry_of(image);
        let mut login =
            DockerCredentials { serveraddress: Some(registry.into()), ..Default::default() };
        let unread = |why: &dyn Display| {
            Error::denied(format_args!("the login for {registry} cannot be read: {why}"))
        };
        let config = self.config.as_ref().map_err(|fault| unread(fault))?;
        let text = config.to_string();
        let why = match docker_credential::get_credential_from_reader(text.as_bytes(), registry) {
            Ok(DockerCredential::IdentityToken(token)) => {
                login.identitytoken = Some(token);
                return Ok(Some(login));
            }
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                (login.username, login.password) = (Some(user), Some(password));
                return Ok(Some(login));
            }
            _ if config.is_null() => return Ok(None),
            Err(Failure::NoCredentialConfigured) => return Ok(None),
            Err(Failure::HelperFailure { stdout, .. })
                if stdout.contains("credentials not found") =>
            {
                return Ok(None);
            }
            // What a helper has printed may hold the secret.
            Err(Failure::HelperFailure { .. } | Failure::MalformedHelperResponse) => {
                format!("{} failed", helper(config, registry))
            }
            Err(Failure::HelperCommunicationError) => {
                format!("{} cannot be run", helper(config, registry))
            }
            Err(_) => format!("its entry in {:?} is not valid", self.folder.join("config.json")),
        };
        Err(unread(&why))
    }
}

fn helper(config: &Value, registry: &str) -> String {
    let name = config["credHelpers"][registry].as_str().or(config["credsStore"].as_str());
    format!("docker-credential-{}", name.unwrap_or_default())
}

/// A file that is absent, empty or closed to this user gives null, and `docker` goes on without it too.
fn read_json(path: &Path) -> Result<Value> {
    let faulty = |why: String| Error::spec(format_args!("{path:?}: {why}"));
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match eip_settings::read_bytes(path, 16 << 20).and_then(|bytes| eip_settings::decode(&bytes)) {
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory | PermissionDenied) => {
            Ok(Value::Null)
        }
        Err(cause) => Err(faulty(cause.to_string())),
        Ok(text) if text.trim().is_empty() => Ok(Value::Null),
        Ok(text) => eip_settings::parse_json(&text).map_err(|why| faulty(why.to_string())),
    }
}

fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => HUB,
        Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => first,
        _ => HUB,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_first_part_like_a_host_is_a_registry() {
        for image in ["debian:12", "acme/tool", "docker.io/acme/tool", "a.b:1"] {
            assert_eq!(registry_of(image), HUB);
        }
        for registry in ["localhost", "localhost:5000", "ghcr.io"] {
            assert_eq!(registry_of(&format!("{registry}/acme/tool:1")), registry);
        }
    }
}

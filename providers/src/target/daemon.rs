//! A daemon that is named by the way to it, whichever Device it is.

use std::os::unix::process::CommandExt;

use async_trait::async_trait;
use envd_client::{Credential, Device, Endpoint};

use crate::store::token_in;
use crate::{Access, Connection, Error, Place, Result, settings};

#[derive(Clone)]
pub(super) enum Daemon {
    Http(String),
    Stdio {
        program: String,
        arguments: Vec<String>,
    },
    /// The first that dials this address.
    Dialling(String),
}

struct Reached(Daemon, Access);

impl Daemon {
    pub(super) fn stdio(line: &str) -> Result<Self> {
        let words = shlex::split(line);
        let mut words =
            words.ok_or_else(|| Error::spec("stdio: has a quote that is not closed"))?.into_iter();
        let program = words.next();
        let program = program
            .ok_or_else(|| Error::spec("stdio: needs a program, as in \"stdio:envd stdio\""))?;
        Ok(Self::Stdio { program, arguments: words.collect() })
    }

    pub(super) fn with(self, access: Access) -> impl Place {
        Reached(self, access)
    }
}

#[async_trait]
impl Place for Reached {
    async fn connect(&self) -> Result<Connection> {
        let Self(daemon, access) = self;
        let endpoint = match daemon {
            Daemon::Http(url) => http(url, access)?,
            Daemon::Stdio { program, arguments } => {
                let mut command = std::process::Command::new(settings::host_path(program)?);
                // In a group of its own, so that Ctrl-C reaches the command through us, and spares the daemon.
                command.args(arguments).env_remove("EIP_TOKEN").process_group(0);
                Endpoint::stdio(command)
            }
            Daemon::Dialling(address) => {
                let listener = access.listen(address, credential(access)?).await?;
                let session = listener.host.wait_for_any().await.open_session().await?;
                return Ok(Connection::new(session).then(async move {
                    drop(listener);
                    Ok(())
                }));
            }
        };
        Ok(Connection::new(Device::connect(endpoint).await?.open_session().await?))
    }
}

pub(super) fn http(url: &str, access: &Access) -> Result<Endpoint> {
    let mut endpoint = Endpoint::http(url, credential(access)?);
    if let Some([chain, key]) = &access.client_certificate {
        endpoint = endpoint.client_certificate(chain, key);
    }
    endpoint = access.headers.iter().fold(endpoint, |it, (name, value)| it.header(name, value));
    Ok(access.trusted_pem.iter().cloned().fold(endpoint, Endpoint::trust))
}

fn credential(access: &Access) -> Result<Credential> {
    access.overrides.credential.clone().map_or_else(|| token_in("EIP_TOKEN").map(Into::into), Ok)
}

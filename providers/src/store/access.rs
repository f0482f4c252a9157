//! What a person brings to an environment: their say, their credential, and their eyes.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use envd_client::{Credential, Token};

use super::{Definition, Overrides};
use crate::listener::Listener;
use crate::{Category, Error, Options, Progress, Provider, Result};

/// The terms on which an environment is used. The default trusts nothing new, and asks nobody.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Access {
    /// What this use changes.
    pub overrides: Overrides,
    /// Whether to trust, unasked, what came from elsewhere, as it is at the first step.
    pub trusts_all: bool,
    /// Whether a listener for daemons may go beyond loopback. It has no TLS.
    pub allows_plaintext: bool,
    /// PEM certificates to trust for an `https://` target, beside the system's.
    pub trusted_pem: Option<Vec<u8>>,
    /// The PEM files of a certificate chain and its key, to present to an `https://` target.
    pub client_certificate: Option<[PathBuf; 2]>,
    /// More headers for a target that is a URL, such as a proxy needs for its login.
    pub headers: Vec<(String, String)>,
    /// The hub of a `hub:` target, if it is not this user's own. Its credential is an operator's token.
    pub hub_url: Option<String>,
    /// The `eip` program, for a host that lives for one short call. It then stays for a minute, with a
    /// stream into the container, which makes the next entry quicker.
    pub standby: Option<PathBuf>,
    /// Who is asked, and told.
    pub operator: Option<Arc<dyn Operator>>,
}

/// A person, as a program reaches them. Warnings go to `tracing`.
#[async_trait]
pub trait Operator: Send + Sync {
    /// Whether they trust these, having seen each one's [`Definition::effects`].
    async fn trusts(&self, definitions: &[Definition]) -> Result<bool>;

    /// A slow step of an entry has begun.
    fn progress(&self, _step: Progress) {}

    /// An entry is over, whether or not it has succeeded.
    fn entry_ended(&self) {}

    /// A daemon is awaited there. With a new port, nobody else knows the address.
    fn listening(&self, _address: SocketAddr, _has_new_port: bool) {}
}

impl Access {
    /// Fails unless these may be trusted.
    pub async fn consent(&self, definitions: &[Definition]) -> Result<()> {
        let is_trusted = match &self.operator {
            _ if self.trusts_all => true,
            Some(operator) => operator.trusts(definitions).await?,
            None => false,
        };
        is_trusted.then_some(()).ok_or_else(|| Error::untrusted("it was not trusted"))
    }

    /// Shows the operator the steps of an entry with `options`, until what it gives is dropped.
    pub(crate) fn watch<F>(&self, options: &mut Options, on_creating: F) -> impl Send + use<F>
    where
        F: Fn() + Send + Sync + 'static,
    {
        struct Watching(Option<Arc<dyn Operator>>);
        impl Drop for Watching {
            fn drop(&mut self) {
                self.0.iter().for_each(|operator| operator.entry_ended());
            }
        }
        let operator = self.operator.clone();
        options.on_progress(move |step| {
            if step == Progress::Creating {
                on_creating();
            }
            operator.iter().for_each(|operator| operator.progress(step.clone()));
        });
        Watching(self.operator.clone())
    }

    pub(crate) async fn listen(&self, address: &str, credential: Credential) -> Result<Listener> {
        let listener = Listener::bind(address, credential, self.allows_plaintext).await?;
        if let Some(operator) = &self.operator {
            operator.listening(listener.address, listener.has_new_port);
        }
        Ok(listener)
    }
}

/// Gives options that have no credential the one in the provider's variable, if it has such.
pub(crate) fn fill_credential(options: &mut Options, provider: &dyn Provider) -> Result<()> {
    if let (None, Some(variable)) = (&options.credential, provider.credential_variable()) {
        options.credential = Some(token_in(variable)?.into());
    }
    Ok(())
}

pub(crate) fn token_in(variable: &str) -> Result<Token> {
    let invalid = |why: String| Error::new(Category::Invalid, "provider_credential_invalid", why);
    let value = std::env::var_os(variable).ok_or_else(|| {
        invalid(format!("this target needs a token: give --token-file, or set {variable}"))
    })?;
    Token::from_bytes(value.as_encoded_bytes())
        .map_err(|cause| invalid(format!("variable {variable}: {cause}")))
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Access").field("trusts_all", &self.trusts_all).finish_non_exhaustive()
    }
}

//! Where the token for an HTTP request comes from.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use eip_spec::Token;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::{Error, Result};

/// Supplies the token for each HTTP request. A [`Token`] converts into one that never changes.
#[derive(Clone)]
pub struct Credential(Arc<dyn Fn() -> BoxFuture<'static, io::Result<Token>> + Send + Sync>);

impl Credential {
    /// Asks `token` before every request, so that the token can be rotated. Cache in it if it is slow.
    pub fn from_fn<F>(token: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<Token>> + Send + 'static,
    {
        Self(Arc::new(move || token().boxed()))
    }

    /// Reads the token from this file before every request.
    pub fn from_file(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self::from_fn(move || {
            let named =
                |cause| io::Error::other(format!("{path:?}: {}", eip_settings::in_words(cause)));
            std::future::ready(eip_settings::read_token(&path).map_err(named))
        })
    }

    /// The token to use now.
    pub async fn token(&self) -> Result<Token> {
        self.0().await.map_err(|cause| Error::Connection(format!("cannot get a token: {cause}")))
    }
}

impl From<Token> for Credential {
    fn from(token: Token) -> Self {
        Self::from_fn(move || std::future::ready(Ok(token.clone())))
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Credential")
    }
}

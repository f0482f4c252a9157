//! Who has sent a request.

use std::net::SocketAddr;
use std::sync::Arc;

/// The default is whoever has the other end of a pipe.
#[derive(Clone, Debug, Default)]
pub(crate) struct Caller {
    /// The name of the token.
    pub(crate) token: Option<Arc<str>>,
    pub(crate) is_read_only: bool,
    pub(crate) peer: Option<SocketAddr>,
    /// What the request's `X-Forwarded-For` says, which anyone can write.
    pub(crate) forwarded_for: Option<String>,
}

impl Caller {
    pub(crate) fn with_token(name: Arc<str>, is_read_only: bool) -> Self {
        Self { token: Some(name), is_read_only, ..Self::default() }
    }
}

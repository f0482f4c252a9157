//! Who has sent a request.

use std::net::SocketAddr;
use std::sync::Arc;

/// Who has sent a request. The default is whoever has the other end of a pipe.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    /// The name of the token.
    pub token: Option<Arc<str>>,
    /// Whether that token may change nothing.
    pub is_read_only: bool,
    /// The other end of the connection.
    pub peer: Option<SocketAddr>,
    /// What the request's `X-Forwarded-For` says, which anyone can write.
    pub forwarded_for: Option<String>,
}

impl Caller {
    /// One whose address is not known yet.
    pub fn with_token(name: Arc<str>, is_read_only: bool) -> Self {
        Self { token: Some(name), is_read_only, ..Self::default() }
    }
}

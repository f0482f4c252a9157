//! The identity of a connection.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

/// The connection that a request came by. A Session belongs to one at a time.
#[derive(Clone, Debug)]
pub(crate) struct Origin(Option<Arc<CancellationToken>>);

impl Origin {
    /// HTTP, where no state belongs to a connection.
    pub(crate) const STATELESS: Self = Self(None);

    pub(crate) fn new() -> Self {
        Self(Some(Arc::default()))
    }

    /// Says that the connection has ended.
    pub(crate) fn lose(&self) {
        self.0.iter().for_each(|lost| lost.cancel());
    }

    pub(crate) async fn lost(&self) {
        match &self.0 {
            Some(lost) => lost.cancelled().await,
            None => std::future::pending().await,
        }
    }
}

impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

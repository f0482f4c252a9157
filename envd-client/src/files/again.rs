//! Starting a transfer again after its connection was cut. Before its commit, nothing is in doubt.

use eip_spec::ErrorType;
use eip_spec::frame::Reset;

use crate::Error;

/// A transfer that is too long for a link that keeps breaking would never end.
const FRESH_STARTS: u8 = 4;

/// Counts the fresh starts of one transfer.
///
/// It is not asked about a failure to open one, because a call waits out an outage by itself.
#[derive(Default)]
pub(super) struct Attempts(u8);

impl Attempts {
    /// Whether to start again after this error.
    pub(super) fn allow(&mut self, error: &Error) -> bool {
        // A daemon aborts a Session's transfers when it is attached anew.
        let was_cut = matches!(error, Error::Connection(_) | Error::Reset(Reset::Cancelled))
            || error.is(ErrorType::InvalidHandle);
        if !was_cut || self.0 == FRESH_STARTS {
            return false;
        }
        tracing::debug!(%error, "starting a transfer again");
        self.0 += 1;
        true
    }
}

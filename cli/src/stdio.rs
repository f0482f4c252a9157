//! `eip stdio`: the target, as a daemon on stdin and stdout.

use std::io;

use anyhow::Result;
use envd_client::{Relay, Session};

use crate::output::{complain, raw};
use crate::signals::Signals;

/// The exit codes are a daemon's: 0 after the end of input or a signal, and 1 for a broken connection.
pub(crate) async fn serve(model: &Session, signals: &mut Signals) -> Result<u8> {
    let relay = Relay::like(model)?;
    // It would count against the host's Sessions.
    model.close().await?;
    let serving = relay.serve_pipe(raw(io::stdin())?, raw(io::stdout())?);
    let served = signals.unless_ended(serving).await.unwrap_or(Ok(()));
    // A second signal skips the wait.
    _ = signals.unless_ended(relay.close()).await;
    Ok(served.map_or_else(
        |error| {
            complain(error);
            1
        },
        |()| 0,
    ))
}

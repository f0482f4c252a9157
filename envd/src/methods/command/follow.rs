//! `x.process.follow`: waiting for a command whose handle the host does not have yet.

use std::sync::{Arc, Weak};
use std::time::Duration;

use eip_spec::types::{ProcessResult, ProcessWait, XProcessFollow};
use eip_spec::{Error, ErrorType};
use tokio::time::{Instant, timeout_at};

use super::{Process, table};
use crate::base::Outcome;
use crate::methods::Op;

/// Over HTTP, it can overtake the start.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) async fn follow(op: Op, params: XProcessFollow) -> Outcome<ProcessResult> {
    let process = started_by(&op, &params.started_by).await.ok_or_else(|| {
        let why = "no operation with that id has started a command";
        Error::new(ErrorType::NotFoundOrDenied, why).with_field("started_by")
    })?;
    let wait = ProcessWait::new(table::handle(process.serial), params.condition);
    drop(process);
    super::wait(op, wait).await
}

async fn started_by(op: &Op, id: &str) -> Option<Arc<Process>> {
    let give_up = Instant::now() + ARRIVAL_PATIENCE;
    loop {
        let ended = op.resources.operation_ended.notified();
        let is_running = {
            let mut ledger = op.resources.ledger.lock();
            if let Some(record) = ledger.record(id, Instant::now()) {
                return record.started.as_ref().and_then(Weak::upgrade);
            }
            ledger.is_running(id)
        };
        if is_running {
            ended.await;
        } else if Instant::now() < give_up {
            // The next look tells what has come.
            _ = timeout_at(give_up, ended).await;
        } else {
            return None;
        }
    }
}

//! The methods that are about the Session itself, and about its other calls.

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use tokio::time::Instant;

use super::Op;
use crate::base::Outcome;

pub(super) async fn readiness(
    op: Op,
    _: EnvironmentReadiness,
) -> Outcome<EnvironmentReadinessResult> {
    let device_id = op.settings().device_id.clone();
    let session_id = op.resources.session_id.clone();
    Ok(EnvironmentReadinessResult::new(true, device_id, op.common().generation, session_id))
}

pub(super) async fn describe(op: Op, _: EnvironmentDescribe) -> Outcome<SessionResult> {
    let mut described =
        op.common().describe_session(&op.resources.session_id, &op.resources.working_directory);
    described.descriptor.egress = op.resources.egress.lock().as_ref().map(|it| it.status.clone());
    Ok(described)
}

pub(super) async fn cancel(op: Op, params: OperationCancel) -> Outcome<OperationCancelResult> {
    let status = op.resources.ledger.lock().cancel(&params.target_operation_id, Instant::now());
    Ok(OperationCancelResult::new(status))
}

pub(super) async fn receipt(op: Op, params: ReceiptGet) -> Outcome<ReceiptGetResult> {
    let receipt = op.resources.ledger.lock().receipt(&params.operation_id, Instant::now());
    receipt.map(ReceiptGetResult::new).ok_or_else(|| {
        Error::new(ErrorType::NotFoundOrDenied, "no finished operation with a receipt has that id")
            .with_field("operation_id")
    })
}

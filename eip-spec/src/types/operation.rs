//! The operation ledger: ids, receipts and cancellation.

use crate::{Sha256Digest, Timestamp};

words! {
    #[non_exhaustive]
    enum ReceiptStage { Accepted, Dispatched, ExecConfirmed, Completed, Unknown, } else Unknown

    #[non_exhaustive]
    enum ReceiptOutcome { Succeeded, Failed, Cancelled, TimedOut, Unknown, } else Unknown

    #[non_exhaustive]
    enum CancelStatus { NotFound, AlreadyTerminal, CancellationRequested, NotCancellable, } + Unrecognized
}

objects! {
    /// Names an operation within its Session, and bounds its time.
    struct Context {
        operation_id: String [1..=128],
    } optional {
        timeout_ms: Option<u64> [1..] = None,
    }

    /// The daemon's record of what became of an operation.
    struct Receipt {
        operation_id: String [1..=128],
        method: String,
        device_id: String [1..],
        session_id: String [1..],
        generation: u64 [1..],
        request_digest: Sha256Digest,
        stage: ReceiptStage,
        observed_at: Timestamp,
    } optional {
        outcome: Option<ReceiptOutcome> = None,
    }

    /// Fetches the receipt of a finished operation.
    struct ReceiptGet {
        operation_id: String [1..=128],
    }

    struct ReceiptGetResult {
        receipt: Receipt,
    }

    /// Asks a running operation to stop.
    struct OperationCancel {
        target_operation_id: String [1..=128],
    }

    struct OperationCancelResult {
        status: CancelStatus,
    }
}

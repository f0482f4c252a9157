//! One call that has a `context`: its slot, replay, deadline, cancellation and receipt.

use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};

use eip_spec::types::{Context, Receipt, ReceiptOutcome, ReceiptStage};
use eip_spec::{Class, DispatchStage, Error, ErrorType, Method, Needs, Sha256Digest, WhenFull};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::ledger::Record;
use super::{Common, Resources};
use crate::base::answer::{Admission, Answer, Work, contain};
use crate::base::quota::{Charge, Exhausted, Resource};
use crate::base::threads::charged_to;
use crate::base::{Limits, Outcome, millis};
use crate::config::Settings;
use crate::methods::command::Process;

/// A handler with its params, ready to run.
pub(super) struct Job {
    pub(super) context: Context,
    pub(super) digest: Sha256Digest,
    pub(super) run: Handler,
}

pub(super) type Handler = Box<dyn FnOnce(Op) -> BoxFuture<'static, Answer> + Send>;

/// What a handler knows of the call that it serves.
#[derive(Clone)]
pub(crate) struct Op(Arc<Operation>);

pub(crate) struct Operation {
    pub(crate) resources: Arc<Resources>,
    pub(crate) context: Context,
    pub(crate) deadline: Instant,
    method: Method,
    digest: Sha256Digest,
    cancel: CancellationToken,
    receipt: OnceLock<Receipt>,
    started: OnceLock<Weak<Process>>,
}

impl Deref for Op {
    type Target = Operation;

    fn deref(&self) -> &Operation {
        &self.0
    }
}

pub(super) fn admit(resources: Arc<Resources>, method: Method, job: Job) -> Outcome<Admission> {
    let Job { context, digest, run } = job;
    let (now, longest) = (Instant::now(), resources.limits().max_operation_duration_ms);
    let cancel = resources.closing.child_token();
    let identity = (method.class(), digest);
    if let Some(known) =
        resources.ledger.lock().begin(&context.operation_id, identity, &cancel, now)
    {
        return Ok(Admission::Answered(known));
    }
    let op = Op(Arc::new(Operation {
        deadline: now + millis(context.timeout_ms.unwrap_or(longest).min(longest)),
        receipt: OnceLock::new(),
        started: OnceLock::new(),
        resources,
        context,
        method,
        digest,
        cancel,
    }));
    let among = match method.when_full() {
        WhenFull::Apart => Resource::OperationsApart,
        WhenFull::Refused | WhenFull::Passes => Resource::Operations,
    };
    let slot = op.take(among).inspect_err(|_| op.end(None))?;
    let tracker = op.resources.tasks.clone();
    let account = op.resources.account.clone();
    let future = if method.class() == Class::Replayed {
        let record = op.take(Resource::OperationRecords).inspect_err(|_| op.end(None))?;
        charged_to(&account, run_recorded(op, run, slot, record)).boxed()
    } else {
        charged_to(&account, run_unrecorded(op, run, slot)).boxed()
    };
    Ok(Admission::Accepted(Work { future, tracker }))
}

/// A call with no effect can be dropped at any point.
async fn run_unrecorded(op: Op, run: Handler, _slot: Charge) -> Answer {
    let answer = op.unless_interrupted(contain(run(op.clone()))).await.flatten();
    op.end(None);
    answer
}

/// A call with an effect is never dropped: its handler looks for interruptions where it can stop.
async fn run_recorded(op: Op, run: Handler, _slot: Charge, record: Charge) -> Answer {
    let answer = contain(Box::pin(async {
        op.check()?;
        run(op.clone()).await
    }));
    let answer = answer.await.map_err(|error| op.with_evidence(error));
    let (receipt, len) = match &answer {
        Ok(result) => (op.succeeded(), result.get().len()),
        Err(error) => {
            let len = serde_json::to_string(error).map_or(0, |text| text.len());
            (error.data.receipt.clone().unwrap_or_else(|| op.succeeded()), len)
        }
    };
    let (resources, len) = (&op.resources, len as u64);
    let bytes = (resources.reserve(Resource::LedgerBytes, len))
        .unwrap_or_else(|_| resources.account.overdraw(Resource::LedgerBytes, len));
    let started = op.started.get().cloned();
    op.end(Some(Record { answer: answer.clone(), receipt, started, _charges: [record, bytes] }));
    answer
}

impl Operation {
    pub(super) fn common(&self) -> &Common {
        &self.resources.common
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.resources.common.settings
    }

    pub(crate) fn limits(&self) -> &Limits {
        self.resources.limits()
    }

    pub(crate) fn fence(&self) -> &crate::base::fence::Fence {
        &self.resources.fence
    }

    /// Fails once the call has been cancelled or is out of time.
    pub(crate) fn check(&self) -> Outcome<()> {
        if self.cancel.is_cancelled() || Instant::now() >= self.deadline {
            return Err(self.interruption());
        }
        Ok(())
    }

    /// Waits for `work`, which wins a tie with the deadline.
    pub(crate) async fn unless_interrupted<T>(&self, work: impl Future<Output = T>) -> Outcome<T> {
        let cancellable = self.cancel.run_until_cancelled(work);
        match tokio::time::timeout_at(self.deadline, cancellable).await {
            Ok(Some(value)) => Ok(value),
            Ok(None) | Err(_) => Err(self.interruption()),
        }
    }

    fn interruption(&self) -> Error {
        if self.resources.closing.is_cancelled() && self.resources.terminating.is_cancelled() {
            Error::new(ErrorType::Cancelled, "the daemon was stopped")
        } else if self.resources.closing.is_cancelled() {
            Error::new(ErrorType::Cancelled, "the Session was closed")
        } else if self.cancel.is_cancelled() {
            Error::new(ErrorType::Cancelled, "the operation was cancelled")
        } else {
            Error::new(ErrorType::Timeout, "the operation ran out of time (timeout_ms)")
        }
    }

    /// The receipt of an operation that did all that it was asked to.
    pub(crate) fn succeeded(&self) -> Receipt {
        self.conclude(ReceiptStage::Completed, ReceiptOutcome::Succeeded)
    }

    /// The receipt for the result, and for the ledger. The first conclusion stands.
    pub(crate) fn conclude(&self, stage: ReceiptStage, outcome: ReceiptOutcome) -> Receipt {
        self.receipt.get_or_init(|| self.receipt(stage, outcome)).clone()
    }

    /// Keeps this operation's record for as long as `process` runs.
    pub(crate) fn pin_to(&self, process: &Arc<Process>) {
        // An operation starts one command at most.
        _ = self.started.set(Arc::downgrade(process));
    }

    fn receipt(&self, stage: ReceiptStage, outcome: ReceiptOutcome) -> Receipt {
        Receipt {
            operation_id: self.context.operation_id.clone(),
            method: self.method.name().into(),
            device_id: self.settings().device_id.clone(),
            session_id: self.resources.session_id.clone(),
            generation: self.common().generation,
            request_digest: self.digest,
            stage,
            outcome: Some(outcome),
            observed_at: crate::base::now(),
        }
    }

    fn with_evidence(&self, mut error: Error) -> Error {
        use {DispatchStage as Dispatch, ReceiptOutcome as Outcome, ReceiptStage as Stage};
        let outcome = match error.kind() {
            ErrorType::Timeout => Outcome::TimedOut,
            ErrorType::Cancelled => Outcome::Cancelled,
            ErrorType::UnknownOutcome | ErrorType::InternalError | ErrorType::CleanupFailed => {
                Outcome::Unknown
            }
            _ => Outcome::Failed,
        };
        let data = &mut *error.data;
        let (dispatch, stage) = match outcome {
            Outcome::Unknown => (Dispatch::Unknown, Stage::Unknown),
            Outcome::TimedOut | Outcome::Cancelled if data.emitted_items.is_none() => {
                (Dispatch::PreDispatch, Stage::Accepted)
            }
            // Once an event is posted, the desktop answers with a result.
            _ if self.method.needs() == Needs::Desktop => (Dispatch::PreDispatch, Stage::Accepted),
            _ => (Dispatch::Completed, Stage::Completed),
        };
        let receipt = self.receipt(stage, outcome);
        data.dispatch_stage = dispatch;
        data.operation_id = Some(receipt.operation_id.clone());
        data.device_id = Some(receipt.device_id.clone());
        data.session_id = Some(receipt.session_id.clone());
        data.generation = Some(receipt.generation);
        data.receipt = Some(receipt);
        error
    }

    fn take(&self, resource: Resource) -> Result<Charge, Exhausted> {
        match self.resources.reserve(resource, 1) {
            Err(_) if self.method.when_full() == WhenFull::Passes => {
                Ok(self.resources.account.overdraw(resource, 0))
            }
            charge => charge,
        }
    }

    fn end(&self, record: Option<Record>) {
        self.resources.ledger.lock().end(&self.context.operation_id, record, Instant::now());
        self.resources.operation_ended.notify_waiters();
    }
}

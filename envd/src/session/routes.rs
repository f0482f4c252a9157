//! Which handler answers which method.

use eip_spec::envelope::Request;
use eip_spec::types::*;
use eip_spec::{Call, Error, ErrorType, Method};
use futures_util::{FutureExt, TryFutureExt};
use tokio::time::Instant;

use super::operation::{Job, Op};
use crate::dispatch::{answer, unsupported};
use crate::{Outcome, command, files, port, transfer};

pub(super) fn route(method: Method, request: &Request) -> Outcome<Job> {
    match method {
        Method::EnvironmentReadiness => job(request, readiness),
        Method::EnvironmentDescribe => job(request, describe),
        Method::OperationCancel => job(request, cancel),
        Method::ReceiptGet => job(request, receipt),
        Method::PortInspect => job(request, port::inspect),
        Method::PortWait => job(request, port::wait),
        Method::FileStat => blocking_job(request, files::stat),
        Method::FileReadText => blocking_job(request, files::read_text),
        Method::FileList => blocking_job(request, files::list),
        Method::FileFind => blocking_job(request, files::find),
        Method::FileSearch => blocking_job(request, files::search),
        Method::FileWriteText => blocking_job(request, files::write_text),
        Method::FilePatchText => blocking_job(request, files::patch_text),
        Method::FileMkdir => blocking_job(request, files::mkdir),
        Method::FileCopy => blocking_job(request, files::copy),
        Method::FileMove => blocking_job(request, files::rename),
        Method::FileRemove => blocking_job(request, files::remove),
        Method::FileOpenReader => job(request, transfer::open_reader),
        Method::FileCloseReader => job(request, transfer::close_reader),
        Method::FileOpenWriter => job(request, transfer::open_writer),
        Method::FileAbortWriter => job(request, transfer::abort_writer),
        Method::FileCommitWriter => job(request, transfer::commit_writer),
        Method::ShellExec => job(request, command::exec),
        Method::ProcessStart => job(request, command::start),
        Method::ProcessInspect => job(request, command::inspect),
        Method::ProcessWait => job(request, command::wait),
        Method::ProcessWriteStdin => job(request, command::write_stdin),
        Method::ProcessCloseStdin => job(request, command::close_stdin),
        Method::ProcessSignal => job(request, command::signal),
        Method::ProcessKill => job(request, command::kill),
        Method::ProcessRelease => job(request, command::release),
        Method::OutputRead => job(request, command::read_output),
        Method::OutputRelease => job(request, command::release_output),
        Method::XProcessList => job(request, command::list),
        Method::XProcessStart => job(request, command::start_with),
        Method::XProcessExplain => job(request, command::explain),
        Method::XOutputSave => job(request, command::save_output),
        Method::XTerminalResize => job(request, command::resize),
        Method::XTerminalScreen => job(request, command::screen),
        Method::XShellRun => job(request, command::run_in_shell),
        Method::XShellClose => job(request, command::close_shell),
        Method::XWatchOpen => blocking_job(request, files::open_watch),
        Method::XWatchRead => job(request, files::read_watch),
        Method::XWatchClose => job(request, files::close_watch),
        Method::XFileFind => blocking_job(request, files::find_from_cursor),
        Method::XFileSearch => blocking_job(request, files::search_from_cursor),
        Method::XFileGrep => blocking_job(request, files::grep),
        Method::XPortConnect => job(request, transfer::connect),
        Method::XArchiveOpenReader => job(request, transfer::open_archive_reader),
        Method::XArchiveOpenWriter => job(request, transfer::open_archive_writer),
        Method::XFileOpenWriter => job(request, transfer::open_saving_writer),
        Method::XFileSave => blocking_job(request, files::save_text),
        Method::XFileCopy => blocking_job(request, files::save_copy),
        Method::XFileStat => blocking_job(request, files::stat_for_copy),
        _ => Err(unsupported(method)),
    }
}

fn job<P, F>(request: &Request, handler: impl FnOnce(Op, P) -> F + Send + 'static) -> Outcome<Job>
where
    P: Call,
    F: Future<Output = Outcome<P::Result>> + Send + 'static,
{
    let (context, params) = request.params::<P>()?;
    Ok(Job {
        context: context.ok_or_else(|| unsupported(P::METHOD))?,
        digest: eip_spec::request_digest(&params),
        run: Box::new(|op| handler(op, params).and_then(async |result| answer(result)).boxed()),
    })
}

/// For a handler that waits on the filesystem, and so needs a thread.
fn blocking_job<P: Call>(
    request: &Request,
    handler: fn(&Op, P) -> Outcome<P::Result>,
) -> Outcome<Job> {
    job(request, move |op, params| super::blocking(move || handler(&op, params)))
}

async fn readiness(op: Op, _: EnvironmentReadiness) -> Outcome<EnvironmentReadinessResult> {
    let device = &op.session.device;
    let (device_id, session_id) = (device.settings.device_id.clone(), op.session.id.clone());
    Ok(EnvironmentReadinessResult::new(true, device_id, device.generation, session_id))
}

async fn describe(op: Op, _: EnvironmentDescribe) -> Outcome<SessionResult> {
    Ok(op.session.describe())
}

async fn cancel(op: Op, params: OperationCancel) -> Outcome<OperationCancelResult> {
    let status = op.session.ledger.lock().cancel(&params.target_operation_id, Instant::now());
    Ok(OperationCancelResult::new(status))
}

async fn receipt(op: Op, params: ReceiptGet) -> Outcome<ReceiptGetResult> {
    let receipt = op.session.ledger.lock().receipt(&params.operation_id, Instant::now());
    receipt.map(ReceiptGetResult::new).ok_or_else(|| {
        Error::new(ErrorType::NotFoundOrDenied, "no finished operation with a receipt has that id")
            .with_field("operation_id")
    })
}

//! Which handler answers which method.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use eip_spec::{Call, Error, ErrorType, Method, envelope};
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::value::RawValue;

use super::op::{self, Handler, Job, Op};
use super::{Resources, command, control, files, port, transfer};
use crate::base::Outcome;
use crate::base::answer::{Admission, Answer, answer, unsupported};
use crate::base::threads::blocking;

fn route(method: Method, params: &RawValue) -> Outcome<Job> {
    match method {
        Method::EnvironmentReadiness => job(params, control::readiness),
        Method::EnvironmentDescribe => job(params, control::describe),
        Method::OperationCancel => job(params, control::cancel),
        Method::ReceiptGet => job(params, control::receipt),
        Method::PortInspect => job(params, port::inspect),
        Method::PortWait => job(params, port::wait),
        Method::FileStat => job(params, files::stat),
        Method::FileReadText => blocking_job(params, files::read_text),
        Method::FileList => blocking_job(params, files::list),
        Method::FileFind => blocking_job(params, files::find),
        Method::FileSearch => blocking_job(params, files::search),
        Method::FileWriteText => blocking_job(params, files::write_text),
        Method::FilePatchText => blocking_job(params, files::patch_text),
        Method::FileMkdir => blocking_job(params, files::mkdir),
        Method::FileCopy => blocking_job(params, files::copy),
        Method::FileMove => blocking_job(params, files::rename),
        Method::FileRemove => blocking_job(params, files::remove),
        Method::FileOpenReader => job(params, transfer::open_reader),
        Method::FileCloseReader => job(params, transfer::close_reader),
        Method::FileOpenWriter => job(params, transfer::open_writer),
        Method::FileAbortWriter => job(params, transfer::abort_writer),
        Method::FileCommitWriter => job(params, transfer::commit_writer),
        Method::ShellExec => job(params, command::exec),
        Method::ProcessStart => job(params, command::start),
        Method::ProcessInspect => job(params, command::inspect),
        Method::ProcessWait => job(params, command::wait),
        Method::ProcessWriteStdin => job(params, command::write_stdin),
        Method::ProcessCloseStdin => job(params, command::close_stdin),
        Method::ProcessSignal => job(params, command::signal),
        Method::ProcessKill => job(params, command::kill),
        Method::ProcessRelease => job(params, command::release),
        Method::OutputRead => job(params, command::read_output),
        Method::OutputRelease => job(params, command::release_output),
        Method::XProcessList => job(params, command::list),
        Method::XProcessStart => job(params, command::start_with),
        Method::XProcessFollow => job(params, command::follow),
        Method::XProcessOpenStdin => job(params, transfer::open_stdin),
        Method::XOutputOpenReader => job(params, transfer::open_output),
        Method::XProcessExplain => job(params, command::explain),
        Method::XOutputSave => job(params, command::save_output),
        Method::XTerminalResize => job(params, command::resize),
        Method::XTerminalScreen => job(params, command::screen),
        Method::XShellRun => job(params, command::run_in_shell),
        Method::XShellClose => job(params, command::close_shell),
        Method::XWatchOpen => blocking_job(params, files::open_watch),
        Method::XWatchRead => job(params, files::read_watch),
        Method::XWatchClose => job(params, files::close_watch),
        Method::XFileFind => blocking_job(params, files::find_from_cursor),
        Method::XFileSearch => blocking_job(params, files::search_from_cursor),
        Method::XFileGrep => blocking_job(params, files::grep),
        Method::XPortConnect => job(params, transfer::connect),
        Method::XPortListen => job(params, transfer::listen),
        #[cfg(feature = "egress")]
        Method::XPortCatch => job(params, transfer::catch),
        #[cfg(feature = "egress")]
        Method::XPortMissed => job(params, transfer::missed),
        Method::XPortAccept => job(params, transfer::accept),
        Method::XPortClose => job(params, transfer::close_listener),
        Method::XTransferEnd => job(params, transfer::end),
        Method::XArchiveOpenReader => job(params, transfer::open_archive_reader),
        Method::XArchiveOpenWriter => job(params, transfer::open_archive_writer),
        Method::XFileOpenWriter => job(params, transfer::open_saving_writer),
        Method::XFileSave => blocking_job(params, files::save_text),
        Method::XFileCopy => blocking_job(params, files::save_copy),
        Method::XFileStat => blocking_job(params, files::stat_for_copy),
        #[cfg(feature = "checkpoints")]
        _ if method.needs() == eip_spec::Needs::Store => route_to_store(method, params),
        #[cfg(feature = "desktop")]
        _ if method.needs() == eip_spec::Needs::Desktop => route_to_desktop(method, params),
        _ => Err(unsupported(method)),
    }
}

#[cfg(feature = "checkpoints")]
fn route_to_store(method: Method, params: &RawValue) -> Outcome<Job> {
    use super::checkpoints;
    match method {
        Method::XCheckpointCreate => blocking_job(params, checkpoints::create),
        Method::XCheckpointList => blocking_job(params, checkpoints::list),
        Method::XCheckpointDelete => blocking_job(params, checkpoints::delete),
        Method::XCheckpointDiff => blocking_job(params, checkpoints::diff),
        Method::XCheckpointRestore => blocking_job(params, checkpoints::restore),
        Method::XCheckpointExport => blocking_job(params, checkpoints::export),
        Method::XCheckpointImport => blocking_job(params, checkpoints::import),
        Method::XCheckpointProgress => job(params, checkpoints::progress),
        Method::XSyncList => blocking_job(params, checkpoints::list_for_sync),
        Method::XSyncFetch => blocking_job(params, checkpoints::fetch_for_sync),
        Method::XSyncApply => blocking_job(params, checkpoints::apply_sync),
        Method::XParcelOpenReader => job(params, transfer::open_parcel_reader),
        Method::XParcelOpenWriter => job(params, transfer::open_parcel_writer),
        Method::XParcelRelease => blocking_job(params, checkpoints::release),
        _ => Err(unsupported(method)),
    }
}

#[cfg(feature = "desktop")]
fn route_to_desktop(method: Method, params: &RawValue) -> Outcome<Job> {
    use super::desktop;
    match method {
        Method::ComputerDescribe => blocking_job(params, desktop::describe),
        Method::ComputerObserve => job(params, desktop::observe),
        Method::ComputerZoom => job(params, desktop::zoom),
        Method::ComputerCloseObservation => job(params, transfer::close_picture),
        Method::ComputerReadClipboard => blocking_job(params, desktop::read_clipboard),
        Method::ComputerWriteClipboard => job(params, desktop::write_clipboard),
        Method::ComputerClick => job(params, desktop::click),
        Method::ComputerMove => job(params, desktop::move_to),
        Method::ComputerDrag => job(params, desktop::drag),
        Method::ComputerScroll => job(params, desktop::scroll),
        Method::ComputerTypeText => job(params, desktop::type_text),
        Method::ComputerPressKeys => job(params, desktop::press_keys),
        _ => Err(unsupported(method)),
    }
}

pub(crate) fn admit(
    resources: &Arc<Resources>,
    method: Method,
    params: &RawValue,
) -> Outcome<Admission> {
    if method != Method::EnvironmentReadiness && !resources.is_ready.load(Relaxed) {
        let why = "the Session is not ready; call `environment.readiness` first";
        return Err(Error::new(ErrorType::NotInitialized, why));
    }
    let job = route(method, params)?;
    // Here and not in the handler, so that a request sent right behind it is admitted.
    resources.is_ready.store(true, Relaxed);
    op::admit(resources.clone(), method, job)
}

fn job<P, F>(params: &RawValue, handler: impl FnOnce(Op, P) -> F + Send + 'static) -> Outcome<Job>
where
    P: Call,
    F: Future<Output = Outcome<P::Result>> + Send + 'static,
{
    prepare(params, |params| {
        Box::new(|op| {
            let result: BoxFuture<_> = Box::pin(handler(op, params));
            Box::pin(answer_with(result))
        })
    })
}

/// For a handler that waits on the filesystem, and so needs a thread.
fn blocking_job<P: Call>(
    params: &RawValue,
    handler: fn(&Op, P) -> Outcome<P::Result>,
) -> Outcome<Job> {
    prepare(params, |params| on_a_thread(Box::new(move |op| answer(handler(op, params)?))))
}

// What follows is compiled once for each type that it takes, so it takes as few as it can.

fn prepare<P: Call>(params: &RawValue, bind: impl FnOnce(P) -> Handler) -> Outcome<Job> {
    let (context, params) = envelope::read_params::<P>(params)?;
    let context = context.ok_or_else(|| unsupported(P::METHOD))?;
    Ok(Job { context, digest: eip_spec::request_digest(&params), run: bind(params) })
}

async fn answer_with<T: Serialize>(result: BoxFuture<'static, Outcome<T>>) -> Answer {
    answer(result.await?)
}

type BlockingHandler = Box<dyn FnOnce(&Op) -> Answer + Send>;

fn on_a_thread(handler: BlockingHandler) -> Handler {
    Box::new(|op| Box::pin(blocking(move || handler(&op))))
}

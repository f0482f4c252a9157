//! `shell.exec`, `process.*` and `output.*`.

mod conversation;
mod emulator;
mod endings;
mod follow;
mod keepers;
mod launch;
mod memory;
mod output;
mod plan;
mod process;
mod saved;
mod shell;
mod sieve;
mod stdin;
mod store;
mod supervisor;
mod table;
mod taps;
mod terminal;

use eip_spec::types::*;
use eip_spec::{Data, Error, ErrorType};
use tokio::time::Instant;

pub(crate) use self::endings::{Awaited, Ended, Endings};
pub(crate) use self::follow::follow;
pub(crate) use self::keepers::Keepers;
use self::launch::{Manner, Wiring, command_line, ending_for, launch, plan_in_time};
use self::plan::Rules;
use self::process::Ending;
pub(crate) use self::process::Process;
pub(crate) use self::saved::save_output;
pub(crate) use self::shell::{Shells, close_shell, run_in_shell};
pub(crate) use self::table::Commands;
use self::table::Lease;
pub(crate) use self::taps::{InputTap, OutputTap};
use self::terminal::TerminalOptions;
pub(crate) use self::terminal::{resize, screen};
use crate::base::{Outcome, millis, page};
use crate::methods::Op;

pub(crate) async fn exec(op: Op, params: ShellExec) -> Outcome<ShellExecResult> {
    plan::check_standard_bounds(&params.request.command)?;
    let manner = Manner { command_line: command_line(&params.request.command), ..Manner::EXEC };
    let plan = plan_in_time(&op, params.request, Rules::Standard).await?;
    let process = launch(&op, plan, Wiring::Pipes, manner).await?;
    if let Err(interruption) = op.unless_interrupted(process.settled()).await {
        process.stop(ending_for(&op, &interruption));
        process.settled().await;
    }
    let (status, output) = (process.status(), process.output()?);
    let outcome = match status.termination_reason {
        Some(TerminationReason::Timeout) => ReceiptOutcome::TimedOut,
        Some(TerminationReason::Cancelled) => ReceiptOutcome::Cancelled,
        Some(TerminationReason::OutputLimit | TerminationReason::BackendLost) => {
            let mut error = process.failure();
            error.data.produced_bytes =
                Some(output.stdout.produced_bytes + output.stderr.produced_bytes);
            error.data.process_status = Some(status);
            error.data.output = Some(output);
            return Err(error);
        }
        _ => ReceiptOutcome::Succeeded,
    };
    Ok(ShellExecResult { status, output, receipt: op.conclude(ReceiptStage::Completed, outcome) })
}

pub(crate) async fn start(op: Op, params: ProcessStart) -> Outcome<ProcessChangeResult> {
    plan::check_standard_bounds(&params.request.command)?;
    start_under(Rules::Standard, op, XProcessStart::new(params.request)).await
}

pub(crate) async fn start_with(op: Op, params: XProcessStart) -> Outcome<ProcessChangeResult> {
    start_under(Rules::Extended, op, params).await
}

async fn start_under(rules: Rules, op: Op, params: XProcessStart) -> Outcome<ProcessChangeResult> {
    let XProcessStart {
        mut request,
        terminal,
        merge_stderr,
        keep_descendants,
        overflow,
        answer_queries,
        ..
    } = params;
    let wiring = match terminal {
        Some(size) => {
            op.settings()
                .execution
                .iter()
                .for_each(|it| it.suit_terminal(&mut request.environment));
            Wiring::Terminal(TerminalOptions { size, answers_queries: answer_queries })
        }
        None if merge_stderr => Wiring::MergedPipes,
        None => Wiring::Pipes,
    };
    let manner = Manner {
        has_handle: true,
        command_line: command_line(&request.command),
        overflow,
        keeps_descendants: keep_descendants,
    };
    let process = launch(&op, plan_in_time(&op, request, rules).await?, wiring, manner).await?;
    op.pin_to(&process);
    let receipt = op.conclude(ReceiptStage::ExecConfirmed, ReceiptOutcome::Succeeded);
    Ok(ProcessChangeResult { process: process.info(&op.resources)?, receipt })
}

fn by_handle(op: &Op, handle: &str) -> Outcome<Lease> {
    op.resources.commands.lock().by_handle(handle)
}

pub(crate) async fn inspect(op: Op, params: ProcessInspect) -> Outcome<ProcessResult> {
    by_handle(&op, &params.handle)?.info(&op.resources).map(ProcessResult::new)
}

pub(crate) async fn explain(op: Op, params: XProcessExplain) -> Outcome<XProcessExplainResult> {
    let (process, _) = op.resources.commands.lock().by_reference(&params.reference)?;
    Ok(process.explain())
}

pub(crate) async fn list(op: Op, params: XProcessList) -> Outcome<XProcessListResult> {
    let processes = op.resources.commands.lock().with_handles_after(params.after.as_deref())?;
    let (mut page, mut budget) =
        (XProcessListResult::new(Vec::new(), false), page::Budget::of_a_reply(op.limits()));
    for process in processes {
        let summary = process.summary();
        page.has_more = !budget.admit(&summary)?;
        if page.has_more {
            break;
        }
        page.processes.push(summary);
    }
    Ok(page)
}

pub(crate) async fn wait(op: Op, params: ProcessWait) -> Outcome<ProcessResult> {
    let process = by_handle(&op, &params.handle)?;
    match params.condition {
        WaitCondition::InitialTerminal => process.ended().await,
        WaitCondition::TreeCleaned => process.settled().await,
    }
    process.info(&op.resources).map(ProcessResult::new)
}

pub(crate) async fn write_stdin(
    op: Op,
    params: ProcessWriteStdin,
) -> Outcome<ProcessWriteStdinResult> {
    let stdin = &by_handle(&op, &params.handle)?.stdin;
    let accepted_bytes = stdin.write(&op, &params.data.0, params.close_after_write).await?;
    Ok(ProcessWriteStdinResult {
        accepted_bytes,
        stdin_open: stdin.is_open(),
        receipt: op.succeeded(),
    })
}

pub(crate) async fn close_stdin(
    op: Op,
    params: ProcessCloseStdin,
) -> Outcome<ProcessCloseStdinResult> {
    op.unless_interrupted(by_handle(&op, &params.handle)?.stdin.close()).await?;
    Ok(ProcessCloseStdinResult { stdin_open: false, receipt: op.succeeded() })
}

pub(crate) async fn signal(op: Op, params: ProcessSignal) -> Outcome<ProcessSignalResult> {
    let process = by_handle(&op, &params.handle)?;
    let accepted = process.signal(params.signal);
    let receipt = op.conclude(ReceiptStage::Dispatched, ReceiptOutcome::Succeeded);
    Ok(ProcessSignalResult { accepted, process: process.info(&op.resources)?, receipt })
}

pub(crate) async fn kill(op: Op, params: ProcessKill) -> Outcome<ProcessChangeResult> {
    let process = by_handle(&op, &params.handle)?;
    process.stop(Ending::KILLED);
    process.settled().await;
    let process = process.info(&op.resources)?;
    if process.status.cleanup != Cleanup::Complete {
        let mut error =
            Error::new(ErrorType::CleanupFailed, "some of the command may still be running");
        error.data.process_status = Some(process.status.clone());
        error.data.process = Some(process);
        return Err(error);
    }
    Ok(ProcessChangeResult { process, receipt: op.succeeded() })
}

pub(crate) async fn release(op: Op, params: ProcessRelease) -> Outcome<ReleaseResult> {
    op.resources.commands.lock().release_handle(&params.handle)?;
    Ok(ReleaseResult::new(true, op.succeeded()))
}

pub(crate) async fn release_output(op: Op, params: OutputRelease) -> Outcome<ReleaseResult> {
    op.resources.commands.lock().release_output(&params.reference)?;
    Ok(ReleaseResult::new(true, op.succeeded()))
}

pub(crate) async fn read_output(op: Op, params: OutputRead) -> Outcome<OutputReadResult> {
    let (process, stream) = op.resources.commands.lock().by_reference(&params.reference)?;
    let (output, start_offset) = (&process.streams[stream], params.start_offset);
    output.note_read_from(start_offset);
    if params.wait_ms > 0 {
        // Running out of either time is an empty page, not an error.
        let until = op.deadline.min(Instant::now() + millis(params.wait_ms));
        // The look that follows tells what has come.
        _ = tokio::time::timeout_at(until, output.moves_from(start_offset)).await;
    }
    let output_info = output.info()?;
    let end = output_info.retained_bytes;
    taps::check_start(start_offset, end)?;
    let (start_offset, data) = output.read(
        start_offset,
        end,
        page::output_bytes(op.limits(), output_info.preview.0.len()),
    )?;
    Ok(OutputReadResult {
        start_offset,
        next_offset: start_offset + data.len() as u64,
        data: Data(data),
        output: output_info,
    })
}

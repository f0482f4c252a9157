//! `x.shell.*`: a shell that lasts from call to call.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::conversation::{Conversation, Report};
use super::keepers::not_started;
use super::launch::{Manner, Wiring, launch, plan_in_time};
use super::plan::{Plan, Rules};
use super::process::Ending;
use super::table::Lease;
use crate::base::Outcome;
use crate::base::quota::{Charge, Resource};
use crate::methods::Op;
use crate::sys::keeper::Newcomers;

const NO_END: Duration = Duration::from_secs(30 * 365 * 86_400);
/// A shell that has not dropped its script after this long is killed.
const INTERRUPT_PATIENCE: Duration = Duration::from_secs(3);
const KILL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(crate) struct Shells(HashMap<String, Arc<Name>>);

#[derive(Debug)]
struct Name {
    /// Calls take turns.
    shell: Mutex<Option<Shell>>,
    closed: CancellationToken,
    _slot: Charge,
}

#[derive(Debug)]
struct Shell {
    process: Lease,
    conversation: Conversation,
    /// How much of each stream earlier calls have been given.
    told: [u64; 2],
}

pub(crate) async fn run_in_shell(op: Op, params: XShellRun) -> Outcome<XShellRunResult> {
    let profile = op.settings().execution.iter().flat_map(|execution| &execution.profiles).next();
    let profile =
        profile.ok_or_else(|| Error::new(ErrorType::Unsupported, "this Device has no shell"))?;
    for (field, script) in [("script", &params.script), ("setup", &params.setup)] {
        if script.contains('\0') || script.len() as u64 > profile.max_script_bytes {
            let why = format!(
                "a script may have no NUL character, and at most {} bytes (max_script_bytes)",
                profile.max_script_bytes
            );
            return Err(Error::new(ErrorType::InvalidParams, why).with_field(field));
        }
    }
    let name = find_or_add(&op, params.name.clone())?;
    let mut turn = op.unless_interrupted(name.shell.lock()).await?;
    if name.closed.is_cancelled() {
        return Err(Error::new(
            ErrorType::Cancelled,
            "the shell was closed before this call had its turn",
        ));
    }
    let has_ended = turn.take_if(|shell| shell.process.status().phase != Phase::Running).is_some();
    let setup = if turn.is_none() { params.setup.as_str() } else { "" };
    let mut shell = match turn.take() {
        Some(shell) => shell,
        None => Shell::start(&op, &profile.profile_id, &params).await?,
    };
    let newcomers = Newcomers::from_now_on(shell.process.pid);
    shell.process.forget_causes();
    let running = name.closed.run_until_cancelled(shell.run(setup, &params.script));
    let ran = op.unless_interrupted(running).await;
    let is_timeout = |error: &Error| error.kind() == ErrorType::Timeout;
    let mut timed_out = ran.as_ref().is_err_and(is_timeout);
    let (exit_code, directory) = match ran {
        Ok(Some(Ok(Report { exit_code, directory }))) => {
            shell.process.note_causes(Ending::Exited(exit_code));
            (Some(exit_code), Some(directory))
        }
        Err(_) if let Some(newcomers) = &newcomers => (None, shell.interrupt(newcomers).await),
        // A shell that has closed its socket is about to exit, or has become another program.
        Ok(Some(Err(_))) => {
            let settled = name.closed.run_until_cancelled(shell.process.settled());
            timed_out = op.unless_interrupted(settled).await.as_ref().is_err_and(is_timeout);
            (shell.process.status().exit_code, None)
        }
        Ok(None) | Err(_) => (None, None),
    };
    let lives = directory.is_some();
    if lives {
        shell.process.caught_up().await;
    } else {
        shell.process.stop(Ending::KILLED);
        shell.process.settled().await;
    }
    let [stdout, stderr] =
        [0, 1].map(|stream| shell.process.streams[stream].slice_from(shell.told[stream]));
    shell.told = [stdout.end_offset, stderr.end_offset];
    *turn = lives.then_some(shell);
    if timed_out {
        op.conclude(ReceiptStage::Completed, ReceiptOutcome::TimedOut);
    }
    Ok(XShellRunResult::new(exit_code, timed_out, has_ended || !lives, directory, stdout, stderr))
}

fn find_or_add(op: &Op, name: String) -> Outcome<Arc<Name>> {
    let mut shells = op.resources.shells.lock();
    if let Some(found) = shells.0.get(&name) {
        return Ok(found.clone());
    }
    let slot = op.resources.account.charge(Resource::Shells, 1)?;
    let added =
        Arc::new(Name { shell: Mutex::default(), closed: CancellationToken::new(), _slot: slot });
    shells.0.insert(name, added.clone());
    Ok(added)
}

pub(crate) async fn close_shell(op: Op, params: XShellClose) -> Outcome<XDone> {
    let Some(name) = op.resources.shells.lock().0.remove(&params.name) else {
        return Ok(XDone::new());
    };
    name.closed.cancel();
    if let Some(shell) = name.shell.lock().await.take() {
        shell.process.stop(Ending::KILLED);
        shell.process.settled().await;
    }
    Ok(XDone::new())
}

impl Shell {
    async fn start(op: &Op, profile_id: &str, params: &XShellRun) -> Outcome<Self> {
        let command = CommandSpec::Shell {
            profile_id: profile_id.into(),
            script: String::new(),
            login: false,
        };
        let request = CommandRequest {
            environment: params.environment.clone(),
            cwd: params.cwd.clone(),
            ..CommandRequest::new(command)
        };
        let mut planned = plan_in_time(op, request, Rules::Standard).await?;
        // Without `-c` and a script, a shell reads its stdin.
        let arguments = &mut planned.launch.arguments;
        arguments.pop();
        if arguments.pop().is_none_or(|last| last.as_c_str() != c"-c") {
            return Err(Error::new(
                ErrorType::Unsupported,
                "the first shell profile is not a POSIX shell",
            ));
        }
        let pair = || {
            let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            io::Result::Ok((UnixStream::from_std(ours)?, theirs))
        };
        let (ours, theirs) = pair().map_err(|cause| not_started(&planned.launch, &cause))?;
        let plan = Plan { wall_time: NO_END, ..planned };
        let manner = Manner { overflow: Overflow::KeepNewest, ..Manner::EXEC };
        let process = launch(op, plan, Wiring::Driven(theirs.into()), manner).await?;
        Ok(Self { process, conversation: Conversation::new(ours), told: [0; 2] })
    }

    /// It fails if the shell ends first.
    async fn run(&mut self, setup: &str, script: &str) -> io::Result<Report> {
        let Self { process, conversation, .. } = self;
        unless_ended(process, async {
            if !setup.is_empty() {
                conversation.set_up(setup).await?;
            }
            conversation.send(script).await?;
            conversation.report().await
        })
        .await
    }

    /// Ends the script, and what it has started. Gives the shell's directory, if it is fit to go on.
    async fn interrupt(&mut self, newcomers: &Newcomers) -> Option<String> {
        let Self { process, conversation, .. } = self;
        // The signal comes first. The shell acts on it when the command that it waits for has died.
        newcomers.interrupt_shell();
        let unwound = unless_ended(process, async {
            let report = loop {
                newcomers.kill();
                if let Ok(report) = timeout(KILL_INTERVAL, conversation.report()).await {
                    break report?;
                }
            };
            // One round can miss a process as it passes from its dying parent to the keeper.
            while newcomers.kill() || newcomers.kill() {
                sleep(KILL_INTERVAL).await;
            }
            Ok(report.directory)
        });
        timeout(INTERRUPT_PATIENCE, unwound).await.ok()?.ok()
    }
}

/// A background job can hold the socket open after the shell has gone.
async fn unless_ended<T>(
    shell: &Lease,
    talk: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    tokio::select! {
        biased;
        said = talk => said,
        () = shell.ended() => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

//! `x.shell.*`: a shell that lasts from call to call.
//!
//! The shell's stdin is a socket. Each script goes down it as one quoted word for `eval`, so nothing in
//! it can reach the lines around it. The exit code comes back up the same socket, which the script does
//! not have. So output needs no marker, and cannot forge one.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::shell_quoted;
use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::launch::{Manner, Wiring, launch_planned};
use super::plan::{Plan, plan};
use super::process::Ending;
use super::table::Lease;
use crate::Outcome;
use crate::quota::{Charge, Resource};
use crate::session::{Op, blocking};

const NO_END: Duration = Duration::from_secs(30 * 365 * 86_400);
const MAX_REPORT_BYTES: u64 = 64 << 10;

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
    socket: BufReader<UnixStream>,
    /// How much of each stream earlier calls have been given.
    told: [u64; 2],
}

pub(crate) async fn run_in_shell(op: Op, params: XShellRun) -> Outcome<XShellRunResult> {
    let profile = op
        .session
        .device
        .settings
        .execution
        .iter()
        .flat_map(|execution| &execution.profiles)
        .next();
    let profile =
        profile.ok_or_else(|| Error::new(ErrorType::Unsupported, "this Device has no shell"))?;
    if params.script.contains('\0') || params.script.len() as u64 > profile.max_script_bytes {
        let why = format!(
            "script: must have no NUL, and at most {} bytes (max_script_bytes)",
            profile.max_script_bytes
        );
        return Err(Error::new(ErrorType::InvalidParams, why).with_field("script"));
    }
    let name = find_or_add(&op, params.name)?;
    let mut turn = op.unless_interrupted(name.shell.lock()).await?;
    if name.closed.is_cancelled() {
        return Err(Error::new(
            ErrorType::Cancelled,
            "the shell was closed before this call had its turn",
        ));
    }
    let has_ended = turn.take_if(|shell| shell.process.status().phase != Phase::Running).is_some();
    let mut shell = match turn.take() {
        Some(shell) => shell,
        None => Shell::start(&op, &profile.profile_id, params.environment).await?,
    };
    let report = op
        .unless_interrupted(name.closed.run_until_cancelled(shell.converse(&params.script)))
        .await;
    let timed_out = report.as_ref().is_err_and(|error| error.kind() == ErrorType::Timeout);
    let (exit_code, directory) = match report {
        Ok(Some(Ok((code, directory)))) => {
            shell.process.caught_up().await;
            (Some(code), Some(directory))
        }
        other => {
            // A shell that has closed its socket is about to exit, or has become another program.
            if matches!(other, Ok(Some(_))) {
                _ = op
                    .unless_interrupted(name.closed.run_until_cancelled(shell.process.settled()))
                    .await;
            }
            shell.process.stop(Ending::KILLED);
            shell.process.settled().await;
            (shell.process.status().exit_code, None)
        }
    };
    let [stdout, stderr] =
        [0, 1].map(|stream| shell.process.streams[stream].slice_from(shell.told[stream]));
    let lives = directory.is_some();
    if let (Ok(stdout), Ok(stderr)) = (&stdout, &stderr) {
        shell.told = [stdout.end_offset, stderr.end_offset];
    }
    *turn = lives.then_some(shell);
    if timed_out {
        op.conclude(ReceiptStage::Completed, ReceiptOutcome::TimedOut);
    }
    Ok(XShellRunResult::new(exit_code, timed_out, has_ended || !lives, directory, stdout?, stderr?))
}

fn find_or_add(op: &Op, name: String) -> Outcome<Arc<Name>> {
    let mut shells = op.session.shells.lock();
    if let Some(found) = shells.0.get(&name) {
        return Ok(found.clone());
    }
    let slot = op.session.account.charge(Resource::Shells, 1)?;
    let added =
        Arc::new(Name { shell: Mutex::default(), closed: CancellationToken::new(), _slot: slot });
    shells.0.insert(name, added.clone());
    Ok(added)
}

pub(crate) async fn close_shell(op: Op, params: XShellClose) -> Outcome<XDone> {
    let Some(name) = op.session.shells.lock().0.remove(&params.name) else {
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
    async fn start(op: &Op, profile_id: &str, environment: CommandEnvironment) -> Outcome<Self> {
        let command = CommandSpec::Shell {
            profile_id: profile_id.into(),
            script: String::new(),
            login: false,
        };
        let (session, request) =
            (op.session.clone(), CommandRequest { environment, ..CommandRequest::new(command) });
        let mut planned =
            op.unless_interrupted(blocking(move || plan(&session, request))).await??;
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
        let (ours, theirs) =
            pair().map_err(|cause| super::keepers::not_started(&planned.launch, &cause))?;
        let manner = Manner {
            wiring: Wiring::Driven(theirs.into()),
            overflow: Overflow::KeepNewest,
            ..Manner::EXEC
        };
        let process =
            launch_planned(op, Plan { wall_time: NO_END, ..planned }, manner, String::new())
                .await?;
        Ok(Self { process, socket: BufReader::new(ours), told: [0; 2] })
    }

    /// Gives the exit code and the directory. It fails if the shell ends first.
    async fn converse(&mut self, script: &str) -> io::Result<(i32, String)> {
        // `command` keeps a syntax error from ending the shell. A backslash keeps an alias off a word.
        // After an open quote, bash needs the empty line before it knows `{` again.
        let (mark, script) = (crate::random_name(), shell_quoted(script));
        let line = format!(
            "\\command eval {script} </dev/null\n\n\
             {{ \\command printf '\\000{mark} %s %s\\0' \"$?\" \"${{PWD-}}\" >&0; \\command set +eu; }} 2>/dev/null\n"
        );
        let talk = async {
            self.socket.write_all(line.as_bytes()).await?;
            loop {
                let mut report = Vec::new();
                if (&mut self.socket).take(MAX_REPORT_BYTES).read_until(0, &mut report).await? == 0
                {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                let report = String::from_utf8_lossy(&report);
                let fields = report
                    .strip_prefix(&mark)
                    .and_then(|rest| rest.strip_prefix(' ')?.strip_suffix('\0')?.split_once(' '));
                if let Some((Ok(code), directory)) =
                    fields.map(|(code, directory)| (code.parse(), directory))
                {
                    return Ok((code, directory.into()));
                }
            }
        };
        // A background job can hold the socket open after the shell has gone.
        tokio::select! {
            biased;
            report = talk => report,
            () = self.process.ended() => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

//! `eip run`: a pipe to a program somewhere else.

mod input;

use std::cell::OnceCell;
use std::io;

use anyhow::{Context, Result, bail};
use eip_providers::Target;
use envd_client::spec::Method;
use envd_client::spec::types::{Overflow, RequestedSignal, TerminationReason};
use envd_client::{Child, ChildStdin, Error, ErrorType, ExitStatus, OutputStream, Session};
use futures_util::TryStreamExt;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::SignalKind;

use crate::args::Run;
use crate::output::{complain, raw};
use crate::signals::{self, Signals};

const TIMED_OUT: u8 = 124;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// With the number of the signal added.
const SIGNALED: u8 = 128;
pub(crate) const NOT_STARTED: &str = "the command was not started";

/// So much of the end of stderr is searched for the cause of a failure.
const LAST_WORDS_BYTES: usize = 16 << 10;

pub(crate) async fn run(
    target: &Target,
    session: &Session,
    args: Run,
    signals: &mut Signals,
) -> Result<u8> {
    // A sandbox may have another program of that name, such as the system's Python.
    let mut last_words = match args.shell || args.command[0].contains('/') {
        true => Vec::new(),
        false => format!("{}: not found\n", args.command[0]).into_bytes(),
    };
    let code = see_through(session, args, signals, &mut last_words).await?;
    // Asking puts them in the log, if they are not there yet.
    target.notices().await;
    if let Some(advice) = target.advice(&String::from_utf8_lossy(&last_words)) {
        complain(advice);
    }
    Ok(code)
}

async fn see_through(
    session: &Session,
    args: Run,
    signals: &mut Signals,
    last_words: &mut Vec<u8>,
) -> Result<u8> {
    let mut command = command(session, &args);
    if let Some(timeout) = session.default_timeout().filter(|_| args.timeout.is_none()) {
        command.timeout(timeout);
    }
    if session.device().offers(Method::XProcessStart).await.context(NOT_STARTED)? {
        command.overflow(Overflow::Pace);
    }
    if !args.no_stdin {
        let room = session.descriptor().limits.max_request_bytes / 8;
        // Another daemon may call a start unknown if the command ends before it has taken its input.
        let (input, is_all) = match session.device().offers(Method::XProcessFollow).await? {
            true => input::at_hand(room.try_into().unwrap_or(usize::MAX)),
            false => Default::default(),
        };
        (!input.is_empty()).then(|| command.input(input));
        (!is_all).then(|| command.pipe_stdin());
    }
    let mut child = match signals.unless_ended(command.awaited().spawn()).await {
        Err(code) => return Ok(code),
        Ok(Ok(child)) => child,
        Ok(Err(error)) => {
            last_words.extend(format!("{}: {error}", args.command[0]).bytes());
            return not_started(session, error, &args.command[0], args.cwd.as_deref()).await;
        }
    };
    let stdin = child.stdin.take();
    let ended = OnceCell::new();
    let finished = async {
        let (_, _, status) = tokio::try_join!(
            relay(child.stdout(), raw(io::stdout())?, |_| ()),
            relay(child.stderr(), raw(io::stderr())?, |chunk| {
                last_words
                    .extend_from_slice(&chunk[chunk.len().saturating_sub(LAST_WORDS_BYTES)..]);
                last_words.drain(..last_words.len().saturating_sub(LAST_WORDS_BYTES));
            }),
            async { Ok(child.wait().await.map(|status| ended.get_or_init(|| status))?) }
        )?;
        Ok(status)
    };
    // Whatever ends this, closing the Session ends the command.
    let status = tokio::select! {
        status = finished => status,
        Err(error) = feed(stdin) => Err(error),
        code = forward(signals, &child) => return Ok(code),
    };
    exit_code(status.with_context(|| what_is_known(ended.get()))?)
}

/// For a failure after the command has started.
pub(crate) fn what_is_known(ended: Option<&ExitStatus>) -> String {
    match ended {
        Some(status) => {
            format!("the command ran ({status}), but not all of its output has arrived")
        }
        None => "the command started, but it is unknown how far it got".into(),
    }
}

pub(crate) fn command(session: &Session, args: &Run) -> envd_client::Command {
    let mut command = if args.shell {
        session.shell(&args.command[0])
    } else {
        session.command(&args.command[0])
    };
    command.args(&args.command[1..]);
    for (name, value) in &args.env {
        command.env(name, value);
    }
    if args.merge {
        command.merge_stderr();
    }
    if let Some(directory) = &args.cwd {
        command.current_dir(directory);
    }
    if let Some(timeout) = args.timeout {
        command.timeout(timeout);
    }
    command
}

pub(crate) async fn not_started(
    session: &Session,
    error: Error,
    program: &str,
    cwd: Option<&str>,
) -> Result<u8> {
    if error.error_type() == Some(ErrorType::UnknownOutcome) {
        let cause = if let Error::UnknownOutcome { cause, .. } = error { *cause } else { error };
        return Err(cause).context("it is unknown whether the command started");
    }
    let Error::Remote(refusal) = &error else { return Err(error).context(NOT_STARTED) };
    match (refusal.kind(), refusal.data.field.as_deref()) {
        (ErrorType::Denied | ErrorType::InvalidParams, Some("executable_spec")) => {
            complain(&refusal.message);
            let path = std::path::Path::new(cwd.unwrap_or(".")).join(program);
            if program.contains('/') && session.stat(path.to_string_lossy()).await.is_ok() {
                return Ok(CANNOT_EXECUTE);
            }
        }
        // A daemon that does not say which of the two is missing.
        (ErrorType::Denied, None) => {
            complain(format_args!("{program}: command or working directory not found"))
        }
        (ErrorType::CommandStartFailed, _) => {
            complain(&refusal.message);
            return Ok(CANNOT_EXECUTE);
        }
        (ErrorType::Timeout, _) => {
            complain(&refusal.message);
            return Ok(TIMED_OUT);
        }
        _ => bail!("{NOT_STARTED}: {}", refusal.message),
    }
    Ok(NOT_FOUND)
}

pub(crate) async fn relay(
    mut from: OutputStream,
    mut to: File,
    mut see: impl FnMut(&[u8]),
) -> Result<()> {
    let mut told = 0;
    loop {
        match from.try_next().await {
            Ok(Some(chunk)) => {
                if from.dropped() > told {
                    complain(format_args!(
                        "{} bytes are left out here: only the newest output is kept",
                        from.dropped() - told
                    ));
                    told = from.dropped();
                }
                see(&chunk);
                to.write_all(&chunk).await?;
                to.flush().await?;
            }
            // The status will say why the end is missing, once the other stream is through as well.
            Ok(None) | Err(Error::OutputTruncated { .. }) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// A failure here must end the command: it would take a closed stdin for the end of its input.
async fn feed(stdin: Option<ChildStdin>) -> Result<()> {
    let Some(mut stdin) = stdin else { return Ok(()) };
    let copying = async {
        let mut ours = input::pieces()?;
        while let Some(piece) = ours.recv().await {
            stdin.write_all(&piece?).await?;
        }
        stdin.flush().await
    };
    match copying.await {
        // The command is free to stop reading.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            stdin.leave_open();
            Err(error).context("cannot pass on standard input")
        }
        _ => Ok(()),
    }
}

/// Passes on the signals that EIP can send. Any other ends `eip`, as does one that comes too late.
async fn forward(signals: &mut Signals, child: &Child) -> u8 {
    let mut kind = signals.next().await;
    loop {
        let signal = match kind {
            kind if kind == SignalKind::interrupt() => RequestedSignal::Interrupt,
            kind if kind == SignalKind::terminate() => RequestedSignal::Terminate,
            kind => return signals::exit_code(kind),
        };
        // A second signal, while the daemon has not taken the first, is a wish to leave.
        match signals.unless_ended(child.signal(signal)).await {
            Ok(Ok(true)) => kind = signals.next().await,
            _ => return signals::exit_code(kind),
        }
    }
}

pub(crate) fn exit_code(status: &ExitStatus) -> Result<u8> {
    let details = status.details();
    let is_signaled = details.termination_reason == Some(TerminationReason::Signal);
    // As in a shell, the signals that people send go without saying.
    if status.out_of_memory().is_some() || is_signaled && details.signal.is_none() {
        complain(format_args!("the command was {status}"));
    }
    let byte = |number: i32| u8::try_from(number).unwrap_or(u8::MAX);
    Ok(match status.code() {
        Some(code) => byte(code),
        None if is_signaled => SIGNALED.saturating_add(status.signal().map_or(0, byte)),
        None if status.timed_out() => TIMED_OUT,
        None => bail!("the command was {status}"),
    })
}

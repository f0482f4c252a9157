//! Starting a command: capacity, pipes, a keeper, and a supervisor to see it through.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use eip_spec::types::{CommandRequest, CommandSpec, Executable, Overflow, TerminalSize};
use tokio::net::unix::pipe;

use super::keepers::not_started;
use super::plan::{Plan, plan};
use super::process::Process;
use super::stdin::Feed;
use super::supervisor::Supervisor;
use super::table::Lease;
use super::terminal::Terminal;
use crate::quota::{Charge, Resource};
use crate::session::{Op, blocking};
use crate::{Outcome, sys};

/// How a command differs from one of `shell.exec`.
pub(super) struct Manner {
    /// Whether the caller gets a handle to it, or only references to its output.
    pub(super) has_handle: bool,
    pub(super) wiring: Wiring,
    pub(super) overflow: Overflow,
    pub(super) keeps_descendants: bool,
}

/// What the command's three streams are.
pub(super) enum Wiring {
    Pipes,
    MergedPipes,
    Terminal(TerminalSize),
    /// Two pipes, and this as stdin.
    Driven(OwnedFd),
}

impl Manner {
    pub(super) const EXEC: Self = Self {
        has_handle: false,
        wiring: Wiring::Pipes,
        overflow: Overflow::Kill,
        keeps_descendants: false,
    };
}

pub(super) async fn launch(op: &Op, request: CommandRequest, manner: Manner) -> Outcome<Lease> {
    let command_line =
        if manner.has_handle { command_line(&request.command) } else { String::new() };
    let session = op.session.clone();
    let plan = op.unless_interrupted(blocking(move || plan(&session, request))).await??;
    launch_planned(op, plan, manner, command_line).await
}

pub(super) async fn launch_planned(
    op: &Op,
    plan: Plan,
    manner: Manner,
    command_line: String,
) -> Outcome<Lease> {
    let (
        Plan { mut launch, wall_time, feed },
        Manner { has_handle, wiring, overflow, keeps_descendants },
    ) = (plan, manner);
    let session = &op.session;
    let slot = session.reserve(Resource::Processes, 1)?;
    let handle = has_handle.then(|| session.reserve(Resource::ProcessRecords, 1)).transpose()?;
    let references =
        [session.reserve(Resource::SpoolObjects, 1)?, session.reserve(Resource::SpoolObjects, 1)?];
    let opened = match wiring {
        Wiring::Terminal(size) => {
            launch.has_terminal = true;
            Ends::of_terminal(&size, session.reserve(Resource::Terminals, 1)?)
        }
        wiring => Ends::of_pipes(wiring, &feed),
    };
    let Ends { stdin, output, terminal, theirs } =
        opened.map_err(|cause| not_started(&launch, &cause))?;
    let (keeper, pid) = session.device.keepers.launch(&launch, theirs).await?;

    let (process, requests) =
        Process::new(session, &feed, command_line, (output, overflow), terminal);
    let process = Arc::new(process);
    let feeding = process.stdin.feed(stdin, feed);
    let lease = session.commands.lock().insert(process.clone(), handle, references);
    let supervisor = Supervisor {
        session: session.clone(),
        process,
        keeper,
        pid,
        requests,
        wall_time,
        keeps_descendants,
        slot,
    };
    session.tasks.spawn(async { tokio::join!(supervisor.run(), feeding) });
    Ok(lease)
}

fn command_line(command: &CommandSpec) -> String {
    const MAX_CHARS: usize = 1024;
    match command {
        CommandSpec::Shell { script, .. } => script.chars().take(MAX_CHARS).collect(),
        CommandSpec::Argv { executable_spec, arguments } => {
            let program = match executable_spec {
                Executable::Name { name } => name,
                Executable::Path { path } => path.as_str(),
            };
            let words = [program].into_iter().chain(arguments.iter().map(String::as_str));
            let words: Vec<_> = words.take(MAX_CHARS).map(eip_spec::shell_quoted).collect();
            words.join(" ").chars().take(MAX_CHARS).collect()
        }
    }
}

/// Both ends of a command's streams.
struct Ends {
    /// Absent when there is nothing to write.
    stdin: Option<pipe::Sender>,
    output: [pipe::Receiver; 2],
    terminal: Option<Terminal>,
    theirs: [OwnedFd; 3],
}

/// If the other end is dropped, this is an empty stream.
fn output_pipe() -> io::Result<(pipe::Receiver, OwnedFd)> {
    let (ours, theirs) = sys::pipe()?;
    sys::set_nonblocking(&ours)?;
    Ok((pipe::Receiver::from_owned_fd_unchecked(ours)?, theirs))
}

impl Ends {
    fn of_pipes(wiring: Wiring, feed: &Feed) -> io::Result<Self> {
        let (mut their_stdin, stdin) = sys::pipe()?;
        let stdin = (feed.keep_open || !feed.initial.is_empty()).then_some(stdin);
        let stdin = stdin.map(pipe::Sender::from_owned_fd).transpose()?;
        let ((stdout, their_stdout), (stderr, mut their_stderr)) = (output_pipe()?, output_pipe()?);
        match wiring {
            Wiring::MergedPipes => their_stderr = their_stdout.try_clone()?,
            Wiring::Driven(socket) => their_stdin = socket,
            Wiring::Pipes | Wiring::Terminal(_) => {}
        }
        Ok(Self {
            stdin,
            output: [stdout, stderr],
            terminal: None,
            theirs: [their_stdin, their_stdout, their_stderr],
        })
    }

    fn of_terminal(size: &TerminalSize, slot: Charge) -> io::Result<Self> {
        let (pty, ours, theirs) = sys::Pty::open(size)?;
        Ok(Self {
            stdin: Some(pipe::Sender::from_owned_fd_unchecked(ours.try_clone()?)?),
            output: [pipe::Receiver::from_owned_fd_unchecked(ours)?, output_pipe()?.0],
            terminal: Some(Terminal::new(pty, size, slot)),
            theirs: [theirs.try_clone()?, theirs.try_clone()?, theirs],
        })
    }
}

//! Starting a command: capacity, pipes, a keeper, and a supervisor to see it through.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use eip_spec::types::{CommandRequest, CommandSpec, Executable};
use tokio::net::unix::pipe;

use super::keepers::not_started;
use super::plan::{Plan, plan};
use super::process::Process;
use super::stdin::Feed;
use super::supervisor::Supervisor;
use super::table::Lease;
use crate::quota::Resource;
use crate::session::{Op, blocking};
use crate::{Outcome, sys};

/// Whether the caller gets a handle to the command, or only references to its output.
#[derive(PartialEq)]
pub(super) enum Handle {
    Kept,
    None,
}

pub(super) async fn launch(op: &Op, request: CommandRequest, handle: Handle) -> Outcome<Lease> {
    let command_line =
        if handle == Handle::Kept { command_line(&request.command) } else { String::new() };
    let session = op.session.clone();
    let planning = blocking(move || plan(&session, request));
    let Plan { launch, wall_time, feed } = op.unless_interrupted(planning).await??;

    let session = &op.session;
    let slot = session.reserve(Resource::Processes, 1)?;
    let handle = (handle == Handle::Kept).then(|| session.reserve(Resource::ProcessRecords, 1));
    let handle = handle.transpose()?;
    let references =
        [session.reserve(Resource::SpoolObjects, 1)?, session.reserve(Resource::SpoolObjects, 1)?];
    let (pipes, theirs) = Pipes::open(&feed).map_err(|cause| not_started(&launch, &cause))?;
    let (keeper, pid) = session.device.keepers.launch(&launch, theirs).await?;

    let (process, requests) = Process::new(session, &feed, command_line);
    let process = Arc::new(process);
    let feeding = process.stdin.feed(pipes.stdin, feed);
    let lease = session.commands.lock().insert(process.clone(), handle, references);
    let supervisor =
        Supervisor { session: session.clone(), process, keeper, pid, requests, wall_time, slot };
    session.tasks.spawn(async { tokio::join!(supervisor.run(pipes.output), feeding) });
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
            let words: Vec<_> = words.take(MAX_CHARS).map(crate::shell_quoted).collect();
            words.join(" ").chars().take(MAX_CHARS).collect()
        }
    }
}

/// The daemon's ends.
struct Pipes {
    /// Absent when there is nothing to write.
    stdin: Option<pipe::Sender>,
    output: [pipe::Receiver; 2],
}

impl Pipes {
    /// Also gives the command's ends.
    fn open(feed: &Feed) -> io::Result<(Self, [OwnedFd; 3])> {
        let (their_stdin, stdin) = sys::pipe()?;
        let stdin = (feed.keep_open || !feed.initial.is_empty()).then_some(stdin);
        let stdin = stdin.map(pipe::Sender::from_owned_fd).transpose()?;
        let output = || -> io::Result<_> {
            let (ours, theirs) = sys::pipe()?;
            sys::set_nonblocking(&ours)?;
            Ok((pipe::Receiver::from_owned_fd_unchecked(ours)?, theirs))
        };
        let ((stdout, their_stdout), (stderr, their_stderr)) = (output()?, output()?);
        Ok((Self { stdin, output: [stdout, stderr] }, [their_stdin, their_stdout, their_stderr]))
    }
}

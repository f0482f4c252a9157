//! Starting a command: capacity, pipes, a keeper, and a supervisor to see it through.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::types::{CommandRequest, CommandSpec, Executable, Overflow};
use eip_spec::{Error, ErrorType};
use tokio::net::unix::pipe;
use tokio::time::{Instant, sleep_until, timeout};

use super::keepers::{Started, never_started, not_started};
use super::memory::KillCount;
use super::plan::{Plan, Rules, plan};
use super::process::{Ending, Process};
use super::stdin::Feed;
use super::supervisor::Supervisor;
use super::table::Lease;
use super::terminal::{Terminal, TerminalOptions};
use crate::base::quota::{Charge, Resource};
use crate::base::threads::blocking;
use crate::base::{Outcome, millis};
use crate::methods::{Op, Resources};
use crate::sys;

/// How many commands may run beyond the limit, in a Session that is full of leftovers.
const SPARE_COMMANDS: usize = 4;
/// Finding a program gets at least this long, so that a very short time limit still gives a status.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(2);

/// How a command differs from one of `shell.exec`.
pub(super) struct Manner {
    /// Whether the caller gets a handle to it, or only references to its output.
    pub(super) has_handle: bool,
    pub(super) command_line: String,
    pub(super) overflow: Overflow,
    pub(super) keeps_descendants: bool,
}

/// What the command's three streams are.
pub(super) enum Wiring {
    Pipes,
    MergedPipes,
    Terminal(TerminalOptions),
    /// Two pipes, and this as stdin.
    Driven(OwnedFd),
}

impl Manner {
    pub(super) const EXEC: Self = Self {
        has_handle: false,
        command_line: String::new(),
        overflow: Overflow::Kill,
        keeps_descendants: false,
    };
}

/// A command's place among those that may run at once.
pub(super) struct Slot {
    _charge: Charge,
    spare: Option<Arc<()>>,
}

impl Slot {
    /// What commands leave behind never ends by itself, so it must not shut out the `kill` that would end it.
    fn take(resources: &Resources, keeps_descendants: bool) -> Outcome<Self> {
        let limit = match resources.reserve(Resource::Processes, 1) {
            Ok(charge) => return Ok(Self { _charge: charge, spare: None }),
            Err(limit) => limit,
        };
        let mut commands = resources.commands.lock();
        let left_over = commands.count_left_over();
        if left_over == 0 || left_over * 2 < resources.account.used(Resource::Processes) {
            return Err(limit.into());
        }
        if keeps_descendants {
            let why = format!(
                "{left_over} earlier commands have left processes running, and there is no room for \
                 more (max_processes); kill some of them"
            );
            return Err(Error::new(ErrorType::QuotaExceeded, why).with_field("keep_descendants"));
        }
        let spare = commands.take_spare(SPARE_COMMANDS).ok_or(limit)?;
        Ok(Self { _charge: resources.account.overdraw(Resource::Processes, 1), spare: Some(spare) })
    }

    fn record(&self, resources: &Resources) -> Outcome<Charge> {
        match resources.reserve(Resource::ProcessRecords, 1) {
            Err(_) if self.spare.is_some() => {
                Ok(resources.account.overdraw(Resource::ProcessRecords, 1))
            }
            record => Ok(record?),
        }
    }
}

/// Plans on another thread, which a hung filesystem may keep.
pub(super) async fn plan_in_time(op: &Op, request: CommandRequest, rules: Rules) -> Outcome<Plan> {
    let patience = millis(request.limits.wall_time_ms.unwrap_or(u64::MAX)).max(LOOKUP_PATIENCE);
    let resources = op.resources.clone();
    let planned = op.unless_interrupted(blocking(move || plan(&resources, request, rules)));
    timeout(patience, planned).await.map_err(|_| never_started(Ending::TimedOut))??
}

/// What becomes of a command when its call is cut short with `interruption`.
pub(super) fn ending_for(op: &Op, interruption: &Error) -> Ending {
    match interruption.kind() {
        _ if op.resources.closing.is_cancelled() => Ending::KILLED,
        ErrorType::Timeout => Ending::TimedOut,
        _ => Ending::Cancelled,
    }
}

pub(super) async fn launch(op: &Op, plan: Plan, wiring: Wiring, manner: Manner) -> Outcome<Lease> {
    let Plan { mut launch, wall_time, feed, rules } = plan;
    let resources = &op.resources;
    if resources.terminating.is_cancelled() {
        return Err(Error::new(
            ErrorType::ProviderUnavailable,
            "the daemon is stopping, and starts no command",
        ));
    }
    let slot = Slot::take(resources, manner.keeps_descendants)?;
    let handle = manner.has_handle.then(|| slot.record(resources)).transpose()?;
    let references = [
        resources.reserve(Resource::SpoolObjects, 1)?,
        resources.reserve(Resource::SpoolObjects, 1)?,
    ];
    let opened = match wiring {
        Wiring::Terminal(options) => {
            launch.has_terminal = true;
            Ends::of_terminal(&options, resources.reserve(Resource::Terminals, 1)?)
        }
        wiring => Ends::of_pipes(wiring, &feed),
    };
    let Ends { stdin, output, terminal, theirs } =
        opened.map_err(|cause| rules.censor(not_started(&launch, &cause)))?;
    let kills_before = KillCount::now();
    let deadline = Instant::now() + wall_time;
    let cut_short = async {
        let waited = op.unless_interrupted(sleep_until(deadline)).await;
        waited.map_or_else(|interruption| ending_for(op, &interruption), |()| Ending::TimedOut)
    };
    let started = resources.common.keepers.launch(&launch, theirs, cut_short).await;
    let Started { keeper, pid, forced } = started.map_err(|error| rules.censor(error))?;

    let (process, requests) =
        Process::new(resources, &feed, manner, (pid, kills_before), output, terminal);
    let process = Arc::new(process);
    let feeding = process.stdin.feed(stdin, feed);
    let lease = resources.commands.lock().insert(process.clone(), handle, references);
    let supervisor = Supervisor {
        resources: resources.clone(),
        operation: op.context.operation_id.clone(),
        process,
        keeper,
        requests,
        deadline,
        forced,
        slot,
    };
    resources.tasks.spawn(async {
        tokio::join!(supervisor.run(), feeding);
    });
    if forced.is_some() {
        lease.settled().await;
    }
    Ok(lease)
}

pub(super) fn command_line(command: &CommandSpec) -> String {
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

    fn of_terminal(options: &TerminalOptions, slot: Charge) -> io::Result<Self> {
        let (pty, ours, theirs) = sys::Pty::open(&options.size)?;
        Ok(Self {
            stdin: Some(pipe::Sender::from_owned_fd_unchecked(ours.try_clone()?)?),
            output: [pipe::Receiver::from_owned_fd_unchecked(ours)?, output_pipe()?.0],
            terminal: Some(Terminal::new(pty, options, slot)),
            theirs: [theirs.try_clone()?, theirs.try_clone()?, theirs],
        })
    }
}

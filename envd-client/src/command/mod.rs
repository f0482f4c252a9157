//! Commands, in the manner of `std::process`.

mod child;
mod ending;
mod output;
mod shell;
mod status;
mod stdin;

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use eip_spec::types::*;
use eip_spec::{Call, Data, Method};
use tokio_util::sync::CancellationToken;

pub use self::child::Child;
use self::ending::Ending;
pub use self::output::{Output, OutputStream};
pub use self::shell::{Shell, ShellOutput};
pub use self::status::ExitStatus;
pub use self::stdin::ChildStdin;
use crate::{Error, Result, Session, millis, tasks};

/// The standard methods take no more arguments than this, in number and in bytes.
const STANDARD_ARGUMENTS: (usize, usize) = (1024, 1 << 20);
/// On a slow link, other calls wait behind a request.
const MAX_INLINE_INPUT: usize = 128 << 10;

impl Session {
    /// A command that runs `program`, with no shell between. A name is sought where the daemon looks
    /// for programs. A path with a `/` starts at the command's working directory.
    pub fn command(&self, program: impl Into<String>) -> Command {
        Command::new(self, Program::Executable(program.into()))
    }

    /// A command that runs `script` in the Device's first shell, which is bash under full control.
    pub fn shell(&self, script: impl Into<String>) -> Command {
        Command::new(self, Program::Script(script.into()))
    }

    /// Sets a variable for every command and lasting shell that is made from now on.
    pub fn set_env(&self, name: impl Into<String>, value: impl Into<String>) {
        self.defaults().environment.set.insert(name.into(), value.into());
    }

    /// Limits each [`Command::output`] and [`Command::status`] that has no timeout of its own.
    pub fn set_default_timeout(&self, timeout: Duration) {
        self.defaults().timeout = Some(timeout);
    }

    /// What [`Self::set_default_timeout`] was given.
    pub fn default_timeout(&self) -> Option<Duration> {
        self.defaults().timeout
    }

    /// The commands that were spawned in this Session and not released, oldest first.
    pub async fn processes(&self) -> Result<Vec<ProcessSummary>> {
        let (mut all, mut list) = (Vec::new(), XProcessList::new());
        loop {
            let page = self.call(list.clone()).await?;
            list.after = page.processes.last().map(|process| process.handle.clone());
            all.extend(page.processes);
            if !page.has_more || list.after.is_none() {
                return Ok(all);
            }
        }
    }

    /// Whether any of those, or anything that it started, still runs.
    pub async fn has_live_commands(&self) -> Result<bool> {
        let all = self.processes().await?;
        Ok(all.iter().any(|process| process.status.cleanup == Cleanup::Pending))
    }

    /// Takes up a command that was spawned earlier, by its handle. Its stdin is left alone.
    pub async fn child(&self, handle: impl Into<String>) -> Result<Child> {
        let process = self.call(ProcessInspect::new(handle.into())).await?.process;
        let mut child = Child::new(self.clone(), process, false, None);
        child.set_kill_on_drop(false);
        Ok(child)
    }
}

/// Builds a command, to run to its end or to [`spawn`](Self::spawn).
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let engine = eip_envd::Engine::start(eip_envd::Config::full_control())?;
/// # let session = envd_client::Device::connect(envd_client::Endpoint::pipe(engine.connect())).await?.open_session().await?;
/// let output = session.shell("echo $GREETING $(cat); exit 3").env("GREETING", "hello").input("there").output().await?;
/// assert_eq!((output.status.code(), &output.stdout[..]), (Some(3), &b"hello there\n"[..]));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Command {
    session: Session,
    program: Program,
    arguments: Vec<String>,
    directory: Option<String>,
    environment: CommandEnvironment,
    limits: CommandLimits,
    input: Option<Bytes>,
    pipes_stdin: bool,
    kills_on_drop: bool,
    is_awaited: bool,
    terminal: Option<TerminalSize>,
    answers_queries: bool,
    start_timeout: Option<Duration>,
    merges_stderr: bool,
    keeps_descendants: bool,
    overflow: Option<Overflow>,
    kept_bytes: Option<u64>,
}

#[derive(Clone)]
enum Program {
    Executable(String),
    Script(String),
}

impl Command {
    fn new(session: &Session, program: Program) -> Self {
        Self {
            session: session.clone(),
            program,
            arguments: Vec::new(),
            directory: None,
            environment: session.defaults().environment.clone(),
            limits: CommandLimits::new(),
            input: None,
            pipes_stdin: false,
            kills_on_drop: false,
            is_awaited: false,
            terminal: None,
            answers_queries: false,
            start_timeout: None,
            merges_stderr: false,
            keeps_descendants: false,
            overflow: None,
            kept_bytes: None,
        }
    }

    /// Adds an argument. A script takes none: give it values through [`env`](Self::env).
    pub fn arg(&mut self, argument: impl AsRef<str>) -> &mut Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<str>>) -> &mut Self {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().to_owned()));
        self
    }

    /// Sets a variable.
    pub fn env(&mut self, name: impl Into<String>, value: impl Into<String>) -> &mut Self {
        self.environment.set.insert(name.into(), value.into());
        self
    }

    /// Withholds a variable that the command would inherit from the daemon.
    pub fn env_remove(&mut self, name: impl Into<String>) -> &mut Self {
        let name = name.into();
        self.environment.set.remove(&name);
        self.environment.unset.push(name);
        self
    }

    /// Sets the working directory. A relative one starts at the Session's.
    pub fn current_dir(&mut self, directory: impl Into<String>) -> &mut Self {
        self.directory = Some(directory.into());
        self
    }

    /// Kills the command's whole tree after this long. That is a status, not an error.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.limits.wall_time_ms = Some(millis(timeout));
        self
    }

    /// Limits CPU time, on a Device that offers it.
    pub fn cpu_time_limit(&mut self, limit: Duration) -> &mut Self {
        self.limits.cpu_time_ms = Some(millis(limit));
        self
    }

    /// Limits memory, on a Device that offers it.
    pub fn memory_limit(&mut self, bytes: u64) -> &mut Self {
        self.limits.memory_bytes = Some(bytes);
        self
    }

    /// Limits how many processes and threads it has at once, on a Device that offers it.
    pub fn process_limit(&mut self, count: u64) -> &mut Self {
        self.limits.process_count = Some(count);
        self
    }

    /// Sends these bytes to stdin. To [`spawn`](Self::spawn) with more than fits in one request, use
    /// [`Self::pipe_stdin`].
    pub fn input(&mut self, bytes: impl Into<Bytes>) -> &mut Self {
        self.input = Some(bytes.into());
        self
    }

    /// Keeps stdin open for [`Child::stdin`]. Otherwise it closes after the [`input`](Self::input).
    pub fn pipe_stdin(&mut self) -> &mut Self {
        self.pipes_stdin = true;
        self
    }

    /// Whether dropping the [`Child`] kills the command. By default it runs on, within its Session.
    pub fn kill_on_drop(&mut self, kills: bool) -> &mut Self {
        self.kills_on_drop = kills;
        self
    }

    /// Has [`spawn`](Self::spawn) ask for the command's end together with its start. Then a short command
    /// and its output take one round trip, and a call stays open for as long as the [`Child`] is running.
    pub fn awaited(&mut self) -> &mut Self {
        self.is_awaited = true;
        self
    }

    /// What [`Self::status`] waits for.
    fn end(&self) -> WaitCondition {
        match self.keeps_descendants {
            true => WaitCondition::InitialTerminal,
            false => WaitCondition::TreeCleaned,
        }
    }

    /// Gives up a start that takes longer, as one from a hung filesystem would.
    #[cfg(feature = "tools")]
    pub(crate) fn start_within(&mut self, timeout: Option<Duration>) -> &mut Self {
        self.start_timeout = timeout;
        self
    }

    /// Has the daemon answer what the command asks its [terminal](Self::terminal), such as where the
    /// cursor is. Leave it out if the output goes to a real terminal. An older daemon does not answer.
    pub fn answer_queries(&mut self) -> &mut Self {
        self.answers_queries = true;
        self
    }

    /// Runs it on a terminal, which takes [`Child::stdin`] as typing and prints to stdout. Unless told
    /// otherwise, it keeps the newest output.
    ///
    /// This and the next three need a daemon with the extension `x.process.start`.
    pub fn terminal(&mut self, columns: u16, rows: u16) -> &mut Self {
        self.terminal = Some(TerminalSize::new(columns, rows));
        self.overflow.get_or_insert(Overflow::KeepNewest);
        self.pipe_stdin()
    }

    /// Sends stderr to stdout, in the order in which both are written.
    pub fn merge_stderr(&mut self) -> &mut Self {
        self.merges_stderr = true;
        self
    }

    /// Lets what the command leaves behind, such as `nohup server &`, run until the Session closes.
    /// [`status`](Self::status) then waits for the first process only, and [`output`](Self::output) for up
    /// to a second more if something else holds its streams.
    pub fn keep_descendants(&mut self) -> &mut Self {
        self.keeps_descendants = true;
        self
    }

    /// Says what a flood of output does. With [`Overflow::Pace`], read both streams, and each once.
    pub fn overflow(&mut self, overflow: Overflow) -> &mut Self {
        self.overflow = Some(overflow);
        self
    }

    /// Has [`output`](Self::output) fetch only the end of each stream, and lets no flood end the command.
    pub fn keep_last(&mut self, bytes: u64) -> &mut Self {
        self.kept_bytes = Some(bytes);
        self.overflow(Overflow::KeepNewest)
    }

    async fn is_standard(&self) -> Result<bool> {
        if self.merges_stderr || self.keeps_descendants || self.overflow.is_some() {
            return Ok(false);
        }
        let (most, most_bytes) = STANDARD_ARGUMENTS;
        let bytes: usize = self.arguments.iter().map(String::len).sum();
        Ok(self.arguments.len() <= most && bytes <= most_bytes || !self.has_later_rules().await?)
    }

    /// Whether the daemon keeps the rules for commands that came with `x.process.explain`.
    async fn has_later_rules(&self) -> Result<bool> {
        self.session.device().offers(Method::XProcessExplain).await
    }

    /// Runs the command to its end, and collects its output.
    pub async fn output(&self) -> Result<Output> {
        if self.large_input().is_some() || !self.is_standard().await? {
            let (child, status, output) = self.run_as_child().await?;
            let output = child.linger(output).await.map_err(Error::after_running)?;
            return child.collect(status, output, self.kept_bytes.unwrap_or(u64::MAX)).await;
        }
        let ShellExecResult { status, output, .. } = self.session.call(self.exec()?).await?;
        let status = ExitStatus::explained(&self.session, status, &output.stdout.reference).await;
        let collect = |stream| output::collect_and_release(&self.session, stream);
        let (stdout, stderr) = tokio::try_join!(collect(output.stdout), collect(output.stderr))
            .map_err(Error::after_running)?;
        Ok(Output { status, stdout, stderr, dropped_bytes: 0, is_still_open: false })
    }

    /// Runs the command to its end, and leaves its output unread.
    pub async fn status(&self) -> Result<ExitStatus> {
        if self.large_input().is_some() || !self.is_standard().await? {
            return Ok(self.run_as_child().await?.1);
        }
        let ShellExecResult { status, output, .. } = self.session.call(self.exec()?).await?;
        Ok(ExitStatus::explained(&self.session, status, &output.stdout.reference).await)
    }

    fn exec(&self) -> Result<ShellExec> {
        Ok(ShellExec::new(CommandRequest {
            limits: self.limits_to_finish(),
            ..self.request(false)?
        }))
    }

    fn limits_to_finish(&self) -> CommandLimits {
        let usual = self.session.default_timeout().map(millis);
        CommandLimits { wall_time_ms: self.limits.wall_time_ms.or(usual), ..self.limits.clone() }
    }

    /// The input, if it is too much for one request.
    fn large_input(&self) -> Option<&Bytes> {
        let room = crate::size(self.session.descriptor().limits.max_request_bytes / 2);
        self.input.as_ref().filter(|input| input.len() > room.min(MAX_INLINE_INPUT))
    }

    /// Nobody reads or types while such a command runs.
    async fn run_as_child(&self) -> Result<(Child, ExitStatus, ProcessOutput)> {
        let overflow = self.overflow.map(|overflow| {
            if overflow == Overflow::Pace { Overflow::KeepNewest } else { overflow }
        });
        let limits = self.limits_to_finish();
        let fed = self.large_input();
        let (input, pipes_stdin) = (self.input.clone().filter(|_| fed.is_none()), fed.is_some());
        let mut command = Self { overflow, limits, input, pipes_stdin, ..self.clone() };
        let command = &*command.kill_on_drop(true).awaited();
        let (mut child, _turn) = match self.session.line() {
            Some(line) => {
                line.wait_to(|| command.spawn()).await.map(|(it, turn)| (it, Some(turn)))?
            }
            None => (command.spawn().await?, None),
        };
        let stdin = child.stdin.take();
        let feeding = async {
            if let Some((stdin, input)) = stdin.zip(fed) {
                stdin.feed(input).await?;
            }
            std::future::pending().await
        };
        let ended = tokio::select! {
            ended = child.wait_for(self.end()) => ended,
            failed = feeding => failed,
        };
        let (status, output) = ended.map_err(Error::while_running)?;
        child.set_kill_on_drop(false);
        Ok((child, status, output))
    }

    /// Starts the command.
    pub async fn spawn(&self) -> Result<Child> {
        let request = self.request(self.pipes_stdin)?;
        let mut child = if self.is_standard().await? {
            self.start(ProcessStart::new(request)).await?
        } else {
            let mut start = XProcessStart::new(request);
            start.terminal = self.terminal.clone();
            start.answer_queries = self.answers_queries && self.has_later_rules().await?;
            start.overflow = self.overflow.unwrap_or(Overflow::Kill);
            start.merge_stderr = self.merges_stderr;
            start.keep_descendants = self.keeps_descendants;
            self.start(start).await?
        };
        child.set_kill_on_drop(self.kills_on_drop);
        Ok(child)
    }

    /// If the caller leaves meanwhile, the start is cancelled. If that comes too late, nobody will have
    /// the handle, and the command is killed.
    async fn start(&self, params: impl Call<Result = ProcessChangeResult>) -> Result<Child> {
        let session = self.session.clone();
        let pipes_stdin = self.pipes_stdin;
        let context = Context { timeout_ms: self.start_timeout.map(millis), ..session.context() };
        let follows = self.is_awaited && session.device().offers(Method::XProcessFollow).await?;
        let end = follows.then(|| self.end());
        let abandoned = CancellationToken::new();
        let _on_leaving = abandoned.clone().drop_guard();
        tasks::uninterrupted(async move {
            let cancel = OperationCancel::new(context.operation_id.clone());
            let ending =
                end.map(|end| Ending::ask(session.clone(), context.operation_id.clone(), end));
            let cancelling = async {
                abandoned.cancelled().await;
                // If the cancel is lost, the command is killed when it has started.
                _ = session.call(cancel).await;
                std::future::pending().await
            };
            let started = tokio::select! {
                biased;
                started = session.call_with(context, params) => started?,
                never = cancelling => never,
            };
            Ok(Child::new(session, started.process, pipes_stdin, ending))
        })
        .await
    }

    fn request(&self, keep_stdin_open: bool) -> Result<CommandRequest> {
        let cwd =
            self.directory.as_ref().map(|directory| self.session.resolve(directory)).transpose()?;
        let descriptor = self.session.descriptor();
        let command = match &self.program {
            Program::Executable(program) => {
                let base = cwd.as_ref().map_or(&descriptor.working_directory, |cwd| &cwd.path);
                let executable_spec = match program.contains('/') {
                    true => Executable::Path {
                        path: crate::connection::device::resolve(base, program)?.into(),
                    },
                    false => Executable::Name { name: program.clone() },
                };
                CommandSpec::Argv { executable_spec, arguments: self.arguments.clone() }
            }
            Program::Script(_) if !self.arguments.is_empty() => {
                return Err(Error::Invalid(
                    "a script takes no arguments; pass values as variables".into(),
                ));
            }
            Program::Script(script) => {
                let profile = descriptor.shell_profiles.first();
                let profile =
                    profile.ok_or_else(|| Error::Invalid("the Device offers no shell".into()))?;
                CommandSpec::Shell {
                    profile_id: profile.profile_id.clone(),
                    script: script.clone(),
                    login: false,
                }
            }
        };
        let (environment, limits) = (self.environment.clone(), self.limits.clone());
        Ok(CommandRequest {
            command,
            cwd,
            environment,
            limits,
            initial_stdin: self.input.clone().map(Data),
            keep_stdin_open,
        })
    }
}

/// It shows no script, argument or variable: any of them may hold a secret.
impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Command").field("session", &self.session).finish_non_exhaustive()
    }
}

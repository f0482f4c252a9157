//! A command that has been started.

use std::time::Duration;

use eip_spec::ErrorType;
use eip_spec::types::*;
use futures_util::future::try_join;

use super::ending::Ending;
use super::{ChildStdin, ExitStatus, Output, OutputStream};
use crate::{Error, Result, Session, millis, tasks};

const LINGER: Duration = Duration::from_secs(1);

/// A command running on the Device.
///
/// The daemon stores its output, so it never waits for a reader, and a stream can be read late or twice.
///
/// ```
/// use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let engine = eip_envd::Engine::start(eip_envd::Config::full_control())?;
/// # let session = envd_client::Device::connect(envd_client::Endpoint::pipe(engine.connect())).await?.open_session().await?;
///
/// let mut child = session.command("cat").pipe_stdin().spawn().await?;
/// let mut stdin = child.stdin.take().unwrap();
/// let mut lines = BufReader::new(child.stdout()).lines();
/// stdin.write_all(b"ping\n").await?;
/// assert_eq!(lines.next_line().await?.as_deref(), Some("ping"));
/// drop(stdin);
/// assert!(child.wait().await?.success());
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Child {
    /// The command's input, if it was piped. Take and drop it to close it.
    pub stdin: Option<ChildStdin>,
    owner: Owner,
    output: ProcessOutput,
    ending: Option<Ending>,
}

#[derive(Debug)]
struct Owner {
    session: Session,
    handle: String,
    kills_on_drop: bool,
}

impl Child {
    pub(super) fn new(
        session: Session,
        process: ProcessInfo,
        pipes_stdin: bool,
        ending: Option<Ending>,
    ) -> Self {
        let ProcessInfo { handle, output, .. } = process;
        let stdin = pipes_stdin.then(|| ChildStdin::new(session.clone(), handle.clone()));
        Self { stdin, owner: Owner { session, handle, kills_on_drop: true }, output, ending }
    }

    /// From now on, each wait asks anew.
    #[cfg(feature = "tools")]
    pub(crate) fn forget_ending(&mut self) {
        self.ending = None;
    }

    pub(crate) fn set_kill_on_drop(&mut self, kills: bool) {
        self.owner.kills_on_drop = kills;
    }

    /// The command's handle within its Session.
    pub fn handle(&self) -> &str {
        &self.owner.handle
    }

    /// Standard output, from its first byte.
    pub fn stdout(&self) -> OutputStream {
        OutputStream::new(
            self.owner.session.clone(),
            self.output.stdout.clone(),
            self.ending.clone(),
        )
    }

    /// Standard error, from its first byte.
    pub fn stderr(&self) -> OutputStream {
        OutputStream::new(
            self.owner.session.clone(),
            self.output.stderr.clone(),
            self.ending.clone(),
        )
    }

    /// Waits until the command's whole tree is gone. It does not close stdin.
    pub async fn wait(&self) -> Result<ExitStatus> {
        Ok(self.wait_for(WaitCondition::TreeCleaned).await?.0)
    }

    /// Waits only until the command's first process has ended.
    pub async fn exited(&self) -> Result<ExitStatus> {
        Ok(self.until_exit().await?.0)
    }

    pub(crate) async fn until_exit(&self) -> Result<(ExitStatus, ProcessOutput)> {
        self.wait_for(WaitCondition::InitialTerminal).await
    }

    pub(super) async fn wait_for(
        &self,
        condition: WaitCondition,
    ) -> Result<(ExitStatus, ProcessOutput)> {
        let ending =
            self.ending.as_ref().filter(|it| it.condition == condition && !it.has_failed());
        if let Some(ending) = ending {
            match ending.process().await {
                // It has found no room, or no start in time.
                Err(Error::Remote(_)) => {}
                process => return Ok(self.explained(process?).await),
            }
        }
        loop {
            match self.owner.session.call(ProcessWait::new(self.handle().into(), condition)).await {
                // The Device bounds every call, and that one has reached the bound.
                Err(error) if error.is(ErrorType::Timeout) => {}
                result => return Ok(self.explained(result?.process).await),
            }
        }
    }

    async fn explained(&self, process: ProcessInfo) -> (ExitStatus, ProcessOutput) {
        let ProcessInfo { status, output, .. } = process;
        (ExitStatus::explained(&self.owner.session, status, &output.stdout.reference).await, output)
    }

    /// Gives the streams a moment to end. A `tee` that a script writes through outlives that script.
    pub(super) async fn linger(&self, output: ProcessOutput) -> Result<ProcessOutput> {
        if has_ended(&output) {
            return Ok(output);
        }
        let end_of = async |mut stream: OutputInfo| {
            while !stream.producer_complete {
                let (reference, start_offset) = (stream.reference, stream.retained_bytes);
                let read = OutputRead { reference, start_offset, wait_ms: millis(LINGER) };
                stream = self.owner.session.call(read).await?.output;
            }
            Ok::<_, Error>(())
        };
        let both = try_join(end_of(output.stdout), end_of(output.stderr));
        tokio::time::timeout(LINGER, both).await.ok().transpose()?;
        Ok(self.owner.session.call(ProcessInspect::new(self.handle().into())).await?.process.output)
    }

    /// Gives the last `kept` bytes of each stream, as they stood in `output`.
    pub(super) async fn collect(
        self,
        status: ExitStatus,
        output: ProcessOutput,
        kept: u64,
    ) -> Result<Output> {
        let (printed, is_still_open) = (printed(&output), !has_ended(&output));
        let so_far = |stream: OutputInfo| {
            let range = stream.retained_bytes.saturating_sub(kept)..stream.retained_bytes;
            let preview = if range.start == 0 { stream.preview.0 } else { Default::default() };
            OutputStream::of_range(self.owner.session.clone(), stream.reference, range, preview)
                .all()
        };
        let (stdout, stderr) = tokio::try_join!(so_far(output.stdout), so_far(output.stderr))
            .map_err(Error::after_running)?;
        Ok(Output { is_still_open, ..Output::of(status, stdout, stderr, printed) })
    }

    /// Changes the size of the command's terminal.
    pub async fn resize(&self, columns: u16, rows: u16) -> Result<()> {
        self.owner
            .session
            .call(XTerminalResize::new(self.handle().into(), TerminalSize::new(columns, rows)))
            .await
            .map(drop)
    }

    /// What the command's terminal shows, once it has printed nothing for `quiet`. A command that keeps
    /// printing is looked at after ten times that.
    pub async fn screen(&self, quiet: Duration) -> Result<Screen> {
        let mut look = XTerminalScreen::new(self.handle().into());
        look.quiet_ms = quiet.as_millis().try_into().unwrap_or(u64::MAX);
        self.owner.session.call(look).await
    }

    /// The status, if the command's whole tree is gone.
    pub async fn try_wait(&self) -> Result<Option<ExitStatus>> {
        let (status, _) = self.inspect().await?;
        Ok((status.details().cleanup != Cleanup::Pending).then_some(status))
    }

    /// Like [`Self::try_wait`], at the time of `screen`.
    #[cfg(feature = "tools")]
    pub(crate) async fn try_wait_at(&self, screen: &Screen) -> Result<Option<ExitStatus>> {
        let Some(status) = screen.status.clone() else { return self.try_wait().await };
        let (session, reference) = (&self.owner.session, &self.output.stdout.reference);
        Ok(match status.cleanup {
            Cleanup::Pending => None,
            _ => Some(ExitStatus::explained(session, status, reference).await),
        })
    }

    /// The status, if the command's first process has ended.
    pub async fn try_exited(&self) -> Result<Option<ExitStatus>> {
        let (status, _) = self.inspect().await?;
        let is_running = matches!(status.details().phase, Phase::Starting | Phase::Running);
        Ok((!is_running).then_some(status))
    }

    pub(crate) async fn inspect(&self) -> Result<(ExitStatus, ProcessOutput)> {
        let inspected = self.owner.session.call(ProcessInspect::new(self.handle().into())).await?;
        Ok(self.explained(inspected.process).await)
    }

    /// Closes stdin, waits, and collects the output.
    pub async fn wait_with_output(mut self) -> Result<Output> {
        self.stdin = None;
        let ending = self.wait_for(WaitCondition::TreeCleaned);
        let ((status, output), stdout, stderr) =
            tokio::try_join!(ending, self.stdout().all(), self.stderr().all())?;
        Ok(Output::of(status, stdout, stderr, printed(&output)))
    }

    /// Signals the command's process group. Tells whether the command was still running.
    pub async fn signal(&self, signal: RequestedSignal) -> Result<bool> {
        Ok(self
            .owner
            .session
            .call(ProcessSignal::new(self.handle().into(), signal))
            .await?
            .accepted)
    }

    /// Kills the command's whole tree, and waits until it is gone.
    pub async fn kill(&self) -> Result<ExitStatus> {
        Ok(self.until_killed().await?.0)
    }

    pub(crate) async fn until_killed(&self) -> Result<(ExitStatus, ProcessOutput)> {
        let killed = self.owner.session.call(ProcessKill::new(self.handle().into())).await?.process;
        Ok((killed.status.into(), killed.output))
    }

    /// Deletes the record and the output of a finished command. Without this, the daemon does so when
    /// it needs the room.
    pub async fn release(mut self) -> Result<()> {
        let session = &self.owner.session;
        session.call(ProcessRelease::new(self.handle().into())).await?;
        self.owner.kills_on_drop = false;
        for stream in [self.output.stdout, self.output.stderr] {
            session.call(OutputRelease::new(stream.reference)).await?;
        }
        Ok(())
    }
}

fn has_ended(output: &ProcessOutput) -> bool {
    output.stdout.producer_complete && output.stderr.producer_complete
}

fn printed(output: &ProcessOutput) -> u64 {
    output.stdout.produced_bytes.saturating_add(output.stderr.produced_bytes)
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.kills_on_drop {
            let (session, kill) = (self.session.clone(), ProcessKill::new(self.handle.clone()));
            tasks::in_background(async move { session.call(kill).await });
        }
    }
}

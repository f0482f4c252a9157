//! Commands in the background, and their terminals.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::bash::{duration, failed};
use super::budget::with_notes;
use super::{Answer, Workbench};
use crate::{Child, ChildStdin};

const TERMINAL: (u16, u16) = (120, 40);
/// How long a program is silent before its screen counts as drawn.
const QUIET: Duration = Duration::from_millis(300);
const INPUT_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Job {
    child: Child,
    stdin: Mutex<Option<ChildStdin>>,
    /// How much of its output has been shown.
    told: Mutex<u64>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Start {
    /// The command, or a whole script.
    command: String,
    /// Run it on a terminal, as an editor, a REPL or an installer needs.
    #[serde(default)]
    terminal: bool,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Named {
    /// The job's id.
    id: usize,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Output {
    /// The job's id.
    id: usize,
    /// First wait up to this many seconds for it to end.
    wait: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Input {
    /// The job's id.
    id: usize,
    /// What to send. No newline is added.
    text: String,
}

impl Workbench {
    pub(super) async fn job_start(&self, Start { command, terminal }: Start) -> Answer {
        let mut command = self.command(&command).await?;
        if terminal {
            command.terminal(TERMINAL.0, TERMINAL.1);
        }
        let mut child = command.pipe_stdin().spawn().await?;
        let job = Job { stdin: child.stdin.take().into(), child, told: 0.into() };
        let mut jobs = self.jobs.lock();
        jobs.push(Arc::new(job));
        Ok(format!("Started job {}.", jobs.len()))
    }

    pub(super) async fn job_output(&self, Output { id, wait }: Output) -> Answer {
        let job = self.job(id)?;
        if let Some(wait) = duration(wait.filter(|&wait| wait != 0.0))? {
            _ = timeout(wait, job.child.wait()).await;
        }
        // Asked first, so that a job that is said to have ended has no more to show.
        let ending = job.child.try_wait().await?.map(|status| failed(&status));
        let mut told = job.told.lock().await;
        let ((text, notes), end) = self.new_output(&job.child, *told).await?;
        *told = end;
        let text = |note| with_notes(text, notes.into_iter().chain([note]));
        match ending {
            None => Ok(text("Still running".into())),
            Some(None) => Ok(text("Command exited with code 0".into())),
            Some(Some(failure)) => Err(text(failure).into()),
        }
    }

    pub(super) async fn job_input(&self, Input { id, text }: Input) -> Answer {
        let job = self.job(id)?;
        let mut stdin = job.stdin.lock().await;
        let stdin = stdin.as_mut().ok_or("the job takes no input")?;
        let sent = timeout(INPUT_PATIENCE, async {
            stdin.write_all(text.as_bytes()).await.and(stdin.flush().await)
        });
        match sent
            .await
            .map_err(|_| "the job is not reading its input; part of the text is still waiting")?
        {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {
                Err("the job takes no more input".into())
            }
            sent => Ok(sent.map(|()| format!("Sent {} bytes.", text.len()))?),
        }
    }

    pub(super) async fn job_screen(&self, Named { id }: Named) -> Answer {
        let job = self.job(id)?;
        let screen = job.child.screen(QUIET).await?;
        let cursor = format!(
            "Cursor at row {}, column {}",
            u32::from(screen.cursor_row) + 1,
            u32::from(screen.cursor_column) + 1
        );
        let ended =
            job.child.try_wait().await?.map(|status| format!("The job has ended: {status}"));
        Ok(with_notes(screen.lines.join("\n").trim_end().into(), [cursor].into_iter().chain(ended)))
    }

    pub(super) async fn job_kill(&self, Named { id }: Named) -> Answer {
        Ok(format!("Job {id} is over: {}.", self.job(id)?.child.kill().await?))
    }

    fn job(&self, id: usize) -> Answer<Arc<Job>> {
        let found = id.checked_sub(1).and_then(|at| self.jobs.lock().get(at).cloned());
        found.ok_or_else(|| format!("there is no job {id}").into())
    }
}

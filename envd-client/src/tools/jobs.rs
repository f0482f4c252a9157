//! Commands in the background, and their terminals.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use eip_settings::in_words;
use eip_spec::types::{Cleanup, Phase, ProcessOutput};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::bash::{answer, duration, failed};
use super::budget::with_notes;
use super::printed::since;
use super::script::{self, Place};
use super::{Answer, Failure, Reply, Workbench};
use crate::{Child, ChildStdin, ExitStatus, Result, tasks};

const TERMINAL: (u16, u16) = (120, 40);
/// How long a program is silent before its screen counts as drawn.
const QUIET: Duration = Duration::from_millis(300);
const INPUT_PATIENCE: Duration = Duration::from_secs(30);
/// What a terminal keeps of one line, unless the daemon hands it over in pieces.
const TERMINAL_LINE_BYTES: usize = 4095;

/// An id is never used again, so that an old one cannot reach a job of a later Session.
#[derive(Default)]
pub(super) struct Jobs {
    /// How many ids earlier Sessions used.
    lost: usize,
    started: Vec<Arc<Job>>,
}

impl Jobs {
    pub(super) fn successor(&self) -> Self {
        Self { lost: self.last_id(), started: Vec::new() }
    }

    fn last_id(&self) -> usize {
        self.lost + self.started.len()
    }

    fn get(&self, id: usize) -> Answer<Arc<Job>> {
        if (1..=self.lost).contains(&id) {
            return Err(format!("job {id} ended when the environment was entered again").into());
        }
        let found = id.checked_sub(self.lost + 1).and_then(|at| self.started.get(at));
        found.cloned().ok_or_else(|| format!("there is no job {id}").into())
    }
}

struct Job {
    child: Child,
    has_terminal: bool,
    stdin: Mutex<Option<ChildStdin>>,
    /// How much of its output has been shown.
    told: Mutex<u64>,
    /// It was killed at the timeout that it had as a `bash` command.
    has_run_out: AtomicBool,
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
    /// Then end its input, for a command that reads to the end.
    #[serde(default)]
    close: bool,
}

impl Workbench {
    pub(super) async fn job_start(&self, Start { command, terminal }: Start) -> Answer {
        script::check(&command)?;
        let (child, moved) =
            self.in_directory(|place| self.spawn_job(&command, place, terminal)).await?;
        Ok(with_notes(format!("Started job {}.", self.add_job(child, terminal).0), moved))
    }

    fn add_job(&self, mut child: Child, has_terminal: bool) -> (usize, Arc<Job>) {
        child.forget_ending();
        let stdin = child.stdin.take().into();
        let job =
            Arc::new(Job { child, has_terminal, stdin, told: 0.into(), has_run_out: false.into() });
        let mut jobs = self.jobs.lock();
        jobs.started.push(job.clone());
        (jobs.last_id(), job)
    }

    /// For a `bash` command that has kept its caller waiting. `rest` is what is left of its timeout.
    pub(super) async fn go_on_as_job(
        &self,
        child: Child,
        rest: Option<Duration>,
        mut notes: Vec<String>,
    ) -> Answer<Reply> {
        let (id, job) = self.add_job(child, false);
        if let Some(rest) = rest {
            // A weak hold, so that the timer keeps no Session open.
            let job = Arc::downgrade(&job);
            tasks::in_background(async move {
                tokio::time::sleep(rest).await;
                let job = job.upgrade()?;
                let is_running =
                    job.child.inspect().await.ok()?.0.details().phase == Phase::Running;
                job.has_run_out.store(is_running, Relaxed);
                is_running.then(|| job.child.kill())?.await.ok()
            });
        }
        // The command has started, so no failure here may have it run again.
        let reply = self.look_at_job(id, &job, None).await.map_err(Failure::doubt)?;
        notes.extend(reply.job.map(|_| {
            format!(
                "It goes on as job {id}. Call job_output with `wait` for more, job_input if it waits for \
                 input, or job_kill"
            )
        }));
        Ok(Reply { text: with_notes(reply.text, notes), ..reply })
    }

    async fn spawn_job(&self, script: &str, place: Place, has_terminal: bool) -> Result<Child> {
        let mut command = self.command(script, &place, has_terminal);
        if self.survey.has_extended_start {
            command.keep_descendants();
        }
        if has_terminal {
            command.terminal(TERMINAL.0, TERMINAL.1).answer_queries();
        }
        command.pipe_stdin().spawn().await
    }

    pub(super) async fn job_output(&self, Output { id, wait }: Output) -> Answer<Reply> {
        let job = self.job(id)?;
        let mut exit = None;
        if let Some(wait) = duration(wait.filter(|&wait| wait != 0.0))? {
            let wait = wait.min(self.terms.yield_after.unwrap_or(wait));
            // Otherwise, the look that follows tells how the job is.
            exit = timeout(wait, job.child.until_exit()).await.ok().and_then(Result::ok);
        }
        Ok(self.look_at_job(id, &job, exit).await?)
    }

    async fn look_at_job(
        &self,
        id: usize,
        job: &Job,
        exit: Option<(ExitStatus, ProcessOutput)>,
    ) -> Result<Reply> {
        let mut told = job.told.lock().await;
        let (status, output) = match exit {
            Some(exit) => exit,
            None => job.child.inspect().await?,
        };
        let new = since(output.stdout, *told);
        let mut shown = self.show(&new).await?;
        *told = new.end_offset;
        let is_running = status.details().phase == Phase::Running;
        let failure = match job.has_run_out.load(Relaxed) {
            _ if is_running => None,
            true => Some("Command timed out".into()),
            false => failed(&status),
        };
        if failure.is_none() {
            let state = if is_running { "Still running" } else { "Command exited with code 0" };
            shown.notes.push(state.into());
        }
        if !is_running && status.details().cleanup == Cleanup::Pending {
            shown.notes.push("What it has started in the background still runs".into());
        }
        Ok(Reply {
            exit_code: status.code(),
            job: is_running.then_some(id),
            ..answer(shown, failure)
        })
    }

    pub(super) async fn job_input(&self, Input { id, text, close }: Input) -> Answer {
        let job = self.job(id)?;
        let mut stdin = job.stdin.lock().await;
        let stdin = stdin.as_mut().ok_or("the job takes no input")?;
        let sent = timeout(INPUT_PATIENCE, async {
            stdin.write_all(text.as_bytes()).await?;
            if close { stdin.shutdown().await } else { stdin.flush().await }
        });
        match sent
            .await
            .map_err(|_| "the job is not reading its input; part of the text is still waiting")?
        {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {
                Err("the job takes no more input".into())
            }
            Err(error) => Err(match crate::files::from_io(error) {
                error if error.is_session_over() => error.into(),
                error => {
                    format!("the job may have got a part of the text: {}", in_words(error)).into()
                }
            }),
            Ok(()) => {
                let may_be_cut = job.has_terminal
                    && !self.survey.has_later_rules
                    && text.split(['\r', '\n']).any(|line| line.len() > TERMINAL_LINE_BYTES);
                let note = may_be_cut.then(|| {
                    format!(
                        "This daemon's terminal may have cut a line at {TERMINAL_LINE_BYTES} bytes. \
                         Put long input in a file"
                    )
                });
                Ok(with_notes(format!("Sent {} bytes.", text.len()), note))
            }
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
        let ended = job
            .child
            .try_wait_at(&screen)
            .await?
            .map(|status| format!("The job has ended: {status}"));
        Ok(with_notes(screen.lines.join("\n").trim_end().into(), [cursor].into_iter().chain(ended)))
    }

    pub(super) async fn job_kill(&self, Named { id }: Named) -> Answer {
        Ok(format!("Job {id} is over: {}.", self.job(id)?.child.kill().await?))
    }

    fn job(&self, id: usize) -> Answer<Arc<Job>> {
        self.jobs.lock().get(id)
    }
}

//! `bash` and `shell`.

use std::time::Duration;

use eip_spec::shell_quoted;
use eip_spec::types::{Cleanup, Phase, ProcessStatus, XShellRun, XShellRunResult};
use schemars::JsonSchema;
use serde::Deserialize;

use super::budget::with_notes;
use super::plain::plain;
use super::printed::{Shown, since};
use super::script::{self, Place};
use super::{Answer, Failure, Reply, Workbench};
use crate::{Child, Error, ExitStatus, Result, millis, tasks};

const LASTING_SHELL_TIMEOUT: Duration = Duration::from_secs(3600);
/// A start gets at least this long, so that a very short timeout is the command's alone.
const START_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Deserialize, JsonSchema)]
pub(super) struct Bash {
    /// The command, or a whole script.
    command: String,
    /// Seconds after which it is killed.
    timeout: Option<f64>,
}

impl Workbench {
    pub(super) async fn bash(&self, Bash { command, timeout }: Bash) -> Answer<Reply> {
        script::check(&command)?;
        let timeout = duration(timeout)?.or(self.session.default_timeout());
        let ((mut child, crowded), moved) =
            self.in_directory(|place| self.spawn(&command, place, timeout)).await?;
        // The daemon's own timeout would later kill a server that the command has left running.
        let limit = timeout.unwrap_or(Duration::MAX);
        let patience = self.terms.yield_after.filter(|&patience| patience < limit);
        let exited = tokio::time::timeout(patience.unwrap_or(limit), child.until_exit()).await;
        let has_run_out = exited.is_err();
        if let Some(waited) = patience.filter(|_| has_run_out) {
            let rest = timeout.map(|timeout| timeout - waited);
            return self
                .go_on_as_job(child, rest, moved.into_iter().chain(crowded).collect())
                .await;
        }
        let (status, output) = match exited {
            Ok(exited) => exited.map_err(Failure::doubt)?,
            Err(_) => child.until_killed().await.map_err(Failure::doubt)?,
        };
        child.set_kill_on_drop(false);
        let ending = match timeout {
            Some(timeout) if has_run_out => Some(timed_out(timeout)),
            _ => failed(&status),
        };
        let mut shown = self.show_or_excuse(&since(output.stdout, 0)).await;
        shown.notes.extend(moved.into_iter().chain(crowded));
        if status.details().cleanup == Cleanup::Complete {
            tasks::in_background(child.release());
        }
        Ok(Reply { exit_code: status.code().filter(|_| !has_run_out), ..answer(shown, ending) })
    }

    /// What it leaves behind runs until the Session closes, or else there is a note.
    async fn spawn(
        &self,
        script: &str,
        place: Place,
        timeout: Option<Duration>,
    ) -> Result<(Child, Option<String>)> {
        let mut command = self.command(script, &place, false);
        command
            .kill_on_drop(true)
            .awaited()
            .start_within(timeout.map(|timeout| timeout.max(START_PATIENCE)));
        if self.terms.yield_after.is_some() {
            command.pipe_stdin();
        }
        if !self.survey.has_extended_start {
            return Ok((command.spawn().await?, None));
        }
        match command.clone().keep_descendants().spawn().await {
            Err(Error::Remote(full)) if full.data.field.as_deref() == Some("keep_descendants") => {
                let note = format!("Nothing of this command was left running: {}", full.message);
                Ok((command.spawn().await?, Some(note)))
            }
            spawned => Ok((spawned?, None)),
        }
    }

    pub(super) async fn shell(&self, Bash { command, timeout }: Bash) -> Answer<Reply> {
        script::check(&command)?;
        let timeout =
            duration(timeout)?.or(self.session.default_timeout()).unwrap_or(LASTING_SHELL_TIMEOUT);
        let (ran, moved) =
            self.in_directory(|place| self.run_in_shell(&command, place, timeout)).await?;
        let ending = match ran.exit_code {
            _ if ran.timed_out => Some(timed_out(timeout)),
            Some(code) => {
                let exited = ProcessStatus::new(Phase::Exited, Cleanup::Pending);
                let exited = ProcessStatus { exit_code: Some(code), ..exited };
                failed(&ExitStatus::explained(&self.session, exited, &ran.stdout.reference).await)
            }
            None => Some("Command was killed".into()),
        };
        let mut shown = self.show_or_excuse(&ran.stdout).await;
        // Only the shell itself writes there, and only before it is set up.
        let complaint = plain(&ran.stderr.preview.0, usize::MAX);
        shown.notes.extend((!complaint.is_empty()).then(|| format!("{complaint:.1000}")));
        shown.notes.extend(moved);
        if ran.state_lost {
            shown.notes.push("The shell ended, so its directory and variables are reset".into());
        }
        Ok(Reply { exit_code: ran.exit_code, ..answer(shown, ending) })
    }

    async fn run_in_shell(
        &self,
        script: &str,
        place: Place,
        timeout: Duration,
    ) -> Result<XShellRunResult> {
        let setup = format!("exec 2>&1; {}{}", place.prelude, script::unattended());
        let mut run = XShellRun::new("tools".into(), script.into());
        run.environment = self.session.defaults().environment.clone();
        if self.survey.has_later_rules {
            run.cwd = Some(self.session.resolve(&place.directory)?);
            run.setup = setup;
        } else {
            run.script = format!(
                "[ \"${{_eip_entered-}}\" ] || {{ _eip_entered=1; cd {} || cd /proc; {setup} }}; command eval {}",
                shell_quoted(&place.directory),
                shell_quoted(script)
            );
        }
        let mut context = self.session.context();
        context.timeout_ms = Some(millis(timeout));
        self.session.call_with(context, run).await
    }
}

/// A failure is the last note, and makes the whole an error.
pub(super) fn answer(shown: Shown, failure: Option<String>) -> Reply {
    let is_error = failure.is_some();
    Reply { is_error, ..with_notes(shown.text, shown.notes.into_iter().chain(failure)).into() }
}

pub(super) fn duration(seconds: Option<f64>) -> Answer<Option<Duration>> {
    let positive =
        |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|span| !span.is_zero());
    seconds
        .map(|seconds| {
            positive(seconds).ok_or("a time must be a positive number of seconds".into())
        })
        .transpose()
}

pub(super) fn failed(status: &ExitStatus) -> Option<String> {
    match status.code() {
        Some(0) => None,
        Some(code) if status.out_of_memory().is_some() => {
            Some(format!("Command exited with code {code}: a process was {status}"))
        }
        Some(code) => Some(format!("Command exited with code {code}")),
        None if status.timed_out() => Some("Command timed out".into()),
        None => Some(format!("Command was {status}")),
    }
}

fn timed_out(timeout: Duration) -> String {
    format!("Command timed out after {} seconds", timeout.as_secs_f64())
}

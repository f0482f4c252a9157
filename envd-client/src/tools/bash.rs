//! `bash` and `shell`.

use std::time::Duration;

use bytes::Bytes;
use eip_spec::shell_quoted;
use eip_spec::types::{FileOpenWriter, Overflow, WriteMode};
use futures_util::{Stream, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

use super::budget::{MAX_BYTES, MAX_LINES, tail, with_notes};
use super::{Answer, Failure, Workbench};
use crate::{Child, Command, ExitStatus, Result};

/// The kernel takes 128 KiB as one argument, and quoting can make a script four times as long.
const MAX_INLINE_BYTES: usize = 24 << 10;
const LASTING_SHELL_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Deserialize, JsonSchema)]
pub(super) struct Bash {
    /// The command, or a whole script.
    command: String,
    /// Seconds after which it is killed.
    timeout: Option<f64>,
}

impl Workbench {
    pub(super) async fn bash(&self, Bash { command, timeout }: Bash) -> Answer {
        let timeout = duration(timeout)?.or(self.session.default_timeout());
        let mut child = self.command(&command).await?.kill_on_drop(true).spawn().await?;
        // The daemon's own timeout would later kill a server that the command has left running.
        let exited = tokio::time::timeout(timeout.unwrap_or(Duration::MAX), child.exited()).await;
        let ending = match exited {
            Ok(status) => failed(&status.map_err(Failure::doubt)?),
            Err(_) => child.kill().await.map(|_| timeout.map(timed_out)).map_err(Failure::doubt)?,
        };
        child.set_kill_on_drop(false);
        let (text, notes) = match self.new_output(&child, 0).await {
            Ok((shown, _)) => shown,
            Err(error) => (
                String::new(),
                vec![format!("The command ran, but its output cannot be read: {error}")],
            ),
        };
        // This fails while something that it started still runs.
        _ = child.release().await;
        answer(text, notes, ending)
    }

    pub(super) async fn shell(&self, Bash { command, timeout }: Bash) -> Answer {
        let timeout =
            duration(timeout)?.or(self.session.default_timeout()).unwrap_or(LASTING_SHELL_TIMEOUT);
        let script = format!(
            "[ -n \"${{_eip_entered-}}\" ] || {{ _eip_entered=1; cd {}; }}; command eval {} 2>&1",
            shell_quoted(self.directory.as_str()),
            shell_quoted(&self.short_script(&command).await?)
        );
        let ran = self.session.lasting_shell("tools").run(script, timeout).await?;
        let ending = match ran.exit_code {
            _ if ran.timed_out => Some(timed_out(timeout)),
            Some(0) => None,
            Some(code) => Some(format!("Command exited with code {code}")),
            None => Some("Command was killed".into()),
        };
        let printed = Bytes::from([ran.stdout, ran.stderr].concat());
        let (text, mut notes) = self.show(stream::iter([Ok(printed)])).await?;
        notes.extend(dropped(ran.dropped_bytes));
        notes.extend(
            ran.state_lost
                .then(|| "The shell ended, so its directory and variables are reset".into()),
        );
        answer(text, notes, ending)
    }

    /// With one stream of output, and leaving what it starts to run until the Session closes.
    pub(super) async fn command(&self, script: &str) -> Answer<Command> {
        let script = self.short_script(script).await?;
        let mut command = match self.survey.has_extended_start {
            true => self
                .session
                .shell(script)
                .merge_stderr()
                .keep_descendants()
                .overflow(Overflow::KeepNewest)
                .clone(),
            false => self.session.shell(format!("exec 2>&1; eval {}", shell_quoted(&script))),
        };
        command.current_dir(self.directory.as_str());
        Ok(command)
    }

    /// A long script goes by way of a file.
    async fn short_script(&self, script: &str) -> Answer {
        if script.trim().is_empty() || script.contains('\0') {
            return Err("command must not be blank, or hold NUL".into());
        }
        if script.len() <= MAX_INLINE_BYTES {
            return Ok(script.into());
        }
        let path = self.private_file("sh").await?;
        let quoted = shell_quoted(&path);
        self.session.write(&path, format!("rm -f {quoted}; {script}")).await?;
        Ok(format!(". {quoted}"))
    }

    /// An empty file that only the guest's user can read. A write keeps its mode.
    async fn private_file(&self, extension: &str) -> Result<String> {
        let name = format!(
            "eip-bash-{:016x}.{extension}",
            getrandom::u64().expect("the system supplies random bytes")
        );
        let mut path = String::new();
        for folder in [&self.survey.temporary, self.directory.as_str()] {
            path = format!("{}/{name}", folder.trim_end_matches('/'));
            let make = format!("umask 077; set -C; true > {}", shell_quoted(&path));
            if self.session.stat(folder).await.is_ok()
                && self.session.shell(make).status().await?.success()
            {
                break;
            }
        }
        Ok(path)
    }

    /// What a command has printed from `offset` on, and the offset after that.
    pub(super) async fn new_output(
        &self,
        child: &Child,
        offset: u64,
    ) -> Result<((String, Vec<String>), u64)> {
        let (mut output, end) = self.session.child(child.handle()).await?.stdout().since(offset);
        let (text, mut notes) = self.show(&mut output).await?;
        notes.extend(dropped(output.dropped()));
        Ok(((text, notes), end))
    }

    /// Gives the tail. If that is not all, the whole goes to a log in the guest.
    async fn show(
        &self,
        mut output: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<(String, Vec<String>)> {
        let (mut recent, mut log) = (Vec::new(), None);
        while let Some(chunk) = output.try_next().await? {
            recent.extend_from_slice(&chunk);
            if recent.len() > 4 * MAX_BYTES {
                let older: Vec<_> = recent.drain(..recent.len() - 2 * MAX_BYTES).collect();
                log = Some(self.log(log, &older).await);
            }
        }
        let text = String::from_utf8_lossy(&recent);
        let text = text.trim_end_matches(['\n', '\r']);
        let shown = tail(text);
        if log.is_none() && shown.len() == text.len() {
            return Ok((if shown.is_empty() { "(no output)" } else { shown }.into(), Vec::new()));
        }
        let saved = async {
            let (path, writer) = self.log(log, &recent).await?;
            writer.commit().await.map(|_| path)
        };
        let whole = match saved.await {
            Ok(path) => format!("Full output: {path}"),
            Err(error) => format!("The full output could not be saved: {error}"),
        };
        Ok((
            shown.into(),
            vec![format!("Showing last {MAX_LINES} lines or {MAX_BYTES} bytes. {whole}")],
        ))
    }

    async fn log(&self, log: Option<Log>, bytes: &[u8]) -> Log {
        let (path, mut writer) = match log {
            Some(log) => log?,
            None => {
                let path = self.private_file("log").await?;
                let open = FileOpenWriter::new(self.session.resolve(&path)?, WriteMode::Replace);
                (path, self.session.open_writer(open).await?)
            }
        };
        writer.write_all(bytes).await.map_err(crate::files::from_io)?;
        Ok((path, writer))
    }
}

/// A log that fails does not cost the tail.
type Log = Result<(String, crate::FileWriter)>;

/// A failure is the last note, and makes the whole an error.
fn answer(text: String, notes: Vec<String>, failure: Option<String>) -> Answer {
    let has_failed = failure.is_some();
    let text = with_notes(text, notes.into_iter().chain(failure));
    if has_failed { Err(text.into()) } else { Ok(text) }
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
        Some(code) => Some(format!("Command exited with code {code}")),
        None if status.timed_out() => Some("Command timed out".into()),
        None => Some(format!("Command was {status}")),
    }
}

fn timed_out(timeout: Duration) -> String {
    format!("Command timed out after {} seconds", timeout.as_secs_f64())
}

fn dropped(bytes: u64) -> Option<String> {
    (bytes > 0)
        .then(|| format!("The first {bytes} bytes were not kept. To keep all, redirect to a file"))
}

//! A checkpoint around each call that can write, and the tools `diff` and `undo`.

use std::path::{Path, PathBuf};

use eip_settings::in_words;
use eip_spec::types::*;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::budget::{Head, with_notes};
use super::changes::{fold_repositories, line, remarks, summary};
use super::{Answer, Failure, Reply, Tool, Toolbox, Workbench};
use crate::{Checkpoints, Result};

#[derive(Deserialize, JsonSchema)]
pub(super) struct Diff {
    /// Only this file or folder.
    path: Option<String>,
    /// Only list the files that changed.
    #[serde(default)]
    names_only: bool,
    /// Compare with this checkpoint, and not with the start of your work.
    checkpoint: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Undo {
    /// How many calls that changed files to take back, newest first.
    #[serde(default = "one")]
    #[schemars(range(min = 1))]
    steps: usize,
    /// Only this file or folder, and only the calls that changed it.
    path: Option<String>,
    /// In place of steps: go back to this checkpoint, whoever has changed files since.
    checkpoint: Option<String>,
}

fn one() -> usize {
    1
}

/// It outlasts a Session, as long as the files do.
pub(super) struct History {
    sieve: Sieve,
    takes_any_folder: bool,
    /// The checkpoint from before any call.
    first: Option<u64>,
    /// The calls that have changed files, or still may. The oldest is first.
    steps: Vec<Step>,
    serial: u64,
}

#[derive(Clone)]
struct Step {
    serial: u64,
    call: String,
    before: u64,
    /// Absent if the call has not been seen to end.
    after: Option<u64>,
    /// What it has changed, if it has ended.
    paths: Vec<PathBuf>,
}

impl History {
    pub(super) fn new() -> Mutex<Self> {
        Self {
            sieve: Sieve::new(),
            takes_any_folder: false,
            first: None,
            steps: Vec::new(),
            serial: 0,
        }
        .into()
    }

    /// For when the checkpoints have gone with the files.
    pub(super) fn forget(&mut self) {
        (self.first, self.steps) = (None, Vec::new());
    }
}

impl Toolbox {
    /// Says what the checkpoints of `diff` and `undo` leave out, and takes the first. Without this, they
    /// hold everything, and start with the first call that can write.
    pub async fn start_checkpoints(&self, sieve: Sieve, any_folder: bool) -> Result<()> {
        let bench = self.bench();
        let Some(history) = &bench.history else { return Ok(()) };
        history.lock().sieve = sieve;
        history.lock().takes_any_folder = any_folder;
        bench.checkpoint(history, "before the first call".into()).await.map(drop)
    }
}

impl Workbench {
    /// Runs a tool, between two checkpoints if it can write.
    pub(super) async fn run_undoably(&self, tool: Tool, arguments: &Value) -> Answer<Reply> {
        let history = self.history.as_ref().filter(|_| !tool.is_read_only() && tool != Tool::Undo);
        let Some(history) = history else { return self.run(tool, arguments).await };
        // A command may hold a secret, so the store is told only of the tool.
        let before = self.checkpoint(history, format!("before {}", tool.name())).await;
        let (before, left_out) = before.map_err(|error| match Failure::from(error) {
            Failure::Plain(why) | Failure::Doubt(why) => Failure::Plain(format!(
                "This call was not run, because it could not have been undone. Tell the user that no \
                 checkpoint can be saved: {why}"
            )),
            unreached => unreached,
        })?;
        let serial = {
            let mut history = history.lock();
            history.serial += 1;
            let (serial, call) = (history.serial, super::toolbox::name_call(tool, arguments));
            history.steps.push(Step { serial, call, before, after: None, paths: Vec::new() });
            serial
        };

        let answer = self.run(tool, arguments).await;
        if matches!(answer, Err(Failure::Doubt(_) | Failure::Unreached(_))) {
            return answer;
        }
        let mut reply = answer.unwrap_or_else(|failure| Reply::failure(failure.into_text()));
        let notes = match self.changes_since(history, before, tool).await {
            Ok((after, changes, unsaved)) => {
                let mut history = history.lock();
                // A job may go on writing.
                let at = history
                    .steps
                    .iter()
                    .rposition(|step| step.serial == serial && reply.job.is_none());
                match at {
                    Some(at) if changes.is_empty() => drop(history.steps.remove(at)),
                    Some(at) => {
                        history.steps[at].after = Some(after);
                        history.steps[at]
                            .paths
                            .extend(changes.iter().map(|it| (&it.relative_path).into()));
                    }
                    None => {}
                }
                let unsaved = unsaved.iter().filter(|it| !left_out.contains(it));
                let mut notes = remarks("Not saved, so beyond undo", unsaved);
                if !changes.is_empty() && !matches!(tool, Tool::Edit | Tool::Patch | Tool::Write) {
                    notes.insert(
                        0,
                        format!("Files changed since checkpoint {before}: {}", summary(&changes)),
                    );
                }
                notes
            }
            Err(error) => vec![format!("It is unknown which files changed: {}", in_words(error))],
        };
        reply.text = with_notes(reply.text, notes);
        Ok(reply)
    }

    /// Saves a checkpoint after a call. Gives its id, what has changed, and what it leaves out.
    async fn changes_since(
        &self,
        history: &Mutex<History>,
        before: u64,
        tool: Tool,
    ) -> Result<(u64, Vec<PathChange>, Vec<SkippedEntry>)> {
        let (after, left_out) = self.checkpoint(history, format!("after {}", tool.name())).await?;
        if after == before {
            return Ok((after, Vec::new(), left_out));
        }
        let ask = |diff: &mut XCheckpointDiff| {
            (diff.to, diff.selection.git) = (Some(after.to_string()), true)
        };
        let mut changes =
            self.checkpoints()?.diff_with(before.to_string(), ask).await?.report.changes;
        fold_repositories(&mut changes);
        Ok((after, changes, left_out))
    }

    /// The first checkpoint, or else the oldest that has not gone to make room, with a note of that.
    async fn start(&self) -> Answer<(String, Option<String>)> {
        let first = self.history.as_ref().and_then(|history| history.lock().first);
        let first = first.ok_or("No call has changed a file yet.")?;
        let all = self.checkpoints()?.list().await?;
        let oldest = all.iter().map(|it| it.id).find(|&id| id >= first).unwrap_or(first);
        let note =
            format!("The start is no longer kept, so this goes back only to checkpoint {oldest}");
        Ok((oldest.to_string(), Some(note).filter(|_| oldest != first)))
    }

    pub(super) async fn diff(&self, Diff { path, names_only, checkpoint }: Diff) -> Answer {
        let (from, caveat) = match checkpoint {
            Some(checkpoint) => (checkpoint, None),
            None => self.start().await?,
        };
        let selection = self.selection(path).await?;
        let most = self.terms.max_result_bytes;
        let ask = |diff: &mut XCheckpointDiff| {
            diff.selection = selection;
            diff.patch = (!names_only).then_some(PatchKind::Text);
            diff.patch_bytes = Some(most as u64);
        };
        let crate::Diff { report, patch } = self.checkpoints()?.diff_with(&from, ask).await?;
        let mut text = Vec::new();
        match patch {
            Some(patch) => drop(patch.take(most as u64 + 4).read_to_end(&mut text).await?),
            None => {
                text.extend(report.changes.iter().flat_map(|it| (line(it) + "\n").into_bytes()))
            }
        }
        let mut head = Head::within(most);
        let is_whole = String::from_utf8_lossy(&text).lines().all(|line| head.push(line));
        let mut notes = remarks("Not shown", report.failed.iter().chain(&report.passed_over));
        notes.extend(caveat);
        if !is_whole {
            notes.push(format!(
                "The rest is cut; give a path. In all: {}",
                summary(&report.changes)
            ));
        }
        if report.changes.is_empty() {
            head.text = format!("No file differs from checkpoint {from}.");
        } else if head.text.is_empty() {
            head.text = summary(&report.changes);
        }
        Ok(with_notes(head.text, notes))
    }

    pub(super) async fn undo(&self, Undo { steps, path, checkpoint }: Undo) -> Answer<Reply> {
        let selection = self.selection(path).await?;
        if let Some(checkpoint) = checkpoint {
            let what = format!("Went back to checkpoint {checkpoint}");
            return self.go_back(what, checkpoint, None, selection).await;
        }
        let nothing = "There is nothing to undo: no call has changed that.";
        let history = self.history.as_ref().ok_or(nothing)?;
        let is_chosen =
            |path: &PathBuf| selection.paths.iter().all(|chosen| path.starts_with(chosen));
        let counts = |step: &&Step| step.after.is_none() || step.paths.iter().any(is_chosen);
        let taken = Vec::from_iter(
            history.lock().steps.iter().rev().filter(counts).take(steps.max(1)).cloned(),
        );
        let mut whole = Reply::failure(nothing.into());
        for (at, Step { serial, call, before, after, .. }) in taken.into_iter().enumerate() {
            let going = self.go_back(
                format!("Undid `{call}`"),
                before.to_string(),
                after,
                selection.clone(),
            );
            let reply = match going.await {
                Err(failure) if at > 0 => {
                    Reply::failure(format!("`{call}` is not undone: {}", failure.into_text()))
                }
                reply => reply?,
            };
            let text =
                if at == 0 { reply.text } else { format!("{}\n\n{}", whole.text, reply.text) };
            whole = Reply { text, ..reply };
            if whole.is_error {
                break;
            }
            history.lock().steps.retain_mut(|step| {
                step.paths.retain(|path| step.serial != serial || !is_chosen(path));
                let is_spent =
                    step.paths.is_empty() && (step.after.is_some() || selection.paths.is_empty());
                step.serial != serial || !is_spent
            });
        }
        Ok(whole)
    }

    async fn go_back(
        &self,
        what: String,
        to: String,
        until: Option<u64>,
        selection: Selection,
    ) -> Answer<Reply> {
        let ask = |restore: &mut XCheckpointRestore| {
            (restore.selection, restore.until) = (selection, until.map(|id| id.to_string()));
        };
        let report = self.checkpoints()?.restore_with(to, ask).await?;
        let text = match report.changes.is_empty() {
            true => format!("{what}: no file was changed."),
            false => format!("{what}: {}", summary(&report.changes)),
        };
        let mut notes = remarks("Not undone", &report.failed);
        notes.extend(remarks("Left alone", &report.passed_over));
        notes.extend(
            report.undo.map(|id| format!("Checkpoint {id} has the files from before this undo")),
        );
        Ok(Reply { is_error: !report.failed.is_empty(), ..with_notes(text, notes).into() })
    }

    /// Gives its id, and what it leaves out.
    async fn checkpoint(
        &self,
        history: &Mutex<History>,
        note: String,
    ) -> Result<(u64, Vec<SkippedEntry>)> {
        let ask = |create: &mut XCheckpointCreate| {
            let history = history.lock();
            (create.sieve, create.any_folder) = (history.sieve.clone(), history.takes_any_folder);
            create.note = Some(note);
        };
        let saved = self.checkpoints()?.create_with(ask).await?;
        history.lock().first.get_or_insert(saved.checkpoint.id);
        Ok((saved.checkpoint.id, saved.left_out))
    }

    fn checkpoints(&self) -> Result<Checkpoints> {
        self.session.checkpoints(self.directory.as_str())
    }

    async fn selection(&self, path: Option<String>) -> Answer<Selection> {
        let mut selection = Selection::new();
        if let Some(path) = path {
            let path = self.locate(&path).await?;
            let relative = Path::new(path.as_str()).strip_prefix(self.directory.as_str());
            let relative = relative.map_err(|_| "checkpoints hold only the working directory")?;
            selection.paths.extend(
                Some(relative.to_string_lossy().into()).filter(|it: &String| !it.is_empty()),
            );
        }
        Ok(selection)
    }
}

//! Showing progress, and what was changed.

use std::time::{Duration, Instant};

use anyhow::Result;
use envd_client::spec::types::{
    ChangeKind, ChangeReport, FileKind, PathChange, Progress, SkippedEntry, Stage,
};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::{Printer, complain};

/// The exit code when some paths are not done.
pub(super) const INCOMPLETE: u8 = 1;
const MAX_REMARKS: usize = 20;
/// Work that is over sooner shows nothing.
const LONG: Duration = Duration::from_millis(200);

/// It draws only on a terminal, and leaves nothing behind.
pub(super) struct Gauge(ProgressBar);

impl Gauge {
    pub(super) fn new() -> Self {
        let style = ProgressStyle::with_template("{msg}").expect("the template is valid");
        Self(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
    }

    pub(super) fn listener(&self) -> impl Fn(&Progress) + Send + Sync + use<> {
        let (bar, began) = (self.0.downgrade(), Instant::now());
        move |&Progress { stage, done, total, .. }| {
            let Some(bar) = bar.upgrade().filter(|bar| !bar.is_hidden() && began.elapsed() > LONG)
            else {
                return;
            };
            bar.set_message(match (stage, total) {
                (Stage::Listing, _) => format!("{stage} {done} entries"),
                (_, 0) => format!("{stage} {}", HumanBytes(done)),
                _ => format!("{stage} {} of {}", HumanBytes(done.min(total)), HumanBytes(total)),
            });
        }
    }

    pub(super) fn clear(&self) {
        self.0.finish_and_clear();
        self.0.reset();
    }
}

/// What a restore or a sync has done.
pub(super) struct Outcome<'a> {
    pub(super) report: &'a ChangeReport,
    pub(super) is_dry_run: bool,
    /// How to take it back.
    pub(super) undo: Option<String>,
}

impl Outcome<'_> {
    /// Gives the exit code.
    pub(super) async fn print(&self, verb: &str, json: bool) -> Result<u8> {
        let (report, mut printer) = (self.report, Printer::new()?);
        if json {
            printer.json(report).await?;
        } else if self.is_dry_run {
            for change in &report.changes {
                printer.line(line(change)).await?;
            }
        } else {
            printer.line(format_args!("{verb}: {}", tally(&report.changes))).await?;
            if let Some(undo) = &self.undo {
                printer.line(undo).await?;
            }
        }
        printer.finish().await?;
        remarks("left alone", &report.passed_over, report.passed_over.len() as u64);
        Ok(failures(&format!("not {verb}"), report))
    }
}

/// Names each of them, and gives the exit code.
pub(super) fn failures(heading: &str, report: &ChangeReport) -> u8 {
    for SkippedEntry { relative_path, reason, .. } in &report.failed {
        complain(format_args!("{heading}: {relative_path}: {reason}"));
    }
    if report.failed.is_empty() { 0 } else { INCOMPLETE }
}

/// Names the first of `total`.
pub(super) fn remarks(heading: &str, first: &[SkippedEntry], total: u64) {
    let shown = &first[..first.len().min(MAX_REMARKS)];
    for SkippedEntry { relative_path, reason, .. } in shown {
        complain(format_args!("{heading}: {relative_path}: {reason}"));
    }
    if let more @ 1.. = total.saturating_sub(shown.len() as u64) {
        complain(format_args!("{heading}: {more} more"));
    }
}

pub(super) fn line(change: &PathChange) -> String {
    let state = change.after.as_ref().or(change.before.as_ref());
    let slash = if state.is_some_and(|it| it.kind == FileKind::Directory) { "/" } else { "" };
    format!("{:8} {}{slash}", change.kind.to_string(), change.relative_path)
}

pub(super) fn tally(changes: &[PathChange]) -> String {
    let of = |kind| {
        Some((changes.iter().filter(|it| it.kind == kind).count(), kind)).filter(|it| it.0 > 0)
    };
    let kinds =
        [ChangeKind::Created, ChangeKind::Modified, ChangeKind::Removed].into_iter().filter_map(of);
    let parts = Vec::from_iter(kinds.map(|(count, kind)| format!("{count} {kind}")));
    if parts.is_empty() { "nothing changed".into() } else { parts.join(", ") }
}

pub(super) fn count(number: u64, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

/// What restores a report's `undo`, as it is to be typed.
pub(super) fn undo_arguments(report: &ChangeReport, folder: &str) -> Option<String> {
    let is_in_git =
        |change: &PathChange| change.relative_path.split('/').any(|name| name == ".git");
    let git = if report.changes.iter().any(is_in_git) { " --git" } else { "" };
    Some(format!("checkpoint restore {}{git}{}", report.undo?, folder_flag(folder)))
}

fn folder_flag(folder: &str) -> String {
    let is_plain = folder.chars().all(|next| next.is_alphanumeric() || "/._-".contains(next));
    match folder {
        "." => String::new(),
        _ if is_plain => format!(" --folder={folder}"),
        _ => format!(" --folder='{}'", folder.replace('\'', r"'\''")),
    }
}

//! `eip diff`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use envd_client::spec::types::{PatchKind, PathChange};
use envd_client::{FileReader, Session};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::report::{self, Gauge};
use crate::args::checkpoint::Diff;
use crate::output::Printer;

pub(crate) async fn diff(session: &Session, args: Diff, json: bool) -> Result<u8> {
    let Diff { folder, from, mut more, paths, stat, choosing } = args;
    let gauge = Gauge::new();
    let folder = session.locate(&folder).await?;
    let checkpoints = session.checkpoints(folder.as_str())?.on_progress(gauge.listener());
    let mut to = None;
    if let Some(word) = more.first() {
        let all = checkpoints.list().await?;
        let is_one =
            all.iter().any(|it| it.name.as_ref() == Some(word) || it.id.to_string() == *word);
        to = is_one.then(|| more.remove(0));
    }
    let is_terminal = io::stdout().is_terminal();
    let asking = checkpoints.diff_with(from, |diff| {
        (diff.to, diff.verify) = (to, choosing.verify);
        diff.selection = choosing.selection([more, paths].concat());
        diff.count_lines = stat || json;
        diff.patch = (!diff.count_lines).then_some(if is_terminal {
            PatchKind::Text
        } else {
            PatchKind::Whole
        });
    });
    let envd_client::Diff { report, patch, .. } = asking.await?;
    gauge.clear();
    match patch {
        Some(patch) if is_terminal => show(patch).await?,
        Some(patch) => crate::copy::print(patch).await?,
        None => list(&report.changes, json).await?,
    }
    report::remarks("not shown", &report.passed_over, report.passed_over.len() as u64);
    Ok(report::failures("not shown", &report))
}

async fn show(patch: FileReader) -> Result<()> {
    let (mut lines, mut printer) = (BufReader::new(patch).split(b'\n'), Printer::new()?);
    while let Some(line) = lines.next_segment().await? {
        printer.line(String::from_utf8_lossy(&line)).await?;
    }
    Ok(printer.finish().await?)
}

async fn list(changes: &[PathChange], json: bool) -> Result<()> {
    let mut printer = Printer::new()?;
    for change in changes {
        match json {
            true => printer.json(change).await?,
            false => printer.line(report::line(change) + &details(change)).await?,
        }
    }
    if !json && !changes.is_empty() {
        printer.line(report::tally(changes)).await?;
    }
    Ok(printer.finish().await?)
}

fn details(change: &PathChange) -> String {
    let [before, after] = [&change.before, &change.after].map(Option::as_ref);
    let mut text = match (
        change.added_lines.zip(change.removed_lines),
        [before, after].map(|it| it?.size_bytes),
    ) {
        (Some((0, 0)), _) | (None, [None, None]) => String::new(),
        (Some((added, removed)), _) => format!("  +{added} -{removed}"),
        (None, [old, new]) => format!("  {} to {} bytes", old.unwrap_or(0), new.unwrap_or(0)),
    };
    if let [Some(old), Some(new)] = [before, after].map(|it| it?.permissions)
        && old != new
    {
        text += &format!("  mode {old:o} to {new:o}");
    }
    text
}

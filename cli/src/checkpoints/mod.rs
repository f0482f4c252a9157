//! `eip checkpoint`.

mod diff;
mod report;
mod sync;

use std::io;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use eip_providers::{Access, Target};
use envd_client::spec::types::{XCheckpointImport, XCheckpointSaved};
use envd_client::{Checkpoints, Session};
use indicatif::HumanBytes;

pub(crate) use self::diff::diff;
use self::report::{Gauge, Outcome, count};
pub(crate) use self::sync::sync;
use crate::args::Connection;
use crate::args::checkpoint::{Checkpoint, Step};
use crate::output::{Printer, complain, raw};

pub(crate) async fn checkpoint(
    connection: &Connection,
    session: &Session,
    Checkpoint { folder, step }: Checkpoint,
    json: bool,
) -> Result<u8> {
    let gauge = Gauge::new();
    let checkpoints =
        session.checkpoints(session.locate(&folder).await?.as_str())?.on_progress(gauge.listener());
    let saved = match step {
        Step::Create { name, note, replace, leaving, verify } => {
            let creating = checkpoints.create_with(|create| {
                (create.name, create.note, create.replace) = (name, note, replace);
                (create.sieve, create.any_folder, create.verify) =
                    (leaving.sieve(), leaving.any_folder, verify);
            });
            creating.await?
        }
        Step::Import { file, name, any_folder } => {
            let change = |import: &mut XCheckpointImport| {
                (import.name, import.any_folder) = (name, any_folder)
            };
            checkpoints.import_with(open(&file).await?, change).await?
        }
        Step::Fork { checkpoint, to, into } => {
            let into = into.as_deref().unwrap_or(".");
            let fork = async |there: &Session| {
                let into = there.locate(&there.expand_home(into).await?).await?;
                let there = there.checkpoints(into.as_str())?;
                anyhow::Ok(
                    checkpoints.fork(checkpoint, &there.on_progress(gauge.listener())).await?,
                )
            };
            match to {
                Some(to) => elsewhere(connection, &to, fork).await?,
                None => fork(session).await?,
            }
        }
        Step::Restore { checkpoint, paths, dry_run, choosing } => {
            let restoring = checkpoints.restore_with(checkpoint, |restore| {
                restore.selection = choosing.selection(paths);
                (restore.dry_run, restore.verify) = (dry_run, choosing.verify);
            });
            let report = restoring.await?;
            gauge.clear();
            let undo =
                report::undo_arguments(&report, &folder).map(|it| format!("to undo: eip {it}"));
            let outcome = Outcome { undo, report: &report, is_dry_run: dry_run };
            return outcome.print("restored", json).await;
        }
        Step::List => return list(&checkpoints, json).await,
        Step::Delete { checkpoints: mut names, all } => {
            if all {
                names.extend(checkpoints.list().await?.iter().map(|it| it.id.to_string()));
            }
            return Ok(checkpoints.delete(names).await.map(|()| 0)?);
        }
        Step::Export { checkpoint, file } if file == Path::new("-") => {
            ensure!(
                !io::IsTerminal::is_terminal(&io::stdout()),
                "an export is not for a terminal; name a file"
            );
            return crate::copy::print(checkpoints.export(checkpoint).await?).await.map(|()| 0);
        }
        Step::Export { checkpoint, file } => {
            return Ok(checkpoints.export_to(checkpoint, file).await.map(|()| 0)?);
        }
    };
    gauge.clear();
    tell_of(&saved, json).await
}

/// Enters another target, with none of the first one's flags but `--trust`.
async fn elsewhere<T>(
    connection: &Connection,
    on: &str,
    work: impl AsyncFnOnce(&Session) -> Result<T>,
) -> Result<T> {
    ensure!(
        !on.starts_with("docker:"),
        "{on} would be removed at once; make one that lasts with `eip env create NAME --image IMAGE`, and fork to NAME"
    );
    let mut access = Access::default();
    access.trusts_all = connection.access()?.trusts_all;
    let target = Target::new(on, access)?;
    let done = async { work(&target.enter().await?.session()).await }.await;
    target.close().await;
    done
}

async fn open(file: &Path) -> Result<tokio::fs::File> {
    if file == Path::new("-") {
        return Ok(raw(io::stdin())?);
    }
    let unreadable = |cause| anyhow!("cannot read {file:?}: {}", eip_files::in_words(&cause));
    tokio::fs::File::open(file).await.map_err(unreadable)
}

async fn tell_of(saved: &XCheckpointSaved, json: bool) -> Result<u8> {
    let XCheckpointSaved { checkpoint, left_out, evicted, running_commands, .. } = saved;
    report::remarks("left out", left_out, checkpoint.left_out);
    if *running_commands > 0 {
        let commands = count(*running_commands, "command was", "commands were");
        complain(format_args!("{commands} running, so files may be from different moments"));
    }
    if *evicted > 0 {
        let old = count(*evicted, "old checkpoint", "old checkpoints");
        complain(format_args!("{old} without a name went, to make room"));
    }
    let mut printer = Printer::new()?;
    if json {
        printer.json(saved).await?;
    } else {
        let name = checkpoint.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let (entries, size) =
            (count(checkpoint.entries, "entry", "entries"), HumanBytes(checkpoint.bytes));
        printer.line(format_args!("checkpoint {}{name}: {entries}, {size}", checkpoint.id)).await?;
    }
    printer.finish().await?;
    Ok(0)
}

async fn list(checkpoints: &Checkpoints, json: bool) -> Result<u8> {
    let (all, mut printer) = (checkpoints.list().await?, Printer::new()?);
    let mut rows = Vec::new();
    for it in all {
        if json {
            printer.json(&it).await?;
            continue;
        }
        let created = humantime::format_rfc3339_seconds(
            it.created_at.max(std::time::UNIX_EPOCH.into()).into(),
        );
        let [name, note] = [it.name, it.note].map(Option::unwrap_or_default);
        let size = HumanBytes(it.bytes).to_string();
        rows.push([
            it.id.to_string(),
            name,
            created.to_string(),
            it.entries.to_string(),
            size,
            note,
        ]);
    }
    if !rows.is_empty() {
        printer.table(["ID", "NAME", "CREATED", "ENTRIES", "SIZE", "NOTE"], &rows).await?;
    }
    printer.finish().await?;
    Ok(0)
}

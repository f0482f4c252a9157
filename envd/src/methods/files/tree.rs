//! `file.mkdir`, `file.move` and `file.remove`.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use eip_spec::types::*;
use eip_spec::{Cause, ErrorType, RetryHint};

use super::stage::{folder_of, sync_folder};
use super::turn::Turn;
use super::{Operand, layer, operand};
use crate::base::Outcome;
use crate::methods::Op;
use crate::sys;

pub(crate) fn mkdir(op: &Op, params: FileMkdir) -> Outcome<FileMkdirResult> {
    let created = make_folders(op, &params)?;
    let folder = Operand::target(op.fence(), "path", params.path)?;
    Ok(FileMkdirResult::new(folder.info(&folder.metadata()?), created, op.succeeded()))
}

/// Gives how many it has made.
pub(super) fn make_folders(op: &Op, params: &FileMkdir) -> Outcome<u64> {
    let (fence, asked) = (op.fence(), Path::new(params.path.as_str()));
    let is_missing = |path: &&Path| {
        fs::symlink_metadata(path).is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
    };
    let above = asked.ancestors().skip(1);
    let missing: Vec<_> = above.take_while(|path| params.parents && is_missing(path)).collect();
    let mut created = 0;
    for path in missing.into_iter().rev().chain([asked]) {
        // Another call may have made a parent meanwhile.
        let may_exist = params.exist_ok || path != asked;
        match fence.entry(path, Access::ReadWrite).and_then(|entry| fs::create_dir(&*entry)) {
            Ok(()) => created += 1,
            Err(_) if may_exist && fence.target(path).is_ok_and(|found| found.is_dir()) => {}
            Err(cause) => {
                return Err(partial(operand::failure("path", &params.path, cause), created));
            }
        }
    }
    Ok(created)
}

/// Says how much was done before a failure.
pub(super) fn partial(mut error: eip_spec::Error, done: u64) -> eip_spec::Error {
    if done > 0 {
        error.data.emitted_items = Some(done);
        error.data.retry_hint = RetryHint::ReconcileFirst;
    }
    error
}

pub(crate) fn rename(op: &Op, params: FileMove) -> Outcome<FileMoveResult> {
    let source = Operand::to_change(op, "source", params.source)?;
    let destination = Operand::to_change(op, "destination", params.destination)?;
    source.link_metadata()?;
    // The move may carry off a link or a folder that either spelling passes through.
    let (from, to) = (source.in_real_folder()?, destination.in_real_folder()?);
    let _turns = Turn::take_both(op, [(&source, &from), (&destination, &to)])?;
    let moved = source.link_metadata()?;
    let (from, to) = (from.as_path(), to.as_path());
    let runtime = &op.common().runtime;
    let aside = runtime.staged_name(folder_of(from));
    let twin = runtime.staged_name(folder_of(to));
    // Trees that are to go once the move has been made.
    let mut leftovers = Vec::new();
    let renamed = match rename_over(op, from, to, params.replace) {
        Ok(has_exchanged) => {
            let hide = || fs::rename(from, &aside.path).map_or(from, |()| &aside.path);
            leftovers.extend(has_exchanged.then(hide));
            Ok(())
        }
        Err(cause)
            if cause.kind() == ErrorKind::CrossesDevices
                && layer::is_in_layer(from, folder_of(to)) =>
        {
            let moved = sys::may_write(folder_of(from))
                .and_then(|()| layer::duplicate(op, from, &twin.path))
                .and_then(|()| rename_over(op, &twin.path, to, params.replace));
            match moved {
                Ok(false) => leftovers.push(from),
                Ok(true) => leftovers.extend([from, &twin.path]),
                // Whatever stays of it is swept at the next start.
                Err(_) => _ = sys::remove_tree(&twin.path),
            }
            moved.map(drop)
        }
        Err(cause) => Err(cause),
    };
    renamed.map_err(|cause| match cause.kind() {
        ErrorKind::InvalidInput => destination.refuse(ErrorType::Denied, "is inside the source"),
        ErrorKind::CrossesDevices => destination
            .refuse(ErrorType::Unsupported, "is on another filesystem; copy, then remove")
            .with_cause(Cause::CrossesDevices),
        _ => destination.failed(cause),
    })?;
    sync_folder(&destination, to)?;
    if folder_of(from) != folder_of(to) {
        sync_folder(&source, from)?;
    }
    for old in leftovers {
        visit_deepest_first(op, old, &mut delete).map_err(|cause| {
            let cause = eip_files::in_words(&cause);
            let cause =
                format_args!("is in place, but some old content remains at {old:?}: {cause}");
            destination.refuse(ErrorType::CleanupFailed, cause)
        })?;
    }
    Ok(FileMoveResult::new(destination.info(&moved), op.succeeded()))
}

/// Tells whether the two were exchanged, so that the tree which was at `to` is now at `from`.
fn rename_over(op: &Op, from: &Path, to: &Path, replaces: bool) -> io::Result<bool> {
    if !replaces {
        return sys::rename_new(from, to).map(|()| false);
    }
    fs::rename(from, to).map(|()| false).or_else(|cause| match cause.kind() {
        // The kernel refuses to exchange a folder with its ancestor, so that stays an error.
        ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists => {
            exchange(op, from, to).map(|()| true).or(Err(cause))
        }
        _ => Err(cause),
    })
}

/// gVisor and NFS cannot do it in one step. There, nothing is at `to` for a moment.
fn exchange(op: &Op, from: &Path, to: &Path) -> io::Result<()> {
    match sys::exchange(from, to) {
        Err(cause) if cause.kind() == ErrorKind::InvalidInput && !from.starts_with(to) => {}
        exchanged => return exchanged,
    }
    let aside = op.common().runtime.staged_name(folder_of(to));
    fs::rename(to, &aside.path)?;
    match fs::rename(from, to) {
        Ok(()) => fs::rename(&aside.path, from),
        Err(cause) => fs::rename(&aside.path, to).and(Err(cause)),
    }
}

pub(crate) fn remove(op: &Op, params: FileRemove) -> Outcome<FileRemoveResult> {
    let FileRemove { path, expected_kind, recursive, max_entries } = params;
    let root = Operand::to_change(op, "path", path)?;
    if max_entries == 0 {
        let why = "the call allows no entry to be removed (max_entries)";
        return Err(root.refuse(ErrorType::Denied, why));
    }
    if root.spelled().path.file_name().is_none() {
        let refusal = root.refuse(ErrorType::Denied, "is the root of the filesystem");
        return Err(refusal.with_cause(Cause::PermissionDenied));
    }
    let kind = operand::kind(root.link_metadata()?.file_type());
    if kind != expected_kind {
        return Err(root
            .refuse(
                ErrorType::Conflict,
                format_args!(
                    "is {}, not {}",
                    operand::in_words(kind),
                    operand::in_words(expected_kind)
                ),
            )
            .with_cause(operand::mismatch(kind, expected_kind)));
    }
    let is_dir = kind == FileKind::Directory;
    if !(is_dir && recursive) {
        let _turn = Turn::take(op, &root)?;
        delete(root.path(), is_dir).map_err(|cause| root.failed(cause))?;
        return Ok(FileRemoveResult::new(1, op.succeeded()));
    }
    let within_budget = |action: fn(&Path, bool) -> io::Result<()>, done: &mut u64| {
        let result = visit_deepest_first(op, root.path(), &mut |path, is_dir| {
            op.check().map_err(io::Error::other)?;
            if *done == max_entries {
                let cause = format_args!("has more than {max_entries} entries (max_entries)");
                return Err(io::Error::other(root.refuse(ErrorType::QuotaExceeded, cause)));
            }
            action(path, is_dir).map(|()| *done += 1)
        });
        result.map_err(|cause| root.failed(cause))
    };
    // Counted first, so that a tree over the budget stays whole.
    within_budget(|_, _| Ok(()), &mut 0)?;
    let mut removed = 0;
    within_budget(delete, &mut removed).map_err(|error| partial(error, removed))?;
    Ok(FileRemoveResult::new(removed, op.succeeded()))
}

fn delete(path: &Path, is_dir: bool) -> io::Result<()> {
    if is_dir { fs::remove_dir(path) } else { fs::remove_file(path) }
}

/// Visits every entry of a tree, each folder after its content. It follows no link, and holds one
/// descriptor at any depth. An entry that vanishes meanwhile is passed over.
fn visit_deepest_first(
    op: &Op,
    root: &Path,
    visit: &mut dyn FnMut(&Path, bool) -> io::Result<()>,
) -> io::Result<()> {
    enum Step {
        Empty(PathBuf),
        Finish(PathBuf),
    }
    let unless_vanished = |result: io::Result<()>| match result {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    };
    let mut visit =
        |path: &Path, is_dir| visit(&op.fence().entry(path, Access::ReadWrite)?, is_dir);
    let mut steps = vec![Step::Empty(root.into())];
    while let Some(step) = steps.pop() {
        unless_vanished(match step {
            Step::Finish(folder) => visit(&folder, true),
            Step::Empty(folder) => fs::read_dir(&folder).and_then(|entries| {
                steps.push(Step::Finish(folder));
                for entry in entries {
                    let entry = entry?;
                    match entry.file_type() {
                        Ok(kind) if kind.is_dir() => steps.push(Step::Empty(entry.path())),
                        kind => unless_vanished(kind.and_then(|_| visit(&entry.path(), false)))?,
                    }
                }
                Ok(())
            }),
        })?;
    }
    Ok(())
}

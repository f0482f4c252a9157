//! Listing the names below a folder, as far as a scan is to go.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::Sender;

use eip_spec::types::Stage;
use eip_walk::{Ignore, Kind, Options, Unreadable};
use rustix::fs::{AtFlags, statat};

use super::entry::is_our_trouble;
use super::{Examiner, Scan, Todo};
use crate::cursor::Cursor;
use crate::listing::{Content, Entry, MAX_ENTRIES, MAX_PATH_BYTES, Reason, as_path, split, way_to};
use crate::{Workspace, invalid};

const BATCH: usize = 256;

/// Sends the entries in order, and gives the folders that could not be read to their end.
///
/// Folders are looked at here, because that decides whether they are entered.
pub(super) fn list(
    workspace: &Workspace,
    root: &File,
    scan: &Scan,
    examiner: &Examiner,
    batches: Sender<Vec<(Entry, Todo)>>,
) -> io::Result<Vec<Unreadable>> {
    let overseer = workspace.overseer;
    overseer.begin(Stage::Listing, 0);
    let excluded = crate::compare::Excluded::new(&scan.sieve.exclude)?;
    let unignored =
        scan.sieve.respect_git_ignore.then(|| unignored(workspace, scan)).transpose()?;
    let is_ignored = |path: &[u8]| unignored.as_ref().is_some_and(|kept| !kept.contains(path));
    let refusal = |path: &[u8]| match scan.against.and_then(|listing| listing.content(path)) {
        _ if workspace.is_hidden(path) => Some(Reason::Hidden),
        _ if excluded.has(path) => Some(Reason::Excluded),
        _ if path.len() > MAX_PATH_BYTES => Some(Reason::Unreadable),
        Some(Content::LeftOut(reason)) if reason.is_chosen() => Some(*reason),
        Some(Content::LeftOut(_)) | None => is_ignored(path).then_some(Reason::Ignored),
        Some(_) => None,
    };
    let (device, stores) = (root.metadata()?.dev(), workspace.stores_identity()?);
    let mut cursor = Cursor::new(root);
    let mut look_at_folder = |path: Vec<u8>| {
        let stat = cursor
            .beside(&path)
            .and_then(|(parent, name)| Ok(statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?));
        let is_own = || {
            split(&path).1.starts_with(b".") && overseer.owns(&workspace.real.join(as_path(&path)))
        };
        Ok(match stat {
            Err(cause) if is_our_trouble(&cause) => return Err(cause),
            Ok(stat) if (stat.st_dev, stat.st_ino) == stores || is_own() => {
                (Entry::left_out(path, Reason::Hidden), Todo::Nothing)
            }
            Ok(stat) if stat.st_dev != device => {
                (Entry::left_out(path, Reason::Mounted), Todo::Nothing)
            }
            Ok(stat) if let Some(entry) = examiner.folder(&path, &stat) => (entry, Todo::Nothing),
            // It is no longer a folder, or cannot be reached.
            _ => (Entry::left_out(path, Reason::Restless), Todo::Look),
        })
    };

    let mut walk = overseer.walk(&workspace.real, Options::default())?;
    let (mut found, mut count, mut unreadable) = (Vec::with_capacity(BATCH), 0, Vec::new());
    while let Some(step) = walk.next() {
        let (path, kind) = match step {
            Ok(entry) => (entry.relative.into_os_string().into_vec(), entry.kind),
            Err(folder) => {
                unreadable.push(folder);
                continue;
            }
        };
        let (entry, todo) = match refusal(&path) {
            Some(reason) => (Entry::left_out(path, reason), Todo::Nothing),
            None if kind == Kind::Folder => look_at_folder(path)?,
            None => (Entry::left_out(path, Reason::Restless), Todo::Look),
        };
        if kind == Kind::Folder && !entry.content.is_folder() {
            walk.stay_out_of(as_path(&entry.path));
        }
        found.push((entry, todo));
        count += 1;
        if found.len() == BATCH {
            overseer.proceed()?;
            // A receiver that has gone has an error of its own to tell.
            _ = batches.send(std::mem::replace(&mut found, Vec::with_capacity(BATCH)));
            overseer.advance(BATCH as u64);
        }
        if count > MAX_ENTRIES {
            return Err(invalid(format_args!("has over {MAX_ENTRIES} entries; exclude some")));
        }
    }
    _ = batches.send(found);
    Ok(unreadable)
}

fn unignored(workspace: &Workspace, scan: &Scan) -> io::Result<HashSet<Vec<u8>>> {
    let options = Options { ignore: Ignore::Git, ..Options::default() };
    let included = scan.sieve.include.iter().flat_map(|path| way_to(path.as_bytes()));
    let mut kept: HashSet<_> = included.map(Vec::from).collect();
    for step in workspace.overseer.walk(&workspace.real, options)?.take(MAX_ENTRIES + 1) {
        workspace.overseer.proceed()?;
        match step {
            Ok(entry) => drop(kept.insert(entry.relative.into_os_string().into_vec())),
            Err(Unreadable { cause, .. }) if is_our_trouble(&cause) => return Err(cause),
            // The other walk meets it too.
            Err(_) => {}
        }
    }
    Ok(kept)
}

/// Leaves out a folder that could not be read to its end.
pub(super) fn give_up(
    found: &mut [(Entry, Todo)],
    Unreadable { relative, cause }: Unreadable,
) -> io::Result<()> {
    let inside = relative.as_os_str().as_bytes();
    let folder = inside.strip_suffix(b"/").filter(|_| !is_our_trouble(&cause));
    let at = folder.and_then(|path| found.binary_search_by(|it| it.0.path[..].cmp(path)).ok());
    let Some((folder, at)) = folder.zip(at) else { return Err(cause) };
    let first = found.partition_point(|(entry, _)| entry.path[..] < *inside);
    let within = found[first..].iter_mut().take_while(|(entry, _)| entry.path.starts_with(inside));
    within.for_each(|(_, todo)| *todo = Todo::Forget);
    let was_replaced = cause.kind() == ErrorKind::NotADirectory;
    let reason = if was_replaced { Reason::Restless } else { Reason::Unreadable };
    found[at].0 = Entry::left_out(folder.into(), reason);
    Ok(())
}

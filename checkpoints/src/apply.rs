//! Making changes to a folder. The caller has saved all that they replace or remove.
//!
//! Each path changes in one step, or in two if its kind changes. One that fails stops no other.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

use eip_files::{Draft, Spot, in_words};
use eip_spec::types::{ChangeReport, Stage};
use rustix::fs::{
    AtFlags, FileType, Gid, Mode, Timespec, Timestamps, UTIME_OMIT, Uid, chownat, futimens,
    mkdirat, readlinkat, statat, symlinkat, syncfs, unlinkat, utimensat,
};

use crate::compare::{Change, Version};
use crate::cursor::Cursor;
use crate::listing::{Content, as_path, check_path, remark, split, total};
use crate::scan::nanoseconds;
use crate::store::pack::Objects;
use crate::{Workspace, parallel};

/// For more changes than this, it is quicker to sync the whole filesystem once.
const MAX_SINGLE_SYNCS: usize = 32;

pub(crate) struct Applier<'a> {
    pub(crate) workspace: &'a Workspace<'a>,
    pub(crate) source: &'a Objects,
    /// Otherwise what is written is new, so that `make` sees that it has changed.
    pub(crate) keeps_times: bool,
    /// Whether all is on disk at the end.
    pub(crate) is_durable: bool,
}

struct Task<'a> {
    change: &'a Change,
    failure: Option<io::Error>,
}

impl Task<'_> {
    fn attempt(&mut self, step: impl FnOnce(&Change) -> io::Result<()>) {
        if self.failure.is_none() {
            self.failure = step(self.change).err();
        }
    }
}

impl Applier<'_> {
    /// `changes` are in the order of their paths. The report gets each of them, as done or not.
    ///
    /// If the folder has to be made, it gets `folder_mode`.
    pub(crate) fn apply(
        &self,
        changes: &[Change],
        folder_mode: Option<u32>,
        report: &mut ChangeReport,
    ) -> io::Result<()> {
        let is_new = self.workspace.root()?.is_none();
        let root = self.workspace.make_root()?;
        if let Some(mode) = folder_mode.filter(|_| is_new) {
            set_mode(&Cursor::new(&root).open_folder(b"")?, mode & 0o7777 | 0o500)?;
        }
        let bytes = total(changes.iter().filter_map(Change::to).map(Content::len));
        self.workspace.overseer.begin(Stage::Writing, bytes);
        let task = |change| Task { change, failure: self.check(change).err() };
        let mut tasks = Vec::from_iter(changes.iter().map(task));
        let sound = tasks.iter().filter(|task| task.failure.is_none());
        let parents: BTreeSet<_> = sound.map(|task| split(&task.change.path).0).collect();
        let syncs_singly = self.is_durable && changes.len() <= MAX_SINGLE_SYNCS;

        let unlocked = self.unlock(&root, &parents);
        let done = self.make(&root, &mut tasks, syncs_singly);
        let mut cursor = Cursor::new(&root);
        for (folder, mode) in unlocked.into_iter().rev() {
            // It may have been removed.
            _ = cursor.open_folder(folder).and_then(|it| set_mode(&it, mode));
        }
        done?;
        for task in tasks.iter_mut().rev() {
            task.attempt(|change| self.finish_folder(&mut cursor, change));
        }
        if syncs_singly {
            // A folder may have gone or be closed, and some filesystems sync none.
            parents.iter().for_each(|it| _ = cursor.open_folder(it).and_then(|it| it.sync_all()));
        } else if self.is_durable {
            syncfs(cursor.open_folder(b"")?)?;
        }

        for Task { change, failure } in tasks {
            match failure {
                None => report.changes.push(change.describe()),
                Some(cause)
                    if cause.kind() == ErrorKind::DirectoryNotEmpty && change.after.is_none() =>
                {
                    report.passed_over.push(remark(&change.path, "it holds something that stays"));
                }
                Some(cause) => report.failed.push(remark(&change.path, in_words(&cause))),
            }
        }
        Ok(())
    }

    fn check(&self, change: &Change) -> io::Result<()> {
        let (path, workspace) = (&change.path, self.workspace);
        check_path(path)?;
        let stays_a_folder = change.to().is_some_and(Content::is_folder);
        if workspace.is_hidden(path) || workspace.leads_to_hidden(path) && !stays_a_folder {
            return Err(io::Error::other(crate::listing::Reason::Hidden.in_words()));
        }
        match change.to() {
            Some(Content::LeftOut(reason)) => Err(io::Error::other(reason.in_words())),
            Some(&Content::File { id, len, .. }) if self.source.len_of(id) != Some(len) => {
                Err(io::Error::other("its content is missing, or changed while it was sent"))
            }
            _ => Ok(()),
        }
    }

    /// Lets the owner write to each folder that is read-only, and gives the modes that they had.
    fn unlock<'p>(&self, root: &File, folders: &BTreeSet<&'p [u8]>) -> Vec<(&'p [u8], u32)> {
        let mut cursor = Cursor::new(root);
        let unlock = |&path: &&'p [u8]| {
            let mode = cursor.folder(path).ok()?.metadata().ok()?.mode() & 0o7777;
            let folder = (mode & 0o300 != 0o300).then(|| cursor.open_folder(path))?.ok()?;
            self.workspace.overseer.admit(&folder).ok()?;
            set_mode(&folder, mode | 0o300).ok().map(|()| (path, mode))
        };
        folders.iter().filter_map(unlock).collect()
    }

    fn make(&self, root: &File, tasks: &mut [Task], syncs: bool) -> io::Result<()> {
        let overseer = self.workspace.overseer;
        let mut cursor = Cursor::new(root);
        for task in tasks.iter_mut().rev() {
            overseer.proceed()?;
            task.attempt(|change| self.clear(&mut cursor, change));
        }
        // What it has open may have been removed.
        let mut cursor = Cursor::new(root);
        for task in tasks.iter_mut() {
            overseer.proceed()?;
            task.attempt(|change| self.make_folder_or_link(&mut cursor, change));
        }
        let write = |cursor: &mut Cursor, task: &mut &mut Task| {
            task.attempt(|change| self.write_file(cursor, change, syncs));
            overseer.proceed()
        };
        // Until it has its `HEAD`, a `.git` counts as a wreck, which the next restore finishes.
        let (mut heads, mut others): (Vec<_>, Vec<_>) = tasks.iter_mut().partition(|task| {
            let (parent, name) = split(&task.change.path);
            name == b"HEAD" && split(parent).1 == b".git"
        });
        parallel::for_each(&mut others, || Cursor::new(root), write)?;
        parallel::for_each(&mut heads, || Cursor::new(root), write)
    }

    /// The folder that an entry is in, if entries may be changed there, and its name.
    fn beside<'c, 'p>(
        &self,
        cursor: &'c mut Cursor,
        path: &'p [u8],
    ) -> io::Result<(&'c File, &'p [u8])> {
        let (folder, name) = cursor.beside(path)?;
        self.workspace.overseer.admit(folder).map(|()| (folder, name))
    }

    /// Removes what is there, unless its successor can take its place in one step.
    fn clear(&self, cursor: &mut Cursor, change: &Change) -> io::Result<()> {
        let Some(before) = &change.before else { return Ok(()) };
        if let (Content::File { .. }, Some(Content::File { .. }))
        | (Content::Folder { .. }, Some(Content::Folder { .. })) = (&before.content, change.to())
        {
            return Ok(());
        }
        let (folder, name) = self.beside(cursor, &change.path)?;
        let removed = match before.content.is_folder() {
            true => unlinkat(folder, name, AtFlags::REMOVEDIR).map_err(Into::into),
            false => check_unchanged(folder, name, before)
                .and_then(|()| Ok(unlinkat(folder, name, AtFlags::empty())?)),
        };
        removed
            .or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
    }

    fn make_folder_or_link(&self, cursor: &mut Cursor, change: &Change) -> io::Result<()> {
        let Some(after) = &change.after else { return Ok(()) };
        let is_new_folder =
            after.content.is_folder() && !change.from().is_some_and(Content::is_folder);
        if !is_new_folder && !matches!(after.content, Content::Link(_)) {
            return Ok(());
        }
        let (folder, name) = self.beside(cursor, &change.path)?;
        match &after.content {
            Content::Link(target) => symlinkat(&target[..], folder, name)?,
            &Content::Folder { mode } => {
                mkdirat(folder, name, Mode::from_raw_mode(mode & 0o777 | 0o700))?
            }
            _ => {}
        }
        if let Some((uid, gid)) = heir(folder) {
            // Some filesystems have no owners.
            let owner = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
            _ = chownat(folder, name, owner.0, owner.1, AtFlags::SYMLINK_NOFOLLOW);
        }
        if self.keeps_times && !is_new_folder {
            // Nor do all keep the time of a link.
            _ = utimensat(folder, name, &times(after), AtFlags::SYMLINK_NOFOLLOW);
        }
        Ok(())
    }

    fn write_file(&self, cursor: &mut Cursor, change: &Change, syncs: bool) -> io::Result<()> {
        let Some(after @ &Version { content: Content::File { mode, id, .. }, .. }) =
            change.after.as_ref()
        else {
            return Ok(());
        };
        let overseer = self.workspace.overseer;
        let (folder, name) = self.beside(cursor, &change.path)?;
        let parent = self.workspace.real.join(as_path(split(&change.path).0));
        let spot = Spot::within(folder.try_clone()?, parent, OsString::from_vec(name.into()));
        let mut draft = Draft::beside(overseer, &spot, mode & 0o700 | 0o600)?;
        self.source.copy(id, &mut draft, overseer)?;

        let replaced = change.before.as_ref().filter(|before| before.content.object().is_some());
        match (replaced.map(|_| spot.metadata()).transpose()?.flatten(), heir(folder)) {
            (Some(old), _) => drop(draft.inherit(&spot, &old)?),
            // Some filesystems have no owners.
            (None, Some((uid, gid))) => _ = fchown(draft.file(), Some(uid), Some(gid)),
            (None, None) => {}
        }
        draft.set_bits(mode)?;
        if self.keeps_times {
            futimens(draft.file(), &times(after))?;
        }
        if syncs {
            draft.file().sync_data()?;
        }
        match replaced.map(|before| check_unchanged(folder, name, before)) {
            Some(Ok(())) => draft.replace(overseer, &spot),
            Some(Err(cause)) if cause.kind() != ErrorKind::NotFound => Err(cause),
            _ => draft.create(&spot),
        }
    }

    /// This comes last, because the folder may be read-only, and each change in it moves its time.
    fn finish_folder(&self, cursor: &mut Cursor, change: &Change) -> io::Result<()> {
        let Some(after @ &Version { content: Content::Folder { mode }, .. }) =
            change.after.as_ref()
        else {
            return Ok(());
        };
        let folder = cursor.open_folder(&change.path)?;
        self.workspace.overseer.admit(&folder)?;
        if self.keeps_times {
            futimens(&folder, &times(after))?;
        }
        set_mode(&folder, mode & 0o7777)
    }
}

/// Fails if a file or a link is no longer the one that was saved.
///
/// It goes without the time of the last change of status, which removing a hard link moves.
fn check_unchanged(folder: &File, name: &[u8], saved: &Version) -> io::Result<()> {
    let stat = statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let is_same = match (&saved.content, FileType::from_raw_mode(stat.st_mode)) {
        (Content::Link(target), FileType::Symlink) => {
            readlinkat(folder, name, Vec::new())?.as_bytes() == target
        }
        (&Content::File { len, .. }, FileType::RegularFile) => {
            stat.st_size.cast_unsigned() == len
                && nanoseconds(stat.st_mtime, stat.st_mtime_nsec) == saved.modified
        }
        _ => false,
    };
    if is_same { Ok(()) } else { Err(io::Error::other(CHANGED_MEANWHILE)) }
}

pub(crate) const CHANGED_MEANWHILE: &str = "it changed in the meantime";

/// What root makes in another user's folder goes to that user, as in a container with a mounted project.
fn heir(folder: &File) -> Option<(u32, u32)> {
    let owner = rustix::process::geteuid().is_root().then(|| folder.metadata())?.ok()?;
    (owner.uid() != 0).then(|| (owner.uid(), owner.gid()))
}

fn set_mode(folder: &File, mode: u32) -> io::Result<()> {
    // Some filesystems have one mode for all, and refuse to set even that.
    match folder.metadata()?.mode() & 0o7777 == mode {
        true => Ok(()),
        false => folder.set_permissions(Permissions::from_mode(mode)),
    }
}

fn times(version: &Version) -> Timestamps {
    const SECOND: i64 = 1_000_000_000;
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec {
            tv_sec: version.modified.div_euclid(SECOND),
            tv_nsec: version.modified.rem_euclid(SECOND),
        },
    }
}

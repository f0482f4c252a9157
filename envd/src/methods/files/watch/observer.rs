//! Turns the kernel's notices into changes.
//!
//! Each folder is marked on its own, and listed only once it is. So nothing that is made in a new
//! folder goes unseen, and an excluded one costs nothing.
//!
//! A watch follows a path, and not the thing that was there at first. So the folders that lead to it
//! are marked too, for the one name in each that matters.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind, PipeReader};
use std::path::{Path, PathBuf};

use eip_spec::types::{Change, ChangeKind};
use globset::GlobSet;
use tokio::sync::watch;

use super::Journal;
use super::marks::Marks;
use crate::base::fence::Fence;
use crate::sys::inotify::{Inotify, Mark, Notice};

/// How often a missing path is looked for, in case the folder above it could not be marked.
const RETRY_MS: u16 = 1000;

/// What is watched.
pub(super) struct Subject {
    pub(super) root: PathBuf,
    pub(super) fence: Fence,
    pub(super) recursive: bool,
    pub(super) included: GlobSet,
    pub(super) excluded: GlobSet,
}

pub(super) struct Observer {
    subject: Subject,
    inotify: Inotify,
    marks: Marks,
    /// The folders above the root, each with the name in it that leads there.
    way: HashMap<Mark, OsString>,
    journal: watch::Sender<Journal>,
}

impl Observer {
    /// Marks all that is there now, for as long as `goes_on`.
    pub(super) fn start(
        subject: Subject,
        journal: watch::Sender<Journal>,
        goes_on: &dyn Fn() -> bool,
    ) -> io::Result<Self> {
        let inotify = Inotify::new()?;
        let mut observer =
            Self { subject, inotify, marks: Marks::default(), way: HashMap::new(), journal };
        observer.mark_way();
        observer.mark("".as_ref())?;
        observer.cover(PathBuf::new(), false, goes_on).map(|()| observer)
    }

    /// Runs until the other end of `lifeline` closes.
    pub(super) fn observe(mut self, lifeline: &PipeReader) -> io::Result<()> {
        let journal = self.journal.clone();
        let goes_on = || !journal.is_closed();
        while let Some(notices) =
            self.inotify.wait(lifeline, self.marks.root().is_none().then_some(RETRY_MS))?
        {
            let mut is_whole = !notices.is_empty() || self.follow_root(&goes_on).is_ok();
            for notice in notices {
                is_whole &= self.take(notice, &goes_on).is_ok();
            }
            if !is_whole {
                self.record(None);
            }
        }
        Ok(())
    }

    /// Fails if some changes will go unreported.
    fn take(&mut self, notice: Notice, goes_on: &dyn Fn() -> bool) -> io::Result<()> {
        let Notice::Changed { mark, name, kind, is_folder } = notice else {
            // The news of a folder may be among what was lost.
            let covered = self.cover_anew(goes_on);
            self.record(None);
            return covered;
        };
        let is_root = self.marks.root() == Some(mark);
        match (self.marks.path(mark), name) {
            (Some(folder), Some(name)) => {
                let relative = folder.join(name);
                let counts = self.report(kind, &relative);
                match kind {
                    ChangeKind::Created if is_folder && counts && self.subject.recursive => {
                        self.cover(relative, true, goes_on)?;
                    }
                    ChangeKind::Removed if is_folder => self.forget(&relative),
                    _ => {}
                }
            }
            (_, None) if is_root && kind == ChangeKind::Modified => {
                // Whether it was news does not matter here.
                _ = self.report(kind, "".as_ref())
            }
            (_, None) if is_root => self.follow_root(goes_on)?,
            (_, Some(name)) if self.way.get(&mark) == Some(&name) => self.follow_root(goes_on)?,
            _ => {}
        }
        Ok(())
    }

    /// Looks at what the root's path leads to now.
    fn follow_root(&mut self, goes_on: &dyn Fn() -> bool) -> io::Result<()> {
        let root = Path::new("");
        self.mark_way();
        let found = self.mark(root).ok();
        if found == self.marks.root() {
            return Ok(());
        }
        if self.marks.root().is_some() {
            self.forget(root);
            self.report(ChangeKind::Removed, root);
        }
        if found.is_some() {
            self.report(ChangeKind::Created, root);
            self.cover(root.into(), true, goes_on)?;
        }
        Ok(())
    }

    fn mark_way(&mut self) {
        let mut steps: Vec<_> = self.subject.root.ancestors().collect();
        // From the top down, so that a folder which is made meanwhile is either found or noticed.
        steps.reverse();
        let marked = steps.iter().filter_map(|step| {
            let folder = self.subject.fence.target(step.parent()?).ok()?;
            Some((self.inotify.mark_names(&folder).ok()?, step.file_name()?.into()))
        });
        let way = marked.collect();
        for mark in std::mem::replace(&mut self.way, way).into_keys() {
            if !self.way.contains_key(&mark) {
                self.inotify.unmark(mark);
            }
        }
    }

    fn path(&self, relative: &Path) -> PathBuf {
        self.subject.root.components().chain(relative.components()).collect()
    }

    fn mark(&self, relative: &Path) -> io::Result<Mark> {
        self.inotify.mark(&self.subject.fence.target(&self.path(relative))?)
    }

    fn forget(&mut self, top: &Path) {
        self.marks.remove(top).into_iter().for_each(|mark| self.inotify.unmark(mark));
    }

    fn cover_anew(&mut self, goes_on: &dyn Fn() -> bool) -> io::Result<()> {
        let before = self.marks.remove("".as_ref());
        self.mark_way();
        let covered = self.cover(PathBuf::new(), false, goes_on);
        let stale = before.into_iter().filter(|&mark| self.marks.path(mark).is_none());
        stale.for_each(|mark| self.inotify.unmark(mark));
        covered
    }

    /// Marks `top` and the folders below it. What a new one holds already is reported as created.
    fn cover(&mut self, top: PathBuf, is_new: bool, goes_on: &dyn Fn() -> bool) -> io::Result<()> {
        let mut folders = vec![top];
        while let Some(folder) = folders.pop().filter(|_| goes_on()) {
            let path = self.path(&folder);
            if !folder.as_os_str().is_empty() && path.is_symlink() {
                continue;
            }
            let Ok(pinned) = self.subject.fence.target(&path) else { continue };
            let mark = match self.inotify.mark(&pinned) {
                Ok(mark) => mark,
                Err(cause) if cause.kind() == ErrorKind::StorageFull => return Err(cause),
                // It has gone again, or cannot be read.
                Err(_) => continue,
            };
            if let Some(replaced) = self.marks.insert(mark, folder.clone()) {
                self.inotify.unmark(replaced);
            }
            if !is_new && !self.subject.recursive {
                continue;
            }
            for entry in fs::read_dir(&*pinned).into_iter().flatten().map_while(io::Result::ok) {
                let relative = folder.join(entry.file_name());
                let counts = match is_new {
                    true => self.report(ChangeKind::Created, &relative),
                    false => !self.subject.excluded.is_match(&relative),
                };
                let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
                folders.extend((counts && is_folder && self.subject.recursive).then_some(relative));
            }
        }
        Ok(())
    }

    /// Tells whether the path is not excluded. No filter applies to the root.
    fn report(&self, kind: ChangeKind, relative: &Path) -> bool {
        let Subject { included, excluded, .. } = &self.subject;
        let is_root = relative.as_os_str().is_empty();
        let counts = is_root || !excluded.is_match(relative);
        if counts && (is_root || included.is_empty() || included.is_match(relative)) {
            self.record(Some(Change::new(kind, relative.to_string_lossy().into())));
        }
        counts
    }

    fn record(&self, change: Option<Change>) {
        self.journal.send_modify(|journal| journal.push(change));
    }
}

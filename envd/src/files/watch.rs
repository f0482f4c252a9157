//! `x.watch.*`: the changes below a folder, kept in a ring that is read by cursor.
//!
//! Each folder is watched on its own, and listed only once it is. So nothing that is made in a new
//! folder goes unseen, and an excluded one costs nothing.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::{fs, io};

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use globset::GlobSet;
use notify::event::{ModifyKind, RenameMode};
use notify::{EventKind, RecursiveMode, Watcher};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::filter::filter;
use super::{Fence, Operand};
use crate::page::Budget;
use crate::quota::{Charge, Resource};
use crate::session::Op;
use crate::{Outcome, millis, size};

const KEPT_CHANGES: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct Watches(HashMap<String, Watch>);

/// Dropping it ends its threads.
#[derive(Debug)]
struct Watch {
    journal: watch::Receiver<Journal>,
    notices: mpsc::SyncSender<Option<notify::Event>>,
    signals: Arc<Signals>,
    _slot: Charge,
}

#[derive(Debug, Default)]
struct Signals {
    has_overflowed: AtomicBool,
    is_closed: AtomicBool,
}

#[derive(Debug, Default)]
struct Journal {
    /// `None` stands for changes that were lost.
    changes: VecDeque<Option<Change>>,
    /// The cursor of the first of them.
    first: u64,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.signals.is_closed.store(true, Relaxed);
        _ = self.notices.try_send(None);
    }
}

struct Observer {
    watcher: notify::RecommendedWatcher,
    root: PathBuf,
    fence: Fence,
    recursive: bool,
    included: GlobSet,
    excluded: GlobSet,
    journal: watch::Sender<Journal>,
}

pub(crate) fn open_watch(op: &Op, params: XWatchOpen) -> Outcome<XWatchOpenResult> {
    let (included, excluded) =
        (filter("include", &params.include)?, filter("exclude", &params.exclude)?);
    let folder = Operand::target(op.fence(), "path", params.path)?;
    let root = folder.resolve_folder()?.as_str().into();
    let slot = op.session.reserve(Resource::Watches, 1)?;
    let ((notices, inbox), signals) =
        (mpsc::sync_channel(KEPT_CHANGES), Arc::new(Signals::default()));
    let (sender, shared) = (notices.clone(), signals.clone());
    // This must never wait: the library's thread also answers our requests for new watches.
    let handler = move |event: notify::Result<notify::Event>| {
        let is_sent = match event {
            Ok(event) if event.kind.is_access() => return,
            Ok(event) if !event.need_rescan() => sender.try_send(Some(event)).is_ok(),
            _ => false,
        };
        if !is_sent {
            shared.has_overflowed.store(true, Relaxed);
            _ = sender.try_send(None);
        }
    };
    let failed = |cause: notify::Error| {
        match cause.kind {
        notify::ErrorKind::MaxFilesWatch => folder.refuse(ErrorType::QuotaExceeded, "has more folders than the kernel will watch (fs.inotify.max_user_watches); exclude some"),
        notify::ErrorKind::Io(cause) => folder.failed(cause),
        _ => folder.refuse(ErrorType::ProviderUnavailable, cause),
    }
    };
    let (watcher, (journal, reader)) =
        (notify::recommended_watcher(handler).map_err(failed)?, watch::channel(Journal::default()));
    let mut observer = Observer {
        watcher,
        root,
        fence: op.fence().clone(),
        recursive: params.recursive,
        included,
        excluded,
        journal,
    };
    observer.watcher.watch(&observer.root, RecursiveMode::NonRecursive).map_err(failed)?;
    observer.cover(observer.root.clone(), false, &|| op.check().is_ok()).map_err(failed)?;
    op.check()?;
    let watch = Watch { journal: reader, notices, signals: signals.clone(), _slot: slot };
    std::thread::Builder::new()
        .spawn(move || observer.observe(&inbox, &signals))
        .map_err(|cause| folder.failed(cause))?;
    let handle = format!("watch-{}", op.session.device.next_serial());
    op.session.watches.lock().0.insert(handle.clone(), watch);
    Ok(XWatchOpenResult::new(handle))
}

impl Observer {
    fn observe(mut self, inbox: &mpsc::Receiver<Option<notify::Event>>, signals: &Signals) {
        let goes_on = || !signals.is_closed.load(Relaxed);
        for event in inbox.iter().take_while(|_| goes_on()) {
            let is_whole = event.is_none_or(|event| self.take(event, &goes_on).is_ok());
            if signals.has_overflowed.swap(false, Relaxed) || !is_whole {
                // The news of a folder may be among what was lost.
                _ = self.cover(self.root.clone(), false, &goes_on);
                self.record(None);
            }
        }
    }

    fn take(&mut self, event: notify::Event, goes_on: &dyn Fn() -> bool) -> notify::Result<()> {
        let kind = match event.kind {
            EventKind::Create(_) | EventKind::Modify(ModifyKind::Name(RenameMode::To)) => {
                ChangeKind::Created
            }
            EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(RenameMode::From)) => {
                ChangeKind::Removed
            }
            // Its two halves come by themselves.
            EventKind::Modify(ModifyKind::Name(_)) => return Ok(()),
            _ => ChangeKind::Modified,
        };
        for path in event.paths {
            let is_new_folder = || {
                kind == ChangeKind::Created
                    && fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir())
            };
            if self.report(kind, &path) && self.recursive && is_new_folder() {
                self.cover(path, true, goes_on)?;
            }
        }
        Ok(())
    }

    /// Watches a folder and those below it. What a new one holds already is reported as created.
    fn cover(
        &mut self,
        top: PathBuf,
        is_new: bool,
        goes_on: &dyn Fn() -> bool,
    ) -> notify::Result<()> {
        let mut folders = vec![top];
        while let Some(folder) = folders.pop().filter(|_| self.recursive && goes_on()) {
            let Ok(pinned) = self.fence.target(&folder) else { continue };
            match self.watcher.watch(&folder, RecursiveMode::NonRecursive) {
                Err(error) if matches!(error.kind, notify::ErrorKind::MaxFilesWatch) => {
                    return Err(error);
                }
                // It has gone again, or cannot be read.
                _ => {}
            }
            for entry in fs::read_dir(&*pinned).into_iter().flatten().map_while(io::Result::ok) {
                let path = folder.join(entry.file_name());
                let counts = if is_new {
                    self.report(ChangeKind::Created, &path)
                } else {
                    self.relative(&path).is_some()
                };
                folders.extend(
                    (counts && entry.file_type().is_ok_and(|kind| kind.is_dir())).then_some(path),
                );
            }
        }
        Ok(())
    }

    /// `None` if it is excluded.
    fn relative<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.strip_prefix(&self.root)
            .ok()
            .filter(|relative| relative.as_os_str().is_empty() || !self.excluded.is_match(relative))
    }

    /// Tells whether the path is not excluded.
    fn report(&self, kind: ChangeKind, path: &Path) -> bool {
        let Some(relative) = self.relative(path) else { return false };
        if self.included.is_empty()
            || self.included.is_match(relative)
            || relative.as_os_str().is_empty()
        {
            self.record(Some(Change::new(kind, relative.to_string_lossy().into())));
        }
        true
    }

    fn record(&self, change: Option<Change>) {
        self.journal.send_modify(|journal| {
            if journal.changes.len() == KEPT_CHANGES {
                journal.changes.pop_front();
                journal.first += 1;
            }
            journal.changes.push_back(change);
        });
    }
}

pub(crate) async fn read_watch(op: Op, params: XWatchRead) -> Outcome<XWatchReadResult> {
    let journal = op.session.watches.lock().0.get(&params.watch).map(|watch| watch.journal.clone());
    let mut journal = journal.ok_or_else(|| {
        Error::new(ErrorType::InvalidHandle, "this Session has no such watch").with_field("watch")
    })?;
    let end = |journal: &Journal| journal.first + journal.changes.len() as u64;
    let until = op.deadline.min(Instant::now() + millis(params.wait_ms));
    drop(timeout_at(until, journal.wait_for(|journal| end(journal) != params.cursor)).await);
    let journal = journal.borrow();
    if params.cursor > end(&journal) {
        return Err(Error::new(ErrorType::InvalidParams, "cursor: it is past the last change")
            .with_field("cursor"));
    }
    let mut page = XWatchReadResult::new(
        Vec::new(),
        params.cursor.max(journal.first),
        params.cursor < journal.first,
    );
    let (mut budget, mut previous) = (Budget::of_a_reply(op.limits()), None);
    for change in journal.changes.range(size(page.next_cursor - journal.first)..) {
        match change {
            None if !page.changes.is_empty() => break,
            None => page.overflowed = true,
            // One write is often many.
            Some(change) if previous.replace(change) == Some(change) => {}
            Some(change) if budget.admit(change)? => page.changes.push(change.clone()),
            Some(_) => break,
        }
        page.next_cursor += 1;
    }
    Ok(page)
}

pub(crate) async fn close_watch(op: Op, params: XWatchClose) -> Outcome<XDone> {
    op.session.watches.lock().0.remove(&params.watch);
    Ok(XDone::new())
}

//! `x.watch.*`: the changes to a file or below a folder, kept in a ring that is read by cursor.

mod marks;
mod observer;

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, PipeWriter};

use eip_spec::types::{
    Change, XDone, XWatchClose, XWatchOpen, XWatchOpenResult, XWatchRead, XWatchReadResult,
};
use eip_spec::{Error, ErrorType};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use self::observer::{Observer, Subject};
use super::Operand;
use super::filter::filter;
use crate::base::page::Budget;
use crate::base::quota::{Charge, Resource};
use crate::base::{Outcome, millis, size};
use crate::methods::Op;
use crate::sys;

const KEPT_CHANGES: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct Watches(HashMap<String, Watch>);

#[derive(Debug)]
struct Watch {
    journal: watch::Receiver<Journal>,
    /// Closing it ends the observer's thread.
    _lifeline: PipeWriter,
    _slot: Charge,
}

#[derive(Debug, Default)]
struct Journal {
    /// `None` stands for changes that were lost.
    changes: VecDeque<Option<Change>>,
    /// The cursor of the first of them.
    first: u64,
}

impl Journal {
    fn push(&mut self, change: Option<Change>) {
        if self.changes.len() == KEPT_CHANGES {
            self.changes.pop_front();
            self.first += 1;
        }
        self.changes.push_back(change);
    }
}

pub(crate) fn open_watch(op: &Op, params: XWatchOpen) -> Outcome<XWatchOpenResult> {
    let included = filter("include", &params.include)?;
    let excluded = filter("exclude", &params.exclude)?;
    let watched = Operand::target(op.fence(), "path", params.path)?;
    let root = watched.resolve()?.as_str().into();
    let subject = Subject {
        root,
        fence: op.fence().clone(),
        recursive: params.recursive,
        included,
        excluded,
    };
    let slot = op.resources.reserve(Resource::Watches, 1)?;
    let failed = |cause: io::Error| {
        match cause.kind() {
        ErrorKind::StorageFull => watched.refuse(
            ErrorType::QuotaExceeded,
            "has more folders than the kernel will watch (fs.inotify.max_user_watches); exclude some",
        ),
        _ if sys::is_out_of_descriptors(&cause) => watched.refuse(
            ErrorType::Busy,
            "too many watches (fs.inotify.max_user_instances) or files are open; close some",
        ),
        _ => watched.failed(cause),
    }
    };
    let (writer, journal) = watch::channel(Journal::default());
    let observer = Observer::start(subject, writer, &|| op.check().is_ok()).map_err(failed)?;
    op.check()?;
    let (lifeline, held_end) = io::pipe().map_err(failed)?;
    let observe = move || {
        if let Err(cause) = observer.observe(&lifeline) {
            tracing::warn!(%cause, "a watch has ended");
        }
    };
    std::thread::Builder::new().spawn(observe).map_err(failed)?;
    let handle = format!("watch-{}", op.common().next_serial());
    let watch = Watch { journal, _lifeline: held_end, _slot: slot };
    op.resources.watches.lock().0.insert(handle.clone(), watch);
    Ok(XWatchOpenResult::new(handle))
}

pub(crate) async fn read_watch(op: Op, params: XWatchRead) -> Outcome<XWatchReadResult> {
    let journal =
        op.resources.watches.lock().0.get(&params.watch).map(|watch| watch.journal.clone());
    let mut journal = journal.ok_or_else(|| {
        Error::new(ErrorType::InvalidHandle, "this Session has no such watch").with_field("watch")
    })?;
    let end = |journal: &Journal| journal.first + journal.changes.len() as u64;
    let until = op.deadline.min(Instant::now() + millis(params.wait_ms));
    let news = timeout_at(until, journal.wait_for(|journal| end(journal) != params.cursor));
    if news.await.is_ok_and(|news| news.is_err()) {
        let why = "the watch has ended; open another";
        return Err(Error::new(ErrorType::InvalidHandle, why).with_field("watch"));
    }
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
    op.resources.watches.lock().0.remove(&params.watch);
    Ok(XDone::new())
}

//! Making a listing of the present: list the names, look at each, and read the files that may have changed.

mod budget;
mod entry;
mod names;

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc;

use eip_spec::types::{Sieve, Stage};
use parking_lot::Mutex;

pub(crate) use self::entry::{Examiner, nanoseconds};
use crate::cursor::Cursor;
use crate::listing::{Content, Entry, Id, Listing, Reason, is_in_repository};
use crate::store::{Care, Intake, Store};
use crate::{Workspace, parallel};

pub(crate) struct Scan<'a> {
    pub(crate) sieve: &'a Sieve,
    /// A checkpoint that the present is to be held against. What it has is taken in, whatever the ignore
    /// files say today, and what it chose to leave out is left out.
    pub(crate) against: Option<&'a Listing>,
    pub(crate) purpose: Purpose,
    /// Whether each file is read, whatever its stamp.
    pub(crate) verifies: bool,
}

/// For all but the first, the store gets the content of each file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Compare,
    /// A checkpoint that has everything, or is refused.
    Named,
    /// One that leaves out the largest new files if it must, so that one vast file stops no agent.
    Unnamed,
    /// Likewise, for a restore. It may use the disk's reserve, and believes no saved copy that it needs.
    Undo,
}

pub(crate) struct Scanned {
    pub(crate) listing: Listing,
    pub(crate) root: Id,
    pub(crate) stored_bytes: u64,
    pub(crate) folder_mode: Option<u32>,
}

/// What is left to do about an entry.
#[derive(Clone, Copy, PartialEq)]
enum Todo {
    Look,
    Read(Care),
    Nothing,
    /// It has gone.
    Forget,
}

impl Scan<'_> {
    /// The store gets the listing as its latest, but the catalog is not written.
    pub(crate) fn run(&self, workspace: &Workspace, store: &mut Store) -> io::Result<Scanned> {
        let intake = Intake::new(store, workspace.overseer);
        if matches!(self.purpose, Purpose::Named | Purpose::Unnamed) {
            intake.leave_a_reserve();
        }
        let folder = workspace.root()?;
        let folder_mode =
            folder.as_ref().map(File::metadata).transpose()?.map(|it| it.mode() & 0o7777);
        let listing = match folder {
            Some(folder) => self.list(workspace, &folder, store, &intake)?,
            None => Listing::default(),
        };
        let is_undo = self.purpose == Purpose::Undo;
        let care = if self.verifies || is_undo { Care::Check } else { Care::Trust };
        let root = intake.put_list(&listing.0, care)?;
        let drafts = intake.finish()?;
        let stored_bytes = store.take(drafts)?;
        store.catalog.latest = Some(root.into());
        Ok(Scanned { listing, root, stored_bytes, folder_mode })
    }

    fn saves(&self) -> bool {
        self.purpose != Purpose::Compare
    }

    fn list(
        &self,
        workspace: &Workspace,
        folder: &File,
        store: &Store,
        intake: &Intake,
    ) -> io::Result<Listing> {
        let overseer = workspace.overseer;
        let device = folder.metadata()?.dev();
        let examiner = Examiner::new(overseer, store.clock(device), self.saves().then_some(intake));
        let (sender, batches) = mpsc::channel();
        let (batches, cursor) = (Mutex::new(batches), || Cursor::new(folder));
        let look_at_each = || {
            let (mut found, mut cursor) = (Vec::new(), cursor());
            for (mut entry, todo) in batches.lock().iter().flatten() {
                if todo != Todo::Look || examiner.look(&mut cursor, &mut entry)? {
                    found.push((entry, todo));
                }
            }
            io::Result::Ok(found)
        };
        // Listing the names is the shorter half, so that thread also reads the latest listing.
        let list_names = || {
            let unreadable = names::list(workspace, folder, self, &examiner, sender)?;
            // Without it, every file is read.
            let latest = store.catalog.latest.and_then(|root| store.list(root).ok());
            io::Result::Ok((unreadable, Listing(latest.unwrap_or_default())))
        };
        let (listed, found) = parallel::both(list_names, look_at_each);
        let ((unreadable, latest), mut found) = (listed?, found?);
        let (mut earlier, mut held) = (latest.in_order(), self.against.map(Listing::in_order));
        for (entry, todo) in found.iter_mut().filter(|(_, todo)| *todo == Todo::Look) {
            let held = held.as_mut().and_then(|find| find(&entry.path)).map(|it| &it.content);
            *todo = self.judge(entry, earlier(&entry.path), held, store);
        }
        unreadable.into_iter().try_for_each(|folder| names::give_up(&mut found, folder))?;
        found.retain(|(_, todo)| *todo != Todo::Forget);
        if matches!(self.purpose, Purpose::Unnamed | Purpose::Undo) {
            budget::trim(&mut found, store);
        }
        if self.saves() {
            budget::check(&found, store.budget())?;
        }

        let mut unread =
            Vec::from_iter(found.iter_mut().filter(|it| matches!(it.1, Todo::Read(_))));
        overseer.begin(Stage::Reading, unread.iter().map(|it| it.0.content.len()).sum());
        parallel::for_each(&mut unread, cursor, |cursor, (entry, todo)| {
            if let Todo::Read(care) = *todo
                && !examiner.read(cursor, entry, care)?
            {
                *todo = Todo::Forget;
            }
            Ok(())
        })?;
        let present = found.into_iter().filter(|(_, todo)| *todo != Todo::Forget);
        Ok(Listing(present.map(|(entry, _)| entry).collect()))
    }

    /// Gives a file the hash that it is likely to have, and says whether that will do. `earlier` is its
    /// entry in the latest listing, and `held` its content in the checkpoint that it is held against.
    fn judge(
        &self,
        entry: &mut Entry,
        earlier: Option<&Entry>,
        held: Option<&Content>,
        store: &Store,
    ) -> Todo {
        match &mut entry.content {
            Content::File { len, .. }
                if self.sieve.max_file_bytes.is_some_and(|most| *len > most)
                    && held.is_none_or(|it| it.reason().is_some())
                    && !is_in_repository(&entry.path) =>
            {
                *entry = Entry::left_out(std::mem::take(&mut entry.path), Reason::TooLarge);
                Todo::Nothing
            }
            Content::File { len, id, .. } => {
                let earlier = earlier.filter(|it| it.content.len() == *len);
                *id = earlier.and_then(|it| it.content.object()).unwrap_or_default().0;
                let is_known = earlier
                    .is_some_and(|it| it.stamp.is_some() && it.stamp == entry.stamp)
                    && (!self.saves() || store.objects.contains(*id));
                // Its saved copy may soon be the only one.
                let is_at_risk = self.purpose == Purpose::Undo && held != Some(&entry.content);
                match (self.verifies || is_at_risk, is_known) {
                    (true, _) => Todo::Read(Care::Check),
                    (false, false) => Todo::Read(Care::Trust),
                    (false, true) => Todo::Nothing,
                }
            }
            _ => Todo::Nothing,
        }
    }
}

//! Creating, listing and deleting a folder's checkpoints.

mod diff;
mod restore;

use std::io;

use eip_spec::types::{Checkpoint, XCheckpointCreate, XCheckpointSaved};

use crate::Workspace;
use crate::listing::Listing;
use crate::scan::{Purpose, Scan, Scanned};
use crate::store::Store;
use crate::store::catalog::{Record, check_name};

const MAX_NAMED_OMISSIONS: usize = 100;

impl Workspace<'_> {
    /// Saves the present. Without a name, it gives the latest checkpoint if nothing has changed since.
    pub fn create(&self, params: &XCheckpointCreate) -> io::Result<XCheckpointSaved> {
        let XCheckpointCreate { name, note, sieve, .. } = params;
        check_name(name.as_deref())?;
        let mut store = match self.existing_root() {
            // A command may have removed the folder, and that is a change like any other.
            Err(cause) if name.is_some() || self.catalog()?.is_none() => return Err(cause),
            _ => self.store()?,
        };
        store.catalog.check_free(name.as_deref().filter(|_| !params.replace))?;
        let purpose = if name.is_some() { Purpose::Named } else { Purpose::Unnamed };
        let scan = Scan { sieve, against: None, purpose, verifies: params.verify };
        let Scanned { listing, root, stored_bytes, folder_mode } = scan.run(self, &mut store)?;
        let mut record = Record::new(&listing, root, sieve.clone(), note.as_deref());
        (record.name, record.folder_mode) = (name.clone(), folder_mode);
        let checkpoint = add_unless_latest(&mut store, record, &listing);
        let evicted = store.commit(&[checkpoint.id], self.overseer)?;
        Ok(saved(checkpoint, &listing, stored_bytes, evicted))
    }

    /// The checkpoints, oldest first.
    pub fn list(&self) -> io::Result<Vec<Checkpoint>> {
        Ok(self.catalog()?.iter().flat_map(|it| &it.checkpoints).map(Record::describe).collect())
    }

    /// Deletes all of these, or none if one is unknown. No byte stays that only they held.
    pub fn delete(&self, checkpoints: &[String]) -> io::Result<()> {
        let Some(first) = checkpoints.first() else { return Ok(()) };
        let (mut store, _) = self.store_with(first)?;
        let ids = checkpoints.iter().map(|it| store.catalog.find(it).map(|record| record.id));
        let ids: Vec<_> = ids.collect::<io::Result<_>>()?;
        store.catalog.checkpoints.retain(|record| !ids.contains(&record.id));
        store.purge(self.overseer)
    }
}

fn add_unless_latest(store: &mut Store, record: Record, listing: &Listing) -> Checkpoint {
    let is_same = |last: &&Record| {
        let has_same_files = || {
            last.listing == record.listing
                || last.bytes == record.bytes
                    && store
                        .list(last.listing)
                        .is_ok_and(|entries| Listing(entries).is_like(listing))
        };
        record.name.is_none() && !last.partial && last.sieve == record.sieve && has_same_files()
    };
    match store.catalog.checkpoints.last().filter(is_same) {
        Some(last) => last.describe(),
        None => store.catalog.add(record).describe(),
    }
}

pub(crate) fn saved(
    checkpoint: Checkpoint,
    listing: &Listing,
    stored_bytes: u64,
    evicted: u64,
) -> XCheckpointSaved {
    // What nobody asked to leave out matters most.
    let (chosen, others): (Vec<_>, Vec<_>) =
        (listing.0.iter().filter_map(|it| it.content.reason()))
            .zip(listing.left_out())
            .partition(|(reason, _)| reason.is_chosen());
    let left_out = others.into_iter().chain(chosen).map(|(_, remark)| remark);
    XCheckpointSaved::new(
        checkpoint,
        left_out.take(MAX_NAMED_OMISSIONS).collect(),
        stored_bytes,
        evicted,
        0,
    )
}

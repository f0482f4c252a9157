//! A checkpoint as one file: a pack of all that it holds, whose label is its record.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, Write};

use eip_spec::types::{ChangeReport, Stage, XCheckpointSaved};

use crate::apply::Applier;
use crate::compare::Change;
use crate::listing::{Listing, quoted};
use crate::store::catalog::{Record, check_name};
use crate::store::pack::{Objects, Writer, verify};
use crate::store::pages::{self, MAX_PAGE_BYTES};
use crate::store::{Care, Intake};
use crate::{Workspace, damaged, is_damage};

impl Workspace<'_> {
    /// Writes a checkpoint out. It fails, and names the file, if any part of it is damaged.
    pub fn export(&self, checkpoint: &str, out: &mut dyn Write) -> io::Result<()> {
        let (store, mut record) = self.store_with(checkpoint)?;
        let listing = self.listing(&store, &record)?;
        self.overseer.begin(Stage::Reading, listing.bytes());
        let (mut pack, mut packed) = (Writer::new(out), HashSet::new());
        record.listing = pages::write(&listing.0, |id, page| pack.add(id, page))?.into();
        for entry in &listing.0 {
            match entry.content.object() {
                Some((id, _)) if packed.insert(id) => (store.objects.open(id))
                    .and_then(|(source, len)| {
                        verify(id, pack.add_from(source, len, self.overseer)?)
                    })
                    .map_err(about(&entry.path))?,
                other => self.overseer.advance(other.unwrap_or_default().1),
            }
        }
        pack.finish(serde_json::to_vec(&record)?).map(drop)
    }

    /// Adds an exported checkpoint, which is not trusted. To `fork` is to fill the folder from it too.
    pub fn import(
        &self,
        bundle: File,
        name: Option<&str>,
        fork: bool,
    ) -> io::Result<XCheckpointSaved> {
        let (sent, record, listing) = open(bundle).map_err(|cause| match is_damage(&cause) {
            true => damaged(format_args!("the exported checkpoint cannot be used: {cause}")),
            false => cause,
        })?;
        check_name(name.or(record.name.as_deref()))?;
        if fork && self.root()?.is_some() && self.real.read_dir()?.next().is_some() {
            let why = "is not empty, and a fork needs a folder that is; name another";
            return Err(io::Error::new(ErrorKind::DirectoryNotEmpty, why));
        }
        let mut store = self.store()?;
        // An earlier fork into this folder may have the name.
        let is_free = |name: &String| !fork || store.catalog.find(name).is_err();
        let name = name.map(String::from).or(record.name.filter(is_free));
        store.catalog.check_free(name.as_deref())?;

        self.overseer.begin(Stage::Reading, listing.bytes());
        let intake = Intake::new(&store, self.overseer);
        intake.leave_a_reserve();
        for entry in &listing.0 {
            let Some((id, _)) = entry.content.object() else { continue };
            self.overseer.proceed()?;
            intake.put_from(&sent, id).map_err(about(&entry.path))?;
        }
        let root = intake.put_list(&listing.0, Care::Check)?;
        let drafts = intake.finish()?;
        let stored_bytes = store.take(drafts)?;
        let mut own = Record::new(&listing, root, record.sieve, record.note.as_deref());
        (own.name, own.created_at, own.partial) = (name, record.created_at, record.partial);
        own.folder_mode = record.folder_mode;
        let checkpoint = store.catalog.add(own).describe();
        let evicted = store.commit(&[checkpoint.id], self.overseer)?;
        if fork {
            self.fill(&listing, record.folder_mode, &store.objects)?;
        }
        Ok(crate::history::saved(checkpoint, &listing, stored_bytes, evicted))
    }

    fn fill(&self, listing: &Listing, mode: Option<u32>, source: &Objects) -> io::Result<()> {
        let held = listing.0.iter().filter(|entry| entry.content.reason().is_none());
        let changes = Vec::from_iter(held.map(|entry| Change::new(&entry.path, None, Some(entry))));
        let mut report = ChangeReport::default();
        let applier = Applier { workspace: self, source, keeps_times: true, is_durable: false };
        applier.apply(&changes, mode, &mut report)?;
        let Some(first) = report.failed.first() else { return Ok(()) };
        Err(io::Error::other(format!(
            "has the checkpoint, but lacks {} of its paths, such as {}: {}; restore it to finish",
            report.failed.len(),
            quoted(first.relative_path.as_bytes()),
            first.reason,
        )))
    }
}

fn open(bundle: File) -> io::Result<(Objects, Record, Listing)> {
    let (sent, label) = Objects::received(bundle)?;
    let record: Record =
        serde_json::from_slice(&label).map_err(|_| damaged("its record is damaged"))?;
    let listing = Listing(pages::read(record.listing.into(), &|id| sent.read(id, MAX_PAGE_BYTES))?);
    listing.check().map(|()| (sent, record, listing))
}

fn about(path: &[u8]) -> impl Fn(io::Error) -> io::Error {
    move |cause| match is_damage(&cause) {
        true => damaged(format_args!("{}: {cause}", quoted(path))),
        false => cause,
    }
}

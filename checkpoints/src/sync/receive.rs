//! The destination's part in a sync: save what is about to go, and make the changes.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::time::UNIX_EPOCH;

use eip_spec::types::{ChangeReport, Sieve, Stage};
use serde::{Deserialize, Serialize};

use super::Wanted;
use crate::apply::{Applier, CHANGED_MEANWHILE};
use crate::compare::Change;
use crate::cursor::Cursor;
use crate::listing::{Content, Entry, Listing, ancestors, check_path, remark, total};
use crate::scan::Examiner;
use crate::store::catalog::Record;
use crate::store::pack::Objects;
use crate::store::{Care, Intake, Store};
use crate::{Workspace, damaged};

/// It is sent as it is declared.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Order {
    /// In the order of their paths.
    pub(super) changes: Vec<Change>,
    exclude: Vec<String>,
    respect_git_ignore: bool,
    /// A first copy keeps its times. Later ones are new, so that `make` sees them.
    keeps_times: bool,
    makes_root: bool,
}

impl Order {
    pub(super) fn new(
        changes: Vec<Change>,
        sieve: &Sieve,
        keeps_times: bool,
        makes_root: bool,
    ) -> Self {
        let (exclude, respect_git_ignore) = (sieve.exclude.clone(), sieve.respect_git_ignore);
        Self { changes, exclude, respect_git_ignore, keeps_times, makes_root }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.changes.is_empty() && !self.makes_root
    }

    /// One file for each content.
    pub(super) fn wanted(&self) -> Vec<Wanted> {
        let mut seen = HashSet::new();
        let first = |change: &Change| {
            let (id, len) = change.to()?.object()?;
            seen.insert(id).then(|| (change.path.clone().into(), len))
        };
        self.changes.iter().filter_map(first).collect()
    }
}

impl Workspace<'_> {
    pub(super) fn receive(&self, order: &Order, sent: &Objects) -> io::Result<ChangeReport> {
        order.changes.iter().try_for_each(|change| check_path(&change.path))?;
        if !order.changes.is_sorted_by(|one, next| one.path < next.path) {
            return Err(damaged("the changes are out of order"));
        }
        let mut report = ChangeReport::default();
        let mut store = self.store()?;
        let changes = self.save_what_goes(order, &mut store, &mut report)?;
        let applier = Applier {
            workspace: self,
            source: sent,
            keeps_times: order.keeps_times,
            is_durable: true,
        };
        applier.apply(&changes, None, &mut report).map(|()| report)
    }

    /// Gives the changes whose paths still hold what the plan saw there.
    fn save_what_goes(
        &self,
        order: &Order,
        store: &mut Store,
        report: &mut ChangeReport,
    ) -> io::Result<Vec<Change>> {
        let root = self.make_root()?;
        let going = order.changes.iter().filter_map(Change::from);
        self.overseer.begin(Stage::Reading, total(going.map(Content::len)));
        let intake = Intake::new(store, self.overseer);
        let examiner = Examiner::new(self.overseer, UNIX_EPOCH, Some(&intake));
        let mut cursor = Cursor::new(&root);
        let (mut changes, mut saved) = (Vec::new(), BTreeMap::<Vec<u8>, Entry>::new());
        for change in &order.changes {
            // To make an entry never replaces one, and a hidden path is refused later.
            if change.before.is_none() || self.is_hidden(&change.path) {
                changes.push(change.clone());
                continue;
            }
            let found = examiner.examine(&mut cursor, &change.path)?;
            let Some(found) = found
                .filter(|it| it.content.reason().is_none() && Some(&it.content) == change.from())
            else {
                report.failed.push(remark(&change.path, CHANGED_MEANWHILE));
                continue;
            };
            for folder in ancestors(&change.path) {
                if !saved.contains_key(folder) {
                    saved.extend(
                        examiner.examine(&mut cursor, folder)?.map(|it| (folder.into(), it)),
                    );
                }
            }
            changes.push(Change { before: Some((&found).into()), ..change.clone() });
            saved.insert(change.path.clone(), found);
        }
        if saved.is_empty() {
            return Ok(changes);
        }

        let listing = Listing(saved.into_values().collect());
        let list = intake.put_list(&listing.0, Care::Check)?;
        let drafts = intake.finish()?;
        store.take(drafts)?;
        let mut sieve = Sieve::new();
        (sieve.exclude, sieve.respect_git_ignore) =
            (order.exclude.clone(), order.respect_git_ignore);
        let mut record = Record::new(&listing, list, sieve, Some("what a sync replaced"));
        record.partial = true;
        let undo = store.catalog.add(record).id;
        store.commit(&[undo], self.overseer)?;
        report.undo = Some(undo);
        Ok(changes)
    }
}

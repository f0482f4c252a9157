//! Going back to a checkpoint.

use std::io;

use eip_spec::types::{ChangeReport, XCheckpointRestore};

use crate::Workspace;
use crate::apply::Applier;
use crate::compare::{
    Change, Chosen, Comparison, compare, is_alive, spare_repositories, with_parents,
};
use crate::listing::{Content, Listing, Reason, remark};
use crate::scan::{Purpose, Scan, Scanned};
use crate::store::catalog::Record;

impl Workspace<'_> {
    /// Saves the present, and then changes each path that differs. To finish one that was cut short, run
    /// it again.
    pub fn restore(&self, params: &XCheckpointRestore) -> io::Result<ChangeReport> {
        let chosen = Chosen::new(&params.selection, &self.real)?;
        let (mut store, record) = self.store_with(&params.checkpoint)?;
        let target = self.listing(&store, &record)?;
        target.check()?;
        let until = params.until.as_ref().map(|it| self.listing(&store, store.catalog.find(it)?));
        let until = until.transpose()?;

        let mut sieve = record.sieve.clone();
        sieve.exclude.extend_from_slice(&params.selection.exclude);
        let scan = Scan {
            sieve: &sieve,
            against: Some(&target),
            purpose: if params.dry_run { Purpose::Compare } else { Purpose::Undo },
            verifies: params.verify,
        };
        let Scanned { listing: present, root, folder_mode, .. } = scan.run(self, &mut store)?;

        let mut report = ChangeReport::default();
        let Comparison { mut changes, unknown } = compare(&present, &target, &chosen)?;
        changes.retain(|change| change.after.is_some() || !record.partial);
        if let Some(until) = &until {
            changes.retain(|change| until.content(&change.path) != change.to());
        }
        report.passed_over =
            spare_repositories(&mut changes, Some(&chosen), |it| is_alive(&present, it));
        if let Some(until) = &until {
            spare_later_work(&mut changes, until, &mut report);
        }
        unknown.iter().for_each(|change| explain(change, &mut report));
        let changes = with_parents(changes, &present, &target);

        if params.dry_run || changes.is_empty() {
            report.changes = changes.iter().map(Change::describe).collect();
            return store.commit(&[], self.overseer).map(|_| report);
        }
        let note = format!("before restoring {}", record.title());
        let mut undo = Record::new(&present, root, sieve, Some(&note));
        undo.folder_mode = folder_mode;
        let undo = store.catalog.add(undo).id;
        store.commit(&[undo, record.id], self.overseer)?;
        report.undo = Some(undo);
        // Both checkpoints are on disk, so a power cut loses nothing.
        let applier = Applier {
            workspace: self,
            source: &store.objects,
            keeps_times: false,
            is_durable: false,
        };
        applier.apply(&changes, record.folder_mode, &mut report).map(|()| report)
    }
}

fn spare_later_work(changes: &mut Vec<Change>, until: &Listing, report: &mut ChangeReport) {
    let has_changed_since = |change: &mut Change| until.content(&change.path) != change.from();
    let later = changes.extract_if(.., has_changed_since);
    report
        .failed
        .extend(later.map(|change| remark(&change.path, "it has been changed again since")));
}

/// For a path that the present or the checkpoint leaves out.
fn explain(change: &Change, report: &mut ChangeReport) {
    let Some(reason) = change.reason() else { return };
    let is_wanted = change.to().is_some_and(|it| it.reason().is_none());
    match change.from().and_then(Content::reason) {
        Some(now) if is_wanted && !now.is_chosen() && now != Reason::Hidden => {
            let why = format!("what is there now cannot be saved first: {}", now.in_words());
            report.failed.push(remark(&change.path, why));
        }
        _ => report.passed_over.push(remark(&change.path, reason.in_words())),
    }
}

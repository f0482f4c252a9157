//! The `x.checkpoint.*` and `x.sync.*` methods. The work itself is that of `eip_checkpoints`.

mod parcels;
mod site;

use std::io::{self, Read};

use eip_spec::types::*;

use self::parcels::Wrapper;
pub(crate) use self::parcels::{Parcels, release, spool};
use self::site::Site;
use crate::base::Outcome;
use crate::base::page::Budget;
use crate::methods::Op;

/// The longest list of files that a pull may ask for.
const MAX_WANTED_BYTES: u64 = 512 << 20;

pub(crate) fn create(op: &Op, params: XCheckpointCreate) -> Outcome<XCheckpointSaved> {
    let site = Site::at(op, &params.path)?.unless_vast(params.any_folder)?;
    if params.replace {
        site.check_writable()?;
    }
    let running = op.common().members().iter().map(|session| session.running().len() as u64).sum();
    let mut saved = site.work(|workspace| workspace.create(&params))?;
    saved.running_commands = running;
    Ok(that_fits(op, saved))
}

pub(crate) fn list(op: &Op, params: XCheckpointList) -> Outcome<XCheckpointListResult> {
    let all = Site::at(op, &params.path)?.work(|workspace| workspace.list())?;
    let (mut budget, mut page) = (Budget::of_a_reply(op.limits()), Vec::new());
    for checkpoint in all.into_iter().filter(|it| it.id > params.after) {
        if !budget.admit(&checkpoint)? {
            return Ok(XCheckpointListResult::new(page, true));
        }
        page.push(checkpoint);
    }
    Ok(XCheckpointListResult::new(page, false))
}

pub(crate) fn delete(op: &Op, params: XCheckpointDelete) -> Outcome<XDone> {
    let site = Site::at(op, &params.path)?;
    site.check_writable()?;
    site.work(|workspace| workspace.delete(&params.checkpoints))?;
    Ok(XDone::new())
}

pub(crate) fn diff(op: &Op, params: XCheckpointDiff) -> Outcome<XCheckpointDiffResult> {
    Site::at(op, &params.path)?.work(|workspace| {
        let mut patch = Wrapper::new(op);
        let report = workspace.diff(&params, &mut patch)?;
        let patch = params.patch.map(|_| patch.finish()).transpose()?;
        Ok(XCheckpointDiffResult::new(wrap(op, &report)?, patch))
    })
}

pub(crate) fn restore(op: &Op, params: XCheckpointRestore) -> Outcome<XReported> {
    let site = Site::at(op, &params.path)?;
    site.work(|workspace| wrap(op, &workspace.restore(&params)?)).map(XReported::new)
}

pub(crate) fn export(op: &Op, params: XCheckpointExport) -> Outcome<XPacked> {
    let site = Site::at(op, &params.path)?;
    site.work(|workspace| pack(op, |out| workspace.export(&params.checkpoint, out)))
}

pub(crate) fn import(op: &Op, params: XCheckpointImport) -> Outcome<XCheckpointSaved> {
    let (bundle, _charged) = parcels::unwrap(op, params.bundle)?;
    let site = Site::at(op, &params.path)?.unless_vast(params.any_folder)?;
    let saved =
        site.work(|workspace| workspace.import(bundle, params.name.as_deref(), params.fork))?;
    Ok(that_fits(op, saved))
}

pub(crate) async fn progress(
    op: Op,
    params: XCheckpointProgress,
) -> Outcome<XCheckpointProgressResult> {
    let progress = op.resources.progress.lock().get(&params.target_operation_id).cloned();
    Ok(XCheckpointProgressResult::new(progress))
}

pub(crate) fn list_for_sync(op: &Op, params: XSyncList) -> Outcome<XPacked> {
    let site = Site::at(op, &params.path)?.unless_vast(params.any_folder)?;
    site.work(|workspace| pack(op, |out| workspace.describe(&params.sieve, &params.known, out)))
}

pub(crate) fn fetch_for_sync(op: &Op, params: XSyncFetch) -> Outcome<XPacked> {
    let (list, _charged) = parcels::unwrap(op, params.wanted)?;
    Site::at(op, &params.path)?.work(|workspace| {
        let mut wanted = Vec::new();
        list.take(MAX_WANTED_BYTES).read_to_end(&mut wanted)?;
        pack(op, |out| workspace.gather(&wanted, out))
    })
}

pub(crate) fn apply_sync(op: &Op, params: XSyncApply) -> Outcome<XReported> {
    let (order, _charged) = parcels::unwrap(op, params.order)?;
    let site = Site::at(op, &params.path)?;
    site.work(|workspace| wrap(op, &workspace.obey(order)?)).map(XReported::new)
}

fn wrap(op: &Op, report: &ChangeReport) -> io::Result<Parcel> {
    let mut parcel = Wrapper::new(op);
    serde_json::to_writer(&mut parcel, report)?;
    parcel.finish()
}

fn pack(op: &Op, write: impl FnOnce(&mut Wrapper) -> io::Result<()>) -> io::Result<XPacked> {
    let mut parcel = Wrapper::new(op);
    write(&mut parcel)?;
    parcel.finish().map(XPacked::new)
}

/// Names only as many of the paths that are left out as a reply has room for.
fn that_fits(op: &Op, mut saved: XCheckpointSaved) -> XCheckpointSaved {
    let mut budget = Budget::of_a_reply(op.limits()).beside(&saved.checkpoint);
    saved.left_out.retain(|entry| budget.admit(entry).unwrap_or(false));
    saved
}

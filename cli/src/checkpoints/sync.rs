//! `eip sync`.

use anyhow::{Result, bail};
use envd_client::Session;
use envd_client::spec::types::ChangeReport;

use super::report::{Gauge, Outcome, undo_arguments};
use crate::args::checkpoint::Sync;
use crate::copy::{ONE_SIDE, Side};
use crate::output::complain;

pub(crate) async fn sync(session: &Session, args: Sync, json: bool) -> Result<u8> {
    let (gauge, mut sync) = (Gauge::new(), session.folder_sync());
    sync.sieve(args.leaving.sieve())
        .any_folder(args.leaving.any_folder)
        .on_progress(gauge.listener());
    sync.delete(args.delete).force(args.force).pull_git(args.git).dry_run(args.dry_run);
    let sides =
        (Side::parse(session, &args.source).await?, Side::parse(session, &args.destination).await?);
    let (here, there, is_push) = match sides {
        (Side::Here(here), Side::There(there)) => (here, there, true),
        (Side::There(there), Side::Here(here)) => (here, there, false),
        (Side::There(_), Side::There(_)) => bail!("one side must be on this machine, with no `:`"),
        _ => bail!(ONE_SIDE),
    };
    let (on, folder) =
        if is_push { ("", there.as_str().into()) } else { ("--on local ", here.to_string_lossy()) };
    let tell = async |report: ChangeReport| {
        gauge.clear();
        let undo = undo_arguments(&report, &folder)
            .map(|it| format!("to get back what it replaced: eip {on}{it}"));
        let outcome = Outcome { undo, report: &report, is_dry_run: args.dry_run };
        let code = outcome.print("synced", json).await?;
        advise(&report);
        anyhow::Ok(code)
    };
    let mut watch = match (args.watch, is_push) {
        (false, true) => return tell(sync.push(&here, &there).await?).await,
        (false, false) => return tell(sync.pull(&there, &here).await?).await,
        (true, true) => sync.keep_pushing(&here, &there).await?,
        (true, false) => sync.keep_pulling(&there, &here).await?,
    };
    loop {
        tell(watch.next().await?).await?;
    }
}

fn advise(report: &ChangeReport) {
    let advice = [
        ("side", "make the two alike by hand, or let the source win with --force"),
        ("no sync put it", "--delete removes what the source has deleted"),
    ];
    for (sign, advice) in advice {
        if report.failed.iter().chain(&report.passed_over).any(|it| it.reason.contains(sign)) {
            complain(advice);
        }
    }
}

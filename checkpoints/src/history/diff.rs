//! What has changed since a checkpoint.

use std::io::{self, Read, Write};

use eip_files::in_words;
use eip_spec::types::{ChangeReport, Stage, XCheckpointDiff};

use crate::Workspace;
use crate::compare::{Change, Chosen, Comparison, compare, is_alive, spare_repositories};
use crate::cursor::Cursor;
use crate::listing::{Content, Id, remark, total};
use crate::patch::{Blob, FileDiff, LINK_MODE, git_mode};
use crate::scan::{Purpose, Scan};
use crate::store::pack::Objects;

/// Both versions of a file are in memory while they are compared.
const MAX_FILE_BYTES: u64 = 64 << 20;

impl Workspace<'_> {
    /// Compares, and writes the patch if one is asked for.
    pub fn diff(
        &self,
        params: &XCheckpointDiff,
        patch: &mut dyn Write,
    ) -> io::Result<ChangeReport> {
        let chosen = Chosen::new(&params.selection, &self.real)?;
        let (mut store, record) = self.store_with(&params.from)?;
        let before = self.listing(&store, &record)?;
        let (after, is_after_partial) = match &params.to {
            Some(to) => {
                let later = store.catalog.find(to)?;
                (self.listing(&store, later)?, later.partial)
            }
            None => {
                let mut sieve = record.sieve.clone();
                sieve.exclude.extend_from_slice(&params.selection.exclude);
                let scan = Scan {
                    sieve: &sieve,
                    against: Some(&before),
                    purpose: Purpose::Compare,
                    verifies: params.verify,
                };
                let present = scan.run(self, &mut store)?.listing;
                store.commit(&[], self.overseer)?;
                (present, false)
            }
        };

        let Comparison { mut changes, unknown } = compare(&before, &after, &chosen)?;
        changes.retain(|it| {
            (it.before.is_some() || !record.partial) && (it.after.is_some() || !is_after_partial)
        });
        let mut report = ChangeReport::default();
        report.passed_over = match params.patch {
            // Git takes no patch for its own files.
            Some(_) => spare_repositories(&mut changes, None, |_| true),
            None => spare_repositories(&mut changes, Some(&chosen), |it| is_alive(&after, it)),
        };
        let unknown =
            unknown.iter().filter_map(|it| Some(remark(&it.path, it.reason()?.in_words())));
        report.passed_over.extend(unknown);
        report.changes = changes.iter().map(Change::describe).collect();
        if params.count_lines || params.patch.is_some() {
            self.spell_out(&changes, &store.objects, params, patch, &mut report)?;
        }
        Ok(report)
    }

    fn spell_out(
        &self,
        changes: &[Change],
        saved: &Objects,
        params: &XCheckpointDiff,
        out: &mut dyn Write,
        report: &mut ChangeReport,
    ) -> io::Result<()> {
        let size =
            |change: &Change| total(change.from().into_iter().chain(change.to()).map(Content::len));
        self.overseer.begin(Stage::Reading, total(changes.iter().map(size)));
        let root = self.root()?.filter(|_| params.to.is_none());
        let mut present = root.as_ref().map(Cursor::new);
        let mut room = params.patch_bytes.unwrap_or(u64::MAX);
        for (at, change) in changes.iter().enumerate() {
            self.overseer.proceed()?;
            self.overseer.advance(size(change));
            let path = &change.path;
            if room == 0 {
                report
                    .failed
                    .push(remark(path, "the patch is at its size limit, and ends before it"));
                break;
            }
            let blobs = blob(change.from(), |id| saved.read(id, MAX_FILE_BYTES)).and_then(|old| {
                let read = |id| match &mut present {
                    Some(cursor) => read_present(cursor, path),
                    None => saved.read(id, MAX_FILE_BYTES),
                };
                Ok((old, blob(change.to(), read)?))
            });
            let (old, new) = match blobs {
                Ok(blobs) => blobs,
                Err(cause)
                    if cause.kind() == io::ErrorKind::FileTooLarge && params.patch.is_none() =>
                {
                    continue;
                }
                Err(cause) => {
                    report.failed.push(remark(path, in_words(&cause)));
                    continue;
                }
            };
            let diffs =
                if old == new { Vec::new() } else { FileDiff::between(old.as_ref(), new.as_ref()) };
            let counts: Option<Vec<_>> = diffs.iter().map(FileDiff::counts).collect();
            if let Some(counts) = counts.filter(|_| old.is_some() || new.is_some()) {
                let line = &mut report.changes[at];
                [line.added_lines, line.removed_lines] =
                    [0, 1].map(|at| Some(counts.iter().map(|it| it[at]).sum()));
            }
            let Some(kind) = params.patch else { continue };
            if diffs.is_empty() && !is_implied(change, &changes[at..]) {
                report
                    .passed_over
                    .push(remark(path, "a patch holds no empty folder, and no such mode"));
            }
            let mut text = Vec::new();
            diffs.iter().try_for_each(|diff| diff.write(path, kind, &mut text))?;
            room = room.saturating_sub(text.len() as u64);
            out.write_all(&text)?;
        }
        Ok(())
    }
}

fn blob(
    content: Option<&Content>,
    read: impl FnOnce(Id) -> io::Result<Vec<u8>>,
) -> io::Result<Option<Blob>> {
    Ok(match content {
        Some(&Content::File { len, .. }) if len > MAX_FILE_BYTES => {
            let why = "it is over 64 MiB, which is too large for a patch";
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
        }
        Some(&Content::File { mode, id, .. }) => {
            Some(Blob { mode: git_mode(mode), bytes: read(id)? })
        }
        Some(Content::Link(target)) => Some(Blob { mode: LINK_MODE, bytes: target.clone() }),
        _ => None,
    })
}

fn read_present(cursor: &mut Cursor, path: &[u8]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    cursor.open_file(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}

/// Whether a folder comes or goes with something that is in it.
fn is_implied(change: &Change, later: &[Change]) -> bool {
    let inside = [&change.path[..], b"/"].concat();
    let first = later.get(later.partition_point(|it| it.path < inside));
    change.before.is_some() != change.after.is_some()
        && first.is_some_and(|it| it.path.starts_with(&inside))
}

//! `file.search`.
//!
//! Every core counts matches, file by file in the order of the walk, until the page is known to be
//! covered. Only the files on the page are then read again for their lines. So memory follows the
//! page, and not the offset or the tree.

use std::fs;
use std::num::NonZero;
use std::sync::LazyLock;

use eip_spec::ErrorType;
use eip_spec::types::{FileKind, FilePath, FileSearch, FileSearchResult};
use parking_lot::Mutex;

use super::Operand;
use super::glob::Glob;
use super::line_search::LineSearch;
use super::walk;
use crate::Outcome;
use crate::page::Budget;
use crate::session::Op;
use eip_walk::{Options, Walk};

static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(8));

/// A file that has matches, and how many count.
type Hit = (FilePath, u64);

pub(crate) fn search(op: &Op, params: FileSearch) -> Outcome<FileSearchResult> {
    let lines = LineSearch::new(op, &params)?;
    let glob = Glob::new("include_pattern", &params.include_pattern)?;
    let root = Operand::target(op.fence(), "root", params.root.clone())?;
    // One more than the page tells whether there are more.
    let needed = params.offset.saturating_add(u64::from(params.max_results) + 1);
    let per_file = params.max_matches_per_file.map_or(needed, |most| needed.min(most.into()));

    let metadata = root.metadata()?;
    let (hits, unrepresentable) = if metadata.is_dir() {
        let FileSearch { include_hidden, respect_git_ignore, .. } = params;
        let ignore = walk::ignore_files(respect_git_ignore);
        let walk = walk::open(op, &root, Options { recursive: true, include_hidden, ignore })?;
        let files = Files { op, walk, root: &root, glob, params: &params, eligible: 0 };
        count_in_tree(files, &lines, needed, per_file)?
    } else if !metadata.is_file() {
        let refusal =
            root.refuse(ErrorType::InvalidParams, "is neither a folder nor a regular file");
        return Err(refusal.with_detail("not_searchable"));
    } else if glob.matches(params.root.path.file_name().unwrap_or_default()) {
        // Below a folder, a file that cannot be read is skipped. As the root, it is an error.
        root.open()?;
        (vec![(params.root.clone(), lines.counter(per_file)(&params.root)?)], 0)
    } else {
        (Vec::new(), 0)
    };

    let mut page = FileSearchResult::new(params.offset, false, unrepresentable);
    let (mut budget, mut to_skip) = (Budget::new(op.limits()), params.offset);
    for (path, count) in hits {
        let skipped = to_skip.min(count);
        to_skip -= skipped;
        let room = u64::from(params.max_results) - page.matches.len() as u64;
        let shown = skipped..count.min(skipped + room);
        page.has_more = shown.end < count;
        if !shown.is_empty() {
            lines.render(&path, shown, &mut |found| {
                let fits = budget.admit(&found)?;
                page.matches.extend(fits.then_some(found));
                page.has_more |= !fits;
                Ok(fits)
            })?;
        }
        if page.has_more {
            break;
        }
    }
    Ok(page)
}

/// The files to search, in order.
struct Files<'a> {
    op: &'a Op,
    walk: Walk,
    root: &'a Operand,
    glob: Glob,
    params: &'a FileSearch,
    eligible: u32,
}

impl Files<'_> {
    fn next(&mut self) -> Outcome<Option<FilePath>> {
        while let Some((relative, kind)) = walk::next_named(self.op, self.root, &mut self.walk)? {
            if kind != FileKind::File || !self.glob.matches(&relative) {
                continue;
            }
            let path = self.root.child(&relative)?;
            if let Some(most) = self.params.max_files
                && fs::metadata(path.as_str())
                    .is_ok_and(|info| info.len() <= self.params.max_file_bytes)
            {
                if self.eligible == most {
                    let cause = format_args!("has more than {most} files to search (max_files)");
                    return Err(self.root.refuse(ErrorType::QuotaExceeded, cause));
                }
                self.eligible += 1;
            }
            return Ok(Some(path));
        }
        Ok(None)
    }
}

/// Gives the first files that have `needed` matches between them, and the count of unusable names.
fn count_in_tree(
    files: Files,
    lines: &LineSearch,
    needed: u64,
    per_file: u64,
) -> Outcome<(Vec<Hit>, u64)> {
    struct Shared<'a> {
        files: Files<'a>,
        hits: Vec<Hit>,
        still_needed: u64,
    }
    let shared = Mutex::new(Shared { files, hits: Vec::new(), still_needed: needed });
    // Every file that is handed out is counted, so the hits never have a gap.
    let work = || {
        let mut count_matches = lines.counter(per_file);
        let mut count_all = || loop {
            let mut state = shared.lock();
            let next = if state.still_needed == 0 { None } else { state.files.next()? };
            drop(state);
            let Some(path) = next else { return Outcome::Ok(()) };
            if let count @ 1.. = count_matches(&path)? {
                let mut state = shared.lock();
                state.still_needed = state.still_needed.saturating_sub(count);
                state.hits.push((path, count));
            }
        };
        count_all().inspect_err(|_| shared.lock().still_needed = 0)
    };
    std::thread::scope(|scope| {
        // Where no thread can be had, this one does all the work.
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..*THREADS).filter_map(spawn).collect();
        let own = work();
        let joined = helpers
            .into_iter()
            .map(|helper| helper.join().unwrap_or_else(|_| Err(crate::dispatch::panicked())));
        joined.fold(own, Result::and)
    })?;
    let Shared { mut files, mut hits, .. } = shared.into_inner();
    // Too many files is an error even when the page fills before the excess is reached.
    while files.params.max_files.is_some() && files.next()?.is_some() {}
    hits.sort_unstable_by(|(one, _), (other, _)| one.path.cmp(&other.path));
    Ok((hits, files.walk.names_not_utf8()))
}

//! Changed paths, in few words.

use eip_spec::types::{ChangeKind, FileKind, PathChange, SkippedEntry};

/// How many paths a note names.
const MAX_NAMED: usize = 30;

fn is_folder(change: &PathChange) -> bool {
    change
        .after
        .as_ref()
        .or(change.before.as_ref())
        .is_some_and(|it| it.kind == FileKind::Directory)
}

pub(super) fn line(change: &PathChange) -> String {
    let slash = if is_folder(change) { "/" } else { "" };
    format!("{} {:.200}{slash}", change.kind, change.relative_path.escape_debug().to_string())
}

/// A folder that has come or gone stands for what is in it, unless that is little.
pub(super) fn summary(changes: &[PathChange]) -> String {
    let (mut lines, mut folded) = (Vec::new(), Vec::<std::ops::Range<usize>>::new());
    for (at, change) in changes.iter().enumerate() {
        folded.retain(|range| at < range.end);
        if folded.iter().any(|range| range.contains(&at)) {
            continue;
        }
        let [start, end] = ["/", "0"].map(|next| {
            let bound = format!("{}{next}", change.relative_path);
            changes.partition_point(|it| it.relative_path < bound)
        });
        if changes.len() > MAX_NAMED && change.kind != ChangeKind::Modified && start < end {
            lines.push(format!("{} with {} entries", line(change), end - start));
            folded.push(start..end);
        } else {
            lines.push(line(change));
        }
    }
    first_of(lines)
}

pub(super) fn remarks<'a>(
    heading: &str,
    all: impl IntoIterator<Item = &'a SkippedEntry>,
) -> Vec<String> {
    let spell = |it: &SkippedEntry| {
        format!("{:.200} ({})", it.relative_path.escape_debug().to_string(), it.reason)
    };
    let lines = Vec::from_iter(all.into_iter().map(spell));
    Vec::from_iter((!lines.is_empty()).then(|| format!("{heading}: {}", first_of(lines))))
}

fn first_of(mut lines: Vec<String>) -> String {
    if let more @ 1.. = lines.len().saturating_sub(MAX_NAMED) {
        lines.truncate(MAX_NAMED);
        lines.push(format!("and {more} more"));
    }
    lines.join(", ")
}

/// Puts one change of each `.git` in the place of all those in it. Even `git status` rewrites the index.
pub(super) fn fold_repositories(changes: &mut Vec<PathChange>) {
    changes.retain(|change| !change.relative_path.ends_with(".git/index"));
    for change in changes.iter_mut() {
        if let Some(at) = format!("/{}", change.relative_path).find("/.git/") {
            change.relative_path.truncate(at + ".git".len());
            change.kind = ChangeKind::Modified;
        }
    }
    changes.sort_by(|one, other| one.relative_path.cmp(&other.relative_path));
    changes.dedup_by(|next, first| next.relative_path == first.relative_path);
}

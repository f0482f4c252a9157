//! Holding a scan to its store's budget, before anything is read.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, ErrorKind};

use super::Todo;
use crate::listing::{Entry, Reason, names, quoted, total};
use crate::size_in_words;
use crate::store::Store;

/// A smaller file is never left out for its size.
const LARGE_BYTES: u64 = 64 << 10;

fn size(found: &[(Entry, Todo)]) -> u64 {
    total(found.iter().map(|(entry, _)| entry.content.len()))
}

/// If all will not fit, leaves out the largest files that the store lacks, until half is left for history.
pub(super) fn trim(found: &mut [(Entry, Todo)], store: &Store) {
    let mut size = size(found);
    if size <= store.budget() {
        return;
    }
    let is_new = |(id, len)| len >= LARGE_BYTES && !store.objects.contains(id);
    let mut new =
        Vec::from_iter(found.iter_mut().filter(|it| it.0.content.object().is_some_and(is_new)));
    new.sort_by_key(|(entry, _)| Reverse(entry.content.len()));
    for (entry, todo) in new {
        if size <= store.budget() / 2 {
            break;
        }
        size = size.saturating_sub(entry.content.len());
        (*entry, *todo) =
            (Entry::left_out(std::mem::take(&mut entry.path), Reason::OverBudget), Todo::Nothing);
    }
}

/// Refuses what could never fit.
pub(super) fn check(found: &[(Entry, Todo)], budget: u64) -> io::Result<()> {
    let size = size(found);
    if size <= budget {
        return Ok(());
    }
    let mut tops = HashMap::<_, u64>::new();
    for (entry, _) in found {
        let top = tops.entry(names(&entry.path).next()).or_default();
        *top = top.saturating_add(entry.content.len());
    }
    let (top, most) = tops.into_iter().max_by_key(|&(_, size)| size).unwrap_or_default();
    let why = format!(
        "holds {}, and its checkpoints may take {} (max_checkpoint_bytes); exclude what is large, \
         such as {} with {}",
        size_in_words(size),
        size_in_words(budget),
        quoted(top.unwrap_or_default()),
        size_in_words(most),
    );
    Err(io::Error::new(ErrorKind::QuotaExceeded, why))
}

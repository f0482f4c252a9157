//! A sorted list, as objects: a root names groups, a group names pages, and a page holds rows.
//!
//! Pages and groups end at paths that are chosen by their hash. So a change to one row changes one page and
//! one group, and two versions of a list share the rest.

use std::hash::{DefaultHasher, Hasher};
use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pack::{decode, encode};
use crate::damaged;
use crate::listing::{Entry, Id, MAX_ENTRIES};

/// How many rows a page has on average, and how many pages a group has.
const FAN: u64 = 64;
const MAX_ROWS: usize = 256;
/// Enough for that many links, with the longest paths and targets.
pub(crate) const MAX_PAGE_BYTES: u64 = 4 << 20;

pub(crate) trait Row: Serialize + DeserializeOwned {
    fn path(&self) -> &[u8];
}

impl Row for Entry {
    fn path(&self) -> &[u8] {
        &self.path
    }
}

/// Gives an object, with its hash checked.
pub(crate) type Fetch<'a> = &'a dyn Fn(Id) -> io::Result<Vec<u8>>;

/// Hands each object to `put`, and gives the hash of the root.
pub(crate) fn write<R: Row>(
    rows: &[R],
    mut put: impl FnMut(Id, &[u8]) -> io::Result<()>,
) -> io::Result<Id> {
    let mut put = |bytes: Vec<u8>| {
        let id = Id::of(&bytes);
        put(id, &bytes).map(|()| id)
    };
    let (mut groups, mut pages, mut start) = (Vec::new(), Vec::new(), 0);
    for (end, row) in (1..).zip(rows) {
        // Another hash in another release would only share fewer pages.
        let mut hasher = DefaultHasher::new();
        hasher.write(row.path());
        let lot = if end == rows.len() { 0 } else { hasher.finish() };
        if lot.is_multiple_of(FAN) || end - start == MAX_ROWS {
            pages.push(put(encode(&&rows[start..end]))?);
            start = end;
        }
        if lot.is_multiple_of(FAN * FAN) {
            groups.push(put(encode(&std::mem::take(&mut pages)))?);
        }
    }
    put(encode(&groups))
}

pub(crate) fn read<R: Row>(root: Id, fetch: Fetch) -> io::Result<Vec<R>> {
    let mut rows = Vec::<R>::new();
    for group in children(root, fetch)? {
        let pages = children(group, fetch)?;
        let mut is_sound = !pages.is_empty();
        for page in pages {
            let before = rows.len();
            rows.append(&mut decode(&fetch(page)?)?);
            // So no page can count twice, and a small list cannot unfold into a vast one.
            is_sound = (before + 1..=MAX_ENTRIES).contains(&rows.len())
                && rows[before.saturating_sub(1)..].is_sorted_by(|a, b| a.path() < b.path());
            if !is_sound {
                break;
            }
        }
        if !is_sound {
            return Err(damaged("its list of files is out of order, or too long"));
        }
    }
    Ok(rows)
}

/// The groups of a root, or the pages of a group.
pub(crate) fn children(id: Id, fetch: Fetch) -> io::Result<Vec<Id>> {
    decode(&fetch(id)?)
}

/// Every object of a list.
pub(crate) fn parts(root: Id, fetch: Fetch) -> io::Result<Vec<Id>> {
    let mut all = vec![root];
    for group in children(root, fetch)? {
        all.push(group);
        all.extend(children(group, fetch)?);
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::listing::Reason;

    fn row(number: u32) -> Entry {
        Entry::left_out(format!("{number:06}").into(), Reason::Hidden)
    }

    #[test]
    fn one_more_row_costs_a_few_objects() {
        let mut objects = HashMap::new();
        let mut store = |rows: &[Entry]| {
            let root = write(rows, |id, bytes| {
                objects.insert(id, bytes.to_vec());
                Ok(())
            });
            assert_eq!(read::<Entry>(root.unwrap(), &|id| Ok(objects[&id].clone())).unwrap(), rows);
            objects.len()
        };
        let mut rows: Vec<_> = (0..20_000).map(row).collect();
        let first = store(&rows[1..]);
        assert!(first > 200 && store(&rows) - first <= 5);
        rows.clear();
        store(&rows);
    }

    #[test]
    fn a_page_that_is_named_twice_is_refused() {
        let page = encode(&vec![row(1)]);
        let group = encode(&vec![Id::of(&page); 2]);
        let root = encode(&vec![Id::of(&group)]);
        let fetch = |id| {
            Ok([&page, &group, &root].into_iter().find(|it| Id::of(it) == id).unwrap().clone())
        };
        assert!(read::<Entry>(Id::of(&root), &fetch).is_err());
    }
}

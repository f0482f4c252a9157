//! A folder at one time. These types are stored as they are declared, so only add variants, and last.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use eip_spec::Sha256Digest;
use eip_spec::types::SkippedEntry;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::damaged;

pub(crate) const MAX_ENTRIES: usize = 2_000_000;
pub(crate) const MAX_PATH_BYTES: usize = 4096;

/// The SHA-256 of some bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Id(#[serde(with = "serde_bytes")] pub(crate) [u8; 32]);

impl Id {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl From<Sha256Digest> for Id {
    fn from(digest: Sha256Digest) -> Self {
        Self(digest.0)
    }
}

impl From<Id> for Sha256Digest {
    fn from(id: Id) -> Self {
        Self(id.0)
    }
}

/// All that makes two entries of one path differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Content {
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        len: u64,
        id: Id,
    },
    Link(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Nothing is known of it, or of what is in it.
    LeftOut(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reason {
    Excluded,
    Ignored,
    TooLarge,
    Hidden,
    Mounted,
    Special,
    Unreadable,
    Restless,
    OverBudget,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// Relative to the folder.
    #[serde(with = "serde_bytes")]
    pub(crate) path: Vec<u8>,
    pub(crate) content: Content,
    /// In nanoseconds since 1970.
    pub(crate) modified: i64,
    /// Any change to the file changes this. A file that is too new to say so has none.
    pub(crate) stamp: Option<[u8; 8]>,
}

/// In the byte order of their paths, so a folder comes before what is in it.
#[derive(Debug, Default)]
pub(crate) struct Listing(pub(crate) Vec<Entry>);

impl Content {
    pub(crate) fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    /// The hash and the length of a file.
    pub(crate) fn object(&self) -> Option<(Id, u64)> {
        match *self {
            Self::File { id, len, .. } => Some((id, len)),
            _ => None,
        }
    }

    pub(crate) fn len(&self) -> u64 {
        self.object().map_or(0, |(_, len)| len)
    }

    pub(crate) fn reason(&self) -> Option<Reason> {
        match *self {
            Self::LeftOut(reason) => Some(reason),
            _ => None,
        }
    }
}

impl Reason {
    /// Whether the user asked for it.
    pub(crate) fn is_chosen(self) -> bool {
        matches!(self, Self::Excluded | Self::Ignored | Self::TooLarge)
    }

    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::Excluded => "it is excluded",
            Self::Ignored => "Git ignores it",
            Self::TooLarge => "it is over the size limit",
            Self::Hidden => "it is private to the daemon or the sandbox",
            Self::Mounted => "another filesystem is mounted there",
            Self::Special => "it is a socket, a pipe or a device",
            Self::Unreadable => "it cannot be read",
            Self::OverBudget => "the store has no room for it (max_checkpoint_bytes)",
            Self::Restless => "it kept changing while it was read",
        }
    }
}

impl Entry {
    pub(crate) fn left_out(path: Vec<u8>, reason: Reason) -> Self {
        Self { path, content: Content::LeftOut(reason), modified: 0, stamp: None }
    }
}

impl Listing {
    pub(crate) fn get(&self, path: &[u8]) -> Option<&Entry> {
        self.0.binary_search_by(|entry| entry.path[..].cmp(path)).ok().map(|at| &self.0[at])
    }

    /// Like [`Self::get`], and quicker, for paths that are asked for in their order.
    pub(crate) fn in_order<'a>(&'a self) -> impl FnMut(&[u8]) -> Option<&'a Entry> {
        let mut rest = self.0.iter().peekable();
        move |path| {
            while rest.next_if(|entry| entry.path[..] < *path).is_some() {}
            rest.next_if(|entry| entry.path == path)
        }
    }

    pub(crate) fn content(&self, path: &[u8]) -> Option<&Content> {
        self.get(path).map(|entry| &entry.content)
    }

    /// The size of its files together.
    pub(crate) fn bytes(&self) -> u64 {
        total(self.0.iter().map(|entry| entry.content.len()))
    }

    pub(crate) fn left_out(&self) -> impl Iterator<Item = SkippedEntry> {
        self.0.iter().filter_map(|it| Some(remark(&it.path, it.content.reason()?.in_words())))
    }

    /// Whether the two differ in nothing but times.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let same =
            |(one, other): (&Entry, &Entry)| one.path == other.path && one.content == other.content;
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(same)
    }

    /// Refuses one from elsewhere that could put an entry outside its folder.
    pub(crate) fn check(&self) -> io::Result<()> {
        let mut checked = &[][..];
        for Entry { path, .. } in &self.0 {
            check_path(path)?;
            let (parent, _) = split(path);
            let is_in_a_folder = parent.is_empty()
                || parent == checked
                || self.content(parent).is_some_and(Content::is_folder);
            if !is_in_a_folder {
                return Err(refused(path, "it is below a link, or below no folder"));
            }
            checked = parent;
        }
        Ok(())
    }
}

pub(crate) fn check_path(path: &[u8]) -> io::Result<()> {
    if path.len() > MAX_PATH_BYTES || path.contains(&0) {
        return Err(refused(path, "it is no path that a file can have"));
    }
    match names(path).any(|name| matches!(name, b"" | b"." | b"..")) {
        true => Err(refused(path, "it could lead outside the folder")),
        false => Ok(()),
    }
}

fn refused(path: &[u8], why: &str) -> io::Error {
    damaged(format_args!("{} is refused: {why}", quoted(path)))
}

pub(crate) fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

/// The parent, which is empty for the root, and the name.
pub(crate) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let slash = path.iter().rposition(|&byte| byte == b'/');
    slash.map_or((&[], path), |at| (&path[..at], &path[at + 1..]))
}

/// The folders that lead to `path`, outermost first and without the root.
pub(crate) fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(at, _)| &path[..at])
}

/// Those, and then `path` itself.
pub(crate) fn way_to(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    ancestors(path).chain([path])
}

/// The outermost `.git` that `path` is, or is in. Some filesystems ignore case.
pub(crate) fn repository_of(path: &[u8]) -> Option<&[u8]> {
    way_to(path).find(|step| split(step).1.eq_ignore_ascii_case(b".git"))
}

pub(crate) fn is_in_repository(path: &[u8]) -> bool {
    repository_of(path).is_some_and(|repository| repository.len() < path.len())
}

pub(crate) fn as_path(path: &[u8]) -> &Path {
    OsStr::from_bytes(path).as_ref()
}

pub(crate) fn quoted(path: &[u8]) -> String {
    format!("{:?}", format!("{:.300}", String::from_utf8_lossy(path)))
}

pub(crate) fn remark(path: &[u8], why: impl Into<String>) -> SkippedEntry {
    SkippedEntry::new(String::from_utf8_lossy(path).into(), why.into())
}

/// A peer's numbers may be anything.
pub(crate) fn total(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(0, u64::saturating_add)
}

/// Goes through two listings in step. At least one of each pair is there.
pub(crate) fn side_by_side<'a>(
    one: &'a Listing,
    other: &'a Listing,
) -> impl Iterator<Item = (&'a [u8], Option<&'a Entry>, Option<&'a Entry>)> {
    let (mut one, mut other) = (one.0.iter().peekable(), other.0.iter().peekable());
    std::iter::from_fn(move || {
        let heads = [one.peek().copied(), other.peek().copied()];
        let path = heads.into_iter().flatten().map(|entry| &entry.path[..]).min()?;
        Some((path, one.next_if(|it| it.path == path), other.next_if(|it| it.path == path)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_that_leads_outside_is_refused_by_name() {
        let entry =
            |path: &str, content| Entry { content, ..Entry::left_out(path.into(), Reason::Hidden) };
        let file = |path| entry(path, Content::File { mode: 0, len: 0, id: Id::default() });
        let check = |last| {
            let link = entry("link", Content::Link("/".into()));
            Listing(vec![entry("folder", Content::Folder { mode: 0 }), link, file(last)]).check()
        };
        check("z").unwrap();
        for path in ["../x", "/x", "z/..", "z/", "z//y", "link/x", "missing/x", "", "z\0"] {
            let refusal = check(path).unwrap_err().to_string();
            assert!(refusal.starts_with(&format!("{path:?} is refused")), "{refusal}");
        }
    }
}

//! The paths at which a Session gets less than its view would give it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Confinement;
use super::placeholder::{Blank, is_blank_folder};
use crate::Error;

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Guard {
    /// It cannot be moved or removed, because it leads to something that is read-only.
    Pinned,
    /// Nor can it be changed. Where it is absent, this stands in for it.
    ReadOnly(Option<Blank>),
    /// It lies in a read-only folder, and the user has asked to write it.
    Writable,
    /// It cannot be opened or connected to.
    Hidden,
}

/// A folder comes before what is in it.
pub(super) struct Guards<'a> {
    confinement: &'a Confinement,
    all: BTreeMap<PathBuf, Guard>,
}

impl<'a> Guards<'a> {
    pub(super) fn new(confinement: &'a Confinement) -> Self {
        Self { confinement, all: BTreeMap::new() }
    }

    /// Its way is pinned, or it could be moved to a name that the next sandbox does not hide.
    pub(super) fn hide(&mut self, path: PathBuf) {
        for step in path.ancestors().skip(1) {
            if self.is_in_writable_grant(step) {
                self.all.entry(step.into()).or_insert(Guard::Pinned);
            }
        }
        self.all.insert(path, Guard::Hidden);
    }

    /// Keeps an absolute path meaning what it means now: its end is read-only, and its way is pinned.
    pub(super) fn protect(&mut self, path: &Path, blank: Option<Blank>) {
        let Route { way, end, is_whole } = Route::of(path);
        if self.is_unguarded(&end) || (blank.is_none() && !end.exists()) {
            return;
        }
        for step in way {
            if self.is_in_writable_grant(&step) && !self.is_unguarded(&step) {
                self.all.entry(step).or_insert(Guard::Pinned);
            }
        }
        if self.is_in_writable_grant(&end) {
            let blank = if is_whole { blank } else { Some(Blank::Folder) };
            self.all.insert(end, Guard::ReadOnly(blank));
        }
    }

    fn is_unguarded(&self, path: &Path) -> bool {
        self.confinement.unguarded.iter().any(|unguarded| path.starts_with(unguarded))
    }

    fn is_in_writable_grant(&self, path: &Path) -> bool {
        self.confinement.writable().any(|grant| path != grant && path.starts_with(grant))
    }

    pub(super) fn finish(self) -> Result<BTreeMap<PathBuf, Guard>, Error> {
        let is_covered = |path: &Path| {
            let mut above = path.ancestors().skip(1).filter_map(|folder| self.all.get(folder));
            above.any(|guard| matches!(guard, Guard::ReadOnly(_)))
        };
        let needed = (self.all.iter())
            .filter(|&(path, &guard)| guard == Guard::Hidden || !is_covered(path))
            .map(|(path, &guard)| (path.clone(), guard));
        let opened = self.confinement.unguarded.iter().filter(|path| is_covered(path));
        if let Some(absent) = opened.clone().find(|path| !path.exists()) {
            return Err(Error(format!(
                "{absent:?} is to be writable in a folder that is not; make it first, or allow the folder"
            )));
        }
        Ok(needed.chain(opened.map(|path| (path.clone(), Guard::Writable))).collect())
    }
}

/// What the kernel passes on its way along a path.
struct Route {
    /// Each folder and link, by its real path.
    way: Vec<PathBuf>,
    /// The real path of the last name, or of the first that is absent.
    end: PathBuf,
    is_whole: bool,
}

impl Route {
    fn of(path: &Path) -> Self {
        let names = |path: &Path| path.iter().rev().map(PathBuf::from).collect::<Vec<_>>();
        let mut rest = names(path);
        let mut way = Vec::new();
        let mut end = PathBuf::new();
        let mut links = 0;
        while let Some(name) = rest.pop() {
            if name == Path::new("..") {
                end.pop();
                continue;
            }
            end.extend(Some(name).filter(|name| name != Path::new(".")));
            match fs::read_link(&end) {
                Ok(target) if links < MAX_LINKS => {
                    links += 1;
                    way.push(end.clone());
                    end.pop();
                    rest.extend(names(&target));
                }
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => break,
                _ if is_blank_folder(&end) => break,
                _ => way.push(end.clone()),
            }
        }
        Self { way, end, is_whole: rest.is_empty() }
    }
}

/// Shows `visit` each entry below `top`, and enters the folders for which it says so.
///
/// It follows no link. What cannot be listed now is out of a Session's reach too.
pub(super) fn survey(top: &Path, mut visit: impl FnMut(&fs::DirEntry, fs::FileType) -> bool) {
    let mut folders = vec![top.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| visit(&entry, kind) && kind.is_dir()) {
                folders.push(entry.path());
            }
        }
    }
}

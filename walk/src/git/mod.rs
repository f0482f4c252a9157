//! What Git leaves out at one point of a walk.
//!
//! Paths here are absolute and real, so that the rules from above the root and from below it apply
//! in the same way.

pub mod config;
mod index;
mod patterns;
mod repository;
mod settings;

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::{fs, io};

use self::patterns::{Patterns, Subject};
use self::repository::{GitFolder, Repository, content, open};
use crate::Place;

/// Which of Git's rules a walk obeys. All but `Nothing` leave out `.git`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ignore {
    /// None of them.
    Nothing,
    /// The `.gitignore` files alone, of up to 1 MiB each, from the nearest folder that holds `.git` down.
    IgnoreFiles,
    /// All of them, so that the walk gives what `git ls-files --cached --others --exclude-standard`
    /// does. A submodule or a nested repository is walked by its own rules. Outside a repository,
    /// `.gitignore` files and the user's own list still apply.
    ///
    /// If Git ignores the root and tracks nothing in it, this is `GitBelowRoot`.
    Git,
    /// Like `Git`, without the patterns that ignore the root or a folder above it. Whoever names an
    /// ignored folder wants to see what it holds.
    GitBelowRoot,
}

pub(crate) struct Ignores {
    mode: Ignore,
    /// With a `/` at the end.
    root: Vec<u8>,
    /// One for each folder from the top of the repository down to the innermost open one.
    levels: Vec<Level>,
    /// The repositories that those belong to, each with the length of its top folder's path.
    repositories: Vec<(Repository, usize)>,
}

struct Level {
    /// The length of the folder's path, with its `/`.
    len: usize,
    patterns: Patterns,
    /// The rules of the folders above end here.
    is_top: bool,
    /// The folder is entered only for the tracked files in it.
    is_ignored: bool,
}

impl Ignores {
    /// Takes in the rules of the folders above `root`.
    pub(crate) fn above(root: &Path, mode: Ignore, place: &dyn Place) -> io::Result<Option<Self>> {
        if mode == Ignore::Nothing {
            return Ok(None);
        }
        let real = fs::canonicalize(root)?;
        let root = real.join("").into_os_string().into_vec();
        let mut ignores = Self { mode, root, levels: Vec::new(), repositories: Vec::new() };
        let top = real.ancestors().find(|folder| fs::symlink_metadata(folder.join(".git")).is_ok());
        if mode != Ignore::IgnoreFiles {
            let git = top.map(|top| GitFolder::of(top, place)).transpose()?.flatten();
            let top = top.unwrap_or(&real).join("");
            ignores.repositories.push((Repository::open(&top, git, place)?, top.as_os_str().len()));
        }
        let top_len = top.map_or(1, |top| top.join("").as_os_str().len());
        let root = ignores.root.clone();
        let folders: Vec<_> = (top_len..=root.len()).filter(|&len| root[len - 1] == b'/').collect();
        for len in folders {
            let folder = &root[..len];
            let is_ignored = len > top_len && ignores.judge_way_to_root(folder, place);
            let patterns = ignores.patterns_in(Some(OsStr::from_bytes(folder).as_ref()))?;
            ignores.levels.push(Level { len, patterns, is_top: false, is_ignored });
        }
        Ok(Some(ignores))
    }

    /// Whether a folder that is the root or leads to it stays ignored.
    fn judge_way_to_root(&mut self, folder: &[u8], place: &dyn Place) -> bool {
        let path = &folder[..folder.len() - 1];
        if self.mode == Ignore::IgnoreFiles || !self.is_ignored(path, true) {
            return false;
        }
        if self.mode == Ignore::Git && self.tracks(&self.root.clone(), place) {
            return true;
        }
        let subject = self.subject(true);
        for level in &mut self.levels {
            level.patterns.spare(Subject { path: &path[level.len..], ..subject });
        }
        if let Some((repository, len)) = self.repositories.last_mut()
            && let Some(path) = path.get(*len..)
        {
            repository.excludes.spare(Subject { path, ..subject });
        }
        false
    }

    /// `reached` leads to the folder, unless that is known to hold neither `.gitignore` nor `.git`.
    pub(crate) fn enter(
        &mut self,
        relative: &[u8],
        reached: Option<&Path>,
        place: &dyn Place,
    ) -> io::Result<()> {
        if relative.is_empty() {
            return Ok(());
        }
        let path = [&self.root, relative].concat();
        let patterns = self.patterns_in(reached)?;
        let top = Path::new(OsStr::from_bytes(&path));
        let mut is_top = false;
        // To Git, a folder with tracked files in it is no repository of its own, whatever it holds.
        if reached.is_some()
            && self.mode != Ignore::IgnoreFiles
            && let Some(git) = GitFolder::of(top, place)?
            && !self.tracks(&path, place)
        {
            self.repositories.push((Repository::open(top, Some(git), place)?, path.len()));
            is_top = true;
        }
        let is_ignored = !is_top && self.is_ignored(&path[..path.len() - 1], true);
        self.levels.push(Level { len: path.len(), patterns, is_top, is_ignored });
        Ok(())
    }

    pub(crate) fn leave(&mut self) {
        if self.levels.pop().is_some_and(|level| level.is_top) {
            self.repositories.pop();
        }
    }

    /// Judges an entry of the innermost open folder.
    pub(crate) fn leaves_out(
        &mut self,
        relative: &[u8],
        is_folder: bool,
        place: &dyn Place,
    ) -> bool {
        let mut path = [&self.root, relative].concat();
        if !self.is_ignored(&path, is_folder) || self.tracks(&path, place) {
            return false;
        }
        path.push(b'/');
        !(is_folder && self.tracks(&path, place))
    }

    fn is_ignored(&self, path: &[u8], is_folder: bool) -> bool {
        if self.levels.last().is_some_and(|level| level.is_ignored) {
            return true;
        }
        let top = self.levels.iter().rposition(|level| level.is_top).unwrap_or(0);
        let files = self.levels[top..].iter().rev().map(|level| (&level.patterns, level.len));
        let lists = self.repositories.last().map(|(repository, len)| (&repository.excludes, *len));
        let subject = self.subject(is_folder);
        let verdict = files.chain(lists).find_map(|(patterns, len)| {
            patterns.verdict(Subject { path: path.get(len..)?, ..subject })
        });
        verdict == Some(true)
    }

    /// All of a subject but its path.
    fn subject(&self, is_folder: bool) -> Subject<'static> {
        let ignores_case = self.repositories.last().is_some_and(|(last, _)| last.ignores_case);
        Subject { path: b"", is_folder, ignores_case }
    }

    fn tracks(&mut self, path: &[u8], place: &dyn Place) -> bool {
        (self.repositories.last_mut())
            .is_some_and(|(repository, len)| repository.tracks(&path[*len..], place))
    }

    fn patterns_in(&self, folder: Option<&Path>) -> io::Result<Patterns> {
        let max_bytes = match self.mode {
            Ignore::IgnoreFiles => 1 << 20,
            _ => repository::MAX_FILE_BYTES,
        };
        let mut patterns = Patterns::default();
        if let Some(folder) = folder {
            // Git follows no link to a `.gitignore`.
            patterns.add(&content(open(&folder.join(".gitignore"), libc::O_NOFOLLOW), max_bytes)?);
        }
        Ok(patterns)
    }
}

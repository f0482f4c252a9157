//! Which path each of the kernel's marks stands for.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use crate::sys::inotify::Mark;

/// Paths are relative to the watched one. Each change costs time by its own size, and not the tree's.
#[derive(Default)]
pub(super) struct Marks {
    paths: HashMap<Mark, PathBuf>,
    /// In this order, all that is in a folder comes right after it.
    by_path: BTreeMap<PathBuf, Mark>,
}

impl Marks {
    pub(super) fn path(&self, mark: Mark) -> Option<&Path> {
        self.paths.get(&mark).map(PathBuf::as_path)
    }

    pub(super) fn root(&self) -> Option<Mark> {
        self.by_path.get(Path::new("")).copied()
    }

    /// Gives the mark of another folder that had this path before.
    pub(super) fn insert(&mut self, mark: Mark, path: PathBuf) -> Option<Mark> {
        if let Some(moved_from) = self.paths.insert(mark, path.clone()) {
            self.by_path.remove(&moved_from);
        }
        let replaced = self.by_path.insert(path, mark)?;
        self.paths.remove(&replaced);
        Some(replaced)
    }

    /// Takes out `top` and all that is below it.
    pub(super) fn remove(&mut self, top: &Path) -> Vec<Mark> {
        let from_top = self.by_path.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
        let marks: Vec<_> =
            from_top.take_while(|(path, _)| path.starts_with(top)).map(|(_, &mark)| mark).collect();
        for path in marks.iter().filter_map(|mark| self.paths.remove(mark)) {
            self.by_path.remove(&path);
        }
        marks
    }
}

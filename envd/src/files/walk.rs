//! Walks a tree in the byte order of whole relative paths, reading no more of it than is asked for.

use std::fs;
use std::io;

use eip_spec::types::FileKind;
use globset::GlobSet;

use super::git_ignore::IgnoreStack;
use super::{Operand, operand};
use crate::session::Op;
use crate::{Outcome, sys};

#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub(super) recursive: bool,
    pub(super) include_hidden: bool,
    pub(super) respect_git_ignore: bool,
}

pub(super) struct Walk<'a> {
    op: &'a Op,
    root: &'a Operand,
    rules: Rules,
    /// What is left of each open folder, outermost first.
    folders: Vec<std::vec::IntoIter<Step>>,
    ignore: Option<IgnoreStack>,
    /// How many names were left out so far, because they are not UTF-8.
    pub(super) unrepresentable: u64,
    /// How many folders could not be entered.
    pub(super) unreadable: u64,
    /// Folders that are not to be entered.
    pub(super) pruned: GlobSet,
}

/// A folder takes two steps: `a` to list it, and `a/` to enter it. Sorting those among its siblings
/// gives `a`, `a-b`, `a/b`, `a0`.
struct Step {
    relative: String,
    kind: FileKind,
}

impl<'a> Walk<'a> {
    pub(super) fn new(op: &'a Op, root: &'a Operand, rules: Rules) -> Outcome<Self> {
        let ignore = rules.respect_git_ignore.then(|| IgnoreStack::new(root.path()));
        let mut walk = Self {
            op,
            root,
            rules,
            folders: Vec::new(),
            ignore,
            unrepresentable: 0,
            unreadable: 0,
            pruned: GlobSet::empty(),
        };
        walk.enter("").map_err(|cause| root.failed(cause))?;
        Ok(walk)
    }

    /// The next entry's relative path, and its kind without following a link.
    pub(super) fn next(&mut self) -> Outcome<Option<(String, FileKind)>> {
        while let Some(folder) = self.folders.last_mut() {
            match folder.next() {
                Some(step)
                    if step
                        .relative
                        .strip_suffix('/')
                        .is_some_and(|folder| self.pruned.is_match(folder)) => {}
                Some(step) if step.relative.ends_with('/') => {
                    self.op.check()?;
                    match self.enter(&step.relative) {
                        // That is no fault of the folder's, and skipping it would hide results.
                        Err(cause) if sys::is_out_of_descriptors(&cause) => {
                            return Err(self.root.failed(cause));
                        }
                        // What cannot be read below the root is passed over.
                        entered => self.unreadable += u64::from(entered.is_err()),
                    }
                }
                Some(Step { relative, kind }) => return Ok(Some((relative, kind))),
                None => {
                    self.folders.pop();
                    self.ignore.as_mut().map(IgnoreStack::leave);
                }
            }
        }
        Ok(None)
    }

    fn enter(&mut self, prefix: &str) -> io::Result<()> {
        let folder = self.op.fence().target(&self.root.path().join(prefix))?;
        let (mut steps, mut has_ignore_file) = (Vec::new(), false);
        for entry in fs::read_dir(&*folder)?.map_while(Result::ok) {
            let name = entry.file_name();
            has_ignore_file |= name == ".gitignore";
            let is_hidden = name.as_encoded_bytes().starts_with(b".");
            if is_hidden && (!self.rules.include_hidden || self.ignore.is_some() && name == ".git")
            {
                continue;
            }
            match (name.to_str(), entry.file_type()) {
                (Some(name), Ok(kind)) => steps
                    .push(Step { relative: [prefix, name].concat(), kind: operand::kind(kind) }),
                (None, _) => self.unrepresentable += 1,
                (_, Err(_)) => {}
            }
        }
        if let Some(ignore) = &mut self.ignore {
            ignore.enter(has_ignore_file.then_some(&folder), prefix.len());
            steps.retain(|step| !ignore.ignores(&step.relative, step.kind == FileKind::Directory));
        }
        let inner =
            steps.iter().filter(|step| self.rules.recursive && step.kind == FileKind::Directory);
        let entrances: Vec<_> =
            inner.map(|step| Step { relative: format!("{}/", step.relative), ..*step }).collect();
        steps.extend(entrances);
        steps.sort_unstable_by(|one, other| {
            one.relative[prefix.len()..].cmp(&other.relative[prefix.len()..])
        });
        self.folders.push(steps.into_iter());
        Ok(())
    }
}

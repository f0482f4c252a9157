//! The descent.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use crate::git::Ignores;
use crate::listing::{Listing, Sorter};
use crate::{Ignore, Kind, Place};

/// How many bytes of names all the open folders together keep in memory.
const HELD_BYTES: usize = 2 << 20;

/// What a walk covers. By default that is everything.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether folders below the root are entered.
    pub recursive: bool,
    /// Whether names that start with a dot count.
    pub include_hidden: bool,
    /// Which of Git's rules apply.
    pub ignore: Ignore,
}

impl Default for Options {
    fn default() -> Self {
        Self { recursive: true, include_hidden: true, ignore: Ignore::Nothing }
    }
}

/// Something below the root.
#[derive(Debug)]
pub struct Entry {
    /// The way to it from the root.
    pub relative: PathBuf,
    /// What it was when its folder was read.
    pub kind: Kind,
}

/// A folder whose content is missing from the walk, which goes on without it.
#[derive(Debug)]
pub struct Unreadable {
    /// The way to it from the root, with a `/` at the end.
    pub relative: PathBuf,
    /// Why it could not be read.
    pub cause: io::Error,
}

/// The entries below a folder, in the byte order of their relative paths: `a`, `a-b`, `a/b`, `a0`.
///
/// A folder is read only when the walk gets to it.
pub struct Walk {
    root: PathBuf,
    options: Options,
    place: Box<dyn Place>,
    /// Outermost first.
    open: Vec<Folder>,
    ignores: Option<Ignores>,
    is_pruned: Box<dyn Fn(&Path) -> bool + Send>,
    /// The steps into folders that are not to be taken. The next one is last.
    barred: Vec<Vec<u8>>,
    start: Vec<u8>,
    names_not_utf8: u64,
}

struct Folder {
    /// Empty for the root, and else with a `/` at the end.
    relative: Vec<u8>,
    /// A subfolder takes two steps: `a` to list it, and `a/` to enter it.
    steps: Listing,
}

impl Walk {
    /// Fails if `root` is not a folder that can be read.
    pub fn new(root: &Path, options: Options, place: impl Place) -> io::Result<Self> {
        let mut walk = Self {
            root: root.into(),
            options,
            ignores: Ignores::above(root, options.ignore, &place)?,
            place: Box::new(place),
            open: Vec::new(),
            is_pruned: Box::new(|_| false),
            barred: Vec::new(),
            start: Vec::new(),
            names_not_utf8: 0,
        };
        walk.enter(Vec::new()).map(|()| walk)
    }

    /// Leaves out each entry whose relative path `is_pruned` accepts, with all that is in it.
    #[must_use]
    pub fn without(self, is_pruned: impl Fn(&Path) -> bool + Send + 'static) -> Self {
        Self { is_pruned: Box::new(is_pruned), ..self }
    }

    /// Leaves out what comes before `relative`, and reads only the folders on the way there.
    #[must_use]
    pub fn starting_at(self, relative: &Path) -> Self {
        Self { start: relative.as_os_str().as_bytes().into(), ..self }
    }

    /// Leaves out what is in `folder`, which must be the entry that was just given.
    pub fn stay_out_of(&mut self, folder: &Path) {
        self.barred.push([folder.as_os_str().as_bytes(), b"/"].concat());
    }

    /// How many names in the folders that were read so far are not UTF-8.
    pub fn names_not_utf8(&self) -> u64 {
        self.names_not_utf8
    }

    fn enter(&mut self, relative: Vec<u8>) -> io::Result<()> {
        let folder = self.place.reach(&self.root.join(OsStr::from_bytes(&relative)))?;
        let mut sorter = Sorter::new(self.place.scratch_folder());
        let mut has_git_files = false;
        for entry in fs::read_dir(&**folder)? {
            let entry = entry?;
            let mut name = entry.file_name().into_vec();
            has_git_files |= name.starts_with(b".git");
            if name.starts_with(b".") && !self.options.include_hidden
                || name == b".git" && self.ignores.is_some()
            {
                continue;
            }
            let kind = match entry.file_type() {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                file_type => Kind::from(file_type?),
            };
            self.names_not_utf8 += u64::from(str::from_utf8(&name).is_err());
            sorter.push(&name, kind);
            if kind == Kind::Folder && self.options.recursive {
                name.push(b'/');
                sorter.push(&name, kind);
            }
        }
        let held = self.open.iter().map(|folder| folder.steps.held).sum();
        let steps = sorter.finish(HELD_BYTES.saturating_sub(held))?;
        if let Some(ignores) = &mut self.ignores {
            ignores.enter(&relative, has_git_files.then_some(&**folder), &*self.place)?;
        }
        self.open.push(Folder { relative, steps });
        Ok(())
    }

    fn leave(&mut self) -> Option<Folder> {
        if let Some(ignores) = &mut self.ignores {
            ignores.leave();
        }
        self.open.pop()
    }

    fn is_left_out(&mut self, step: &[u8], kind: Kind) -> bool {
        let entered = step.strip_suffix(b"/");
        let relative = entered.unwrap_or(step);
        let leads_to_start = entered.is_some() && self.start.starts_with(step);
        *step < *self.start && !leads_to_start
            || (self.is_pruned)(OsStr::from_bytes(relative).as_ref())
            || (self.ignores.as_mut())
                .is_some_and(|git| git.leaves_out(relative, kind == Kind::Folder, &*self.place))
    }
}

impl Iterator for Walk {
    type Item = Result<Entry, Unreadable>;

    fn next(&mut self) -> Option<Self::Item> {
        let path = |bytes| PathBuf::from(OsString::from_vec(bytes));
        loop {
            let folder = self.open.last_mut()?;
            let (step, kind) = match folder.steps.next() {
                Ok(Some((name, kind))) => ([&folder.relative[..], &name].concat(), kind),
                Ok(None) => {
                    self.leave();
                    continue;
                }
                Err(cause) => {
                    return Some(Err(Unreadable { relative: path(self.leave()?.relative), cause }));
                }
            };
            let is_barred = self.barred.pop_if(|barred| *barred == step).is_some();
            if is_barred || self.is_left_out(&step, kind) {
                continue;
            }
            if !step.ends_with(b"/") {
                return Some(Ok(Entry { relative: path(step), kind }));
            }
            match self.enter(step.clone()) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Some(Err(Unreadable { relative: path(step), cause }));
                }
                // Nothing is missing from a folder that has been removed.
                _ => {}
            }
        }
    }
}

impl fmt::Debug for Walk {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Walk").field("root", &self.root).finish_non_exhaustive()
    }
}

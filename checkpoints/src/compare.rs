//! The changes between two listings.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use eip_spec::types::{ChangeKind, FileKind, PathChange, PathState, Selection, SkippedEntry};
use globset::GlobSet;
use serde::{Deserialize, Serialize};

use crate::invalid;
use crate::listing::{
    Content, Entry, Listing, Reason, ancestors, as_path, is_in_repository, quoted, remark,
    repository_of, side_by_side, way_to,
};

/// What a path holds, and what it is to hold. At least one is there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Change {
    #[serde(with = "serde_bytes")]
    pub(crate) path: Vec<u8>,
    pub(crate) before: Option<Version>,
    pub(crate) after: Option<Version>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Version {
    pub(crate) content: Content,
    pub(crate) modified: i64,
}

impl From<&Entry> for Version {
    fn from(entry: &Entry) -> Self {
        Self { content: entry.content.clone(), modified: entry.modified }
    }
}

impl Change {
    pub(crate) fn new(path: &[u8], before: Option<&Entry>, after: Option<&Entry>) -> Self {
        Self { path: path.into(), before: before.map(Into::into), after: after.map(Into::into) }
    }

    pub(crate) fn from(&self) -> Option<&Content> {
        self.before.as_ref().map(|it| &it.content)
    }

    pub(crate) fn to(&self) -> Option<&Content> {
        self.after.as_ref().map(|it| &it.content)
    }

    /// Why either side leaves the path out.
    pub(crate) fn reason(&self) -> Option<Reason> {
        self.to().and_then(Content::reason).or(self.from().and_then(Content::reason))
    }

    pub(crate) fn describe(&self) -> PathChange {
        let state = |content: &Content| match *content {
            Content::Folder { mode } => PathState::new(FileKind::Directory, Some(mode), None),
            Content::File { mode, len, .. } => {
                PathState::new(FileKind::File, Some(mode), Some(len))
            }
            Content::Link(_) => PathState::new(FileKind::Symlink, None, None),
            Content::LeftOut(_) => PathState::new(FileKind::Other, None, None),
        };
        let kind = match (self.from(), self.to()) {
            (None, _) => ChangeKind::Created,
            (_, None) => ChangeKind::Removed,
            _ => ChangeKind::Modified,
        };
        let path = String::from_utf8_lossy(&self.path).into();
        PathChange::new(path, kind, self.from().map(state), self.to().map(state), None, None)
    }
}

/// A [`Selection`], ready for use.
pub(crate) struct Chosen {
    /// If there are none, all are.
    paths: BTreeSet<Vec<u8>>,
    excluded: Excluded,
    takes_git: bool,
}

/// What some globs leave out.
pub(crate) struct Excluded {
    usual: GlobSet,
    /// `build` is not meant for the branch `build/x`, so only globs that say `.git` count there.
    in_repositories: GlobSet,
}

impl Excluded {
    pub(crate) fn new(globs: &[String]) -> io::Result<Self> {
        let compile =
            |it| eip_walk::globs(it).map_err(|cause| invalid(format_args!("exclude: {cause}")));
        let of_git = Vec::from_iter(globs.iter().filter(|glob| glob.contains(".git/")).cloned());
        Ok(Self { usual: compile(globs)?, in_repositories: compile(&of_git)? })
    }

    pub(crate) fn has(&self, path: &[u8]) -> bool {
        self.usual.is_match(as_path(path))
            && (!is_in_repository(path) || self.in_repositories.is_match(as_path(path)))
    }
}

impl Chosen {
    pub(crate) fn new(selection: &Selection, folder: &Path) -> io::Result<Self> {
        let relative = |typed: &String| {
            let path = Path::new(typed);
            let parts = path.strip_prefix(folder).unwrap_or(path).components();
            let names = parts.filter(|part| *part != Component::CurDir).map(|part| match part {
                Component::Normal(name) => Ok(name.as_bytes()),
                _ => Err(invalid(format_args!(
                    "{} is not a path inside it",
                    quoted(typed.as_bytes())
                ))),
            });
            match typed.is_empty() {
                true => Err(invalid("a path must not be empty")),
                false => names.collect::<io::Result<Vec<_>>>().map(|names| names.join(&b'/')),
            }
        };
        let mut paths: BTreeSet<_> =
            selection.paths.iter().map(relative).collect::<io::Result<_>>()?;
        if paths.contains(&Vec::new()) {
            paths.clear();
        }
        Ok(Self { paths, excluded: Excluded::new(&selection.exclude)?, takes_git: selection.git })
    }

    fn has(&self, path: &[u8]) -> bool {
        (self.paths.is_empty() || way_to(path).any(|step| self.paths.contains(step)))
            && !way_to(path).any(|step| self.excluded.has(step))
    }

    /// Whether a path that was asked for lies below this one.
    fn leads_on_from(&self, path: &[u8]) -> bool {
        self.paths.iter().any(|chosen| ancestors(chosen).any(|step| step == path))
    }

    /// To name a path in a `.git` is to ask for it.
    fn has_in_repository(&self, path: &[u8], repository: &[u8]) -> bool {
        self.takes_git
            || way_to(path).any(|it| it.len() >= repository.len() && self.paths.contains(it))
    }
}

pub(crate) struct Comparison {
    pub(crate) changes: Vec<Change>,
    /// The paths that either side leaves out.
    pub(crate) unknown: Vec<Change>,
}

pub(crate) fn compare(
    before: &Listing,
    after: &Listing,
    chosen: &Chosen,
) -> io::Result<Comparison> {
    let (mut changes, mut unknown, mut closed) = (Vec::new(), Vec::new(), HashSet::new());
    for (path, old, new) in side_by_side(before, after) {
        let [from, to] = [old, new].map(|entry| entry.map(|it| &it.content));
        let is_left_out = [from, to].into_iter().flatten().any(|it| it.reason().is_some());
        if !is_left_out && from == to || ancestors(path).any(|step| closed.contains(step)) {
            continue;
        }
        if is_left_out {
            closed.insert(path);
        }
        if is_left_out && (chosen.has(path) || chosen.leads_on_from(path)) {
            unknown.push(Change::new(path, old, new));
        } else if chosen.has(path) {
            changes.push(Change::new(path, old, new));
        }
    }
    let is_known = |path: &&Vec<u8>| {
        before.get(path).or(after.get(path)).is_some()
            || ancestors(path).any(|it| closed.contains(it))
    };
    match chosen.paths.iter().find(|path| !is_known(path)) {
        None => Ok(Comparison { changes, unknown }),
        Some(path) => Err(io::Error::new(
            ErrorKind::NotFound,
            format!("has no {}, and neither has the checkpoint", quoted(path)),
        )),
    }
}

/// Takes out the changes to each `.git` that `is_spared`, unless they were asked for. Names those.
pub(crate) fn spare_repositories(
    changes: &mut Vec<Change>,
    chosen: Option<&Chosen>,
    is_spared: impl Fn(&[u8]) -> bool,
) -> Vec<SkippedEntry> {
    let mut spared = BTreeSet::new();
    changes.retain(|Change { path, .. }| {
        let is_asked = |repository| chosen.is_some_and(|it| it.has_in_repository(path, repository));
        let repository = repository_of(path).filter(|it| !is_asked(it) && is_spared(it));
        spared.extend(repository.map(Vec::from));
        repository.is_none()
    });
    spared.iter().map(|path| remark(path, "it differs, but holds Git's history")).collect()
}

/// Whether a `.git` still is one, by the signs that Git itself goes by.
pub(crate) fn is_alive(listing: &Listing, repository: &[u8]) -> bool {
    match listing.content(repository) {
        Some(Content::Folder { .. }) => {
            let has = |part: &str| listing.get(&[repository, part.as_bytes()].concat()).is_some();
            ["/HEAD", "/objects", "/refs"].into_iter().all(has)
        }
        other => other.is_some(),
    }
}

/// Adds the folders that `after` has on the way to new entries, where `before` has nothing.
pub(crate) fn with_parents(changes: Vec<Change>, before: &Listing, after: &Listing) -> Vec<Change> {
    let mut all: BTreeMap<_, _> = changes.into_iter().map(|it| (it.path.clone(), it)).collect();
    let created = all.values().filter(|change| change.after.is_some());
    let missing: BTreeSet<Vec<u8>> = (created.flat_map(|change| ancestors(&change.path)))
        .filter(|parent| !all.contains_key(*parent) && before.get(parent).is_none())
        .map(Vec::from)
        .collect();
    for parent in missing {
        let change = Change::new(&parent, None, after.get(&parent));
        all.insert(parent, change);
    }
    all.into_values().collect()
}

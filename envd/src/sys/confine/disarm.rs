//! The repositories that a Session has made.
//!
//! No mount can guard a folder that does not exist yet, and `git status` on the host runs what the
//! configuration of a nested repository names. So when the last process of a Session has gone, what could
//! run is set aside. Nothing is deleted.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use super::Confinement;
use super::guards::{Guard, survey};
use super::harmless::{other_lines, without_programs};
use super::repositories::content;
use crate::sys::{hidden_name_in, rename_new};

/// What Git writes in the `commondir` of another working tree.
const USUAL_COMMON_DIR: &[u8] = b"../..";

/// Whether a Session could not write `path`, or was allowed to.
pub(super) fn is_trusted(
    path: &Path,
    guards: &BTreeMap<PathBuf, Guard>,
    confinement: &Confinement,
) -> bool {
    let mut above = path.ancestors().filter_map(|folder| guards.get(folder));
    above.any(|guard| matches!(guard, Guard::ReadOnly(_)))
        || confinement.unguarded.iter().any(|unguarded| path.starts_with(unguarded))
        || guards.get(path) == Some(&Guard::Pinned)
}

/// Gives a sentence for each path that it changed, or failed to. It leaves what `is_trusted` picks.
pub(super) fn grant(top: &Path, is_trusted: impl Fn(&Path) -> bool) -> Vec<String> {
    let mut folders = Vec::new();
    survey(top, |entry, _| {
        if entry.file_name() == "HEAD" {
            folders.extend(entry.path().parent().map(Path::to_owned));
        }
        true
    });
    let mut news = Vec::new();
    let mut check = |path: &Path, disarm: fn(&Path) -> io::Result<Option<String>>| {
        if path.starts_with(top) && path.symlink_metadata().is_ok() && !is_trusted(path) {
            let failed = |cause| Some(format!("Git may run it, and it cannot be changed: {cause}"));
            let done = disarm(path).unwrap_or_else(failed);
            news.extend(done.map(|done| format!("{path:?} was written in a sandbox. {done}")));
        }
    };
    let has_store = |folder: &Path| ["objects", "refs"].iter().all(|it| folder.join(it).exists());
    for folder in &folders {
        let pointer = folder.join("commondir");
        let has_pointer = pointer.symlink_metadata().is_ok();
        check(&pointer, common_dir);
        if has_pointer || has_store(folder) {
            check(&folder.join("config.worktree"), config);
        }
        let above = folder.ancestors().nth(2).filter(|_| has_pointer);
        for common in above.into_iter().chain([&**folder]).filter(|common| has_store(common)) {
            check(&common.join("config"), config);
            check(&common.join("hooks"), hooks);
        }
    }
    news
}

/// A guarded configuration file, as it was when the Session opened.
///
/// While the host replaces such a file, it is unguarded for a moment. Nothing tells a line that a Session
/// has slipped in then from one of the user's, so it is reported and left.
pub(super) struct Baseline {
    path: PathBuf,
    lines: HashSet<Vec<u8>>,
}

impl Baseline {
    pub(super) fn of(path: &Path) -> Self {
        let lines = other_lines(&content(path).unwrap_or_default()).map(Vec::from).collect();
        Self { path: path.into(), lines }
    }

    pub(super) fn news(&self) -> Option<String> {
        let path = &self.path;
        (!Self::of(path).lines.is_subset(&self.lines)).then(|| {
            format!(
                "{path:?} got a setting that could make Git run a program, while a sandbox was open. \
                 If you did not add that, remove it."
            )
        })
    }
}

fn common_dir(path: &Path) -> io::Result<Option<String>> {
    let is_usual = content(path).is_some_and(|text| text.trim_ascii_end() == USUAL_COMMON_DIR);
    if is_usual && !path.is_symlink() { Ok(None) } else { set_aside(path) }
}

fn hooks(folder: &Path) -> io::Result<Option<String>> {
    let is_sample = |entry: io::Result<fs::DirEntry>| {
        entry.is_ok_and(|entry| entry.path().extension().is_some_and(|it| it == "sample"))
    };
    let is_idle = !folder.is_symlink() && folder.read_dir().is_ok_and(|mut all| all.all(is_sample));
    if is_idle { Ok(None) } else { set_aside(folder) }
}

fn config(path: &Path) -> io::Result<Option<String>> {
    let was = path.symlink_metadata()?;
    let Some(text) = content(path).filter(|text| was.is_file() && text.len() as u64 == was.len())
    else {
        return set_aside(path);
    };
    let safe = without_programs(&text);
    if safe == text {
        return Ok(None);
    }
    // A new file, since the old one may have another name elsewhere.
    let draft = hidden_name_in(path.parent().unwrap_or(path));
    let mut file = File::create_new(&draft)?;
    // Only root can give a file away, and only root needs to.
    _ = fchown(&file, Some(was.uid()), Some(was.gid()));
    let saved = (file.set_permissions(was.permissions()))
        .and_then(|()| file.write_all(&safe))
        .and_then(|()| fs::rename(&draft, path));
    if saved.is_err() {
        // A full disk still allows a rename.
        return fs::remove_file(draft).and_then(|()| set_aside(path));
    }
    Ok(Some("The settings that could make Git run a program are now comments.".into()))
}

fn set_aside(path: &Path) -> io::Result<Option<String>> {
    let mut aside = path.with_added_extension("from-sandbox");
    if aside.symlink_metadata().is_ok() {
        aside.add_extension(crate::sys::random_name());
    }
    rename_new(path, &aside)?;
    Ok(Some(format!(
        "It is now {:?}, which Git does not use.",
        aside.file_name().unwrap_or_default()
    )))
}

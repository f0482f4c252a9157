//! From the globs of `--hide` to the paths that they match.

use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSetBuilder};

use crate::{Error, Result};

/// A glob without `/` matches a name at any depth of a grant. One with `/` starts in `here`.
///
/// No ignore file counts, since what is to be hidden is usually ignored. A glob that matches nothing is
/// warned of.
pub(super) fn matches(globs: &[String], here: &Path, grants: &[&PathBuf]) -> Result<Vec<PathBuf>> {
    if globs.is_empty() {
        return Ok(Vec::new());
    }
    let mut set = GlobSetBuilder::new();
    for glob in globs {
        let whole = whole(glob, here).map_err(|cause| Error::spec(cause).within("--hide"))?;
        let parsed = GlobBuilder::new(&whole).literal_separator(true).build();
        set.add(
            parsed
                .map_err(|cause| Error::spec(format_args!("--hide {glob:?}: {}", cause.kind())))?,
        );
    }
    let set = set.build().map_err(|cause| Error::spec(cause).within("--hide"))?;
    let (mut found, mut is_used) = (Vec::new(), vec![false; globs.len()]);
    let mut folders: Vec<PathBuf> = grants.iter().map(|&grant| grant.clone()).collect();
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let (path, mut is_hidden) = (entry.path(), false);
            for index in set.matches(&path) {
                (is_used[index], is_hidden) = (true, true);
            }
            if is_hidden {
                // For a link, that is what it leads to. One that leads nowhere has nothing to hide.
                found.extend(path.canonicalize());
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(path);
            }
        }
    }
    for (glob, _) in globs.iter().zip(is_used).filter(|(_, is_used)| !is_used) {
        tracing::warn!("--hide {glob:?} matches nothing, and does not hide what is made later");
    }
    found.retain(|path| grants.iter().any(|grant| path.starts_with(grant) && path != *grant));
    Ok(found)
}

/// The glob over absolute paths.
fn whole(glob: &str, here: &Path) -> Result<String, String> {
    // The folder itself goes, and with it what is put there later.
    let bare = glob.trim_end_matches("/**").trim_end_matches('/');
    if !bare.contains('/') && !glob.ends_with("/**") {
        return Ok(format!("/**/{bare}"));
    }
    let path = eip_settings::expand_home(bare).map_err(|cause| cause.to_string())?;
    let mut whole = PathBuf::from(globset::escape(&here.to_string_lossy()));
    for part in path.components() {
        match part {
            std::path::Component::ParentDir => _ = whole.pop(),
            std::path::Component::CurDir => {}
            _ => whole.push(part),
        }
    }
    Ok(whole.to_string_lossy().into())
}

//! The copies of other releases that hosts have put in a guest, beside this one.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

/// A newer file may be one that a host is uploading, or is about to start.
const MIN_AGE: Duration = Duration::from_secs(600);

/// Removes those that no process was started from.
pub(super) fn remove_unused() {
    let Ok(own) = std::env::current_exe() else { return };
    let Some((folder, own_hash)) = own.parent().zip(hash_in(&own)) else { return };
    let mut used: HashSet<_> = crate::sys::programs().filter_map(|path| hash_in(&path)).collect();
    used.insert(own_hash);
    // A container starts from this link.
    used.extend(fs::read_link(folder.with_file_name("envd")).ok().and_then(|path| hash_in(&path)));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = entry.metadata().ok().and_then(|info| info.modified().ok()?.elapsed().ok());
        if age > Some(MIN_AGE)
            && hash_in(&entry.path()).is_some_and(|hash| !used.contains(&hash))
            && let Err(cause) = fs::remove_file(entry.path())
        {
            tracing::debug!(%cause, path = ?entry.path(), "an old copy of the daemon stays");
        }
    }
}

/// A copy is named `envd-HASH`, and perhaps has a suffix.
pub(super) fn hash_in(path: &Path) -> Option<String> {
    let hash = path.file_stem()?.to_str()?.strip_prefix("envd-")?;
    (hash.len() == 16 && hash.bytes().all(|it| it.is_ascii_hexdigit())).then(|| hash.into())
}

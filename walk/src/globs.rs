//! Lists of globs that say what to leave out.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

const MAX_GLOB_BYTES: usize = 1024;

/// A glob without a `/` matches a name at any depth, and one with it a whole relative path.
///
/// The error says what is wrong, and quotes nothing.
pub fn globs(all: &[String]) -> Result<GlobSet, String> {
    let refuse = |cause: globset::Error| cause.kind().to_string();
    let mut set = GlobSetBuilder::new();
    for glob in all {
        if glob.len() > MAX_GLOB_BYTES || glob.matches('{').count() > 16 {
            return Err("a glob may have 1024 bytes, and 16 pairs of braces".into());
        }
        let glob = glob.trim_end_matches('/');
        let whole = match glob.contains('/') {
            true => glob.trim_start_matches("./").trim_start_matches('/').into(),
            false => format!("**/{glob}"),
        };
        set.add(GlobBuilder::new(&whole).literal_separator(true).build().map_err(refuse)?);
    }
    set.build().map_err(refuse)
}

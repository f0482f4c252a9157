//! Settings that are paths.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// Puts the folder in `HOME` in place of a leading `~`, as a shell would. Files, variables and the
/// arguments that an MCP client passes have met no shell.
pub fn expand_home(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    let path = path.as_ref();
    let Ok(rest) = path.strip_prefix("~") else { return Ok(path.into()) };
    // Not `home_dir`, which may load libraries that a static program cannot use.
    let home = std::env::var_os("HOME").map(PathBuf::from).filter(|home| home.is_absolute());
    let home = home.ok_or_else(|| io::Error::other("`~` needs the variable HOME"))?;
    Ok(home.components().chain(rest.components()).collect())
}

/// Calls `visitor` with each text at `pattern`, such as `mounts.*.source`. A `*` stands for every item
/// of a list or of an object.
pub fn visit(value: &mut Value, pattern: &str, visitor: &mut dyn FnMut(&mut String)) {
    let (key, rest) = pattern.split_once('.').unwrap_or((pattern, ""));
    match (key, value) {
        ("", Value::String(text)) => visitor(text),
        ("*", Value::Array(items)) => items.iter_mut().for_each(|item| visit(item, rest, visitor)),
        ("*", Value::Object(keys)) => keys.values_mut().for_each(|item| visit(item, rest, visitor)),
        (_, Value::Object(keys)) => {
            if let Some(item) = keys.get_mut(key) {
                visit(item, rest, visitor);
            }
        }
        _ => {}
    }
}

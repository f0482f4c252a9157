//! The `.gitignore` files that apply at one point of a walk.

use std::fs;
use std::io::Read;
use std::path::Path;

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::sys;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Outermost first.
pub(super) struct IgnoreStack {
    /// The files above the walk's root, each with the way from its folder down to the root.
    above: Vec<(Gitignore, String)>,
    /// Those of the open folders, each with the length of its folder's relative path.
    below: Vec<(Option<Gitignore>, usize)>,
}

impl IgnoreStack {
    pub(super) fn new(root: &Path) -> Self {
        let root = fs::canonicalize(root).unwrap_or_else(|_| root.into());
        let mut above = Vec::new();
        for (inner, folder) in root.ancestors().zip(root.ancestors().skip(1)) {
            if fs::symlink_metadata(inner.join(".git")).is_ok() {
                break;
            }
            let way_down = root.strip_prefix(folder).unwrap_or(&root).to_string_lossy() + "/";
            above.extend(load(folder).map(|rules| (rules, way_down.into_owned())));
        }
        above.reverse();
        Self { above, below: Vec::new() }
    }

    pub(super) fn enter(&mut self, folder: Option<&Path>, prefix_len: usize) {
        self.below.push((folder.and_then(load), prefix_len));
    }

    pub(super) fn leave(&mut self) {
        self.below.pop();
    }

    pub(super) fn ignores(&self, relative: &str, is_dir: bool) -> bool {
        let below = (self.below.iter().rev()).filter_map(|(rules, prefix_len)| {
            Some(rules.as_ref()?.matched(&relative[*prefix_len..], is_dir))
        });
        let above = (self.above.iter().rev())
            .map(|(rules, way_down)| rules.matched(format!("{way_down}{relative}"), is_dir));
        matches!(below.chain(above).find(|verdict| !verdict.is_none()), Some(Match::Ignore(_)))
    }
}

fn load(folder: &Path) -> Option<Gitignore> {
    let path = folder.join(".gitignore");
    fs::metadata(&path).ok().filter(|info| info.is_file() && info.len() <= MAX_FILE_BYTES)?;
    let mut bytes = Vec::new();
    sys::without_blocking()
        .read(true)
        .open(path)
        .ok()?
        .take(MAX_FILE_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    let mut builder = GitignoreBuilder::new(".");
    let lines =
        bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).split(|&byte| byte == b'\n');
    for line in lines.flat_map(str::from_utf8) {
        // One bad line does not disable the others.
        _ = builder.add_line(None, &quote_braces(line.trim_end_matches('\r')));
    }
    builder.build().ok()
}

/// To Git a brace is a plain character. The library would expand it.
fn quote_braces(line: &str) -> String {
    let mut quoted = String::with_capacity(line.len());
    let mut is_escaped = false;
    for next in line.chars() {
        quoted.extend((matches!(next, '{' | '}') && !is_escaped).then_some('\\'));
        quoted.push(next);
        is_escaped = next == '\\' && !is_escaped;
    }
    quoted
}

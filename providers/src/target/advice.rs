//! Which flag would have let a sandboxed command succeed, judged by what it has printed.

use std::path::{Path, PathBuf};

use eip_spec::shell_quoted;

use super::Local;
use crate::guest::on_path;

/// No grant can be in one of these.
const NOT_GRANTABLE: [&str; 10] =
    ["/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr"];
/// The sandbox's home folder, which has links to what is granted in the real one.
const OWN_HOME: &str = "/run/home/";
const ABSENT: [&str; 5] =
    ["no such file", "not found", "does not exist", "cannot find", "not a git repository"];
const UNWRITABLE: [&str; 2] = ["read-only file system", "device or resource busy"];
const OFFLINE: [&str; 4] = [
    "network is unreachable",
    "could not resolve",
    "temporary failure in name resolution",
    "eai_again",
];

impl Local {
    pub(super) fn advice(&self, printed: &str) -> Option<String> {
        let grants = self.grants().ok().filter(|_| self.is_sandboxed);
        printed.lines().rev().take(200).find_map(|line| {
            let says = |signs: &[&str]| signs.iter().any(|sign| line.to_lowercase().contains(sign));
            if self.has_no_network && says(&OFFLINE) {
                return Some(
                    "the command has no network; leave out --no-network to give it one".into(),
                );
            }
            let grants = grants.as_ref()?;
            let is_granted = |path: &PathBuf| grants.all().any(|grant| path.starts_with(grant));
            let (flag, does, path) = if says(&UNWRITABLE) {
                ("--allow-write", "keeps read-only", paths_in(line).find(is_granted)?)
            } else if says(&ABSENT) {
                let programs = line.contains("not found").then(|| words(line).filter_map(on_path));
                let mut named =
                    paths_in(line).filter(|it| it.exists()).chain(programs.into_iter().flatten());
                (
                    "--allow-read",
                    "does not show",
                    named.find(|it| !is_granted(it) && is_grantable(it))?,
                )
            } else {
                return None;
            };
            let grant =
                grant_for(&path, grants.readable.iter().find(|it| path.starts_with(it)), flag)?;
            Some(format!(
                "the sandbox {does} {path:?}; {flag} {} would allow it",
                shell_quoted(grant.to_str()?)
            ))
        })
    }
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split(|next: char| next.is_whitespace() || "'\"`‘’:,()".contains(next))
        .filter(|word| !word.is_empty())
}

/// The paths of this machine that a line names, whether or not they exist.
fn paths_in(line: &str) -> impl Iterator<Item = PathBuf> {
    words(line).filter(|word| word.contains('/')).filter_map(|word| {
        let path = match word.strip_prefix(OWN_HOME) {
            Some(rest) => std::env::home_dir()?.join(rest),
            None => std::path::absolute(word).ok()?,
        };
        Some(path.canonicalize().unwrap_or(path))
    })
}

fn is_grantable(path: &Path) -> bool {
    let is_too_high = path == Path::new("/tmp")
        || std::env::home_dir().is_some_and(|home| home.starts_with(path));
    !is_too_high && !NOT_GRANTABLE.iter().any(|folder| path.starts_with(folder))
}

/// A tool needs all of its folder in the home, such as `~/.pyenv`, and not only the file that it has missed.
fn grant_for(path: &Path, read_only: Option<&PathBuf>, flag: &str) -> Option<PathBuf> {
    if flag == "--allow-write" {
        return Some(read_only.map_or(path, |grant| grant).into());
    }
    let home = std::env::home_dir().unwrap_or_default();
    let is_tools = |folder: &&Path| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        folder.parent() == Some(&home)
            && name.starts_with('.')
            && ![".config", ".local"].contains(&&*name)
    };
    let folder =
        path.ancestors().find(is_tools).or_else(|| path.ancestors().find(|it| it.is_dir()))?;
    // Nobody is advised to hand over their keys.
    let holds_keys =
        [".ssh", ".gnupg", ".aws", ".kube", ".docker"].iter().any(|name| folder.ends_with(name));
    (folder.is_dir() && is_grantable(folder) && !holds_keys).then(|| folder.into())
}

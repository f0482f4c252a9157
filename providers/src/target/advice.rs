//! Which flag would have let a sandboxed command succeed, judged by what it has printed.

use std::cell::LazyCell;
use std::collections::BTreeSet;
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

#[derive(PartialEq)]
enum Symptom {
    Offline,
    Unwritable,
    Absent,
}

impl Symptom {
    fn of(line: &str, has_no_network: bool) -> Option<Self> {
        let line = line.to_lowercase();
        let says = |signs: &[&str]| signs.iter().any(|sign| line.contains(sign));
        if has_no_network && says(&OFFLINE) {
            Some(Self::Offline)
        } else if says(&UNWRITABLE) {
            Some(Self::Unwritable)
        } else {
            says(&ABSENT).then_some(Self::Absent)
        }
    }
}

impl Local {
    pub(super) fn advice(&self, printed: &str) -> Option<String> {
        let grants = LazyCell::new(|| self.grants().ok().filter(|_| self.is_sandboxed));
        printed.lines().rev().take(200).find_map(|line| {
            if let Some(port) = self.has_gateway().then(|| port_of_this_machine(line)).flatten() {
                let others = if self.egress.allow_hosts.is_empty() { "--allow-host '*' " } else { "" };
                return Some(format!(
                    "the sandbox has a localhost of its own; {others}--allow-host localhost:{port} would let it reach this machine's"
                ));
            }
            let symptom = Symptom::of(line, self.has_no_network)?;
            if symptom == Symptom::Offline {
                return Some(
                    "the command has no network; leave out --no-network to give it one".into(),
                );
            }
            let grants = grants.as_ref()?;
            let is_granted = |path: &PathBuf| grants.all().any(|grant| path.starts_with(grant));
            let (flag, does, path) = if symptom == Symptom::Unwritable {
                ("--allow-write", "does not let commands write", paths_in(line).find(is_granted)?)
            } else {
                let programs = line.contains("not found").then(|| words(line).filter_map(on_path));
                let mut named =
                    paths_in(line).filter(|it| it.exists()).chain(programs.into_iter().flatten());
                (
                    "--allow-read",
                    "does not show",
                    named.find(|it| !is_granted(it) && is_grantable(it))?,
                )
            };
            let grant =
                grant_for(&path, grants.readable.iter().find(|it| path.starts_with(it)), flag)?;
            if grants.all().any(|it| it.starts_with(&grant) && *it != grant) {
                return Some(format!(
                    "the sandbox shows only a part of {grant:?}; start eip there for all of it"
                ));
            }
            // Cargo's programs are only links to the toolchains of rustup.
            let companion = grant.ends_with(".cargo").then(|| grant.with_file_name(".rustup"));
            let companion = companion
                .filter(|it| it.is_dir() && !is_granted(it))
                .map(|it| ("--allow-read", it));
            let flags = [(flag, grant)].into_iter().chain(companion);
            let flags = flags
                .map(|(flag, path)| format!("{flag} {}", shell_quoted(&path.to_string_lossy())));
            Some(format!(
                "the sandbox {does} {path:?}; {} would allow it",
                Vec::from_iter(flags).join(" ")
            ))
        })
    }

    /// For a model, which would else take the system's Python or Node for the user's.
    pub(super) fn docs(&self) -> String {
        let Some(grants) = self.grants().ok().filter(|_| self.is_sandboxed) else {
            return String::new();
        };
        let path = std::env::var_os("PATH").unwrap_or_default();
        let folders: BTreeSet<_> = (std::env::split_paths(&path)
            .filter_map(|it| it.canonicalize().ok()))
        .filter(|folder| !grants.all().any(|grant| folder.starts_with(grant)))
        .filter_map(|folder| grant_for(&folder, None, "--allow-read"))
        .collect();
        if folders.is_empty() {
            return String::new();
        }
        format!(
            "The user has programs in {folders:?}, which this sandbox does not show. So a tool may be absent, or \
             another version than theirs. They can grant such a folder with `--allow-read`.\n\n"
        )
    }
}

/// For a container, in which only Git's files and `.eip` are guarded.
pub(super) fn on_guards(printed: &str) -> Option<String> {
    let refusals =
        printed.lines().filter(|line| Symptom::of(line, false) == Some(Symptom::Unwritable));
    let path =
        refusals.flat_map(words).find(|word| word.contains(".git/") || word.contains(".eip"))?;
    // A hook that is not there cannot be named alone.
    let path = path.find(".git/hooks").map_or(path, |at| &path[..at + ".git/hooks".len()]);
    Some(format!(
        "the mount keeps {path:?} read-only; --allow-write {} would allow it",
        shell_quoted(path)
    ))
}

/// The port that a line fails to reach on the loopback, if something on this machine listens there.
fn port_of_this_machine(line: &str) -> Option<u16> {
    let line = line.to_lowercase();
    let says = |signs: &[&str]| signs.iter().any(|sign| line.contains(sign));
    if !says(&["refused", "failed to connect", "could not connect"])
        || !says(&["localhost", "127.0.0.1"])
    {
        return None;
    }
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
    let tables: String = tables.into_iter().flatten().collect();
    let mut ports = line
        .split(|it: char| !it.is_ascii_alphanumeric() && it != '.')
        .filter_map(|it| it.parse().ok());
    // A listener has no peer.
    ports.find(|port: &u16| tables.contains(&format!(":{port:04X} 00000000")))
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
    let is_too_high = ["/home", "/tmp"].iter().any(|folder| path == Path::new(folder))
        || std::env::home_dir().is_some_and(|home| home.starts_with(path));
    !is_too_high && !NOT_GRANTABLE.iter().any(|folder| path.starts_with(folder))
}

/// A tool needs all of its folder in the home, such as `~/.pyenv`, and not only the file that it has missed.
fn grant_for(path: &Path, read_only: Option<&PathBuf>, flag: &str) -> Option<PathBuf> {
    if flag == "--allow-write" {
        // Only what exists can be granted.
        return read_only
            .cloned()
            .or_else(|| path.ancestors().find(|it| it.exists()).map(Into::into));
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

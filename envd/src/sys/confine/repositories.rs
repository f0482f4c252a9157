//! What Git and `eip` would run on the host, out of a grant for writing.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use eip_walk::git_config::assignments;
use serde::{Deserialize, Serialize};

use super::guards::{Guards, survey};
use super::placeholder::{Blank, is_blank_folder};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Where Git finds the settings of the daemon's user. A worker's own variables no longer say.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct GitUser {
    home: Option<PathBuf>,
    config_files: Vec<PathBuf>,
}

impl GitUser {
    pub(super) fn home(&self) -> Option<&Path> {
        self.home.as_deref()
    }

    pub(crate) fn from_env() -> Self {
        let path = |name| {
            let path = PathBuf::from(std::env::var(name).ok()?);
            path.is_absolute().then_some(path)
        };
        let home = path("HOME");
        let in_home = |name| Some(home.as_ref()?.join(name));
        let config_files = [
            Some("/etc/gitconfig".into()),
            path("GIT_CONFIG_SYSTEM"),
            path("GIT_CONFIG_GLOBAL"),
            path("XDG_CONFIG_HOME").map(|folder| folder.join("git/config")),
            in_home(".config/git/config"),
            in_home(".gitconfig"),
        ];
        Self { config_files: config_files.into_iter().flatten().collect(), home }
    }
}

/// Guards `.eip`, and each repository that is in `grant` or holds it.
pub(super) fn guard(grant: &Path, user: &GitUser, guards: &mut Guards) {
    let mut search = Search { guards, user, user_hooks: Vec::new(), entered: HashSet::new() };
    search.user_hooks = search.configs(user.config_files.clone()).hooks;
    for top in grant.ancestors() {
        search.working_tree(top);
    }
    if is_git_folder(grant) {
        return search.repository(grant, None);
    }
    search.guards.protect(&grant.join(".eip"), Some(Blank::Folder));
    if !grant.join(".git").exists() {
        search.guards.protect(&grant.join(".git"), Some(Blank::Folder));
    }
    survey(grant, |entry, _| {
        let name = entry.file_name();
        if ![".git", ".eip", "HEAD"].iter().any(|wanted| name == *wanted) {
            return true;
        }
        let path = entry.path();
        let folder = path.parent().unwrap_or(grant);
        if name == ".eip" {
            search.guards.protect(&path, Some(Blank::Folder));
        } else if name == ".git" && folder != grant {
            search.working_tree(folder);
        } else if name == "HEAD" && is_git_folder(folder) {
            search.bare_repository(folder);
        }
        name == "HEAD"
    });
}

struct Search<'a, 'b> {
    guards: &'a mut Guards<'b>,
    user: &'a GitUser,
    /// Each `core.hooksPath` that applies to all repositories.
    user_hooks: Vec<PathBuf>,
    /// The real paths of the repositories, since links among them may form a circle.
    entered: HashSet<PathBuf>,
}

/// What some configuration files say, under any condition.
#[derive(Default)]
struct Settings {
    hooks: Vec<PathBuf>,
    names_working_tree: bool,
}

impl Search<'_, '_> {
    fn working_tree(&mut self, top: &Path) {
        let dot_git = top.join(".git");
        if dot_git.is_dir() && !is_blank_folder(&dot_git) {
            return self.repository(&dot_git, Some(top));
        }
        if dot_git.symlink_metadata().is_ok() {
            self.guards.protect(&dot_git, Some(Blank::Folder));
        }
        if let Some(folder) = path_in(&dot_git, "gitdir: ") {
            self.repository(&top.join(folder), Some(top));
        }
    }

    /// Inside a working tree it may be a test's data, where `git add` would take a placeholder in.
    fn bare_repository(&mut self, folder: &Path) {
        if !folder.ancestors().any(|top| top.join(".git/HEAD").exists()) {
            return self.repository(folder, None);
        }
        for name in ["config", "hooks"] {
            self.guards.protect(&folder.join(name), None);
        }
    }

    /// Takes in the folders that it keeps for its submodules and other working trees.
    fn repository(&mut self, folder: &Path, top: Option<&Path>) {
        self.git_folder(folder, top);
        if !folder.canonicalize().is_ok_and(|real| self.entered.insert(real)) {
            return;
        }
        for kept in ["modules", "worktrees"] {
            survey(&folder.join(kept), |entry, kind| {
                let inner = entry.path();
                let is_git_folder = kind.is_dir() && inner.join("HEAD").is_file();
                if is_git_folder {
                    self.repository(&inner, None);
                }
                !is_git_folder
            });
        }
    }

    fn git_folder(&mut self, folder: &Path, top: Option<&Path>) {
        let pointer = folder.join("commondir");
        let common = folder.join(path_in(&pointer, "").unwrap_or_default());
        let settings = self.configs(vec![common.join("config"), folder.join("config.worktree")]);
        // Git disregards `core.worktree` beside a `commondir`, so a placeholder would mislead it.
        if settings.names_working_tree && folder.ends_with(".git") {
            self.guards.protect(folder, None);
        }
        self.guards.protect(&pointer, Some(Blank::CommonDir));
        self.hooks(&common.join("hooks"));
        // A relative path starts where hooks run.
        let start = top.unwrap_or(folder);
        for hooks in [settings.hooks, self.user_hooks.clone()].concat() {
            if top.is_some() || hooks.is_absolute() || start.join(&hooks).exists() {
                self.hooks(&start.join(hooks));
            }
        }
    }

    fn hooks(&mut self, folder: &Path) {
        self.guards.protect(folder, Some(Blank::Folder));
        // Husky's hooks only run the scripts of the same names in the folder above.
        if folder.ends_with(".husky/_") {
            self.guards.protect(&folder.join(".."), Some(Blank::Folder));
        }
        for hook in folder.read_dir().into_iter().flatten().flatten() {
            if hook.file_type().is_ok_and(|kind| kind.is_symlink()) {
                self.guards.protect(&hook.path(), Some(Blank::Config));
            }
        }
    }

    /// Guards these files, and all that they include.
    fn configs(&mut self, mut files: Vec<PathBuf>) -> Settings {
        let mut settings = Settings::default();
        let mut seen = HashSet::new();
        while let Some(file) = files.pop() {
            self.guards.protect(&file, Some(Blank::Config));
            if !file.canonicalize().is_ok_and(|real| seen.insert(real)) {
                continue;
            }
            for assignment in assignments(&content(&file).unwrap_or_default()) {
                let path = || self.expanded(&assignment.value);
                match (&assignment.section[..], &assignment.name[..]) {
                    (b"include" | b"includeif", b"path") => {
                        files.extend(path().map(|path| file.with_file_name("").join(path)));
                    }
                    (b"core", b"hookspath") => settings.hooks.extend(path()),
                    (b"core", b"worktree") => settings.names_working_tree = true,
                    _ => {}
                }
            }
        }
        settings
    }

    fn expanded(&self, value: &[u8]) -> Option<PathBuf> {
        let path = Path::new(OsStr::from_bytes(value));
        match path.strip_prefix("~") {
            Ok(rest) => Some(self.user.home.as_ref()?.join(rest)),
            Err(_) => (!value.is_empty()).then(|| path.into()),
        }
    }
}

fn is_git_folder(folder: &Path) -> bool {
    ["HEAD", "objects", "refs"].iter().all(|name| folder.join(name).exists())
}

/// The path that a file of one line holds after `prefix`.
fn path_in(file: &Path, prefix: &str) -> Option<PathBuf> {
    let line = content(file)?;
    Some(OsStr::from_bytes(line.strip_prefix(prefix.as_bytes())?.trim_ascii_end()).into())
}

/// An earlier Session may have left anything here, such as a pipe or an endless file.
pub(super) fn content(file: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = file.is_file().then(|| File::open(file))?.ok()?;
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

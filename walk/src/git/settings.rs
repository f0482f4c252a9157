//! The few of Git's settings that bear on what is ignored.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::config::{Assignment, assignments};
use super::patterns::matches;
use super::repository::{GitFolder, read};
use crate::Place;

/// How many files one reading takes in, so that includes which form a circle come to an end.
const MAX_FILES: usize = 100;

pub(super) struct Settings {
    /// The user's own list: `core.excludesFile`, or its default.
    pub(super) excludes_file: Option<PathBuf>,
    pub(super) ignores_case: bool,
    /// The bytes of an object's name.
    pub(super) hash_len: usize,
    has_worktree_config: bool,
}

impl Settings {
    /// Reads the system's, the user's and then the repository's, if there is one.
    pub(super) fn read(git: Option<&GitFolder>, place: &dyn Place) -> io::Result<Self> {
        let variable = |name| place.variable(name).filter(|value| !value.is_empty());
        let path_in = |name| variable(name).map(PathBuf::from);
        let home = path_in("HOME");
        let user_folder =
            path_in("XDG_CONFIG_HOME").or_else(|| Some(home.as_ref()?.join(".config")));
        let user_file = |name| Some(user_folder.as_ref()?.join("git").join(name));

        let mut files = Vec::new();
        if !variable("GIT_CONFIG_NOSYSTEM").is_some_and(|value| is_true(value.as_bytes())) {
            files.push(path_in("GIT_CONFIG_SYSTEM").unwrap_or_else(|| "/etc/gitconfig".into()));
        }
        match path_in("GIT_CONFIG_GLOBAL") {
            Some(file) => files.push(file),
            None => {
                files.extend(user_file("config"));
                files.extend(home.as_ref().map(|home| home.join(".gitconfig")));
            }
        }
        files.extend(git.map(|git| git.common.join("config")));

        let settings = Self {
            excludes_file: user_file("ignore"),
            ignores_case: false,
            hash_len: 20,
            has_worktree_config: false,
        };
        let mut reader = Reader { settings, git, place, home, files_read: 0 };
        files.iter().try_for_each(|file| reader.take_in(file))?;
        if let Some(git) = git.filter(|_| reader.settings.has_worktree_config) {
            reader.take_in(&git.own.join("config.worktree"))?;
        }
        Ok(reader.settings)
    }
}

struct Reader<'a> {
    settings: Settings,
    git: Option<&'a GitFolder>,
    place: &'a dyn Place,
    home: Option<PathBuf>,
    files_read: usize,
}

impl Reader<'_> {
    fn take_in(&mut self, file: &Path) -> io::Result<()> {
        self.files_read += 1;
        if self.files_read > MAX_FILES {
            return Ok(());
        }
        let folder = file.parent().unwrap_or(file);
        for Assignment { section, subsection, name, value } in assignments(&read(file, self.place)?)
        {
            match (&section[..], &subsection[..], &name[..]) {
                (b"core", b"", b"excludesfile") => {
                    self.settings.excludes_file = Some(self.expand(&value));
                }
                (b"core", b"", b"ignorecase") => self.settings.ignores_case = is_true(&value),
                (b"extensions", b"", b"objectformat") if value == b"sha256" => {
                    self.settings.hash_len = 32;
                }
                (b"extensions", b"", b"worktreeconfig") => {
                    self.settings.has_worktree_config = is_true(&value);
                }
                (b"include", b"", b"path") => self.take_in(&folder.join(self.expand(&value)))?,
                (b"includeif", condition, b"path") if self.holds(condition, folder)? => {
                    self.take_in(&folder.join(self.expand(&value)))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn expand(&self, path: &[u8]) -> PathBuf {
        match path.strip_prefix(b"~/").zip(self.home.as_ref()) {
            Some((below, home)) => home.join(OsStr::from_bytes(below)),
            None => OsStr::from_bytes(path).into(),
        }
    }

    /// Judges the condition of an `includeIf` in a file of `folder`.
    fn holds(&self, condition: &[u8], folder: &Path) -> io::Result<bool> {
        let Some(git) = self.git else { return Ok(false) };
        if let Some(glob) = condition.strip_prefix(b"onbranch:") {
            let head = read(&git.own.join("HEAD"), self.place)?;
            let branch = head.trim_ascii().strip_prefix(b"ref: refs/heads/");
            return Ok(branch.is_some_and(|branch| matches(&and_below(glob), branch, false)));
        }
        let in_any_case = condition.strip_prefix(b"gitdir/i:");
        let Some(glob) = in_any_case.or(condition.strip_prefix(b"gitdir:")) else {
            return Ok(false);
        };
        let real = |path: &Path| fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let (start, glob) = match (glob, &self.home) {
            ([b'~', b'/', below @ ..], Some(home)) => (real(home), below),
            ([b'.', b'/', below @ ..], _) => (real(folder), below),
            _ => ("**".into(), glob),
        };
        let glob = and_below(start.join(OsStr::from_bytes(glob)).as_os_str().as_bytes());
        Ok(matches(&glob, real(&git.own).as_os_str().as_bytes(), in_any_case.is_some()))
    }
}

/// A `/` at the end stands for all that is below.
fn and_below(glob: &[u8]) -> Vec<u8> {
    [glob, if glob.ends_with(b"/") { b"**" } else { b"" }].concat()
}

fn is_true(value: &[u8]) -> bool {
    !matches!(&value.to_ascii_lowercase()[..], b"" | b"0" | b"false" | b"no" | b"off")
}

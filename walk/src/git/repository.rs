//! One repository: where its files are, what it excludes, and what it tracks.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::index::read_paths;
use super::patterns::Patterns;
use super::settings::Settings;
use crate::Place;

/// Git takes no larger list of patterns either.
pub(super) const MAX_FILE_BYTES: u64 = 100 << 20;

/// Where Git keeps its files for one working tree.
pub(super) struct GitFolder {
    /// It has `HEAD` and the index.
    pub(super) own: PathBuf,
    /// It has what all the working trees of a repository share.
    pub(super) common: PathBuf,
}

impl GitFolder {
    /// In a submodule or a linked working tree, `.git` is a file that names the folder.
    pub(super) fn of(top: &Path, place: &dyn Place) -> io::Result<Option<Self>> {
        let path = |line: &[u8]| PathBuf::from(OsStr::from_bytes(line.trim_ascii_end()));
        let pointer = read(&top.join(".git"), place)?;
        let own = top.join(path(pointer.strip_prefix(b"gitdir: ").unwrap_or(b".git")));
        if read(&own.join("HEAD"), place)?.is_empty() {
            return Ok(None);
        }
        let common = own.join(path(&read(&own.join("commondir"), place)?));
        Ok(Some(Self { own, common }))
    }
}

pub(super) struct Repository {
    /// The user's list, and then `info/exclude`.
    pub(super) excludes: Patterns,
    pub(super) ignores_case: bool,
    git: Option<GitFolder>,
    hash_len: usize,
    /// The sorted hashes of each tracked path, and of each folder above one with its `/`. They take a
    /// tenth of the index's size, and are read only once something is ignored.
    tracked: Option<Vec<u64>>,
    hasher: RandomState,
}

impl Repository {
    /// Without `git`, it is a repository that is yet to be made: only the user's list applies.
    pub(super) fn open(top: &Path, git: Option<GitFolder>, place: &dyn Place) -> io::Result<Self> {
        let settings = Settings::read(git.as_ref(), place)?;
        let users_list = settings.excludes_file.map(|file| top.join(file));
        let own_list = git.as_ref().map(|git| git.common.join("info/exclude"));
        let mut excludes = Patterns::default();
        for file in users_list.iter().chain(&own_list) {
            excludes.add(&read(file, place)?);
        }
        let Settings { ignores_case, hash_len, .. } = settings;
        Ok(Self {
            excludes,
            ignores_case,
            git,
            hash_len,
            tracked: None,
            hasher: RandomState::new(),
        })
    }

    /// Whether the index has `path`. With a `/` at its end, whether it has anything in that folder.
    pub(super) fn tracks(&mut self, path: &[u8], place: &dyn Place) -> bool {
        if self.tracked.is_none() {
            let mut hashes = Vec::new();
            // An index that is damaged, or of a later version, tracks what could be read of it.
            _ = self.read_index(&mut hashes, place);
            hashes.sort_unstable();
            self.tracked = Some(hashes);
        }
        self.tracked.as_ref().is_some_and(|hashes| hashes.binary_search(&self.hash(path)).is_ok())
    }

    fn hash(&self, path: &[u8]) -> u64 {
        match self.ignores_case {
            true => self.hasher.hash_one(&path.to_ascii_lowercase()[..]),
            false => self.hasher.hash_one(path),
        }
    }

    fn read_index(&self, hashes: &mut Vec<u64>, place: &dyn Place) -> io::Result<()> {
        let Some(git) = &self.git else { return Ok(()) };
        let index = |name: &str| open(&place.reach(&git.own.join(name))?, 0).map(BufReader::new);
        let mut previous = Vec::new();
        let mut add = |path: &[u8]| {
            let known = path.iter().zip(&previous).take_while(|(one, other)| one == other).count();
            let new_folders = (known..path.len()).filter(|&at| path[at] == b'/');
            hashes.extend(new_folders.map(|slash| self.hash(&path[..=slash])));
            hashes.push(self.hash(path));
            path.clone_into(&mut previous);
        };
        if let Some(shared) = read_paths(index("index")?, self.hash_len, &mut add)? {
            let mut deletions = shared.deletions();
            read_paths(index(&shared.file_name)?, self.hash_len, |path| {
                if deletions.next() != Some(true) {
                    add(path);
                }
            })?;
        }
        Ok(())
    }
}

/// One of Git's own files. It is empty if it is not there to be read.
pub(super) fn read(path: &Path, place: &dyn Place) -> io::Result<Vec<u8>> {
    content(place.reach(path).and_then(|path| open(&path, 0)), MAX_FILE_BYTES)
}

/// Opens a regular file. Opening anything else could block, or act on a device.
pub(super) fn open(path: &Path, flags: libc::c_int) -> io::Result<File> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    File::options().read(true).custom_flags(flags | libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// As in Git, a file that cannot be opened or is too large has no content. A lack of descriptors is
/// an error, because it would change the result by chance.
pub(super) fn content(file: io::Result<File>, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match file {
        Ok(file) if file.metadata()?.len() <= max_bytes => {
            file.take(max_bytes).read_to_end(&mut bytes)?;
        }
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            return Err(cause);
        }
        _ => {}
    }
    Ok(bytes)
}

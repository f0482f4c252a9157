//! The local side of a folder copy. A daemon's entries are not trusted to stay inside.

use std::collections::HashSet;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use globset::GlobSet;
use tar::{EntryType, Header};

use super::BUFFER_BYTES;
use crate::{Error, Result};

fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |cause| match cause.get_ref() {
        Some(inner) if inner.is::<Error>() => cause,
        _ => io::Error::new(cause.kind(), format!("{path:?}: {cause}")),
    }
}

pub(super) struct Source {
    pub(super) root: PathBuf,
    walk: ignore::WalkBuilder,
}

impl Source {
    pub(super) fn new(root: &Path, excluded: GlobSet, respects_git_ignore: bool) -> Result<Self> {
        let root = fs::canonicalize(root.join(""))
            .map_err(|cause| super::local_error(about(root)(cause)))?;
        let (mut walk, base) = (ignore::WalkBuilder::new(&root), root.clone());
        walk.standard_filters(false)
            .git_ignore(respects_git_ignore)
            .parents(respects_git_ignore)
            .require_git(false);
        walk.filter_entry(move |entry| {
            !(respects_git_ignore && entry.file_name() == ".git"
                || excluded.is_match(entry.path().strip_prefix(&base).unwrap_or(entry.path())))
        });
        Ok(Self { root, walk })
    }

    /// Relative paths, each folder before what is in it. `None` stands for what cannot be read.
    pub(super) fn entries(&self) -> impl Iterator<Item = Option<(PathBuf, Metadata)>> {
        self.walk.build().map(|entry| {
            let entry = entry.ok()?;
            Some((entry.path().strip_prefix(&self.root).ok()?.into(), entry.metadata().ok()?))
        })
    }

    /// Gives how many entries were skipped.
    pub(super) fn pack(&self, out: impl Write) -> io::Result<u64> {
        let (mut archive, mut skipped) = (tar::Builder::new(out), 0);
        for entry in self.entries() {
            let is_packed = entry.map_or(Ok(false), |(name, metadata)| {
                self.add(&mut archive, &name, &metadata).map_err(about(&name))
            })?;
            skipped += u64::from(!is_packed);
        }
        archive.finish().map(|()| skipped)
    }

    fn add(
        &self,
        archive: &mut tar::Builder<impl Write>,
        name: &Path,
        metadata: &Metadata,
    ) -> io::Result<bool> {
        let (path, mut header) = (self.root.join(name), Header::new_gnu());
        header.set_metadata_in_mode(metadata, tar::HeaderMode::Deterministic);
        header.set_mode(metadata.mode() & 0o777);
        header.set_mtime(metadata.mtime().max(0).unsigned_abs());
        if metadata.is_dir() {
            archive.append_data(&mut header, Path::new(".").join(name), io::empty())?;
        } else if metadata.is_symlink() {
            archive.append_link(&mut header, name, fs::read_link(path)?)?;
        } else {
            let Some(Ok(file)) = metadata.is_file().then(|| File::open(path)) else {
                return Ok(false);
            };
            let mut content = file.take(metadata.len());
            archive.append_data(&mut header, name, &mut content)?;
            if content.limit() > 0 {
                return Err(io::Error::other("it shrank while it was read"));
            }
        }
        Ok(true)
    }
}

pub(super) struct Destination {
    root: PathBuf,
    /// Those that are known to be real folders. No entry replaces a folder, so they stay so.
    folders: HashSet<PathBuf>,
}

impl Destination {
    pub(super) fn new(root: PathBuf) -> io::Result<Self> {
        if !root.is_dir() {
            fs::create_dir(&root).map_err(about(&root))?;
        }
        Ok(Self { folders: HashSet::new(), root })
    }

    pub(super) fn folder(&mut self, relative: &Path) -> io::Result<PathBuf> {
        let mut path = self.root.clone();
        for part in relative.components().filter(|&part| part != Component::CurDir) {
            let Component::Normal(name) = part else {
                return Err(io::Error::other("a path must stay inside the folder"));
            };
            path.push(name);
            if !self.folders.contains(&path) {
                match fs::create_dir(&path) {
                    Err(cause)
                        if !fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir()) =>
                    {
                        return Err(cause);
                    }
                    _ => self.folders.insert(path.clone()),
                };
            }
        }
        Ok(path)
    }

    /// `make` fails with `AlreadyExists` before it has done anything. What is there is then replaced whole.
    fn put(
        &mut self,
        relative: &Path,
        mut make: impl FnMut(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let (above, name) = relative
            .parent()
            .zip(relative.file_name())
            .ok_or_else(|| io::Error::other("a path must stay inside the folder"))?;
        let folder = self.folder(above)?;
        match make(&folder.join(name)) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => tempfile::Builder::new()
                .prefix(".eip-")
                .make_in(&folder, make)?
                .persist(folder.join(name))
                .map_err(|failure| failure.error),
            made => made,
        }
    }

    pub(super) fn file(
        &mut self,
        relative: &Path,
        mode: u32,
        content: &mut impl Read,
        finish: impl Fn(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        self.put(relative, |path| {
            let mut out =
                BufWriter::new(File::options().write(true).create_new(true).mode(mode).open(path)?);
            let filled = io::copy(content, &mut out)
                .and_then(|_| out.flush())
                .and_then(|()| finish(out.get_ref()));
            filled.inspect_err(|_| _ = fs::remove_file(path))
        })
    }

    pub(super) fn unpack(mut self, mut download: impl BufRead) -> io::Result<()> {
        let mut whole = tempfile::tempfile_in(&self.root).map_err(about(&self.root))?;
        io::copy(&mut download, &mut whole).and_then(|_| whole.rewind())?;
        let mut stamps = Vec::new();
        for entry in tar::Archive::new(BufReader::with_capacity(BUFFER_BYTES, whole)).entries()? {
            let mut entry = entry?;
            let (name, header) = (entry.path()?.into_owned(), entry.header());
            let modified =
                SystemTime::UNIX_EPOCH + Duration::from_secs(header.mtime()?.min(u32::MAX.into()));
            let (kind, mode) = (header.entry_type(), header.mode()? & 0o777);
            let stamp = move |file: &File| {
                file.set_modified(modified)
                    .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
            };
            match (kind, entry.link_name()?.map(|target| target.into_owned())) {
                (EntryType::Directory, _) => {
                    self.folder(&name).map(|path| stamps.push((path, stamp)))
                }
                (EntryType::Symlink, Some(target)) => {
                    self.put(&name, |path| symlink(&target, path))
                }
                (EntryType::Regular, _) => self.file(&name, 0o600, &mut entry, stamp),
                _ => Err(io::Error::other("it is no file, folder or symbolic link")),
            }
            .map_err(about(&name))?;
        }
        // Last, because filling a folder changes its time, and may need rights that it will lose.
        stamps.iter().rev().try_for_each(|(path, stamp)| {
            match File::open(path).and_then(|folder| stamp(&folder)) {
                Err(cause) if cause.kind() != io::ErrorKind::PermissionDenied => {
                    Err(about(path)(cause))
                }
                _ => Ok(()),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_entry_of_a_daemon_lands_outside() {
        for name in ["../outside/f", "door/f", "door/../outside/f", "/outside"] {
            let scratch = tempfile::tempdir().unwrap();
            fs::create_dir(scratch.path().join("outside")).unwrap();
            let (mut archive, mut header) = (tar::Builder::new(Vec::new()), Header::new_gnu());
            header.set_mode(0o644);
            header.set_size(0);
            header.set_entry_type(EntryType::Symlink);
            archive.append_link(&mut header.clone(), "door", "../outside").unwrap();
            header.set_entry_type(EntryType::Regular);
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
            let unpacked = Destination::new(scratch.path().join("inside"))
                .unwrap()
                .unpack(&archive.into_inner().unwrap()[..]);
            assert!(
                unpacked.unwrap_err().to_string().contains(name)
                    && scratch.path().join("inside/door").is_symlink()
            );
            assert_eq!(fs::read_dir(scratch.path().join("outside")).unwrap().count(), 0);
        }
    }
}

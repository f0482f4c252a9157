//! Reaching the folders below a root by descriptor, through no link.

use std::fs::File;
use std::io;

use rustix::fs::{Mode, OFlags, openat};

/// Keeps the way to the last folder open, because the next is usually near.
pub(crate) struct Cursor<'a> {
    root: &'a File,
    /// Outermost first, each with its name.
    open: Vec<(Vec<u8>, File)>,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(root: &'a File) -> Self {
        Self { root, open: Vec::new() }
    }

    /// The folder at a relative path. It can be named in calls, but not read.
    pub(crate) fn folder(&mut self, path: &[u8]) -> io::Result<&File> {
        let mut depth = 0;
        for name in path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            if self.open.get(depth).is_none_or(|(open, _)| open != name) {
                self.open.truncate(depth);
                let next = step(self.innermost(), name)?;
                self.open.push((name.into(), next));
            }
            depth += 1;
        }
        self.open.truncate(depth);
        Ok(self.innermost())
    }

    /// The folder that `path` is in, and its name there.
    pub(crate) fn beside<'p>(&mut self, path: &'p [u8]) -> io::Result<(&File, &'p [u8])> {
        let (parent, name) = crate::listing::split(path);
        Ok((self.folder(parent)?, name))
    }

    /// Opens a folder so that it can be changed or synced.
    pub(crate) fn open_folder(&mut self, path: &[u8]) -> io::Result<File> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(openat(self.folder(path)?, c".", flags, Mode::empty())?.into())
    }

    /// Opens a regular file to read.
    pub(crate) fn open_file(&mut self, path: &[u8]) -> io::Result<File> {
        let (folder, name) = self.beside(path)?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(openat(folder, name, flags, Mode::empty())?.into())
    }

    fn innermost(&self) -> &File {
        self.open.last().map_or(self.root, |(_, folder)| folder)
    }
}

/// Opens the folder `name` in `parent`, and fails if that is a link.
pub(crate) fn step(parent: &File, name: &[u8]) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?.into())
}

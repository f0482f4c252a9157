//! The local folder that an upload sends.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use eip_files::{Packer, in_words};
use eip_walk::{Ignore, Local, Options, Unreadable, Walk};
use globset::GlobSet;

use super::Skipped;

#[derive(Clone)]
pub(super) struct Source {
    pub(super) root: PathBuf,
    excluded: GlobSet,
    ignore: Ignore,
}

impl Source {
    pub(super) fn new(
        root: &Path,
        excluded: GlobSet,
        respects_git_ignore: bool,
    ) -> io::Result<Self> {
        // The trailing slash makes a file an error.
        let root = fs::canonicalize(root.join(""))?;
        let ignore = if respects_git_ignore { Ignore::Git } else { Ignore::Nothing };
        Ok(Self { root, excluded, ignore })
    }

    /// Gives each relative path to `take`, a folder before what is in it. That tells why it skips one.
    pub(super) fn visit(
        &self,
        mut take: impl FnMut(&Path) -> io::Result<Option<String>>,
    ) -> io::Result<Skipped> {
        let options = Options { ignore: self.ignore, ..Options::default() };
        let excluded = self.excluded.clone();
        let walk = Walk::new(&self.root, options, Local)?;
        let mut skipped = Skipped::default();
        for step in walk.without(move |relative| excluded.is_match(relative)) {
            match step {
                Ok(entry) => {
                    if let Some(reason) = take(&entry.relative)? {
                        skipped.add(entry.relative, reason);
                    }
                }
                Err(Unreadable { relative, cause }) => skipped.add(relative, in_words(&cause)),
            }
        }
        Ok(skipped)
    }

    pub(super) fn pack(&self, out: impl Write, keeps_holes: bool) -> io::Result<Skipped> {
        let mut packer = Packer::new(out, &fs::metadata(&self.root)?, keeps_holes)?;
        let skipped = self.visit(|relative| packer.add(relative, &self.root.join(relative)))?;
        packer.finish()?.flush().map(|()| skipped)
    }
}

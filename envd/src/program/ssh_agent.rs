//! A forwarded ssh agent, for commands whose daemon outlives the login that started it.
//!
//! Commands know the agent by one link in the daemon's folder. Each `attach` points that at its own
//! login's socket, and, as it leaves, at that of a login which is still there.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub(super) const VARIABLE: &str = "SSH_AUTH_SOCK";
const LINK: &str = "agent";

/// This login's entry among the agents.
pub(super) struct Offer {
    folder: PathBuf,
    entry: PathBuf,
}

/// What a new daemon's commands are told, if it is started in a login.
pub(super) fn link_in(folder: &Path) -> Option<PathBuf> {
    let is_login = ["SSH_CONNECTION", VARIABLE].iter().any(|name| std::env::var_os(name).is_some());
    is_login.then(|| folder.join(LINK))
}

impl Offer {
    pub(super) fn make(folder: &Path) -> Option<Self> {
        let socket = std::env::var_os(VARIABLE).filter(|socket| *socket != folder.join(LINK))?;
        let entry = folder.join(format!("{LINK}.{}", crate::sys::random_name()));
        let offer = Self { folder: folder.into(), entry };
        // On a full disk, commands go without an agent.
        symlink(&socket, &offer.entry).and_then(|()| offer.point_at(socket)).ok().map(|()| offer)
    }

    fn point_at(&self, socket: OsString) -> io::Result<()> {
        let draft = self.folder.join(format!(".{}", crate::sys::random_name()));
        symlink(socket, &draft)?;
        fs::rename(draft, self.folder.join(LINK))
    }

    fn hand_over(&self) -> io::Result<()> {
        fs::remove_file(&self.entry)?;
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?.path();
            if entry.extension().is_none() || entry.file_stem() != Some(LINK.as_ref()) {
                continue;
            }
            match entry.exists() {
                true => self.point_at(fs::read_link(entry)?.into())?,
                false => fs::remove_file(entry)?,
            }
        }
        Ok(())
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // The next `attach` points the link anew.
        _ = self.hand_over();
    }
}

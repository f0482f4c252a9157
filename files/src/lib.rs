//! The one way to change a file, which a daemon and its client share. All of it blocks.
//!
//! New content is first a [`Draft`], which has no name and so leaves nothing behind. Once whole, it is
//! saved at a [`Spot`]. Saving refuses what a shell's `>` would refuse, and keeps what the file had: its
//! mode, owner, extended attributes and other names.
//!
//! A [`Packer`] makes a tar archive, and [`unpack`] saves each of its files in that same way.
//!
//! Nothing here knows of the protocol. What differs between the two ends is a [`Caller`].

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod draft;
mod holes;
mod pack;
mod spot;
mod unpack;

use std::any::Any;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;

pub use self::draft::{Draft, Way, reserve};
pub use self::holes::has_holes;
pub use self::pack::Packer;
pub use self::spot::{Spot, open_folder};
pub use self::unpack::{Stopped, unpack};

const BUFFER_BYTES: usize = 128 << 10;

/// How the name of a draft starts, while it has one.
pub const HIDDEN_PREFIX: &str = ".eip-stage-";

/// The program for which files are changed.
pub trait Caller {
    /// Fails once the work is to stop.
    fn proceed(&self) -> io::Result<()>;

    /// A private file with no name, for a draft whose own folder takes no new file.
    fn spare_file(&self) -> io::Result<File>;

    /// A fresh hidden name in a folder, and a value to hold for as long as the name is in use.
    fn hidden_name(&self, _folder: &Path) -> (OsString, Box<dyn Any + Send + Sync>) {
        let number = getrandom::u64().expect("the system supplies random bytes");
        (format!("{HIDDEN_PREFIX}{number:016x}").into(), Box::new(()))
    }

    /// Fails if an archive may put nothing in this folder.
    fn admit(&self, _folder: &File) -> io::Result<()> {
        Ok(())
    }

    /// Whether an archive's entries must be on disk before [`unpack`] returns.
    fn syncs_archives(&self) -> bool {
        false
    }
}

/// An error in words, without the number that `Display` adds to the system's.
pub fn in_words(error: &io::Error) -> String {
    match error.raw_os_error().map(nix::errno::Errno::from_raw) {
        Some(nix::errno::Errno::ELOOP) => "Too many levels of symbolic links".into(),
        Some(errno) => errno.desc().into(),
        None => error.to_string(),
    }
}

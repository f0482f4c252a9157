//! What a walk needs from the machine that it runs on.

use std::ffi::OsString;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};

/// A path that may be used for as long as this value lives.
pub type Reached = Box<dyn Deref<Target = Path>>;

/// The surroundings of a walk. The provided methods describe this process, with no restrictions.
pub trait Place: Send + 'static {
    /// Gives a way to what `path` leads to, or refuses. Every folder is reached through this, and so
    /// is each of Git's own files.
    fn reach(&self, path: &Path) -> io::Result<Reached> {
        Ok(Box::new(path.to_owned()))
    }

    /// Where the names of a very large folder are sorted, in a file that has no name.
    fn scratch_folder(&self) -> PathBuf {
        std::env::temp_dir()
    }

    /// An environment variable, such as `HOME`, that says where Git's settings are.
    fn variable(&self, name: &str) -> Option<OsString> {
        std::env::var_os(name)
    }
}

/// This process's own view of the machine.
#[derive(Clone, Copy, Debug)]
pub struct Local;

impl Place for Local {}

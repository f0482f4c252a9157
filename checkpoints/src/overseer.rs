//! The program for which the work is done.

use std::io;
use std::path::{Path, PathBuf};

use eip_files::Caller;
use eip_spec::types::Stage;
use eip_walk::{Local, Options, Walk};

/// Hears of progress, and says what is out of bounds. The provided methods hear nothing, and allow all.
pub trait Overseer: Caller + Sync {
    /// A stage starts, with `total` to do, or 0 if that is unknown.
    fn begin(&self, _stage: Stage, _total: u64) {}

    /// That much more of the stage is done.
    fn advance(&self, _amount: u64) {}

    /// The real paths that may be neither read nor changed, whichever checkpoint has them.
    fn hidden(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Whether a folder whose name starts with a dot is the program's own, and not the user's.
    fn owns(&self, _folder: &Path) -> bool {
        false
    }

    /// Starts a walk.
    fn walk(&self, root: &Path, options: Options) -> io::Result<Walk> {
        Walk::new(root, options, Local)
    }
}

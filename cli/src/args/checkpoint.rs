//! The arguments of `eip checkpoint`, `eip diff` and `eip sync`.

use std::path::PathBuf;

use envd_client::spec::types::{Selection, Sieve};

use super::host_path;

#[derive(Debug, clap::Args)]
pub(crate) struct Checkpoint {
    /// The folder in the environment
    #[arg(short = 'C', long, global = true, value_name = "DIR", default_value = ".")]
    pub(crate) folder: String,
    #[command(subcommand)]
    pub(crate) step: Step,
}

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub(crate) enum Step {
    /// Save all that is in the folder, with ignored files and nested repositories
    Create {
        /// Without a name it has only a number, and goes when room is needed
        name: Option<String>,
        /// Say what it is for
        #[arg(short = 'm', long, value_name = "TEXT")]
        note: Option<String>,
        /// Take the place of the one that has this name
        #[arg(long, requires = "name")]
        replace: bool,
        #[command(flatten)]
        leaving: Leaving,
        /// Read every file, even if its size and times are as they were
        #[arg(long)]
        verify: bool,
    },
    /// List them, oldest first
    List,
    /// Save the present, and then make the folder as it was
    Restore {
        /// A name or a number
        checkpoint: String,
        /// Only these files or folders
        paths: Vec<String>,
        /// Only show what would change
        #[arg(short = 'n', long)]
        dry_run: bool,
        #[command(flatten)]
        choosing: Choosing,
    },
    /// Delete some, and all that only they hold
    Delete {
        /// Names or numbers
        #[arg(required_unless_present = "all", value_name = "CHECKPOINT")]
        checkpoints: Vec<String>,
        /// All of this folder's
        #[arg(long, conflicts_with = "checkpoints")]
        all: bool,
    },
    /// Save one as a file on this machine, which outlives the environment
    Export {
        /// A name or a number
        checkpoint: String,
        /// A new file, or - for stdout
        #[arg(value_parser = host_path())]
        file: PathBuf,
    },
    /// Add an exported one; the folder stays as it is until you restore it
    Import {
        /// A file here, or - for stdin
        #[arg(value_parser = host_path())]
        file: PathBuf,
        /// In place of the name that it had
        name: Option<String>,
        /// Allow / or the home folder
        #[arg(long)]
        any_folder: bool,
    },
    /// Start another environment, or fill another folder, from one
    #[command(group = clap::ArgGroup::new("place").required(true).multiple(true))]
    Fork {
        /// A name or a number
        checkpoint: String,
        /// The other environment, as --on takes it [default: this one]
        #[arg(long, value_name = "TARGET", group = "place")]
        to: Option<String>,
        /// An empty or missing folder there [default: its working directory]
        #[arg(long, value_name = "DIR", group = "place")]
        into: Option<String>,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Leaving {
    /// Leave out what matches this glob
    #[arg(short = 'x', long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Leave out .git, and all that Git would ignore
    #[arg(long)]
    gitignore: bool,
    /// Leave out each file that is larger
    #[arg(long, value_name = "BYTES")]
    max_file_bytes: Option<u64>,
    /// Allow / or the home folder
    #[arg(long)]
    pub(crate) any_folder: bool,
}

impl Leaving {
    pub(crate) fn sieve(&self) -> Sieve {
        let mut sieve = Sieve::new();
        sieve.exclude = self.exclude.clone();
        (sieve.respect_git_ignore, sieve.max_file_bytes) = (self.gitignore, self.max_file_bytes);
        sieve
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct Choosing {
    /// Pass over what matches this glob
    #[arg(short = 'x', long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Take in .git too, with its commits and branches
    #[arg(long)]
    git: bool,
    /// Read every file, even if its size and times are as they were
    #[arg(long)]
    pub(crate) verify: bool,
}

impl Choosing {
    pub(crate) fn selection(&self, paths: Vec<String>) -> Selection {
        let mut selection = Selection::new();
        (selection.paths, selection.exclude, selection.git) =
            (paths, self.exclude.clone(), self.git);
        selection
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct Diff {
    /// The folder in the environment
    #[arg(short = 'C', long, value_name = "DIR", default_value = ".")]
    pub(crate) folder: String,
    /// A checkpoint's name or number
    pub(crate) from: String,
    /// A later checkpoint in place of the present, or paths, or both
    #[arg(value_name = "TO_OR_PATH")]
    pub(crate) more: Vec<String>,
    /// Only these files or folders
    #[arg(last = true)]
    pub(crate) paths: Vec<String>,
    /// List the paths, with the lines added and removed
    #[arg(long)]
    pub(crate) stat: bool,
    #[command(flatten)]
    pub(crate) choosing: Choosing,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Sync {
    /// A folder here, or :FOLDER in the environment
    pub(crate) source: PathBuf,
    /// A folder on the other side; it is made if need be
    pub(crate) destination: PathBuf,
    /// Keep going: sync again whenever the source changes
    #[arg(short, long, conflicts_with = "dry_run")]
    pub(crate) watch: bool,
    /// Only show what would change
    #[arg(short = 'n', long)]
    pub(crate) dry_run: bool,
    /// Also delete what the source has deleted since the last sync, although no sync put it there
    #[arg(long)]
    pub(crate) delete: bool,
    /// Let the source win where the destination has changed
    #[arg(long)]
    pub(crate) force: bool,
    /// Bring .git to this machine too, with any hooks that the environment has put there
    #[arg(long)]
    pub(crate) git: bool,
    #[command(flatten)]
    pub(crate) leaving: Leaving,
}

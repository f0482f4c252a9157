//! Where the daemon's log goes, and how much of it.

use std::io::{self, IsTerminal};

use eip_log::{BoundedFile, Filter, Format, Level, Queue};

use super::args::{Args, Mode};
use super::folders::Folder;

pub(super) fn start(args: &Args) -> Queue {
    let file = match &args.mode {
        Some(Mode::Resident { folders, .. }) => {
            BoundedFile::open(&Folder(folders[0].clone()).log()).ok()
        }
        _ => None,
    };
    // Nobody watches a resident daemon, so its log must already hold what they come to ask for.
    let (usual_level, usual_format, queue) = match file {
        Some(file) => (Level::DEBUG, Format::Text, Queue::new(file)),
        None if io::stderr().is_terminal() => (Level::INFO, Format::Text, Queue::new(io::stderr())),
        None => (Level::INFO, Format::Json, Queue::new(io::stderr())),
    };
    let directives = std::env::var("RUST_LOG").unwrap_or_default();
    let filter = args
        .log_level
        .map_or_else(|| Filter::from_directives(&directives, usual_level), Into::into);
    eip_log::to_queue(filter, args.log_format.unwrap_or(usual_format), queue.clone());
    queue
}

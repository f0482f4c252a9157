//! Where the daemon's log goes, and how much of it.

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
    let Some(file) = file else { return eip_log::for_server(args.log_level, args.log_format) };
    // Nobody watches a resident daemon, so its log must already hold what they come to ask for.
    let (filter, queue) = (Filter::chosen(args.log_level, Level::DEBUG), Queue::new(file));
    eip_log::to_queue(filter, args.log_format.unwrap_or(Format::Text), queue.clone());
    queue
}

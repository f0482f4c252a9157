//! The `file.*` methods and `directory.list`. Every handler here runs on a thread of its own.

mod archive;
mod diff;
mod filter;
mod glob;
mod guard;
mod layer;
mod look;
mod operand;
mod read_text;
mod save;
mod stage;
mod text;
mod tree;
mod turn;
pub(super) mod walk;
mod watch;
mod write;

use eip_spec::DevicePath;
use eip_spec::types::{Access, FileStat, FileStatResult};

pub(crate) use self::archive::{pack, unpack};
pub(crate) use self::look::{
    Cursors, find, find_from_cursor, grep, list, list_directories, search, search_from_cursor,
};
pub(crate) use self::operand::Operand;
pub(crate) use self::read_text::read_text;
pub(crate) use self::save::{save_copy, save_text, stat_for_copy};
pub(crate) use self::stage::Staged;
pub(crate) use self::tree::{mkdir, remove, rename};
pub(crate) use self::turn::WriteLocks;
pub(crate) use self::watch::{Watches, close_watch, open_watch, read_watch};
pub(crate) use self::write::{copy, patch_text, write_text};
use crate::base::Outcome;
use crate::base::fence::Fence;
use crate::base::threads::blocking;
use crate::methods::Op;
use crate::sys;

/// Waking a thread takes longer than the answer, so one is borrowed only where there may be a wait.
pub(crate) async fn stat(op: Op, params: FileStat) -> Outcome<FileStatResult> {
    if op.fence().is_open()
        && let Some(found) =
            sys::cached_metadata(params.path.as_str().as_ref(), params.follow_symlinks)
    {
        return Ok(FileStatResult::new(operand::info(params.path, &found)));
    }
    blocking(move || stat_on_a_thread(&op, params)).await
}

fn stat_on_a_thread(op: &Op, params: FileStat) -> Outcome<FileStatResult> {
    let info = if params.follow_symlinks {
        let file = Operand::target(op.fence(), "path", params.path)?;
        file.info(&file.metadata()?)
    } else {
        let entry = Operand::entry(op.fence(), "path", params.path, Access::ReadOnly)?;
        entry.info(&entry.link_metadata()?)
    };
    Ok(FileStatResult::new(info))
}

/// Checks and resolves the folder where a Session is to start.
pub(crate) fn working_directory(fence: &Fence, asked: &DevicePath) -> Outcome<DevicePath> {
    let folder = Operand::target(fence, "working_directory", asked.clone().into());
    folder.and_then(|folder| folder.resolve_folder()).map_err(|mut error| {
        if error.kind() == eip_spec::ErrorType::Denied {
            error.data.error_type = eip_spec::ErrorType::NotFoundOrDenied;
        }
        error
    })
}

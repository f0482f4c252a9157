//! The `file.*` methods and `directory.list`. Every handler here runs on a thread of its own.

mod diff;
mod git_ignore;
mod glob;
mod line_search;
mod list;
mod operand;
mod read_text;
mod search;
mod stage;
mod text;
mod tree;
mod walk;
mod write;

use eip_spec::DevicePath;
use eip_spec::types::{FileStat, FileStatResult};

pub(crate) use self::list::{find, list, list_directories};
pub(crate) use self::operand::Operand;
pub(crate) use self::read_text::read_text;
pub(crate) use self::search::search;
pub(crate) use self::stage::{Staged, WriteLocks};
pub(crate) use self::tree::{mkdir, remove, rename};
pub(crate) use self::write::{copy, patch_text, write_text};
use crate::Outcome;
use crate::session::Op;

pub(crate) fn stat(_: &Op, params: FileStat) -> Outcome<FileStatResult> {
    let file = Operand::new("path", params.path);
    let metadata = if params.follow_symlinks { file.metadata() } else { file.link_metadata() };
    Ok(FileStatResult::new(file.info(&metadata?)))
}

/// Checks and resolves the folder where a Session is to start.
pub(crate) fn working_directory(asked: &DevicePath) -> Outcome<DevicePath> {
    Operand::new("working_directory", asked.clone().into()).resolve_folder().map_err(|mut error| {
        if error.kind() == eip_spec::ErrorType::Denied {
            error.data.error_type = eip_spec::ErrorType::NotFoundOrDenied;
        }
        error
    })
}

//! `directory.list`.

use std::collections::BinaryHeap;
use std::fs::{self, DirEntry};
use std::path::Path;
use std::sync::Arc;

use eip_spec::types::{DirectoryEntry, DirectoryList, DirectoryListResult};
use eip_spec::{Error, ErrorType};

use crate::base::page::Budget;
use crate::base::threads::blocking;
use crate::base::{Outcome, size};
use crate::methods::Common;
use crate::methods::files::Operand;

/// How far it pages. It has no `context`, and so no deadline to bound it.
const MAX_WINDOW: u64 = 10_000;

pub(crate) async fn list_directories(
    common: Arc<Common>,
    params: DirectoryList,
) -> Outcome<DirectoryListResult> {
    let DirectoryList { expected_device_id, expected_generation, path, limit, offset } = params;
    common.expect(&expected_device_id, expected_generation)?;
    if offset.saturating_add(limit) > MAX_WINDOW {
        let why = format!("`offset` and `limit` together must be at most {MAX_WINDOW}");
        return Err(Error::new(ErrorType::QuotaExceeded, why).with_field("limit"));
    }
    blocking(move || {
        let fence = &common.settings.fence;
        let path = Operand::target(fence, "path", path.into())?.resolve_folder()?;
        let folder = Operand::target(fence, "path", path.clone().into())?;
        // One more than the page tells whether there are more.
        let names = first_folders(&folder, size(offset + limit + 1))?;

        let parent_path = Path::new(path.as_str())
            .parent()
            .and_then(Path::to_str)
            .and_then(|parent| parent.parse().ok());
        let mut page = DirectoryListResult { parent_path, ..DirectoryListResult::new(path) };
        let mut budget = Budget::new(&common.settings.limits).beside(&page);
        for (name, index) in names.into_iter().skip(size(offset)).zip(offset..) {
            let entry = DirectoryEntry { path: folder.child(&name)?.path, name };
            if index == offset + limit || !budget.admit(&entry)? {
                page.next_offset = Some(index);
                break;
            }
            page.entries.push(entry);
        }
        Ok(page)
    })
    .await
}

fn first_folders(folder: &Operand, most: usize) -> Outcome<Vec<String>> {
    let is_folder = |entry: &DirEntry| {
        (entry.file_type())
            .is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && entry.path().is_dir())
    };
    let entries = fs::read_dir(folder.path()).map_err(|cause| folder.failed(cause))?;
    let mut first = BinaryHeap::new();
    for entry in entries.map_while(Result::ok).filter(is_folder) {
        first.extend(entry.file_name().into_string());
        if first.len() > most {
            first.pop();
        }
    }
    Ok(first.into_sorted_vec())
}

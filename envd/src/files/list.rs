//! `file.list`, `file.find` and `directory.list`.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use eip_walk::Options;

use super::glob::Glob;
use super::{Operand, operand, walk};
use crate::device::Device;
use crate::page::Budget;
use crate::session::{Op, blocking};
use crate::{Outcome, size};

/// How far `directory.list` pages. It has no `context`, and so no deadline to bound it.
const MAX_DIRECTORY_WINDOW: u64 = 10_000;

pub(crate) fn list(op: &Op, params: FileList) -> Outcome<FileListResult> {
    let FileList { path, offset, max_results, include_hidden } = params;
    let rules = Options { recursive: false, include_hidden, ..Options::default() };
    page(op, &Operand::target(op.fence(), "path", path)?, rules, (offset, max_results), |_, _| true)
}

pub(crate) fn find(op: &Op, params: FileFind) -> Outcome<FileListResult> {
    let FileFind {
        root,
        pattern,
        offset,
        max_results,
        recursive,
        include_hidden,
        kinds,
        respect_git_ignore,
    } = params;
    let glob = Glob::new("pattern", &pattern)?;
    let kinds: std::collections::HashSet<_> = kinds.into_iter().collect();
    let rules =
        Options { recursive, include_hidden, ignore: walk::ignore_files(respect_git_ignore) };
    page(
        op,
        &Operand::target(op.fence(), "root", root)?,
        rules,
        (offset, max_results),
        |relative, kind| (kinds.is_empty() || kinds.contains(&kind)) && glob.matches(relative),
    )
}

fn page(
    op: &Op,
    root: &Operand,
    rules: Options,
    (offset, max_results): (u64, u32),
    is_wanted: impl Fn(&str, FileKind) -> bool,
) -> Outcome<FileListResult> {
    let mut walk = walk::open(op, root, rules)?;
    let mut page = FileListResult::new(offset, false, 0);
    let (mut budget, mut to_skip) = (Budget::new(op.limits()), offset);
    while let Some((relative_path, kind)) = walk::next_named(op, root, &mut walk)? {
        if !is_wanted(&relative_path, kind) {
            continue;
        }
        if to_skip > 0 {
            to_skip -= 1;
            continue;
        }
        page.has_more = page.entries.len() == max_results as usize;
        if page.has_more {
            break;
        }
        let path = root.child(&relative_path)?;
        let info = match op
            .fence()
            .entry(path.as_str().as_ref(), Access::ReadOnly)
            .and_then(|entry| fs::symlink_metadata(&*entry))
        {
            Ok(metadata) => operand::info(path, &metadata),
            // The next page's offset will count this entry, so this page must too.
            Err(_) => FileInfo::new(path, kind),
        };
        let entry = FileEntry { relative_path, info };
        page.has_more = !budget.admit(&entry)?;
        if page.has_more {
            break;
        }
        page.entries.push(entry);
    }
    Ok(FileListResult { omitted_unrepresentable_entries: walk.names_not_utf8(), ..page })
}

pub(crate) async fn list_directories(
    device: Arc<Device>,
    params: DirectoryList,
) -> Outcome<DirectoryListResult> {
    let DirectoryList { expected_device_id, expected_generation, path, limit, offset } = params;
    device.expect(&expected_device_id, expected_generation)?;
    if offset.saturating_add(limit) > MAX_DIRECTORY_WINDOW {
        let why = format!("`offset` and `limit` together must be at most {MAX_DIRECTORY_WINDOW}");
        return Err(Error::new(ErrorType::QuotaExceeded, why).with_field("limit"));
    }
    blocking(move || {
        let fence = &device.settings.fence;
        let path = Operand::target(fence, "path", path.into())?.resolve_folder()?;
        let folder = Operand::target(fence, "path", path.clone().into())?;
        let mut names: Vec<String> = (fs::read_dir(folder.path())
            .map_err(|cause| folder.failed(cause))?)
        .map_while(Result::ok)
        .filter(|entry| {
            entry
                .file_type()
                .is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && entry.path().is_dir())
        })
        .flat_map(|entry| entry.file_name().into_string())
        .collect();
        names.sort_unstable();

        let parent_path = Path::new(path.as_str())
            .parent()
            .and_then(Path::to_str)
            .and_then(|parent| parent.parse().ok());
        let mut page = DirectoryListResult { parent_path, ..DirectoryListResult::new(path) };
        let mut budget = Budget::new(&device.settings.limits).beside(&page);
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

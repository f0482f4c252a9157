//! `file.list`, `file.find` and `x.file.find`.

use std::collections::HashSet;
use std::fs::{self, Metadata};

use eip_spec::types::{
    Access, FileEntry, FileFind, FileInfo, FileKind, FileList, FileListResult, SkipReason,
    XFileFind, XFileFindResult,
};
use eip_walk::{Entry, Ignore, Options, Walk};

use super::cursors::Position;
use super::pages::{Found, Request, Source, page_from_cursor, standard_page};
use crate::base::Outcome;
use crate::methods::Op;
use crate::methods::files::glob::Glob;
use crate::methods::files::{Operand, operand, walk};

pub(crate) fn list(op: &Op, params: FileList) -> Outcome<FileListResult> {
    let FileList { path, offset, max_results, include_hidden } = params;
    let all = FileFind::new(path, "*".into());
    page(op, "path", FileFind { offset, max_results, include_hidden, recursive: false, ..all })
}

pub(crate) fn find(op: &Op, params: FileFind) -> Outcome<FileListResult> {
    page(op, "root", params)
}

fn page(op: &Op, field: &'static str, params: FileFind) -> Outcome<FileListResult> {
    let FileFind { offset, max_results, .. } = params;
    let mut source = Entries::open(op, field, &XFileFind::new(params), None)?;
    let (entries, has_more) = standard_page(op, &mut source, max_results)?;
    let omitted = source.walk.names_not_utf8();
    Ok(FileListResult { entries, ..FileListResult::new(offset, has_more, omitted) })
}

pub(crate) fn find_from_cursor(op: &Op, mut params: XFileFind) -> Outcome<XFileFindResult> {
    let cursor = params.cursor.take();
    let max_results = std::mem::take(&mut params.find.max_results);
    let digest = eip_spec::request_digest(&params);
    let request = Request { digest, cursor: cursor.as_deref(), max_results };
    let page = page_from_cursor(op, request, |after| Entries::open(op, "root", &params, after))?;
    Ok(XFileFindResult::new(page.items, page.skipped, page.next_cursor))
}

struct Entries {
    root: Operand,
    walk: Walk,
    glob: Glob,
    kinds: HashSet<FileKind>,
    follows_file_links: bool,
    to_skip: u64,
}

impl Entries {
    fn open(
        op: &Op,
        field: &'static str,
        params: &XFileFind,
        after: Option<&Position>,
    ) -> Outcome<Self> {
        let FileFind { recursive, include_hidden, respect_git_ignore, offset, .. } = params.find;
        let ignore = match respect_git_ignore && params.all_git_rules {
            true => Ignore::GitBelowRoot,
            false => walk::ignore_files(respect_git_ignore),
        };
        let glob = Glob::new("pattern", &params.find.pattern)?;
        let root = Operand::target(op.fence(), field, params.find.root.clone())?;
        let walk = walk::open(op, &root, Options { recursive, include_hidden, ignore })?;
        Ok(Self {
            walk: walk.starting_at(after.map_or("".as_ref(), Position::relative)),
            root,
            glob,
            kinds: params.find.kinds.iter().copied().collect(),
            follows_file_links: params.follow_file_links,
            to_skip: if after.is_some() { 0 } else { offset },
        })
    }

    fn judge(&mut self, op: &Op, Entry { relative, kind }: Entry) -> Outcome<Found<FileEntry>> {
        if !self.glob.matches(&relative.to_string_lossy()) {
            return Ok(Found::Nothing);
        }
        let mut kind = walk::file_kind(kind);
        let linked_file = (kind == FileKind::Symlink && self.follows_file_links)
            .then(|| fs::metadata(&*op.fence().target(&self.root.path().join(&relative))?))
            .and_then(Result::ok)
            .filter(Metadata::is_file);
        if linked_file.is_some() {
            kind = FileKind::File;
        }
        if !self.kinds.is_empty() && !self.kinds.contains(&kind) {
            return Ok(Found::Nothing);
        }
        let Ok(relative_path) = relative.into_os_string().into_string() else {
            return Ok(Found::Skipped(SkipReason::NameNotUtf8));
        };
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return Ok(Found::Nothing);
        }
        let path = self.root.child(&relative_path)?;
        let metadata = linked_file.or_else(|| {
            let entry = op.fence().entry(path.as_str().as_ref(), Access::ReadOnly).ok()?;
            fs::symlink_metadata(&*entry).ok()
        });
        let info = match metadata {
            Some(metadata) => operand::info(path, &metadata),
            // The next page's offset will count this entry, so this page must too.
            None => FileInfo::new(path, kind),
        };
        Ok(Found::Item(FileEntry { relative_path, info }))
    }
}

impl Source for Entries {
    type Item = FileEntry;

    fn next(&mut self, op: &Op, _: u64) -> Outcome<Option<(Position, Found<FileEntry>)>> {
        while let Some(step) = walk::step(op, &self.root, &mut self.walk)? {
            let next = match step {
                Ok(entry) => (Position::of(&entry.relative), self.judge(op, entry)?),
                Err(folder) => {
                    (Position::of(&folder.relative), Found::Skipped(SkipReason::Unreadable))
                }
            };
            // A cursor does not say how much of an offset is left, so no page may end within one.
            if self.to_skip == 0 {
                return Ok(Some(next));
            }
        }
        Ok(None)
    }
}

//! `eip ls` and `eip find`.

use anyhow::Result;
use envd_client::spec::types::*;
use envd_client::{Pages, Session};

use crate::args::{Find, Kind, Ls};
use crate::output::{Printer, complain};

pub(crate) async fn ls(session: &Session, args: Ls, json: bool) -> Result<u8> {
    let show = |entry: &FileEntry| {
        let FileInfo { kind, size_bytes, modified_at, .. } = &entry.info;
        let name = format!(
            "{}{}",
            entry.relative_path,
            if *kind == FileKind::Directory { "/" } else { "" }
        );
        if !args.long {
            return name;
        }
        let size = size_bytes.map_or("-".into(), |size| size.to_string());
        let time = modified_at.map_or("-".into(), |time| format!("{time:.19}Z"));
        format!("{kind:9} {size:>12} {time:20} {name}")
    };
    let info = session.stat(&args.path).await?;
    if info.kind == FileKind::Directory {
        let list = FileList { include_hidden: args.all, ..FileList::new(info.path) };
        return print_entries(session.list(list), &args.path, json, show).await;
    }
    let (entry, mut printer) =
        (FileEntry { relative_path: args.path.clone(), info }, Printer::new()?);
    if json {
        printer.json(&entry).await?
    } else {
        printer.line(show(&entry)).await?
    }
    printer.finish().await?;
    Ok(0)
}

pub(crate) async fn find(session: &Session, args: Find, json: bool) -> Result<u8> {
    let kinds = args.kinds.iter().map(|kind| match kind {
        Kind::File => FileKind::File,
        Kind::Directory => FileKind::Directory,
        Kind::Symlink => FileKind::Symlink,
        Kind::Other => FileKind::Other,
    });
    let (root, glob) = start_of_glob(session, &args.path, &args.glob).await?;
    let mut find = XFileFind::new(FileFind {
        kinds: kinds.collect(),
        include_hidden: args.walk.hidden,
        respect_git_ignore: !args.walk.no_ignore,
        ..FileFind::new(session.locate(&root).await?, glob)
    });
    find.all_git_rules = true;
    let show = |entry: &FileEntry| as_typed(&root, &entry.relative_path);
    print_entries(session.find_with(find), &root, json, show).await
}

/// The folder that a glob starts in, which is `root` unless it leads elsewhere, and the glob from there.
pub(crate) async fn start_of_glob(
    session: &Session,
    root: &str,
    glob: &str,
) -> Result<(String, String)> {
    let (folder, glob) = session.split_glob(&session.locate(root).await?, glob).await?;
    Ok((if folder.starts_with('/') { folder } else { as_typed(root, &folder) }, glob))
}

async fn print_entries(
    mut entries: Pages<FileEntry>,
    root: &str,
    json: bool,
    show: impl Fn(&FileEntry) -> String,
) -> Result<u8> {
    let mut printer = Printer::new()?;
    while let Some(entry) = entries.next().await? {
        if json { printer.json(&entry).await? } else { printer.line(show(&entry)).await? }
    }
    printer.finish().await?;
    mention_skips(&entries, root);
    Ok(0)
}

pub(crate) fn mention_skips<T: Send + 'static>(pages: &Pages<T>, root: &str) {
    pages.skips().sentences(|relative| as_typed(root, relative)).iter().for_each(complain);
}

/// A path below `root`, starting as the user spelled that.
pub(crate) fn as_typed(root: &str, relative: &str) -> String {
    match (root, relative) {
        (_, "") => root.into(),
        (".", _) => relative.into(),
        _ => format!("{}/{relative}", root.trim_end_matches('/')),
    }
}

//! `eip ls`, `eip find` and `eip grep`.

use std::collections::BTreeMap;

use anyhow::Result;
use envd_client::spec::types::*;
use envd_client::{Pages, Session};

use crate::args::{Find, Grep, Kind, Ls};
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
        return print_entries(session.list(list), json, show).await;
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
    let find = FileFind {
        kinds: kinds.collect(),
        include_hidden: args.walk.hidden,
        respect_git_ignore: !args.walk.no_ignore,
        ..FileFind::new(session.resolve(&args.path)?, args.glob)
    };
    print_entries(session.find(find), json, |entry| as_typed(&args.path, &entry.relative_path))
        .await
}

async fn print_entries(
    mut entries: Pages<FileEntry>,
    json: bool,
    show: impl Fn(&FileEntry) -> String,
) -> Result<u8> {
    let mut printer = Printer::new()?;
    while let Some(entry) = entries.next().await? {
        if json { printer.json(&entry).await? } else { printer.line(show(&entry)).await? }
    }
    printer.finish().await?;
    mention_omissions(&entries);
    Ok(0)
}

fn mention_omissions<T: Send + 'static>(pages: &Pages<T>) {
    if let omitted @ 1.. = pages.omitted() {
        complain(format_args!("names left out because they are not UTF-8: {omitted}"));
    }
}

/// A path below `root`, starting as the user spelled that.
fn as_typed(root: &str, relative: &str) -> String {
    match (root, relative) {
        (_, "") => root.into(),
        (".", _) => relative.into(),
        _ => format!("{}/{relative}", root.trim_end_matches('/')),
    }
}

/// Exits with 1 if nothing matches, as `grep` does.
pub(crate) async fn grep(session: &Session, args: Grep, json: bool) -> Result<u8> {
    let root = session.resolve(&args.path)?;
    let mode = if args.fixed_strings { SearchMode::Literal } else { SearchMode::Regex };
    let defaults = FileSearch::new(root.clone(), args.pattern, mode, args.max_columns);
    let mut matches = session.search(FileSearch {
        case_sensitive: !args.ignore_case,
        context_lines: args.context,
        include_hidden: args.walk.hidden,
        respect_git_ignore: !args.walk.no_ignore,
        include_pattern: args.glob.unwrap_or(defaults.include_pattern.clone()),
        // The default would skip large files without a word.
        max_file_bytes: session.descriptor().limits.max_file_bytes,
        ..defaults
    });
    let (mut printer, mut passage, mut code) = (Printer::new()?, Passage::default(), 1);
    while let Some(found) = matches.next().await? {
        code = 0;
        if json {
            printer.json(&found).await?;
            continue;
        }
        let relative =
            found.path.as_str().strip_prefix(root.as_str()).unwrap_or(found.path.as_str());
        let path = as_typed(&args.path, relative.trim_start_matches('/'));
        if passage.is_apart_from(&path, &found) {
            std::mem::take(&mut passage).print(&mut printer).await?;
            if args.context > 0 {
                printer.line("--").await?;
            }
        }
        passage.add(path, &found);
    }
    passage.print(&mut printer).await?;
    printer.finish().await?;
    mention_omissions(&matches);
    Ok(code)
}

/// Neighbouring lines of one file. Contexts overlap on the wire, and are shown once.
#[derive(Default)]
struct Passage {
    path: String,
    /// By number: the text, and `:` for a match or `-` for context.
    lines: BTreeMap<u64, (String, char)>,
}

impl Passage {
    fn is_apart_from(&self, path: &str, found: &SearchMatch) -> bool {
        (self.lines.last_key_value()).is_some_and(|(&last, _)| {
            self.path != path || found.context_start_line > last.saturating_add(1)
        })
    }

    fn add(&mut self, path: String, found: &SearchMatch) {
        self.path = path;
        for (line, number) in
            found.context.split_terminator('\n').zip(found.context_start_line..=u64::MAX)
        {
            self.lines.entry(number).or_insert_with(|| (line.into(), '-'));
        }
        let ellipsis = if found.preview_truncated { " […]" } else { "" };
        self.lines.insert(found.line_number, (format!("{}{ellipsis}", found.preview), ':'));
    }

    async fn print(self, printer: &mut Printer) -> std::io::Result<()> {
        for (number, (text, mark)) in self.lines {
            printer.line(format_args!("{}{mark}{number}{mark}{text}", self.path)).await?;
        }
        Ok(())
    }
}

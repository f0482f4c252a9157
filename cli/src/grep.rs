//! `eip grep`.

use std::collections::VecDeque;
use std::io;

use anyhow::{Result, ensure};
use envd_client::Session;
use envd_client::spec::types::{
    FilePath, Line, LineRole, MatchedFile, SearchMatch, SearchMode, XFileGrep,
};

use crate::args::Grep;
use crate::listing::{as_typed, mention_skips, start_of_glob};
use crate::output::Printer;

/// Exits with 1 if nothing matches, as `grep` does.
pub(crate) async fn grep(session: &Session, args: Grep, json: bool) -> Result<u8> {
    let (root, params) = params(session, args).await?;
    let around = u64::from(params.context_lines);
    let absolute_root = params.root.clone();
    let mut files = session.grep(params);
    let mut printer = Printer::new()?;
    let mut passages = Passages { has_context: around > 0, last: None };
    let mut matches: Option<Matches> = None;
    let mut code = 1;
    while let Some(MatchedFile { relative_path, lines, .. }) = files.next().await? {
        code = 0;
        let name = as_typed(&root, &relative_path);
        if !json {
            passages.print(&mut printer, &name, lines).await?;
            continue;
        }
        let path: FilePath = as_typed(absolute_root.as_str(), &relative_path).parse()?;
        if let Some(mut ended) = matches.take_if(|matches| matches.path != path) {
            ended.print_up_to(&mut printer, u64::MAX).await?;
        }
        let matches =
            matches.get_or_insert(Matches { path, around, lines: VecDeque::new(), seen: 0 });
        for line in lines {
            let has_all_context = line.number.saturating_sub(around);
            matches.lines.push_back(line);
            matches.print_up_to(&mut printer, has_all_context).await?;
        }
    }
    if let Some(mut ended) = matches {
        ended.print_up_to(&mut printer, u64::MAX).await?;
    }
    printer.finish().await?;
    mention_skips(&files, &root);
    Ok(code)
}

/// The root as the user would spell it, and the search.
async fn params(session: &Session, args: Grep) -> Result<(String, XFileGrep)> {
    let glob = args.glob.as_deref().unwrap_or("**/*");
    let others = glob.strip_prefix('!');
    let (root, glob) = start_of_glob(session, &args.path, others.unwrap_or(glob)).await?;
    let mut params = XFileGrep::new(session.locate(&root).await?, args.pattern);
    if others.is_some() {
        ensure!(root == args.path, "a glob with `!` must stay inside {}", args.path);
        params.exclude.push(glob);
    } else {
        params.include_pattern = glob;
    }
    params.mode = if args.fixed_strings { SearchMode::Literal } else { SearchMode::Regex };
    params.case_sensitive = !args.ignore_case;
    params.context_lines = args.context;
    params.max_line_length = args.max_columns;
    params.include_hidden = args.walk.hidden;
    params.respect_git_ignore = !args.walk.no_ignore;
    Ok((root, params))
}

/// Prints lines as `grep` does, with `--` between those that are not neighbours.
struct Passages {
    has_context: bool,
    last: Option<(String, u64)>,
}

impl Passages {
    async fn print(
        &mut self,
        printer: &mut Printer,
        name: &str,
        lines: Vec<Line>,
    ) -> io::Result<()> {
        for Line { number, role, text, cut_before, cut_after, .. } in lines {
            if self.has_context
                && let Some((file, line)) = self.last.replace((name.into(), number))
                && (file != name || line != number.saturating_sub(1))
            {
                printer.line("--").await?;
            }
            let mark = if role == LineRole::Context { '-' } else { ':' };
            let before = if cut_before { "[…] " } else { "" };
            let after = if cut_after { " […]" } else { "" };
            printer.line(format_args!("{name}{mark}{number}{mark}{before}{text}{after}")).await?;
        }
        Ok(())
    }
}

/// Prints the matches of one file as `file.search` gives them, each with its own context.
struct Matches {
    path: FilePath,
    around: u64,
    lines: VecDeque<Line>,
    /// How many of those have been dealt with, and stay only as context.
    seen: usize,
}

impl Matches {
    async fn print_up_to(&mut self, printer: &mut Printer, last: u64) -> io::Result<()> {
        while let Some(line) = self.lines.get(self.seen).filter(|line| line.number <= last) {
            if line.role != LineRole::Context {
                let near =
                    self.lines.iter().filter(|it| it.number.abs_diff(line.number) <= self.around);
                let is_cut = line.cut_before || line.cut_after;
                let found = SearchMatch {
                    context: near.flat_map(|near| [&near.text, "\n"]).collect(),
                    context_start_line: line.number.saturating_sub(self.around).max(1),
                    ..SearchMatch::new(self.path.clone(), line.number, line.text.clone(), is_cut)
                };
                printer.json(&found).await?;
            }
            if self.seen as u64 == self.around {
                self.lines.pop_front();
            } else {
                self.seen += 1;
            }
        }
        Ok(())
    }
}

//! Finding and searching, beside ripgrep, which also tells what must be found.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::fixture::{Fixture, output};
use crate::jobs::at;
use crate::subject::Subject;
use crate::{Job, repeated};

const GLOB: &str = "test_*a*e*.py";

macro_rules! race {
    ($name:expr, $folder:expr, $regex:literal) => {
        Job::new($name, |fixture, daemon| search(daemon, &$folder(fixture), $regex))
            .floor(|fixture| repeated(3, || rg(&$folder(fixture), $regex)))
            .at_most(1.0, "ripgrep")
    };
}

macro_rules! in_tree {
    ($kind:literal, $regex:literal) => {
        race!(concat!("`file.search` in the tree: ", $kind), tree, $regex)
    };
}

macro_rules! in_forest {
    ($kind:literal, $regex:literal) => {
        race!(concat!("`file.search` in 100,000 files: ", $kind), forest, $regex).ours()
    };
}

pub(crate) const JOBS: &[Job] = &[
    Job::new("`file.find` in the tree", |fixture, daemon| find(daemon, &fixture.tree, GLOB))
        .floor(|fixture| repeated(5, || rg_files(&fixture.tree, GLOB)))
        .at_most(1.0, "ripgrep"),
    in_tree!("regex", r"def \w+_(handler|callback)\("),
    in_tree!("literal", "getaddrinfo"),
    in_tree!("any case", "(?i)deprecationwarning"),
    in_tree!("alternation", "TODO|FIXME|HACK"),
    in_tree!("word", r"\bselector\b"),
    in_tree!("no literal", r"[A-Z]{5}\s+[a-z]{12}"),
    Job::new("`file.find` in 10,000 files", |fixture, daemon| {
        find(daemon, &fixture.forest(10_000), "needle*")
    })
    .ours(),
    Job::new("`file.find` in 100,000 files", |fixture, daemon| {
        find(daemon, &forest(fixture), "needle*")
    })
    .floor(|fixture| repeated(5, || rg_files(&forest(fixture), "needle*")))
    .ours(),
    Job::new("`file.search` in 10,000 files", |fixture, daemon| {
        search(daemon, &fixture.forest(10_000), r"needle \d+")
    })
    .ours(),
    in_forest!("regex", r"needle \d+"),
    in_forest!("literal", "needle"),
    in_forest!("any case", "(?i)NEEDLE"),
    in_forest!("alternation", "needle|thimble|bobbin"),
    in_forest!("word", r"\bneedle\b"),
    in_forest!("no literal", r"[a-z]{6}\s[0-9]+"),
];

fn tree(fixture: &Fixture) -> &Path {
    &fixture.tree
}

fn forest(fixture: &Fixture) -> PathBuf {
    fixture.forest(100_000)
}

fn rg_files(tree: &Path, glob: &str) -> String {
    output(Command::new("rg").args(["--no-ignore", "--files", "-g", glob]).arg(tree))
}

fn rg(tree: &Path, regex: &str) -> String {
    output(Command::new("rg").args(["--no-ignore", "--line-number", regex]).arg(tree))
}

/// The time for all pages. The paths in them must be those that `rg` printed.
fn listing(
    daemon: &Path,
    (method, mut params): (&str, Value),
    (key, pointer): (&str, &str),
    by_rg: &str,
) -> f64 {
    let (mut subject, mut found) = (Subject::new(daemon), Vec::new());
    params["max_results"] = 2000.into();
    let took = repeated(3, || {
        found.clear();
        loop {
            params["offset"] = found.len().into();
            let page = subject.call(method, params.clone());
            found.extend(
                page[key]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|item| item.pointer(pointer).unwrap().as_str().unwrap().to_owned()),
            );
            if page["has_more"] == false {
                return;
            }
        }
    });
    let mut expected: Vec<_> = by_rg.lines().filter_map(|line| line.split(':').next()).collect();
    expected.sort_unstable();
    assert_eq!(found, expected);
    took
}

fn find(daemon: &Path, tree: &Path, glob: &str) -> f64 {
    let params = json!({ "root": at(tree), "pattern": glob, "kinds": ["file"] });
    listing(daemon, ("file.find", params), ("entries", "/info/path/path"), &rg_files(tree, glob))
}

fn search(daemon: &Path, tree: &Path, regex: &str) -> f64 {
    let params =
        json!({ "root": at(tree), "query": regex, "mode": "regex", "max_line_length": 200 });
    listing(daemon, ("file.search", params), ("matches", "/path/path"), &rg(tree, regex))
}

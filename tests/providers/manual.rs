//! Runs the `console` blocks of the README and the manual, each page in one shell.

use super::command_line::shell;
use crate::docker::engine;
use crate::rig::*;
use crate::{Suite, cases};

/// Ends the output of each command.
const MARK: &str = "-- the end of a command --\n";

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker] => the_manuals_commands_print_what_it_shows);
}

/// Each command, with the output that follows it.
fn examples(page: &str) -> Vec<(&str, String)> {
    let blocks = page.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next());
    let mut examples = Vec::new();
    for line in blocks.flat_map(str::lines) {
        match line.strip_prefix("$ ") {
            Some(command) => examples.push((command, String::new())),
            None => examples.last_mut().unwrap().1.extend([line, "\n"]),
        }
    }
    examples
}

/// In `shown`, `…` stands for any text.
fn fits(printed: &str, shown: &str) -> bool {
    let Some((start, rest)) = shown.split_once('…') else { return printed == shown };
    printed
        .strip_prefix(start)
        .is_some_and(|printed| printed.char_indices().any(|(at, _)| fits(&printed[at..], rest)))
}

async fn the_manuals_commands_print_what_it_shows(rig: &mut Rig) {
    let root = eip_testing::root();
    let manual = std::fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = manual.filter(|path| path.is_file()).chain([root.join("README.md")]);
    let mut count = 0;
    for (number, path) in pages.enumerate() {
        let page = std::fs::read_to_string(&path).unwrap();
        let examples = examples(&page);
        let mut script = format!(
            "set +euo pipefail; exec 2>&1; export LC_ALL=C; unset EIP_TARGET; mkdir {number}; cd {number}\n"
        );
        for (command, _) in &examples {
            script +=
                &format!("{}\nprintf %s '{MARK}'\n", command.replace("busybox", engine::image()));
        }
        let (_, printed, _) = shell(rig, &script).await;
        assert_eq!(printed.matches(MARK).count(), examples.len(), "{path:?}: {printed}");
        for ((command, shown), printed) in examples.iter().zip(printed.split(MARK)) {
            assert!(fits(printed, shown), "{path:?}: `{command}` printed:\n{printed}");
            count += 1;
        }
    }
    assert!(count > 30, "only {count} commands were found");
}

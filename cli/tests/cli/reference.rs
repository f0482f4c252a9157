//! Keeps the manual's pages of flags and tools equal to their definitions.

use std::fmt::Write as _;

use eip_testing::ensure_fresh;
use envd_client::tools::Tool;

use crate::rig::*;

/// Adds the help of `command`, less the options that were `seen` above it, and then its subcommands'.
fn describe(page: &mut String, command: &str, seen: &[&str]) {
    let help = Folder::new().ok(&format!("{command} -h"));
    let squeezed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let is_new = |line: &&str| {
        !line.trim_start().starts_with('-') || !seen.iter().any(|it| squeezed(it) == squeezed(line))
    };
    let paragraphs = help.split("\n\n").map(|text| text.lines().filter(is_new).collect::<Vec<_>>());
    let paragraphs =
        paragraphs.filter(|lines| !matches!(lines[..], [heading] if heading.ends_with(':')));
    let text = paragraphs.map(|lines| lines.join("\n")).collect::<Vec<_>>().join("\n\n");
    writeln!(page, "\n## {command}\n\n```text\n{text}\n```").unwrap();

    let seen = [seen, &Vec::from_iter(help.lines())].concat();
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    for name in rows.map_while(|row| row.split_whitespace().next()).filter(|name| *name != "help") {
        describe(page, &format!("{command} {name}"), &seen);
    }
}

#[test]
fn each_page_of_flags_is_fresh() {
    for program in ["eip", "envd"] {
        let mut page = format!(
            "# The flags of `{program}`\n\nGenerated from `{program} -h`. The options of the first section \
             go with every subcommand.\n"
        );
        describe(&mut page, program, &[]);
        ensure_fresh(&format!("docs/reference/{program}.md"), &page);
    }
}

#[test]
fn the_page_of_tools_is_fresh() {
    let mut page = String::from(
        "# The agent's tools\n\nGenerated from their definitions. This is what a model is told. \
         [Tools for an agent](../agent-tools.md) has the rules.\n",
    );
    for &tool in Tool::KNOWN {
        let served = if Tool::STANDARD.contains(&tool) { "" } else { " Only on request." };
        writeln!(page, "\n## {}\n\n{}{served}\n", tool.name(), tool.description()).unwrap();
        page += "| Argument | Type | Meaning |\n|---|---|---|\n";
        let schema = tool.schema();
        for (name, argument) in schema["properties"].as_object().unwrap() {
            let is_required =
                schema["required"].as_array().unwrap().contains(&name.as_str().into());
            let need = match argument.get("default") {
                _ if is_required => ", required".into(),
                Some(default) if !default.is_null() => format!(", by default `{default}`"),
                _ => String::new(),
            };
            let [kind, about] =
                ["type", "description"].map(|key| argument[key].as_str().unwrap_or("string"));
            let about = about.replace('\n', " ").replace('|', "\\|");
            writeln!(page, "| `{name}` | {kind}{need} | {about} |").unwrap();
        }
    }
    ensure_fresh("docs/reference/tools.md", &page);
}

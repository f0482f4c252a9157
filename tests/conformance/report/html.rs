//! One page: a row for each rule, and a column for each daemon or client.

use eip_spec::rules::Rule;

use super::{escaped, explanation, printable, summary};
use crate::case::Outcome;
use crate::run::Run;

/// The policy lets the page load and run nothing, whatever it may hold.
const HEAD: &str = r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><title>EIP conformance</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.4 system-ui, sans-serif; margin: 2em }
table { border-collapse: collapse; table-layout: fixed; width: 100% }
th, td { border: 1px solid #ccc; padding: .3em .6em; text-align: left; vertical-align: top; overflow-wrap: anywhere }
thead th { position: sticky; top: 0; background: #fff }
pre { white-space: pre-wrap; margin: .2em 0 .6em; font-size: 12px } summary { cursor: pointer }
.passed { background: #dff2df } .failed { background: #f8d7d7 } .known { background: #fcefc7 } .skipped { background: #eee }
</style>
<h1>EIP conformance</h1>
"#;

/// `objections` has a list for each run.
pub(crate) fn document(runs: &[Run], objections: &[Vec<String>]) -> String {
    let text = |it: &str| escaped(&printable(it));
    let heads: String = runs.iter().map(|run| format!("<th>{}</th>", text(&run.subject))).collect();
    let mut page =
        format!("{HEAD}<table><thead><tr><th></th>{heads}</tr></thead>\n<tr><th>Verdict</th>");
    for (run, objections) in runs.iter().zip(objections) {
        let (class, verdict) = match &run.error {
            Some(why) => ("failed", format!("It could not be tested: {why}")),
            None if objections.is_empty() => ("passed", "It passes.".into()),
            None => ("failed", format!("It does not pass: {}", objections.join("; "))),
        };
        let rows: String =
            summary(run).iter().map(|(label, it)| format!("{label:12}{}\n", text(it))).collect();
        page += &format!("<td class=\"{class}\">{}<pre>{rows}</pre></td>", text(&verdict));
    }
    page += "</tr>\n";
    let mut rules: Vec<&Rule> = Vec::new();
    for outcome in runs.iter().flat_map(|run| &run.outcomes) {
        rules.extend((!rules.contains(&&outcome.case.rule)).then_some(&outcome.case.rule));
    }
    rules.sort_by_cached_key(|rule| eip_spec::rules::all().position(|it| it == **rule));
    for rule in rules {
        page += &format!(
            "<tr id=\"{0}\"><td><b>{0}</b> ({1}) {2}</td>",
            rule.id,
            rule.level,
            escaped(rule.text)
        );
        page.extend(
            runs.iter()
                .map(|run| cell(run.outcomes.iter().filter(|it| it.case.rule == *rule).collect())),
        );
        page += "</tr>\n";
    }
    page + "</table></html>\n"
}

fn cell(outcomes: Vec<&Outcome>) -> String {
    let count = |word| outcomes.iter().filter(|it| it.word() == word).count();
    let words: Vec<_> = ["failed", "known", "passed", "skipped"]
        .into_iter()
        .filter(|&word| count(word) > 0)
        .collect();
    let Some(worst) = words.first() else { return "<td></td>".into() };
    let counts: Vec<_> = words.iter().map(|word| format!("{} {word}", count(word))).collect();
    let entry = |outcome: &&Outcome| {
        let settings = outcome
            .settings
            .iter()
            .filter(|_| outcome.result.is_ok())
            .map(|it| format!("    settings {it}\n"));
        let details = escaped(&(explanation(outcome) + &settings.collect::<String>()));
        format!(
            "<div>{} over {}: {}</div><pre>{details}</pre>",
            outcome.word(),
            outcome.carrier.name(),
            outcome.case.name
        )
    };
    let entries: String = outcomes.iter().map(entry).collect();
    format!(
        "<td class=\"{worst}\"><details><summary>{}</summary>{entries}</details></td>",
        counts.join(", ")
    )
}

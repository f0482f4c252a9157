//! Results, for people and for programs.

pub(crate) mod html;
pub(crate) mod junit;

use std::io::Write as _;

use eip_spec::rules::Level;
use serde_json::json;

use crate::case::{Case, Outcome};
use crate::profile::Profile;
use crate::run::Run;
use crate::verdict::Stop;

/// A reader that has left must not keep the cases from clearing up.
pub(crate) fn say(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stdout(), "{line}");
}

/// What a daemon sent is not to be trusted with a terminal, or with XML.
pub(crate) fn printable(text: &str) -> String {
    let is_unsafe = |next: char| next.is_control() || matches!(next, '\u{fffe}' | '\u{ffff}');
    let shown = |next: char| {
        if is_unsafe(next) { next.escape_default().collect() } else { String::from(next) }
    };
    text.chars().map(shown).collect()
}

/// For XML and HTML.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn explanation(outcome: &Outcome) -> String {
    let rows = outcome
        .details()
        .into_iter()
        .map(|(label, text)| format!("    {label:9}{}", printable(&text)));
    rows.collect::<Vec<_>>().join("\n")
}

pub(crate) fn list(case: &Case, as_json: bool) {
    let Case { rule, name } = case;
    let profile = Profile::of_rule(rule).map(Profile::name);
    if as_json {
        say(
            json!({ "rule": rule.id, "level": rule.level, "profile": profile, "case": name, "text": rule.text }),
        );
    } else {
        say(format_args!(
            "{:8} {:9} {:11} {name}",
            rule.id,
            rule.level.to_string(),
            profile.unwrap_or_default()
        ));
    }
}

pub(crate) fn as_line(outcome: &Outcome) {
    let Outcome { case: Case { rule, name }, carrier, result, .. } = outcome;
    let head = format!("{:9} {:8} {:9} {name}", carrier.name(), rule.id, rule.level.to_string());
    match result {
        Ok(()) => say(format_args!("ok   {head}")),
        Err(Stop::Fail { .. }) if outcome.is_known => {
            say(format_args!("fail {head}: a known failure"))
        }
        Err(Stop::Fail { .. }) => say(format_args!("FAIL {head}\n{}", explanation(outcome))),
        Err(skip) => say(format_args!("skip {head}: {}", printable(&skip.to_string()))),
    }
}

pub(crate) fn as_json(subject: &str, outcome: &Outcome) {
    let Outcome { case: Case { rule, name }, carrier, result, settings, output, saved, .. } =
        outcome;
    let mut line = json!({
        "subject": subject,
        "rule": rule.id,
        "level": rule.level,
        "case": name,
        "carrier": carrier.name(),
        "outcome": outcome.word(),
        "settings": settings,
    });
    match result {
        Ok(()) => {}
        Err(Stop::Fail { sent, expected, came }) => {
            let saved = saved.as_ref().map(|path| path.to_string_lossy());
            line["failure"] =
                json!({ "sent": sent, "expected": expected, "came": came, "exchange": saved });
            output.iter().for_each(|(field, text)| line["failure"][field] = json!(text));
        }
        Err(skip) => line["reason"] = json!(skip.to_string()),
    }
    say(line);
}

/// The counts, and the standing of each profile.
pub(crate) fn summary(run: &Run) -> Vec<(String, String)> {
    let counts = [Level::Must, Level::Should, Level::Extension].into_iter().filter_map(|level| {
        let all: Vec<_> = run.outcomes.iter().filter(|it| it.case.rule.level == level).collect();
        let [passed, failed, known, skipped] = ["passed", "failed", "known", "skipped"]
            .map(|word| all.iter().filter(|it| it.word() == word).count());
        let known = if known > 0 { format!(", {known} failed as known") } else { String::new() };
        let text = format!("{passed} passed, {failed} failed{known}, {skipped} skipped");
        (!all.is_empty()).then(|| (level.to_string(), text))
    });
    let profiles = Profile::all().filter(|_| run.offered.is_some());
    counts
        .chain(profiles.map(|profile| (profile.name(), run.standing(profile).to_string())))
        .collect()
}

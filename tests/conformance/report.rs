//! Results, for people and for programs.

use std::fmt::Write as _;
use std::io::Write as _;
use std::time::Duration;

use eip_spec::rules::Level;
use serde_json::json;

use crate::args::Args;
use crate::cases::Case;
use crate::verdict::{Check, Stop};
use crate::wire::Carrier;

pub(crate) struct Outcome {
    pub(crate) case: Case,
    pub(crate) carrier: Carrier,
    pub(crate) result: Check,
    pub(crate) took: Duration,
}

pub(crate) struct Report<'a> {
    args: &'a Args,
    outcomes: Vec<Outcome>,
}

/// A reader that has left must not keep the cases from clearing up.
fn say(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stdout(), "{line}");
}

/// What a daemon sent is not to be trusted with a terminal, or with XML.
pub(crate) fn printable(text: &str) -> String {
    let is_unsafe = |next: char| next.is_control() || matches!(next, '\u{fffe}' | '\u{ffff}');
    text.chars()
        .map(
            |next| {
                if is_unsafe(next) { next.escape_default().collect() } else { String::from(next) }
            },
        )
        .collect()
}

fn xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

impl Outcome {
    fn word(&self) -> &'static str {
        match self.result {
            Ok(()) => "passed",
            Err(Stop::Skip(_)) => "skipped",
            Err(Stop::Fail { .. }) => "failed",
        }
    }

    fn explanation(&self) -> String {
        match &self.result {
            Ok(()) => String::new(),
            Err(Stop::Skip(why)) => printable(why),
            Err(Stop::Fail { sent, expected, came }) => {
                let rule = self.case.rule.text.split_whitespace().collect::<Vec<_>>().join(" ");
                let rows =
                    [("rule", &rule), ("sent", sent), ("expected", expected), ("came", came)];
                rows.map(|(label, text)| format!("    {label:9}{}", printable(text))).join("\n")
            }
        }
    }
}

impl<'a> Report<'a> {
    pub(crate) fn new(args: &'a Args) -> Self {
        Self { args, outcomes: Vec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.outcomes.len()
    }

    pub(crate) fn list(&self, cases: &[Case]) {
        for case in cases {
            let (id, level, name) = (case.rule.id, case.rule.level, case.name());
            match self.args.json {
                true => {
                    say(json!({ "rule": id, "level": level, "case": name, "text": case.rule.text }))
                }
                false => say(format_args!("{id:8} {:9} {name}", level.to_string())),
            }
        }
    }

    pub(crate) fn add(&mut self, outcome: Outcome) {
        let Outcome { case, carrier, result, .. } = &outcome;
        let (id, level, name) = (case.rule.id, case.rule.level, case.name());
        if self.args.json {
            let mut line = json!({ "rule": id, "level": level, "case": name, "carrier": carrier.name(), "outcome": outcome.word() });
            match result {
                Ok(()) => {}
                Err(Stop::Skip(why)) => line["reason"] = json!(why),
                Err(Stop::Fail { sent, expected, came }) => {
                    line["failure"] = json!({ "sent": sent, "expected": expected, "came": came })
                }
            }
            say(line);
        } else {
            let head = format!("{:9} {id:8} {:9} {name}", carrier.name(), level.to_string());
            match result {
                Ok(()) => say(format_args!("ok   {head}")),
                Err(Stop::Skip(_)) => say(format_args!("skip {head}: {}", outcome.explanation())),
                Err(Stop::Fail { .. }) => {
                    say(format_args!("FAIL {head}\n{}", outcome.explanation()))
                }
            }
        }
        self.outcomes.push(outcome);
    }

    /// Tells whether all that is required holds.
    pub(crate) fn finish(self) -> Result<bool, String> {
        let count = |level, word| {
            self.outcomes
                .iter()
                .filter(|one| one.case.rule.level == level && one.word() == word)
                .count()
        };
        let levels = [Level::Must, Level::Should, Level::Extension];
        if !self.args.json {
            say("");
            for level in levels {
                let [passed, failed, skipped] =
                    ["passed", "failed", "skipped"].map(|word| count(level, word));
                say(format_args!(
                    "{:9} {passed:3} passed, {failed:3} failed, {skipped:3} skipped",
                    level.to_string()
                ));
            }
        }
        if let Some(path) = &self.args.junit {
            std::fs::write(path, self.junit())
                .map_err(|cause| format!("cannot write {path:?}: {cause}"))?;
        }
        Ok(levels
            .into_iter()
            .all(|level| count(level, "failed") == 0 || level != Level::Must && !self.args.strict))
    }

    fn junit(&self) -> String {
        let mut text = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n");
        for suite in self.outcomes.chunk_by(|one, other| one.carrier == other.carrier) {
            let [failures, skipped] = ["failed", "skipped"]
                .map(|word| suite.iter().filter(|one| one.word() == word).count());
            let (carrier, tests) = (suite[0].carrier.name(), suite.len());
            _ = writeln!(
                text,
                r#"<testsuite name="{carrier}" tests="{tests}" failures="{failures}" skipped="{skipped}">"#
            );
            for outcome in suite {
                let (rule, why) = (&outcome.case.rule, xml(&outcome.explanation()));
                let inner = match outcome.result {
                    Ok(()) => String::new(),
                    Err(Stop::Skip(_)) => format!(r#"<skipped message="{why}"/>"#),
                    Err(Stop::Fail { .. }) => format!(
                        r#"<failure type="{}" message="{} does not hold">{why}</failure>"#,
                        rule.level, rule.id
                    ),
                };
                let (name, time) = (outcome.case.name(), outcome.took.as_secs_f64());
                _ = writeln!(
                    text,
                    r#"<testcase classname="{carrier}.{}" name="{name}" time="{time:.3}">{inner}</testcase>"#,
                    rule.id
                );
            }
            text += "</testsuite>\n";
        }
        text + "</testsuites>\n"
    }
}

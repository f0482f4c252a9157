//! What is checked, and what came of it.

use std::path::PathBuf;
use std::time::Duration;

use eip_spec::rules::Rule;
use serde_json::Value;

use crate::verdict::{Check, Stop};
use crate::wire::Carrier;

/// One check of one rule.
#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) rule: Rule,
    pub(crate) name: String,
}

/// A case, ready to run on one carrier.
pub(crate) struct Job<'a> {
    pub(crate) case: Case,
    pub(crate) carrier: Carrier,
    pub(crate) run: Box<dyn Fn() -> Check + Sync + 'a>,
}

pub(crate) struct Outcome {
    pub(crate) case: Case,
    pub(crate) carrier: Carrier,
    pub(crate) result: Check,
    pub(crate) took: Duration,
    /// Whether it is a failure that the list of known ones has.
    pub(crate) is_known: bool,
    /// What it launched the daemon with, beyond `full_control`.
    pub(crate) settings: Vec<Value>,
    /// For a failure: the bytes in the last reply, as text, each under its field's name.
    pub(crate) output: Vec<(String, String)>,
    /// For a failure: where the whole exchange is.
    pub(crate) saved: Option<PathBuf>,
}

impl Case {
    /// Gives the cases of `rules`, in their order. A row is a rule's id, a function's name, and that function.
    pub(crate) fn table<F: Copy>(
        rules: impl Iterator<Item = Rule>,
        rows: &[(&'static str, &'static str, F)],
    ) -> Vec<(Self, F)> {
        let under = |rule: Rule| {
            let rows = rows.iter().filter(move |(id, ..)| *id == rule.id);
            rows.map(move |&(_, name, run)| {
                (Self { rule: rule.clone(), name: name.replace('_', " ") }, run)
            })
        };
        rules.flat_map(under).collect()
    }
}

impl Outcome {
    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.result, Err(Stop::Fail { .. }))
    }

    pub(crate) fn has_run(&self) -> bool {
        self.result.is_ok() || self.has_failed()
    }

    pub(crate) fn word(&self) -> &'static str {
        match self.result {
            Ok(()) => "passed",
            Err(Stop::Fail { .. }) if self.is_known => "known",
            Err(Stop::Fail { .. }) => "failed",
            Err(_) => "skipped",
        }
    }

    /// Labelled lines that say why it did not pass.
    pub(crate) fn details(&self) -> Vec<(&str, String)> {
        let mut rows = match &self.result {
            Ok(()) => return Vec::new(),
            Err(Stop::Fail { sent, expected, came }) => {
                let rule = self.case.rule.text.split_whitespace().collect::<Vec<_>>().join(" ");
                vec![
                    ("rule", rule),
                    ("sent", sent.clone()),
                    ("expected", expected.clone()),
                    ("came", came.clone()),
                ]
            }
            Err(skip) => vec![("reason", skip.to_string())],
        };
        rows.extend(self.output.iter().map(|(field, text)| (&**field, text.clone())));
        rows.extend(self.settings.iter().map(|settings| ("settings", settings.to_string())));
        rows.extend(self.saved.iter().map(|path| ("exchange", path.display().to_string())));
        rows
    }
}

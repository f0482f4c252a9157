//! Every case, each under the one rule that it holds to account.

/// Lists a module's cases.
macro_rules! cases {
    ($($rule:literal $run:ident,)*) => {
        pub(super) const CASES: &[super::Row] = &[$(($rule, stringify!($run), $run),)*];
    };
}

mod carriers;
mod commands;
mod folders;
mod frames;
mod interactive;
mod ledger;
mod listings;
mod messages;
mod reading;
mod resuming;
mod searches;
mod sessions;
mod streams;
mod transfers;
mod watches;
mod writing;

mod prelude {
    pub(super) use serde_json::{Value, json};

    pub(super) use crate::host::*;
    pub(super) use crate::lab::Lab;
    pub(super) use crate::verdict::{Check, skip_unless};
}

use eip_spec::rules::{self, Rule};

use crate::lab::Lab;
use crate::verdict::Check;
use crate::wire::Carrier;

type Row = (&'static str, &'static str, fn(&Lab) -> Check);

const TABLES: &[&[Row]] = &[
    carriers::CASES,
    commands::CASES,
    folders::CASES,
    frames::CASES,
    interactive::CASES,
    ledger::CASES,
    listings::CASES,
    messages::CASES,
    reading::CASES,
    resuming::CASES,
    searches::CASES,
    sessions::CASES,
    streams::CASES,
    transfers::CASES,
    watches::CASES,
    writing::CASES,
];

#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) rule: Rule,
    function: &'static str,
    pub(crate) run: fn(&Lab) -> Check,
}

/// In the order of the specification.
pub(crate) fn all() -> Vec<Case> {
    let under = |rule: Rule| {
        let rows = TABLES.iter().copied().flatten().filter(move |(id, ..)| *id == rule.id);
        rows.map(move |&(_, function, run)| Case { rule: rule.clone(), function, run })
    };
    rules::all().flat_map(under).collect()
}

impl Case {
    pub(crate) fn is_chosen_by(&self, filters: &[String]) -> bool {
        let matches = |filter: &String| match &**filter {
            "must" | "should" | "extension" => self.rule.level.to_string() == *filter,
            _ if filter.starts_with(char::is_uppercase) => {
                [self.rule.id, self.group()].contains(&&**filter)
            }
            _ => self.name().contains(&filter.replace('_', " ")),
        };
        filters.is_empty() || filters.iter().any(matches)
    }

    pub(crate) fn name(&self) -> String {
        self.function.replace('_', " ")
    }

    pub(crate) fn group(&self) -> &'static str {
        self.rule.id.split('-').next().unwrap_or_default()
    }

    pub(crate) fn applies_to(&self, carrier: Carrier) -> bool {
        match self.group() {
            "STD" => carrier == Carrier::Stdio,
            "HTTP" => carrier == Carrier::Http,
            "WS" => carrier == Carrier::Websocket,
            "CAR" | "FRM" => carrier != Carrier::Http,
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_rule_has_a_case_and_every_case_a_rule() {
        let rules: BTreeSet<_> = rules::all().map(|rule| rule.id).collect();
        let cited: BTreeSet<_> = TABLES.iter().copied().flatten().map(|&(id, ..)| id).collect();
        assert_eq!(rules.symmetric_difference(&cited).collect::<Vec<_>>(), [&""; 0]);
        assert!(rules.len() == rules::all().count() && rules.len() > 100);
    }
}

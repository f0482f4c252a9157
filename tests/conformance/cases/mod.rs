//! Every case, each under the one rule that it holds to account.

/// Lists a module's cases.
macro_rules! cases {
    ($($rule:literal $run:ident,)*) => {
        pub(super) const CASES: &[super::Row] = &[$(($rule, stringify!($run), $run),)*];
    };
}

mod carriers;
mod causes;
mod checkpoints;
mod commands;
mod desktop;
mod egress;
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
mod users;
mod watches;
mod writing;

mod prelude {
    pub(super) use serde_json::{Value, json};

    pub(super) use crate::host::*;
    pub(super) use crate::lab::Lab;
    pub(super) use crate::verdict::{Check, skip_unless};
}

use eip_spec::rules;

use crate::case::{Case, Job};
use crate::choice::Choice;
use crate::lab::Lab;
use crate::profile::Profile;
use crate::verdict::{Check, Stop};
use crate::wire::Carrier;

type Run = fn(&Lab) -> Check;
type Row = (&'static str, &'static str, Run);

const TABLES: &[&[Row]] = &[
    carriers::CASES,
    causes::CASES,
    checkpoints::CASES,
    commands::CASES,
    egress::CASES,
    desktop::CASES,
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
    users::CASES,
    watches::CASES,
    writing::CASES,
];

/// In the order of the specification.
pub(crate) fn all() -> Vec<(Case, Run)> {
    Case::table(rules::all(), &TABLES.concat())
}

pub(crate) fn jobs<'a>(labs: &'a [Lab], choice: &Choice) -> Vec<Job<'a>> {
    let mut jobs = Vec::new();
    for lab in labs {
        for (case, run) in
            all().into_iter().filter(|(case, _)| choice.takes(case) && applies(case, lab.carrier))
        {
            let absent = Profile::of_rule(&case.rule).filter(|it| !it.is_offered_in(&lab.offered));
            let lacking = absent.and_then(|profile| profile.methods().next());
            jobs.push(Job {
                case,
                carrier: lab.carrier,
                run: Box::new(move || match lacking {
                    Some(method) => Err(Stop::Lacks(method.into())),
                    None => lab.guest.excuse(run(lab)),
                }),
            });
        }
    }
    jobs
}

fn applies(case: &Case, carrier: Carrier) -> bool {
    match case.rule.group() {
        "STD" => carrier == Carrier::Stdio,
        "HTTP" => carrier == Carrier::Http,
        "WS" => carrier == Carrier::Websocket,
        "CAR" | "FRM" => carrier != Carrier::Http,
        _ => true,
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

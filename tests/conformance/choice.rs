//! Which cases are meant: by a filter, or by a line of the file of known failures.

use std::path::Path;

use crate::args::Args;
use crate::case::Case;
use crate::profile::Profile;

/// A rule, a group, a profile, a level, or words of a case's name.
#[derive(Clone)]
pub(crate) struct Filter(pub(crate) String);

impl Filter {
    pub(crate) fn is_level(&self) -> bool {
        ["must", "should", "extension"].iter().any(|level| self.0.eq_ignore_ascii_case(level))
    }

    pub(crate) fn matches(&self, case: &Case) -> bool {
        let is = |text: &str| self.0.eq_ignore_ascii_case(text);
        if self.is_level() {
            return is(&case.rule.level.to_string());
        }
        if Profile::all().any(|profile| self.0 == profile.name()) {
            return Profile::of_rule(&case.rule).is_some_and(|profile| is(&profile.name()));
        }
        // In lower case, `read` is a word, and `led-2` can only be a rule.
        let is_group = self.0.bytes().all(|it| it.is_ascii_uppercase());
        match is_group {
            true => is(case.rule.group()),
            false => {
                is(case.rule.id) || case.name.contains(&self.0.to_lowercase().replace('_', " "))
            }
        }
    }

    fn checked(text: &str, all: &[Case]) -> Result<Self, String> {
        let filter = Self(text.trim().into());
        match all.iter().any(|case| filter.matches(case)) {
            true => Ok(filter),
            false => Err(format!(
                "{text:?} matches no rule, group, profile or case; --list shows them all, and with --client a client's"
            )),
        }
    }
}

pub(crate) struct Choice {
    pub(crate) filters: Vec<Filter>,
    excluded: Vec<Filter>,
    pub(crate) known_failures: Vec<Filter>,
}

impl Choice {
    pub(crate) fn new(args: &Args, all: &[Case]) -> Result<Self, String> {
        let checked = |texts: &[String]| {
            texts.iter().map(|text| Filter::checked(text, all)).collect::<Result<_, _>>()
        };
        let known_failures = args.expect_failures.as_deref().map(|path| known_failures(path, all));
        let choice = Self {
            filters: checked(&args.filters)?,
            excluded: checked(&args.exclude)?,
            known_failures: known_failures.transpose()?.unwrap_or_default(),
        };
        let is_void =
            |filter: &&Filter| !all.iter().any(|case| choice.takes(case) && filter.matches(case));
        match choice.filters.iter().find(is_void) {
            Some(Filter(text)) => Err(format!("nothing of {text:?} is left by the other filters")),
            None => Ok(choice),
        }
    }

    /// A case must match one of the levels, and one of the other filters.
    pub(crate) fn takes(&self, case: &Case) -> bool {
        let passes = |of_levels| {
            let mut filters =
                self.filters.iter().filter(|it| it.is_level() == of_levels).peekable();
            filters.peek().is_none() || filters.any(|filter| filter.matches(case))
        };
        passes(true) && passes(false) && !self.excluded.iter().any(|filter| filter.matches(case))
    }
}

/// A line is a rule's id, or a case's whole name. `#` starts a comment.
fn known_failures(path: &Path, all: &[Case]) -> Result<Vec<Filter>, String> {
    let text =
        eip_settings::read_bytes(path, 1 << 20).and_then(|bytes| eip_settings::decode(&bytes));
    let text =
        text.map_err(|cause| format!("cannot read {path:?}: {}", eip_settings::in_words(cause)))?;
    let mut filters = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let entry = line.split('#').next().unwrap_or_default().trim();
        let name = entry.to_lowercase().replace('_', " ");
        if all.iter().any(|case| case.rule.id.eq_ignore_ascii_case(entry) || case.name == name) {
            filters.push(Filter(entry.into()));
        } else if !entry.is_empty() {
            return Err(format!(
                "{path:?}, line {number}: {entry:.100?} is no rule's id and no case's name; --list shows them all"
            ));
        }
    }
    Ok(filters)
}

//! Running one program's jobs, and judging them as a whole.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::Instant;

use eip_spec::rules::Level;

use crate::args::Args;
use crate::case::{Case, Job, Outcome};
use crate::choice::{Choice, Filter};
use crate::exchange;
use crate::profile::Profile;
use crate::verdict::Stop;

/// All that is known of one daemon or client.
#[derive(Default)]
pub(crate) struct Run {
    pub(crate) subject: String,
    /// Why it could not be tested.
    pub(crate) error: Option<String>,
    /// A daemon's methods.
    pub(crate) offered: Option<Vec<String>>,
    pub(crate) outcomes: Vec<Outcome>,
    /// The profiles that have a case which was not chosen.
    pub(crate) narrowed: Vec<Profile>,
}

pub(crate) enum Standing {
    Met,
    /// In the cases that were chosen.
    Holds,
    NotOffered,
    NotChecked,
    Broken(String),
}

pub(crate) struct Runner<'a> {
    pub(crate) args: &'a Args,
    pub(crate) choice: &'a Choice,
    /// It is kept out of all that is shown or saved.
    pub(crate) token: &'a str,
    pub(crate) subject: &'a str,
}

impl Runner<'_> {
    /// Shows each outcome as soon as all before it are in.
    pub(crate) fn run(
        &self,
        jobs: &[Job],
        workers: usize,
        show: impl Fn(&Outcome),
    ) -> Vec<Outcome> {
        let next = AtomicUsize::new(0);
        let (sender, finished) = mpsc::channel();
        std::thread::scope(|scope| {
            for sender in vec![sender; workers.min(jobs.len())] {
                let mut turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .map_while(|at| Some((at, jobs.get(at)?)));
                scope.spawn(move || {
                    turns.try_for_each(|(at, job)| sender.send((at, self.outcome_of(job))).ok())
                });
            }
            let mut early = HashMap::new();
            let mut outcomes = Vec::new();
            for (at, outcome) in finished {
                early.insert(at, outcome);
                while let Some(outcome) = early.remove(&outcomes.len()) {
                    show(&outcome);
                    outcomes.push(outcome);
                }
            }
            outcomes
        })
    }

    fn outcome_of(&self, job: &Job) -> Outcome {
        exchange::take();
        let began = Instant::now();
        let mut result = (job.run)();
        let exchange = exchange::take();
        let required = Profile::of_rule(&job.case.rule).filter(|it| self.args.require.contains(it));
        if let (Err(skip), Some(profile)) = (&result, required)
            && skip.is_a_gap_in(profile)
        {
            let expected = format!("that it can be checked, for --require {}", profile.name());
            result = Err(Stop::fail("nothing", expected, skip));
        }
        let mut outcome = Outcome {
            case: job.case.clone(),
            carrier: job.carrier,
            result: result.map_err(|stop| stop.edited(|text| self.hidden(text))),
            took: began.elapsed(),
            is_known: false,
            settings: exchange.settings.clone(),
            output: Vec::new(),
            saved: None,
        };
        if outcome.has_failed() {
            outcome.is_known = self.choice.known_failures.iter().any(|it| it.matches(&job.case));
            outcome.output = exchange
                .output()
                .into_iter()
                .map(|(field, text)| (field, self.hidden(&text)))
                .collect();
            outcome.saved = self
                .save(job, &exchange.text)
                .inspect_err(|cause| eprintln!("eip-conformance: cannot save an exchange: {cause}"))
                .ok();
        }
        outcome
    }

    fn hidden(&self, text: &str) -> String {
        text.replace(self.token, "<token>")
    }

    fn save(&self, job: &Job, text: &str) -> std::io::Result<PathBuf> {
        static TEMPORARY: OnceLock<PathBuf> = OnceLock::new();
        let temporary =
            || std::env::temp_dir().join(format!("eip-exchanges-{}", crate::lab::random_name()));
        let folder =
            self.args.exchanges.as_ref().unwrap_or_else(|| TEMPORARY.get_or_init(temporary));
        std::os::unix::fs::DirBuilderExt::mode(std::fs::DirBuilder::new().recursive(true), 0o700)
            .create(folder)?;
        let subject =
            &self.subject[self.subject.ceil_char_boundary(self.subject.len().saturating_sub(60))..];
        let name = [subject, job.carrier.name(), job.case.rule.id, &job.case.name].join("-");
        let name = name.replace(|it: char| !it.is_ascii_alphanumeric(), "-");
        let path = folder.join(format!("{}.txt", name.trim_start_matches('-')));
        std::fs::write(&path, self.hidden(text)).map(|()| path)
    }
}

impl Run {
    pub(crate) fn standing(&self, profile: Profile) -> Standing {
        let offered = self.offered.as_deref().unwrap_or_default();
        if !profile.is_offered_in(offered) {
            return Standing::NotOffered;
        }
        let own = || self.deciding(profile);
        let failed = rules_of(own().filter(|it| it.has_failed()));
        let unchecked = rules_of(
            own().filter(|it| it.result.as_ref().is_err_and(|skip| skip.is_a_gap_in(profile))),
        );
        let faults = [
            ("it lacks", profile.missing_from(offered).join(", ")),
            ("it breaks", failed),
            ("nothing could check", unchecked),
        ];
        match faults.into_iter().find(|(_, list)| !list.is_empty()) {
            Some((verb, list)) => Standing::Broken(format!("{verb} {list}")),
            None if !own().any(Outcome::has_run) => Standing::NotChecked,
            None if self.narrowed.contains(&profile) => Standing::Holds,
            None => Standing::Met,
        }
    }

    /// Each reason why this is no pass.
    pub(crate) fn objections(&self, args: &Args, choice: &Choice) -> Vec<String> {
        let mut objections = Vec::new();
        let counts = |it: &&Outcome| {
            it.word() == "failed" && (args.strict || it.case.rule.level == Level::Must)
        };
        let failed = rules_of(self.outcomes.iter().filter(counts));
        objections.extend((!failed.is_empty()).then(|| format!("broken: {failed}")));
        if !self.outcomes.iter().any(Outcome::has_run) {
            objections.push("no case ran".into());
        } else {
            let unchecked =
                choice.filters.iter().filter(|filter| !self.matching(filter).any(Outcome::has_run));
            objections.extend(unchecked.map(|Filter(name)| format!("no case of {name} ran")));
        }
        for filter in &choice.known_failures {
            if self.matching(filter).any(Outcome::has_run)
                && !self.matching(filter).any(Outcome::has_failed)
            {
                objections.push(format!(
                    "{} now passes; take it off the list of known failures",
                    filter.0
                ));
            }
        }
        for &profile in &args.require {
            let has_methods =
                profile.missing_from(self.offered.as_deref().unwrap_or_default()).is_empty();
            let is_excused = match self.standing(profile) {
                Standing::Met | Standing::Holds => true,
                Standing::Broken(_) => {
                    has_methods && !self.deciding(profile).any(|it| it.word() == "failed")
                }
                Standing::NotOffered | Standing::NotChecked => false,
            };
            objections.extend(
                (!is_excused)
                    .then(|| format!("the required profile {} is not met", profile.name())),
            );
        }
        objections
    }

    /// The outcomes on which a profile's standing rests.
    fn deciding(&self, profile: Profile) -> impl Iterator<Item = &Outcome> {
        self.outcomes.iter().filter(move |Outcome { case: Case { rule, .. }, .. }| {
            rule.level != Level::Should && Profile::of_rule(rule) == Some(profile)
        })
    }

    fn matching<'a>(&'a self, filter: &'a Filter) -> impl Iterator<Item = &'a Outcome> {
        self.outcomes.iter().filter(|it| filter.matches(&it.case))
    }
}

fn rules_of<'a>(outcomes: impl Iterator<Item = &'a Outcome>) -> String {
    let mut ids = Vec::new();
    for Outcome { case, .. } in outcomes {
        ids.extend((!ids.contains(&case.rule.id)).then_some(case.rule.id));
    }
    ids.join(", ")
}

impl std::fmt::Display for Standing {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Met => f.write_str("met"),
            Self::Holds => f.write_str("holds in the cases that were chosen"),
            Self::NotOffered => f.write_str("not offered"),
            Self::NotChecked => f.write_str("not checked"),
            Self::Broken(why) => write!(f, "NOT MET: {why}"),
        }
    }
}

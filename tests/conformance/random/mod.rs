//! Random sequences of calls, each judged against a model. A failing one is cut down to a few calls.

mod commands;
mod files;

use eip_spec::rules::Rule;
use fastrand::Rng;

use self::commands::{Commands, Order};
use self::files::{Action, Tree};
use crate::case::{Case, Job};
use crate::exchange;
use crate::lab::Lab;
use crate::verdict::{Check, Stop, skip_unless};

const STEPS: usize = 80;
/// Each try is a launch, and may wait out a timeout.
const MAX_TRIES: usize = 300;

#[derive(Clone, Debug)]
enum Step {
    File(Action),
    Command(Order),
}

pub(crate) fn jobs(labs: &[Lab], first_seed: u32, count: u32) -> Vec<Job<'_>> {
    let seeds = (0..count).map(|n| u64::from(first_seed) + u64::from(n));
    let mut jobs = Vec::new();
    for lab in labs {
        for seed in seeds.clone() {
            let case = Case { rule: Rule::MODEL, name: format!("seed {seed}") };
            jobs.push(Job {
                case,
                carrier: lab.carrier,
                run: Box::new(move || lab.guest.excuse(check(lab, seed))),
            });
        }
    }
    jobs
}

fn check(lab: &Lab, seed: u64) -> Check {
    let mut steps = sequence(seed);
    let offers = |method: &&str| lab.offered.iter().any(|it| it == method);
    steps.retain(|step| match step {
        Step::File(action) => offers(&action.method()),
        Step::Command(_) => commands::METHODS.iter().all(offers),
    });
    skip_unless(!steps.is_empty(), "it offers no file and no command")?;
    let first = match play(lab, &steps) {
        Err(failure @ Stop::Fail { .. }) => failure,
        other => return other,
    };
    let steps = shrunk(steps, |fewer| matches!(play(lab, fewer), Err(Stop::Fail { .. })));
    match (play(lab, &steps), first) {
        (Err(Stop::Fail { expected, came, .. }), _) => {
            let calls: Vec<_> = steps.iter().map(Step::to_string).collect();
            Err(Stop::fail(calls.join("; "), expected, came))
        }
        // It does not fail every time.
        (_, first) => Err(first),
    }
}

fn sequence(seed: u64) -> Vec<Step> {
    let mut rng = Rng::with_seed(seed);
    let step = |_| match rng.u8(..4) {
        0 => Step::Command(Order::random(&mut rng)),
        _ => Step::File(Action::random(&mut rng)),
    };
    (0..STEPS).map(step).collect()
}

fn play(lab: &Lab, steps: &[Step]) -> Check {
    exchange::take();
    let mut host = lab.session()?;
    let mut tree = Tree::default();
    let mut commands = Commands::default();
    steps.iter().try_for_each(|step| match step {
        Step::File(action) => tree.apply(&mut host, action),
        Step::Command(order) => commands.apply(&mut host, order),
    })
}

/// Leaves out ever shorter stretches, for as long as the rest still fails.
fn shrunk<T: Clone>(mut steps: Vec<T>, mut fails: impl FnMut(&[T]) -> bool) -> Vec<T> {
    let mut tries = 0..MAX_TRIES;
    let mut stretch = steps.len();
    loop {
        stretch = stretch.div_ceil(2);
        let before = steps.len();
        // From the end, since a later step may need an earlier one.
        let mut end = steps.len();
        while end > 0 && tries.next().is_some() {
            let start = end.saturating_sub(stretch);
            let fewer = [&steps[..start], &steps[end..]].concat();
            if fails(&fewer) {
                steps = fewer;
            }
            end = start;
        }
        if stretch <= 1 && steps.len() == before {
            return steps;
        }
    }
}

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::File(action) => write!(f, "{action:?}"),
            Self::Command(order) => write!(f, "{order:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_shrinks_to_the_steps_that_cause_it() {
        let fails = |steps: &[u32]| [7, 40, 41].iter().all(|needed| steps.contains(needed));
        assert_eq!(shrunk((0..80).collect(), fails), [7, 40, 41]);
    }
}

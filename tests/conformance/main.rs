//! `eip-conformance`: checks a daemon or a client against the rules of the specification.
//!
//! Each of the `cases` is a function that holds one rule to account through a `host`, which sends whatever
//! it is told to. A `lab` gives each case its own daemon or connection, on one `wire`. `random` makes up
//! cases, and `clients` plays the other side. `run` judges the outcomes as a whole, and `report` shows them.

#![forbid(unsafe_code)]

mod args;
mod case;
mod cases;
mod choice;
mod clients;
mod daemon;
mod exchange;
mod guest;
mod host;
mod lab;
mod profile;
mod random;
mod report;
mod run;
mod verdict;
mod wire;

use std::num::NonZero;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use eip_spec::rules::Level;

use self::args::Args;
use self::case::{Case, Job, Outcome};
use self::choice::Choice;
use self::lab::Lab;
use self::profile::Profile;
use self::run::{Run, Runner};

const DOES_NOT_PASS: u8 = 1;
const CANNOT_BE_TESTED: u8 = 2;

fn main() -> ExitCode {
    if let Some(code) = clients::relay_if_asked() {
        return code;
    }
    ExitCode::from(check(&Args::parse()).unwrap_or_else(|why| {
        complain(&why);
        CANNOT_BE_TESTED
    }))
}

fn complain(why: &str) {
    eprintln!("eip-conformance: {}", report::printable(why));
}

fn check(args: &Args) -> Result<u8, String> {
    let all: Vec<Case> = match args.client.is_empty() {
        true => cases::all().into_iter().map(|(case, _)| case).collect(),
        false => clients::all().into_iter().map(|(case, _)| case).collect(),
    };
    let choice = Choice::new(args, &all)?;
    if args.list {
        all.iter().filter(|case| choice.takes(case)).for_each(|case| report::list(case, args.json));
        return Ok(0);
    }
    let mut programs: Vec<_> =
        args.daemon.iter().chain(&args.client).map(|it| Some(&**it)).collect();
    programs.resize(programs.len().max(1), None);
    let mut runs = Vec::new();
    let mut objections = Vec::new();
    for program in programs {
        let mut run = Run { subject: subject(args, program), ..Run::default() };
        run.error = fill(&mut run, args, &choice, program).err();
        objections.push(run.objections(args, &choice));
        conclude(args, &run, &objections[runs.len()]);
        runs.push(run);
    }
    for (path, document) in [
        (&args.junit, report::junit::document as fn(_, _) -> _),
        (&args.html, report::html::document),
    ] {
        if let Some(path) = path {
            std::fs::write(path, document(&runs, &objections)).map_err(|cause| {
                format!("cannot write {path:?}: {}", eip_settings::in_words(cause))
            })?;
        }
    }
    Ok(match runs.iter().any(|run| run.error.is_some()) {
        true => CANNOT_BE_TESTED,
        false if objections.iter().all(Vec::is_empty) => 0,
        false => DOES_NOT_PASS,
    })
}

fn subject(args: &Args, program: Option<&Path>) -> String {
    // A URL that holds a password is refused, and must not be shown.
    let url = args.url.as_ref().map(|url| url.rsplit('@').next().unwrap_or_default().into());
    let program = program.map(|path| path.display().to_string());
    program.or(url).unwrap_or_else(|| "the daemon that dials".into())
}

fn fill(run: &mut Run, args: &Args, choice: &Choice, program: Option<&Path>) -> Result<(), String> {
    let subject = run.subject.clone();
    let go = |jobs: Vec<Job>, token: &str, offered: &[String]| {
        // A daemon that is already running is shared, and its limits with it.
        let workers = args.jobs.map_or(if program.is_some() { 4 } else { 1 }, NonZero::get);
        Runner { args, choice, token, subject: &subject }.run(&jobs, workers, |outcome| match args
            .json
        {
            true => report::as_json(&subject, outcome),
            false if is_beside_the_point(outcome, offered) => {}
            false => report::as_line(outcome),
        })
    };
    if let Some(program) = program.filter(|_| !args.client.is_empty()) {
        run.outcomes = go(clients::jobs(args, choice, program)?, daemon::TOKEN, &[]);
        return Ok(());
    }
    let labs = Lab::all(args, program)?;
    let jobs = match args.random {
        Some(count) => random::jobs(&labs, args.seed, count.get()),
        None => {
            run.offered = Some(labs[0].offered.clone());
            let left_out = cases::all()
                .into_iter()
                .map(|(case, _)| case)
                .filter(|case| case.rule.level != Level::Should && !choice.takes(case));
            run.narrowed = left_out.filter_map(|case| Profile::of_rule(&case.rule)).collect();
            cases::jobs(&labs, choice)
        }
    };
    run.outcomes = go(jobs, labs[0].token.expose(), &labs[0].offered);
    labs.iter().for_each(Lab::clear_up);
    Ok(())
}

/// The summary names a profile that is not offered. A line for each of its cases would bury the failures.
fn is_beside_the_point(outcome: &Outcome, offered: &[String]) -> bool {
    let profile = Profile::of_rule(&outcome.case.rule);
    !outcome.has_run() && profile.is_some_and(|it| !it.is_offered_in(offered))
}

fn conclude(args: &Args, run: &Run, objections: &[String]) {
    if let Some(why) = &run.error {
        return complain(&format!("{}: {why}", run.subject));
    }
    let rows: String =
        report::summary(run).iter().map(|(label, text)| format!("{label:12} {text}\n")).collect();
    let verdict = match objections {
        [] if run.outcomes.iter().any(|it| it.word() == "failed") => {
            "passes: what has failed is no must, and counts only with --strict".into()
        }
        [] => "passes".into(),
        _ => format!("does not pass: {}", objections.join("; ")),
    };
    let text = format!("\n{rows}\n{}", report::printable(&format!("{} {verdict}", run.subject)));
    if args.json { eprintln!("{text}") } else { report::say(text) }
}

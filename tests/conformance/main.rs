//! `eip-conformance`: checks a daemon against the rules of the specification.
//!
//! A `case` is a function that holds one rule to account through a `host`, which sends whatever it is
//! told to. A `lab` gives each case its own daemon or connection, on one `wire`.

#![forbid(unsafe_code)]

mod args;
mod cases;
mod daemon;
mod host;
mod lab;
mod report;
mod verdict;
mod wire;

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Instant;

use clap::Parser;

use self::args::Args;
use self::lab::Lab;
use self::report::{Outcome, Report};

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(holds) => ExitCode::from(u8::from(!holds)),
        Err(why) => {
            eprintln!("eip-conformance: {}", report::printable(&why));
            ExitCode::from(2)
        }
    }
}

fn run(args: &Args) -> Result<bool, String> {
    let chosen: Vec<_> =
        cases::all().into_iter().filter(|case| case.is_chosen_by(&args.filters)).collect();
    if chosen.is_empty() {
        return Err("no case matches; --list shows them all".into());
    }
    let mut report = Report::new(args);
    if args.list {
        report.list(&chosen);
        return Ok(true);
    }
    let labs = Lab::all(args)?;
    let jobs: Vec<_> = (labs.iter())
        .flat_map(|lab| {
            chosen.iter().filter(|case| case.applies_to(lab.carrier)).map(move |case| (lab, case))
        })
        .collect();
    if jobs.is_empty() {
        return Err("no chosen case applies to this carrier".into());
    }
    // A daemon that is already running is shared, and its limits with it.
    let workers = if args.daemon.is_some() { args.jobs.get() } else { 1 };
    let (next, (sender, outcomes)) = (AtomicUsize::new(0), mpsc::channel());
    std::thread::scope(|scope| {
        for sender in vec![sender; workers] {
            let (jobs, next) = (&jobs, &next);
            scope.spawn(move || {
                while let Some((index, &(lab, case))) =
                    Some(next.fetch_add(1, Relaxed)).and_then(|at| Some((at, jobs.get(at)?)))
                {
                    let began = Instant::now();
                    let result = (case.run)(lab);
                    _ = sender.send((
                        index,
                        Outcome {
                            case: case.clone(),
                            carrier: lab.carrier,
                            result,
                            took: began.elapsed(),
                        },
                    ));
                }
            });
        }
        let mut early = std::collections::HashMap::new();
        for (index, outcome) in outcomes {
            early.insert(index, outcome);
            while let Some(outcome) = early.remove(&report.len()) {
                report.add(outcome);
            }
        }
    });
    labs.iter().for_each(Lab::clear_up);
    report.finish()
}

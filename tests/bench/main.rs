//! Measures daemons beside each job's floor, in alternating rounds, and checks every result:
//! `cargo run --release --example bench -- target/release/envd OTHER_DAEMON`

mod bounds;
mod carriers;
mod chart;
mod checkpoints;
mod desktop;
mod docker;
mod egress;
mod entries;
mod far;
mod fixture;
mod jobs;
mod searches;
mod subject;
mod swe_rex;

use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Parser;
use eip_testing::Sshd;

use self::chart::Bar;
use self::fixture::Fixture;

#[derive(Parser)]
struct Args {
    /// The first is compared with the others, and with the floor
    #[arg(required = true)]
    daemons: Vec<PathBuf>,
    /// Only the jobs whose names hold one of these
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    /// The tree to find and search in [default: Python's standard library]
    #[arg(long)]
    tree: Option<PathBuf>,
    /// Also measure the Docker provider on this image, with the `docker` command as its floor
    #[arg(long)]
    image: Option<String>,
    /// Also measure the Python package that this interpreter has
    #[arg(long, requires = "image")]
    python: Option<PathBuf>,
    /// Also measure commands beside SWE-ReX, with this `swerex-remote`
    #[arg(long)]
    swe_rex: Option<PathBuf>,
    /// Draw each ratio against its target, in this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
}

struct Job {
    name: &'static str,
    unit: &'static str,
    /// One round on one daemon.
    run: fn(&Fixture, &Path) -> f64,
    floor: Option<fn(&Fixture) -> f64>,
    /// It needs more than EIP, so only the first daemon runs it.
    is_ours: bool,
    /// The most that its ratio should be, and to what.
    target: Option<(f64, Beside)>,
}

#[derive(Clone, Copy)]
enum Beside {
    /// With what that is.
    Floor(&'static str),
    /// The second daemon.
    Reference,
}

impl Job {
    const fn new(name: &'static str, run: fn(&Fixture, &Path) -> f64) -> Self {
        Self { name, unit: "ms", run, floor: None, is_ours: false, target: None }
    }

    const fn unit(self, unit: &'static str) -> Self {
        Self { unit, ..self }
    }

    const fn floor(self, floor: fn(&Fixture) -> f64) -> Self {
        Self { floor: Some(floor), ..self }
    }

    const fn ours(self) -> Self {
        Self { is_ours: true, ..self }
    }

    /// Its target is so many times its floor, which has this `name`.
    const fn at_most(self, times: f64, name: &'static str) -> Self {
        Self { target: Some((times, Beside::Floor(name))), ..self }
    }

    const fn at_most_of_reference(self, times: f64) -> Self {
        Self { target: Some((times, Beside::Reference)), ..self }
    }

    /// `medians` has one for each of the `daemons`, and then the floor's.
    fn bar(&self, daemons: &[impl AsRef<str>], medians: &[f64]) -> Option<Bar> {
        let (most, (beside, other)) = match self.target? {
            (most, Beside::Floor(name)) => (most, (name, medians[daemons.len()])),
            (most, Beside::Reference) => (most, (daemons.get(1)?.as_ref(), medians[1])),
        };
        Some(Bar { job: self.name, beside: beside.into(), ratio: medians[0] / other, most })
    }
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures.get(figures.len() / 2).copied().unwrap_or(f64::NAN)
}

/// In milliseconds. What `work` gives is dropped after the clock has stopped.
fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    let (began, _kept) = (Instant::now(), work());
    began.elapsed().as_secs_f64() * 1e3
}

/// The median of `times` runs, after one that warms up.
fn repeated<T>(times: usize, mut work: impl FnMut() -> T) -> f64 {
    work();
    median((0..times).map(|_| timed(&mut work)).collect())
}

fn shown(figure: f64, unit: &str) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|&&bound| figure < bound).count();
    if figure.is_nan() {
        String::new()
    } else {
        format!("{figure:.decimals$} {unit}").trim_end().into()
    }
}

fn main() {
    let args = Args::parse();
    let daemons: Vec<_> = args
        .daemons
        .iter()
        .map(|path| path.canonicalize().unwrap_or_else(|cause| panic!("{path:?}: {cause}")))
        .collect();
    let fixture = Fixture::new(args.tree, args.image, args.python, args.swe_rex);
    let names: Vec<_> =
        daemons.iter().map(|path| path.file_name().unwrap_or_default().to_string_lossy()).collect();
    let ratios: String = names[1..].iter().map(|name| format!(" ÷ {name} |")).collect();
    println!(
        "| Job | {} | Floor |{ratios} ÷ floor | Target |\n|{}",
        names.join(" | "),
        "---|".repeat(2 * names.len() + 3)
    );
    let in_docker = docker::JOBS
        .iter()
        .chain(egress::DOCKER_JOBS)
        .chain(entries::DOCKER_JOBS)
        .filter(|_| fixture.image.is_some());
    let in_docker =
        in_docker.chain(docker::PYTHON_JOBS.iter().filter(|_| fixture.python.is_some()));
    let always = jobs::JOBS.iter().chain(bounds::JOBS).chain(carriers::JOBS).chain(desktop::JOBS);
    let beside_swe_rex = swe_rex::JOBS.iter().filter(|_| fixture.swe_rex.is_some());
    let always = always.chain(searches::JOBS).chain(beside_swe_rex).chain(checkpoints::JOBS);
    let mut bars = Vec::new();
    let by_ssh = far::JOBS.iter().chain(entries::SSH_JOBS).filter(|_| Sshd::is_available());
    for job in always.chain(egress::JOBS).chain(by_ssh).chain(in_docker) {
        if !args.only.is_empty() && !args.only.iter().any(|word| job.name.contains(word)) {
            continue;
        }
        let mut columns = vec![Vec::new(); daemons.len() + 1];
        for _ in 0..args.rounds {
            for (daemon, column) in
                daemons.iter().zip(&mut columns).take(if job.is_ours { 1 } else { usize::MAX })
            {
                column.push((job.run)(&fixture, daemon));
            }
            columns[daemons.len()].extend(job.floor.map(|floor| floor(&fixture)));
        }
        let medians: Vec<_> = columns.into_iter().map(median).collect();
        let ratios = medians[1..].iter().map(|other| {
            Some(medians[0] / other)
                .filter(|ratio| !ratio.is_nan())
                .map(|ratio| format!("{ratio:.2}"))
        });
        let cells: Vec<_> = medians
            .iter()
            .map(|&figure| shown(figure, job.unit))
            .chain(ratios.map(Option::unwrap_or_default))
            .collect();
        let bar = job.bar(&names, &medians);
        let target = bar.as_ref().map(|bar| {
            let verdict = if bar.is_met() { "" } else { ", missed" };
            format!("{} × {}{verdict}", bar.most, bar.beside)
        });
        println!("| {} | {} | {} |", job.name, cells.join(" | "), target.unwrap_or_default());
        bars.extend(bar);
    }
    if let Some(path) = args.chart {
        std::fs::write(&path, chart::svg(&bars))
            .unwrap_or_else(|cause| panic!("{path:?}: {cause}"));
    }
}

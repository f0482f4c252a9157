//! Creates, uses and destroys many environments from one process, and checks that none is left:
//! `cargo run --release --example fleet -- 100 docker '{"image": "busybox", "pids_limit": 64}'`

use std::process::Command;
use std::time::{Duration, Instant};

use clap::Parser;
use eip_providers::{Batch, Catalog, Options, Selection, Spec, Store};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
struct Args {
    count: u32,
    provider: String,
    /// As JSON
    configuration: String,
    /// The value of the label `fleet` [default: this process's id]
    #[arg(long)]
    label: Option<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let args = Args::parse();
    let spec = Spec::new(&args.provider, args.configuration.parse()?)?;
    let label = args.label.unwrap_or_else(|| std::process::id().to_string());
    let all: Vec<_> = (0..args.count)
        .map(|n| {
            let mut options = Options::new(format!("fleet-{label}-{n}"));
            options.labels.insert("fleet".into(), label.clone());
            options
        })
        .collect();
    let bind = || -> Result<Vec<_>> {
        let bind = |options: &Options| Ok(Catalog::builtin().environment(&spec, options.clone())?);
        all.iter().map(bind).collect()
    };
    let batch = Batch::default();

    eip_providers::guest::check_daemon().await?;
    let before = Held::now()?;
    let began = Instant::now();
    let entered =
        batch.enter(bind()?).await.into_iter().collect::<eip_providers::Result<Vec<_>>>()?;
    let created = began.elapsed();
    let during = Held::now()?;
    let outputs = entered.iter().map(|it| async { it.session().shell("echo used").output().await });
    assert!(try_join_all(outputs).await?.iter().all(|output| output.stdout == b"used\n"));
    let used = began.elapsed();
    try_join_all(entered.into_iter().map(|entered| entered.close())).await?;
    batch.destroy(bind()?).await.into_iter().collect::<eip_providers::Result<()>>()?;
    show("ours", [created, used, began.elapsed()]);
    let each = |of: fn(&Held) -> f64| (of(&during) - of(&before)) / f64::from(args.count);
    println!(
        "held for each: {:.0} KiB, {:.1} descriptors",
        each(|it| it.kib),
        each(|it| it.descriptors)
    );

    let empty = tempfile::tempdir()?;
    let mut selection = Selection::default();
    selection.labels = vec![("fleet".into(), Some(label.clone()))];
    let providers = [args.provider];
    let left = Store::new(empty.path(), empty.path()).inventory(&providers, &selection).await;
    assert!(left.found.is_empty() && left.faults.is_empty(), "{left:?}");

    if let ("docker", Some(image)) = (spec.provider_key(), spec.configuration()["image"].as_str()) {
        let names: Vec<_> = all.iter().map(|options| options.environment_id.clone()).collect();
        let began = Instant::now();
        let mut times = [Duration::ZERO; 3];
        let start = format!("run -d --pids-limit=64 --name NAME {image} sleep 3600");
        for (time, line) in times.iter_mut().zip([&start, "exec NAME sh -c true", "rm -f NAME"]) {
            stream::iter(&names)
                .for_each_concurrent(batch.at_once, |name| docker(line, name))
                .await;
            *time = began.elapsed();
        }
        show("the docker command", times);
    }
    Ok(())
}

async fn docker(line: &str, name: &str) {
    let mut docker = Command::new("docker");
    docker.args(line.replace("NAME", name).split(' '));
    let output = tokio::process::Command::from(docker).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Each time counts from the start.
fn show(who: &str, [created, used, destroyed]: [Duration; 3]) {
    let (using, destroying) = (used - created, destroyed - used);
    println!(
        "{who}: create {created:.1?}, use {using:.1?}, destroy {destroying:.1?}, in all {destroyed:.1?}"
    );
}

struct Held {
    kib: f64,
    descriptors: f64,
}

impl Held {
    fn now() -> Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        Ok(Self {
            kib: line.unwrap_or_default().trim().trim_end_matches(" kB").parse()?,
            descriptors: std::fs::read_dir("/proc/self/fd")?.map(|_| 1.0).sum(),
        })
    }
}

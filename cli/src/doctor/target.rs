//! The checks of the target.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use eip_providers::Target;
use envd_client::Session;

use super::{Finding, room};

/// Beyond this, certificates and `make` go wrong.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) async fn check(target: &Target) -> Vec<Finding> {
    let session = match target.enter().await {
        Ok(mending) => mending.session(),
        Err(error) => {
            let step = "Mend that cause. `eip --verbose info` shows each step of the entry.";
            return vec![Finding::new("target", Err(error.into()), step)];
        }
    };
    let entered =
        format!("Device {}, in {}", session.device().id(), session.descriptor().working_directory);
    let mut findings = vec![
        Finding::new("target", Ok(entered), ""),
        Finding::new(
            "its daemon",
            daemon(&session).await,
            "Terminals, tunnels and detached commands need `envd` there.",
        )
        .matters_if(false),
    ];
    let caveats = session.device().extensions().await.ok().flatten().map(|daemon| &daemon.caveats);
    findings.extend(caveats.into_iter().flatten().map(|caveat| {
        let step = "Use a newer kernel. gVisor needs a release from July 2023 or later.";
        Finding::new("its kernel", Err(anyhow::anyhow!("{caveat}")), step).matters_if(false)
    }));
    let clock = clock(&session).await;
    let ran =
        clock.as_ref().map(|_| "a shell ran".into()).map_err(|why| anyhow::anyhow!("{why:#}"));
    findings.push(Finding::new(
        "its commands",
        ran,
        "The place needs a POSIX shell, and its daemon `full_control` or a shell profile.",
    ));
    if let Ok(skew) = clock {
        let found = format!("{} s from this machine's", skew.as_secs());
        let found = if skew <= MAX_CLOCK_SKEW { Ok(found) } else { Err(anyhow::anyhow!(found)) };
        findings.push(Finding::new("its clock", found, "Set both clocks by NTP."));
        let step = "Make room there, or work in another folder.";
        findings.push(Finding::new("its disk", disk(&session).await, step));
    }
    findings
}

async fn daemon(session: &Session) -> Result<String> {
    let daemon = session.device().extensions().await?.context("it has no extensions")?;
    Ok(format!("{} {}, with {} extensions", daemon.name, daemon.version, daemon.methods.len()))
}

/// Runs a command, and gives the least by which the clocks differ.
async fn clock(session: &Session) -> Result<Duration> {
    let before = SystemTime::now();
    let status = session.shell("true").timeout(PATIENCE).status().await?;
    let after = SystemTime::now();
    ensure!(status.success(), "`true` gave {status}");
    let there = status.details().started_at.map_or(before, Into::into);
    Ok(before.duration_since(there).or(there.duration_since(after)).unwrap_or_default())
}

async fn disk(session: &Session) -> Result<String> {
    let folder = &session.descriptor().working_directory;
    let output = session.shell("df -Pk .").timeout(PATIENCE).output().await?;
    let text = String::from_utf8_lossy(&output.stdout);
    // The capacity follows the free blocks. A filesystem's name may have spaces.
    let words: Vec<_> = text.lines().skip(1).flat_map(str::split_whitespace).collect();
    let free = words.windows(2).find(|pair| pair[1].ends_with('%'));
    match free.and_then(|pair| pair[0].parse::<u64>().ok()) {
        Some(kib) => room(kib.saturating_mul(1024), folder),
        None => Ok("not measured, because `df` gives no figure there".into()),
    }
}

//! `eip doctor`: what works on this machine and at the target, and the next step for what does not.

mod machine;
mod target;

use anyhow::Result;
use serde::Serialize;

use crate::args::Connection;
use crate::output::Printer;
use crate::signals::Signals;

/// With less room than this, a command's output or a staged file soon fills the disk.
const LEAST_FREE_BYTES: u64 = 100 << 20;

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    found: String,
    next_step: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// It does not work, and this target can do without it.
    Note,
    Failed,
}

impl Finding {
    fn new(check: &'static str, result: Result<String>, next_step: &'static str) -> Self {
        match result {
            Ok(found) => Self { check, verdict: Verdict::Ok, found, next_step: None },
            Err(error) => {
                let found = eip_settings::in_words(format_args!("{error:#}"));
                Self { check, verdict: Verdict::Failed, found, next_step: Some(next_step) }
            }
        }
    }

    fn matters_if(mut self, is_needed: bool) -> Self {
        if self.verdict == Verdict::Failed && !is_needed {
            self.verdict = Verdict::Note;
        }
        self
    }
}

/// Exits with 1 if the target cannot be used.
pub(crate) async fn doctor(connection: &Connection, json: bool) -> Result<u8> {
    let mut signals = Signals::listen()?;
    let mut findings = match signals.unless_ended(machine::check(connection)).await {
        Ok(findings) => findings,
        Err(code) => return Ok(code),
    };
    match connection.target(None) {
        Ok(target) => {
            let found = signals.unless_ended(target::check(&target)).await;
            let closed = signals.unless_ended(target.close()).await;
            match closed.and(found) {
                Ok(found) => findings.extend(found),
                Err(code) => return Ok(code),
            }
        }
        Err(error) => findings.push(Finding::new("target", Err(error), "Correct `--on`.")),
    }
    let mut printer = Printer::new()?;
    for finding in &findings {
        if json {
            printer.json(finding).await?;
            continue;
        }
        let verdict = match finding.verdict {
            Verdict::Ok => "ok",
            Verdict::Note => "note",
            Verdict::Failed => "FAILED",
        };
        printer.line(format_args!("{verdict:7}{:15}{}", finding.check, finding.found)).await?;
        if let Some(step) = finding.next_step {
            printer.line(format_args!("{:22}{step}", "")).await?;
        }
    }
    printer.finish().await?;
    Ok(findings.iter().any(|finding| finding.verdict == Verdict::Failed).into())
}

fn room(free_bytes: u64, place: impl std::fmt::Display) -> Result<String> {
    let found = format!("{} free in {place}", indicatif::BinaryBytes(free_bytes));
    anyhow::ensure!(free_bytes >= LEAST_FREE_BYTES, "only {found}");
    Ok(found)
}

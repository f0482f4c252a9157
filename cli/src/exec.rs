//! `eip exec`.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use eip_providers::Target;
use envd_client::Session;
use envd_client::tools::{Code, Execution, Outcome, Tool, Toolbox};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::args::Exec;
use crate::output::{Printer, complain, raw};
use crate::signals::{Signals, exit_code};

const TIMED_OUT: u8 = 124;

pub(crate) async fn exec(
    target: &Target,
    session: &Session,
    args: Exec,
    json: bool,
    signals: &mut Signals,
) -> Result<u8> {
    let preparing = async {
        let text = match args.code {
            Some(text) => text,
            None => read_stdin().await.context("stdin")?,
        };
        anyhow::Ok((text, Toolbox::open(session.clone(), &args.cwd, Tool::STANDARD).await?))
    };
    let (text, toolbox) = match signals.unless_ended(preparing).await {
        Ok(prepared) => prepared?,
        Err(code) => return Ok(code),
    };
    toolbox.add_runtimes(target.runtimes());
    let mut code = Code::new(args.runtime, text);
    (code.settings, code.timeout) = (args.settings, args.timeout);
    let mut signal = None;
    let execution = toolbox.execute_until(&code, async { signal = Some(signals.next().await) });
    let execution = execution.await.map_err(crate::output::in_lines)?;

    if json {
        let mut printer = Printer::new()?;
        printer.json(&execution).await?;
        printer.finish().await?;
    } else {
        print(&execution).await?;
    }
    match &args.pictures {
        Some(folder) => save(&execution, folder).with_context(|| format!("{folder:?}"))?,
        None if json || execution.pictures.is_empty() => {}
        None => complain("it has drawn a figure; to keep that, give --pictures DIR"),
    }
    Ok(match execution.outcome {
        Outcome::Success => 0,
        Outcome::Timeout => TIMED_OUT,
        Outcome::Failed | Outcome::Canceled => signal.map_or(1, exit_code),
    })
}

async fn read_stdin() -> io::Result<String> {
    let mut bytes = Vec::new();
    // The runtimes refuse less than this, so code that is cut here never runs.
    tokio::io::stdin().take(16 << 20).read_to_end(&mut bytes).await?;
    eip_settings::decode(&bytes)
}

async fn print(execution: &Execution) -> io::Result<()> {
    let Execution { value, stdout, stderr, error, output, notes, .. } = execution;
    let output = (!output.is_empty()).then(|| Value::from(output.clone()).to_string());
    for (mut stream, printed, last) in [
        (raw(io::stdout())?, stdout, [&output, value]),
        (raw(io::stderr())?, stderr, [error, &None]),
    ] {
        let mut text = printed.clone();
        for part in last.into_iter().flatten() {
            let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
            text.extend([gap, part, "\n"]);
        }
        stream.write_all(text.as_bytes()).await?;
        stream.flush().await?;
    }
    notes.iter().for_each(complain);
    Ok(())
}

fn save(execution: &Execution, folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    for (number, picture) in (1..).zip(&execution.pictures) {
        let ending = picture.media_type.trim_start_matches("image/");
        std::fs::write(folder.join(format!("figure-{number}.{ending}")), &picture.bytes)?;
    }
    Ok(())
}

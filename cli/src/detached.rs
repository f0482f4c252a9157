//! `eip run --detach`, `ps`, `logs` and `kill`. A detached command has a parked Session to itself.

use std::io;

use anyhow::{Context, Result, ensure};
use eip_providers::{Detached, Target};
use envd_client::spec::Method;
use envd_client::spec::types::{Cleanup, Overflow, ProcessSummary};
use envd_client::{Child, ExitStatus, OutputStream, Session};

use crate::args::Run;
use crate::output::{Printer, raw};
use crate::run;

pub(crate) async fn start(target: &Target, session: &Session, args: Run) -> Result<u8> {
    ensure!(
        !target.is_throwaway() && session.device().offers(Method::XSessionPark).await?,
        "--detach needs a daemon that outlives `eip` and can keep commands: a named container or sandbox, ssh://, \
         `envd serve`, `envd dial`, or \"stdio:envd attach\""
    );
    let mut command = run::command(session, &args);
    command.overflow(Overflow::KeepNewest).keep_descendants();
    // First, so that there is no moment at which losing `eip` would end the command.
    session.park().await.context(run::NOT_STARTED)?;
    let child = match command.spawn().await {
        Ok(child) => child,
        Err(error) if error.error_type() == Some(envd_client::ErrorType::UnknownOutcome) => {
            return run::not_started(session, error, &args.command[0], args.cwd.as_deref())
                .await
                .context("see `eip ps`");
        }
        Err(error) => {
            let code =
                run::not_started(session, error, &args.command[0], args.cwd.as_deref()).await;
            // A parked Session that holds nothing expires by itself.
            _ = session.close().await;
            return code;
        }
    };
    let mut printer = Printer::new()?;
    printer.line(Detached::id_of(session.device(), child.handle())).await?;
    printer.finish().await?;
    Ok(0)
}

async fn find(all: &[Detached], id: &str) -> Result<Child> {
    let found = all.iter().find(|command| command.id == id);
    let found =
        found.with_context(|| format!("there is no command {id:?}; `eip ps` lists them"))?;
    Ok(found.child().await?)
}

pub(crate) async fn ps(session: &Session, json: bool) -> Result<u8> {
    let (mut printer, mut rows) = (Printer::new()?, Vec::new());
    for Detached { id, summary, .. } in Detached::all(session.device()).await? {
        let ProcessSummary { command_line, status, .. } = summary;
        if json {
            printer.json(&serde_json::json!({ "id": id, "command_line": command_line, "status": status })).await?;
            continue;
        }
        let started = status
            .started_at
            .map(|time| format!("{time:.19}").replace('T', " "))
            .unwrap_or_default();
        let status = if status.cleanup == Cleanup::Pending {
            "running".into()
        } else {
            ExitStatus::from(status).to_string()
        };
        rows.push([id, started, status, command_line]);
    }
    if !json {
        printer.table(["ID", "STARTED (UTC)", "STATUS", "COMMAND"], &rows).await?;
    }
    printer.finish().await?;
    Ok(0)
}

pub(crate) async fn logs(session: &Session, id: String, follow: bool) -> Result<u8> {
    let child = find(&Detached::all(session.device()).await?, &id).await?;
    let relay =
        |from: OutputStream, to| run::relay(if follow { from } else { from.so_far() }, to, |_| ());
    tokio::try_join!(
        relay(child.stdout(), raw(io::stdout())?),
        relay(child.stderr(), raw(io::stderr())?)
    )?;
    Ok(0)
}

pub(crate) async fn kill(session: &Session, ids: Vec<String>) -> Result<u8> {
    let all = Detached::all(session.device()).await?;
    for child in futures_util::future::try_join_all(ids.iter().map(|id| find(&all, id))).await? {
        child.kill().await?;
    }
    Ok(0)
}

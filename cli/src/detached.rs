//! `eip run --detach`, `ps`, `logs` and `kill`. A detached command has a parked Session to itself.

use std::io;

use anyhow::{Context, Result, ensure};
use envd_client::spec::Method;
use envd_client::spec::types::{Cleanup, Overflow, ProcessSummary};
use envd_client::{Child, ExitStatus, OutputStream, Session};

use crate::args::Run;
use crate::output::{Printer, raw};
use crate::run;
use crate::target::Connection;

pub(crate) async fn start(connection: &Connection, args: Run) -> Result<u8> {
    let session = &connection.session;
    ensure!(
        connection.may_last && session.device().offers(Method::XSessionPark).await?,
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
            return run::not_started(error, &args.command[0]).context("see `eip ps`");
        }
        Err(error) => {
            _ = session.close().await;
            return run::not_started(error, &args.command[0]);
        }
    };
    let mut printer = Printer::new()?;
    printer.line(id_of(session, child.handle())).await?;
    printer.finish().await?;
    Ok(0)
}

/// Handles start from 1 at each start of a daemon. An id from before must not name another command.
fn id_of(session: &Session, handle: &str) -> String {
    format!(
        "{:04x}-{}",
        session.device().descriptor().generation & 0xffff,
        handle.trim_start_matches("process-")
    )
}

/// Oldest first.
async fn all(session: &Session) -> Result<Vec<(Session, ProcessSummary)>> {
    let mut all = Vec::new();
    for parked in session.device().parked_sessions().await? {
        let processes = match parked.queueing().processes().await {
            // It had finished, and has made room for another.
            Err(error) if error.is_session_over() => continue,
            processes => processes?,
        };
        all.extend(processes.into_iter().map(|process| (parked.clone(), process)));
    }
    all.sort_by_key(|(_, process)| process.status.started_at);
    Ok(all)
}

async fn find(all: &[(Session, ProcessSummary)], id: &str) -> Result<Child> {
    let found = all.iter().find(|(session, process)| id_of(session, &process.handle) == id);
    let (session, process) =
        found.with_context(|| format!("there is no command {id:?}; `eip ps` lists them"))?;
    Ok(session.child(&process.handle).await?)
}

pub(crate) async fn ps(session: &Session, json: bool) -> Result<u8> {
    let (mut printer, mut rows) = (Printer::new()?, Vec::new());
    for (_, ProcessSummary { handle, command_line, status, .. }) in all(session).await? {
        if json {
            printer.json(&serde_json::json!({ "id": id_of(session, &handle), "command_line": command_line, "status": status })).await?;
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
        rows.push([id_of(session, &handle), started, status, command_line]);
    }
    if !json {
        printer.table(["ID", "STARTED (UTC)", "STATUS", "COMMAND"], &rows).await?;
    }
    printer.finish().await?;
    Ok(0)
}

pub(crate) async fn logs(session: &Session, id: String, follow: bool) -> Result<u8> {
    let child = find(&all(session).await?, &id).await?;
    let relay = |from: OutputStream, to| run::relay(if follow { from } else { from.so_far() }, to);
    tokio::try_join!(
        relay(child.stdout(), raw(io::stdout())?),
        relay(child.stderr(), raw(io::stderr())?)
    )?;
    Ok(0)
}

pub(crate) async fn kill(session: &Session, ids: Vec<String>) -> Result<u8> {
    let all = all(session).await?;
    for child in futures_util::future::try_join_all(ids.iter().map(|id| find(&all, id))).await? {
        child.kill().await?;
    }
    Ok(0)
}

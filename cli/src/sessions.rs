//! `eip sessions`.

use anyhow::{Result, bail};
use envd_client::Session;
use envd_client::spec::types::{SessionSummary, XSessionEnd, XSessionSurvey};

use crate::output::Printer;

/// Enough of an id to tell it from the others.
const ID_CHARS: usize = 10;

/// The Session that `eip` has opened in order to ask is nobody's concern.
async fn others(own: &Session) -> Result<Vec<SessionSummary>> {
    let mut sessions = own.device().call(XSessionSurvey::new()).await?.sessions;
    sessions.retain(|session| session.session_id != own.id());
    Ok(sessions)
}

pub(crate) async fn list(own: &Session, json: bool) -> Result<u8> {
    let (mut printer, mut rows) = (Printer::new()?, Vec::new());
    for session in others(own).await? {
        if json {
            printer.json(&session).await?;
            continue;
        }
        let SessionSummary {
            session_id,
            opened_at,
            token,
            peer,
            forwarded_for,
            state,
            commands,
            ..
        } = session;
        let mut row = [
            format!("{session_id:.ID_CHARS$}"),
            format!("{opened_at:.19}").replace('T', " "),
            token.unwrap_or("-".into()),
            match (forwarded_for, peer) {
                (Some(origin), Some(proxy)) => format!("{origin} by {proxy}"),
                (_, peer) => peer.unwrap_or("-".into()),
            },
            state,
            if commands.is_some() { "-" } else { "(it does not answer)" }.into(),
        ];
        // Each further command has a row to itself.
        for (index, command) in commands.into_iter().flatten().enumerate() {
            if index > 0 {
                rows.push(std::mem::take(&mut row));
            }
            row[5] = command.command_line;
        }
        rows.push(row);
    }
    if !json {
        printer.table(["ID", "OPENED (UTC)", "TOKEN", "FROM", "STATE", "COMMANDS"], &rows).await?;
    }
    printer.finish().await?;
    Ok(0)
}

pub(crate) async fn end(own: &Session, id: String) -> Result<u8> {
    let mut sessions = others(own).await?;
    sessions.retain(|session| session.session_id.starts_with(&id));
    match &sessions[..] {
        [one] if id.len() > "s-".len() => {
            _ = own.device().call(XSessionEnd::new(one.session_id.clone())).await?
        }
        [] => bail!("there is no Session {id:?}; `eip sessions` lists them"),
        _ => bail!("{id:?} is too little of an id; give it as `eip sessions` shows it"),
    }
    Ok(0)
}

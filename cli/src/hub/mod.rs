//! `eip hub`: a fleet of daemons that dial out.

mod run;
mod serve;

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use envd_client::hub::{Client, Labels, Listed, Presence};

use crate::args::Connection;
use crate::args::hub::Hub;
use crate::fleet::check_labels;
use crate::output::{Printer, complain};
use crate::signals::Signals;

pub(crate) async fn hub(connection: &Connection, action: Hub, json: bool) -> Result<u8> {
    let (access, mut signals) = (connection.access()?, Signals::listen()?);
    match action {
        Hub::Serve(args) => serve::serve(args, &access, signals).await,
        Hub::Run(args) => run::run(&access, args, json, signals).await,
        action => {
            signals.unless_ended(manage(access.hub()?, action, json)).await.unwrap_or_else(Ok)
        }
    }
}

async fn manage(client: Client, action: Hub, json: bool) -> Result<u8> {
    let mut printer = Printer::new()?;
    match action {
        Hub::Serve(_) | Hub::Run(_) => unreachable!("`hub` takes them"),
        Hub::Token { name, operator: true, .. } => {
            printer.line(client.issue_operator_token(&name).await?.expose()).await?;
        }
        Hub::Token { name, labels, .. } => {
            printer.line(client.issue_token(&name, written(labels)?).await?.expose()).await?;
        }
        Hub::Approve { code, name, labels } => {
            printer.line(client.approve(&code, name, written(labels)?).await?).await?;
        }
        Hub::Label { name, labels } => client.set_labels(&name, written(labels)?).await?,
        Hub::Revoke { name, operator: true } => client.revoke_operator(&name).await?,
        Hub::Revoke { name, .. } => client.revoke(&name).await?,
        Hub::List { operators: true, .. } => {
            for name in client.list().await?.operators {
                match json {
                    true => printer.json(&serde_json::json!({ "name": name })).await?,
                    false => printer.line(name).await?,
                }
            }
        }
        Hub::List { labels, .. } => {
            check_labels(&labels)?;
            let mut listing = client.list().await?;
            if !listing.is_running {
                complain("no hub is running, so this is from its records");
            }
            listing.devices.retain(|device| device.has_labels(&labels));
            list(&listing.devices, &mut printer, json).await?;
        }
    }
    printer.finish().await?;
    Ok(0)
}

fn written(labels: Vec<(String, Option<String>)>) -> Result<Labels> {
    check_labels(&labels)?;
    let pair = |(key, value): (String, Option<String>)| {
        ensure!(value.is_some(), "a label to write needs a value, as in {key}=yes");
        Ok((key, value.unwrap_or_default()))
    };
    labels.into_iter().map(pair).collect()
}

async fn list(devices: &[Listed], printer: &mut Printer, json: bool) -> Result<()> {
    if json {
        for device in devices {
            printer.json(device).await?;
        }
        return Ok(());
    }
    let rows: Vec<_> = devices.iter().map(row).collect();
    printer.table(["DEVICE", "STATE", "VERSION", "LAST SEEN", "LABELS", "NOTE"], &rows).await?;
    Ok(())
}

fn row(device: &Listed) -> [String; 6] {
    let last_seen = match device.last_seen {
        _ if device.presence == Presence::Connected => "now".into(),
        Some(time) => {
            let age = SystemTime::from(time).elapsed().unwrap_or_default().as_secs().max(1);
            format!("{} ago", humantime::format_duration(Duration::from_secs(age)))
        }
        None => "never".into(),
    };
    let labels: Vec<_> =
        device.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let note = match &device.copies[..] {
        [] => device.fault.clone().unwrap_or_default(),
        [copy] => format!("a copy waits, from {copy}"),
        [copy, more @ ..] => format!("copies wait, from {copy} and {} more", more.len()),
    };
    let version = device.version.clone().unwrap_or("-".into());
    [device.name.clone(), device.presence.name().into(), version, last_seen, labels.join(" "), note]
}

//! `eip openenv`.

use std::io;

use anyhow::{Context, Result, bail};
use eip_providers::Store;
use eip_providers::openenv::{Episode, Service};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::args::{Connection, OpenEnv};
use crate::output::{Printer, in_lines};
use crate::signals::Signals;

pub(crate) async fn openenv(connection: &Connection, action: OpenEnv) -> Result<u8> {
    let (OpenEnv::Play { name } | OpenEnv::Serve { name, .. }) = &action;
    let work = async |service: &Service| match action {
        OpenEnv::Play { .. } => play(service).await,
        OpenEnv::Serve { port, .. } => serve(service, port).await,
    };
    Ok(with_service(connection, name, work).await?.err().unwrap_or(0))
}

/// It starts the service, since only that knows them.
pub(crate) async fn schemas(connection: &Connection, name: &str) -> Result<Result<Value, u8>> {
    with_service(connection, name, async |service: &Service| Ok(service.schemas().await?)).await
}

/// Gives what `work` does, or the exit code for a signal. Nothing is left behind in either case.
async fn with_service<T>(
    connection: &Connection,
    name: &str,
    work: impl AsyncFnOnce(&Service) -> Result<T>,
) -> Result<Result<T, u8>> {
    let (mut signals, access) = (Signals::listen()?, connection.access()?);
    let mut in_place = access.clone();
    let on = match in_place.overrides.image.take_if(|_| connection.on == "local") {
        Some(image) => format!("docker:{image}"),
        None => connection.on.clone(),
    };
    let target = connection.setup().target(&on, in_place)?;
    let mut service = None;
    let working = async {
        let app = Store::for_user()?.openenv(name, &access).await?;
        let session = target.enter().await?.session();
        let started = Service::start(&session, &app, connection.start_timeout).await;
        work(service.insert(started.with_context(|| name.to_owned())?)).await
    };
    let done = signals.unless_ended(working).await;
    // A signal skips one step, and the exit code stays that of the work.
    if let Some(service) = service {
        _ = signals.unless_ended(service.stop()).await;
    }
    _ = signals.unless_ended(target.close()).await;
    match done {
        Ok(done) => done.map(Ok).map_err(in_lines),
        Err(code) => Ok(Err(code)),
    }
}

async fn play(service: &Service) -> Result<()> {
    let (mut episode, mut input) = (service.episode().await?, BufReader::new(tokio::io::stdin()));
    for number in 1_u64.. {
        let mut line = String::new();
        let mut bounded = (&mut input).take(Episode::MAX_MESSAGE_BYTES as u64);
        let at = || format!("line {number}");
        match bounded.read_line(&mut line).await.with_context(at)? {
            0 => break,
            Episode::MAX_MESSAGE_BYTES => bail!("{}: a message may have 100 MiB", at()),
            _ => {}
        }
        let message = line.trim_start_matches('\u{feff}').trim();
        if !message.is_empty() {
            let Some(reply) = episode.send(message).await.with_context(at)? else { break };
            say(&reply).await?;
        }
    }
    Ok(())
}

async fn serve(service: &Service, port: u16) -> Result<()> {
    let forward = service.forward(port).await?;
    say(&format!("http://{}", forward.address())).await?;
    Err(service.failure().await.into())
}

/// At once, because a program may be waiting for it.
async fn say(line: &str) -> io::Result<()> {
    let mut printer = Printer::new()?;
    printer.line(line).await?;
    printer.finish().await
}

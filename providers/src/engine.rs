//! An engine on this machine, for one entry.

use std::io::{self, Read, Seek};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use eip_envd::{Config, Engine};
use eip_spec::types::EgressPolicy;
use envd_client::{Device, Endpoint};
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::process::Command;

use crate::piped::{self, EXIT_PATIENCE};
use crate::{Category, Connection, Error, Result};

/// Opens a Session on a new engine, which ends when that is closed. `keys` must say which commands may run.
pub(crate) fn open(
    keys: Value,
    egress: Option<EgressPolicy>,
) -> BoxFuture<'static, Result<Connection>> {
    Box::pin(open_anywhere(keys, egress))
}

async fn open_anywhere(keys: Value, egress: Option<EgressPolicy>) -> Result<Connection> {
    let config = Config::from_json(keys.clone()).map_err(refusal)?;
    if let Some(envd) = crate::guest::chosen_daemon() {
        return open_in_child(envd, &keys, egress).await;
    }
    let engine = Engine::start(config.without_parking()).map_err(refusal)?;
    let device = Device::connect(Endpoint::pipe(engine.connect())).await?;
    let session = device.open_session_with(|open| open.egress = egress).await?;
    let connection = Connection { shares_log: true, ..Connection::new(session) };
    Ok(connection.then(async move { engine.shutdown().await.map_err(left_behind) }))
}

async fn open_in_child(
    envd: &Path,
    keys: &Value,
    egress: Option<EgressPolicy>,
) -> Result<Connection> {
    let start = || {
        // Unlike a pipe, a socket can be ended while a fork of this process still has it open.
        let ((near, far), log) = (UnixStream::pair()?, tempfile::tempfile()?);
        let mut command = Command::from(piped::daemon(envd));
        command.args(["--log-level", "error", "stdio"]);
        command.env("A13N_ENVD_CONFIG_JSON", keys.to_string());
        command.stdin(OwnedFd::from(far.try_clone()?)).stdout(OwnedFd::from(far));
        let child = command.stderr(log.try_clone()?).spawn()?;
        near.set_nonblocking(true)?;
        io::Result::Ok((child, tokio::net::UnixStream::from_std(near.try_clone()?)?, near, log))
    };
    let (mut child, stream, socket, mut log) =
        start().map_err(|cause| Error::lacks(format_args!("cannot run {envd:?}: {cause}")))?;
    let device = Device::connect(Endpoint::pipe(stream)).await.map_err(|error| {
        let mut said = String::new();
        match log.rewind().and_then(|()| log.read_to_string(&mut said)) {
            Ok(1..) => Error::spec(said.trim().trim_start_matches("envd: ")),
            _ => error.into(),
        }
    })?;
    let session = device.open_session_with(|open| open.egress = egress).await?;
    Ok(Connection::new(session).then(async move {
        // It fails only if the daemon has gone already.
        _ = socket.shutdown(Shutdown::Both);
        let exit = tokio::time::timeout(EXIT_PATIENCE, child.wait()).await;
        exit.map(drop).map_err(|_| left_behind("the daemon has not exited"))
    }))
}

fn refusal(error: eip_envd::Error) -> Error {
    match error.setting() {
        Some(("sandbox", why)) => Error::spec(why).within("--sandbox"),
        Some(("egress", why)) => Error::spec(why),
        _ => Error::spec(error),
    }
}

fn left_behind(cause: impl std::fmt::Display) -> Error {
    Error::new(Category::Cleanup, "provider_cleanup_failed", cause)
}

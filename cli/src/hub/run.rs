//! `eip hub run`: one program on many Devices.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use eip_providers::Access;
use envd_client::hub::{Client, Listed, Presence};
use envd_client::spec::Method;
use envd_client::{Output, Session};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::Mutex;

use crate::args::hub::RunOnMany;
use crate::fleet::check_labels;
use crate::output::{Printer, complain, show};
use crate::run::NOT_STARTED;
use crate::signals::Signals;

/// Of each stream of each Device.
const KEPT_BYTES: u64 = 1 << 20;

struct Round<'a> {
    client: Client,
    args: RunOnMany,
    access: &'a Access,
    open: Mutex<Vec<Session>>,
}

/// Exits with 1 unless the program has succeeded on all.
pub(super) async fn run(
    access: &Access,
    args: RunOnMany,
    json: bool,
    mut signals: Signals,
) -> Result<u8> {
    check_labels(&args.labels)?;
    let round = Round { client: access.hub()?, args, access, open: Mutex::default() };
    let result = signals.unless_ended(round.run(json)).await.unwrap_or_else(Ok);
    // That kills what still runs. A second signal skips the wait.
    let open = round.open.into_inner();
    _ = signals.unless_ended(join_all(open.iter().map(Session::close))).await;
    result
}

impl Round<'_> {
    async fn run(&self, json: bool) -> Result<u8> {
        let mut devices = self.client.list_when_running().await?.devices;
        devices.retain(|device| device.has_labels(&self.args.labels));
        ensure!(!devices.is_empty(), "no Device is chosen, so nothing was run; see `eip hub list`");
        // One that is still to dial must not keep the others from their turns.
        devices.sort_by_key(|device| device.presence == Presence::Expected);
        let each = |device| async move { (device, self.run_on(device).await) };
        let mut results = stream::iter(&devices).map(each).buffer_unordered(self.args.jobs.get());
        let mut failed = BTreeSet::new();
        while let Some((Listed { name, .. }, result)) = results.next().await {
            if !result.as_ref().is_ok_and(|output| output.status.success()) {
                failed.insert(&**name);
            }
            report(name, &result, json).await?;
        }
        if !failed.is_empty() {
            let named: Vec<_> = failed.iter().take(10).copied().collect();
            let more = if failed.len() > named.len() { ", …" } else { "" };
            let (count, all) = (failed.len(), devices.len());
            complain(format_args!("it failed on {count} of {all}: {}{more}", named.join(", ")));
        }
        Ok(u8::from(!failed.is_empty()))
    }

    async fn run_on(&self, listed: &Listed) -> Result<Output> {
        ensure!(listed.presence != Presence::Absent, "{NOT_STARTED}: the Device is absent");
        let device = self.client.connect(&listed.name).await.context(NOT_STARTED)?;
        let session = match &self.args.cwd {
            Some(folder) => device.open_session_in(folder).await,
            None => device.open_session().await,
        };
        let session = session.context(NOT_STARTED)?;
        self.open.lock().await.push(session.clone());
        let output = self.output(&session).await;
        // One that cannot be closed expires.
        _ = session.close().await;
        self.open.lock().await.retain(|open| open.id() != session.id());
        output
    }

    async fn output(&self, session: &Session) -> Result<Output> {
        let RunOnMany { shell, env, timeout, command: words, .. } = &self.args;
        let mut command =
            if *shell { session.shell(&words[0]) } else { session.command(&words[0]) };
        command.args(&words[1..]);
        let given = env.iter().map(|(name, value)| (name, value));
        for (name, value) in self.access.overrides.variables.iter().chain(given) {
            command.env(name, value);
        }
        if let Some(timeout) = timeout {
            command.timeout(*timeout);
        }
        if session.device().offers(Method::XProcessStart).await.context(NOT_STARTED)? {
            command.keep_last(KEPT_BYTES);
        }
        Ok(command.output().await?)
    }
}

async fn report(name: &str, result: &Result<Output>, json: bool) -> Result<()> {
    let (mut printer, text) = (Printer::new()?, String::from_utf8_lossy);
    match (result, json) {
        (Ok(Output { status, stdout, stderr, dropped_bytes, .. }), true) => {
            let result = json!({
                "device": name,
                "exit_code": status.code(),
                "status": status.to_string(),
                "stdout": text(stdout),
                "stderr": text(stderr),
                "dropped_bytes": dropped_bytes,
            });
            printer.json(&result).await?;
        }
        (Err(error), true) => {
            printer.json(&json!({ "device": name, "error": format!("{error:#}") })).await?;
        }
        (Ok(Output { status, stdout, stderr, dropped_bytes, .. }), false) => {
            if *dropped_bytes > 0 {
                show(&format!("{name}: [the first {dropped_bytes} bytes of output are left out]"));
            }
            text(stderr).lines().for_each(|line| show(&format!("{name}: {line}")));
            for line in text(stdout).lines() {
                printer.line(format_args!("{name}: {line}")).await?;
            }
            printer.line(format_args!("{name} [{status}]")).await?;
        }
        (Err(error), false) => printer.line(format_args!("{name} [{error:#}]")).await?,
    }
    Ok(printer.finish().await?)
}

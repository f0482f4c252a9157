//! `eip call`.

use anyhow::{Context, Result};
use envd_client::spec::{Method, Scope};
use envd_client::{Error, Session};
use serde_json::{Map, Value, json};
use tokio::io::AsyncReadExt;

use crate::args::Call;
use crate::output::Printer;

pub(crate) async fn call(session: &Session, Call { method, params: mut text }: Call) -> Result<u8> {
    if text == "-" {
        text.clear();
        tokio::io::stdin().read_to_string(&mut text).await.context("cannot read the params")?;
    }
    let params: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .context("the params are not JSON")?;
    let mut params: Map<String, Value> =
        params.as_object().context("the params must be a JSON object")?.clone();

    let (device, known) = (session.device(), Method::from_name(&method));
    // Nobody could know these beforehand.
    if let Some(Method::DirectoryList | Method::DeviceMetrics) = known {
        params.entry("expected_device_id").or_insert(device.id().into());
        params.entry("expected_generation").or_insert(device.descriptor().generation.into());
    }
    let outcome = match known.map(Method::scope) {
        Some(Scope::Device) => device.call_json(&method, params).await,
        _ => session.call_json(&method, params).await,
    };
    // An error's evidence is for programs too.
    let shown = match &outcome {
        Ok(result) => Some(result.clone()),
        Err(Error::Remote(error)) => Some(json!({ "error": error })),
        Err(_) => None,
    };
    let mut printer = Printer::new()?;
    for line in shown.map(|value| format!("{value:#}")).unwrap_or_default().lines() {
        printer.line(line).await?;
    }
    printer.finish().await?;
    Ok(outcome.map(|_| 0)?)
}

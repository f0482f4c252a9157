//! Pushes the series to an OpenTelemetry collector, as OTLP over HTTP in its JSON encoding.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use eip_serving::prometheus::is_counter;
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{Request, Uri};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::series::Series;
use crate::server::carrier::outbound::{Failure, Outbound};
use crate::server::device::Device;
use crate::{Error, sys};

const PATIENCE: Duration = Duration::from_secs(10);
/// Time enough for the first sample.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const CUMULATIVE: u8 = 2;

pub(crate) struct Exporter {
    outbound: Outbound,
    headers: Vec<(HeaderName, HeaderValue)>,
    resource: Vec<(String, String)>,
    interval: Duration,
}

impl Exporter {
    /// Goes by OpenTelemetry's own variables, and erases those that hold headers. No other thread may
    /// have started. No error quotes a value.
    pub(crate) fn from_env() -> Result<Option<Self>, Error> {
        let variable =
            |name: &str| std::env::var(format!("OTEL_{name}")).ok().filter(|it| !it.is_empty());
        let option = |name: &str| {
            variable(&format!("EXPORTER_OTLP_METRICS_{name}"))
                .or_else(|| variable(&format!("EXPORTER_OTLP_{name}")))
        };
        let is_wanted = match variable("METRICS_EXPORTER") {
            Some(names) => names.split(',').any(|name| name.trim().eq_ignore_ascii_case("otlp")),
            None => option("ENDPOINT").is_some(),
        };
        if !is_wanted || variable("SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"))
        {
            return Ok(None);
        }
        let invalid = |name, why| Error(format!("variable OTEL_{name}: {why}"));
        let [general, specific] =
            [c"OTEL_EXPORTER_OTLP_HEADERS", c"OTEL_EXPORTER_OTLP_METRICS_HEADERS"]
                .map(sys::take_secret_variable);
        if option("PROTOCOL").is_some_and(|protocol| !protocol.starts_with("http/")) {
            return Err(invalid(
                "EXPORTER_OTLP_PROTOCOL",
                "only HTTP is spoken; use http/json, usually on port 4318",
            ));
        }
        let url = variable("EXPORTER_OTLP_METRICS_ENDPOINT").unwrap_or_else(|| {
            let base = variable("EXPORTER_OTLP_ENDPOINT").unwrap_or("http://localhost:4318".into());
            format!("{}/v1/metrics", base.trim_end_matches('/'))
        });
        let url = (url.parse::<Uri>().ok())
            .filter(|it| matches!(it.scheme_str(), Some("http" | "https")) && !url.contains('@'))
            .ok_or_else(|| {
                invalid("EXPORTER_OTLP_ENDPOINT", "must be an http:// or https:// URL with no user")
            })?;
        let headers = (pairs(&specific.or(general).unwrap_or_default().to_string_lossy()))
            .map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)))
            .collect::<Option<_>>()
            .ok_or_else(|| invalid("EXPORTER_OTLP_HEADERS", "must be NAME=VALUE,…"))?;
        let interval =
            variable("METRIC_EXPORT_INTERVAL").map_or(Some(60_000), |it| it.parse().ok());
        let interval = (interval.filter(|&ms| ms > 0).map(crate::base::millis))
            .ok_or_else(|| invalid("METRIC_EXPORT_INTERVAL", "must be a number of milliseconds"))?;
        let mut resource: Vec<_> =
            pairs(&variable("RESOURCE_ATTRIBUTES").unwrap_or_default()).collect();
        resource.extend(variable("SERVICE_NAME").map(|name| ("service.name".into(), name)));
        let outbound = Outbound::new(url, option("CERTIFICATE").map(Into::into))?;
        Ok(Some(Self { outbound, headers, resource, interval }))
    }

    /// A push that fails is not repeated, because the next one has newer figures.
    pub(crate) async fn run(self, device: Arc<Device>) {
        let (mut wait, mut last_fault) = (FIRST_WAIT, None);
        while device.sessions.stopping.run_until_cancelled(sleep(wait)).await.is_some() {
            wait = self.interval;
            let late = |_| Err(Failure::Passing("no answer within 10 s".into()));
            let pushed = timeout(PATIENCE, self.push(&device)).await.unwrap_or_else(late);
            let fault = pushed.err().map(|cause| cause.to_string());
            match &fault {
                _ if fault == last_fault => {}
                Some(cause) => tracing::warn!(cause, "cannot export metrics by OTLP"),
                None => tracing::info!("metrics are exported again"),
            }
            last_fault = fault;
        }
    }

    async fn push(&self, device: &Device) -> Result<(), Failure> {
        let Some(report) = super::report(device) else { return Ok(()) };
        // Of two with one name, the later wins.
        let usual = [("service.name", "envd"), ("service.instance.id", &report.device_id)];
        let given = self.resource.iter().map(|(name, value)| (&**name, &**value));
        let resource: std::collections::BTreeMap<_, _> = usual.into_iter().chain(given).collect();
        let body = json!({ "resourceMetrics": [{
            "resource": { "attributes": attributes(resource) },
            "scopeMetrics": [{ "scope": { "name": "envd" }, "metrics": metrics(&super::series(device, &report)) }],
        }] });
        let request = Request::post("/").header(CONTENT_TYPE, "application/json");
        let request = self.headers.iter().fold(request, |it, (name, value)| it.header(name, value));
        match self.outbound.send(request, body.to_string().into()).await?.status() {
            status if status.is_success() => Ok(()),
            status => Err(Failure::of_status("the collector", status)),
        }
    }
}

/// `NAME=VALUE,…`, with `%` escapes in the values.
fn pairs(text: &str) -> impl Iterator<Item = (String, String)> {
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or(("", ""));
        (
            name.trim().into(),
            percent_encoding::percent_decode_str(value.trim()).decode_utf8_lossy().into(),
        )
    })
}

fn attributes<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Value {
    pairs
        .into_iter()
        .map(|(key, text)| json!({ "key": key, "value": { "stringValue": text } }))
        .collect()
}

fn metrics(series: &Series) -> Value {
    let now =
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string();
    let metric = |(name, points): (&String, &Vec<_>)| {
        let point = |(labels, value): &(Vec<(String, String)>, f64)| {
            let labels = attributes(labels.iter().map(|(label, text)| (&**label, &**text)));
            json!({ "attributes": labels, "timeUnixNano": now, "asDouble": value })
        };
        let points: Value = points.iter().map(point).collect();
        match is_counter(name) {
            true => {
                json!({ "name": name, "sum": { "dataPoints": points, "aggregationTemporality": CUMULATIVE, "isMonotonic": true } })
            }
            false => json!({ "name": name, "gauge": { "dataPoints": points } }),
        }
    };
    series.families.iter().map(metric).collect()
}

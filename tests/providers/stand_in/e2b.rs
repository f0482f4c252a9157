//! E2B's control plane, written from its published API. A sandbox is a group of real processes on
//! this machine, with no isolation.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::e2b_guest::{self, Guest};
use crate::rig::{listen, serve};

pub(crate) const API_KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";
/// The plan's limit on a sandbox's age.
const MAX_AGE: Duration = Duration::from_secs(7200);

#[derive(Clone)]
pub(crate) struct StandIn {
    pub(crate) url: String,
    pub(crate) world: Arc<Mutex<World>>,
}

#[derive(Default)]
pub(crate) struct World {
    pub(crate) sandboxes: BTreeMap<String, Sandbox>,
    /// Each acts on the next request whose method and path end with its text.
    pub(crate) faults: Vec<(&'static str, Fault)>,
    /// The method and path, and the JSON body, of each request.
    pub(crate) log: Vec<(String, Value)>,
    /// As a self-hosted server may.
    pub(crate) lacks_v2: bool,
    /// As on the free plan.
    pub(crate) creates_one_a_second: bool,
    last_create: Option<SystemTime>,
}

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// The request has no effect.
    Refuse(u16),
    /// It takes effect, and is answered with a gateway's timeout.
    LoseReply,
}

pub(crate) struct Sandbox {
    pub(crate) metadata: Value,
    pub(crate) started_at: SystemTime,
    pub(crate) end_at: SystemTime,
    pub(super) guest: Arc<Guest>,
    pub(super) is_paused: bool,
    pauses_at_timeout: bool,
    template: Value,
}

pub(super) fn reply(status: u16, body: &Value) -> Response {
    (
        StatusCode::from_u16(status).unwrap(),
        [("content-type", "application/json")],
        body.to_string(),
    )
        .into_response()
}

pub(super) fn refuse(status: u16, message: &str) -> Response {
    reply(status, &json!({ "code": status, "message": message }))
}

pub(super) fn query(text: &str) -> HashMap<String, String> {
    url::form_urlencoded::parse(text.as_bytes()).into_owned().collect()
}

impl StandIn {
    pub(crate) async fn start() -> Self {
        let (listener, address) = listen().await;
        let stand_in = Self { url: format!("http://{address}"), world: Arc::default() };
        serve(listener, axum::Router::new().fallback(handle).with_state(stand_in.clone()));
        stand_in
    }

    pub(crate) fn kill_all(&self) {
        std::mem::take(&mut self.world.lock().sandboxes)
            .values()
            .for_each(|sandbox| sandbox.guest.end());
    }
}

async fn handle(State(stand_in): State<StandIn>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let (line, json) = (
        format!("{} {}", head.method, head.uri.path()),
        serde_json::from_slice(&body).unwrap_or(Value::Null),
    );
    let fault = {
        let mut world = stand_in.world.lock();
        world.log.push((line.clone(), if body.len() < 4096 { json.clone() } else { Value::Null }));
        world
            .faults
            .iter()
            .position(|(end, _)| line.ends_with(end))
            .map(|at| world.faults.remove(at).1)
    };
    if let Some(Fault::Refuse(status)) = fault {
        return ([("retry-after", "0")], refuse(status, "planted")).into_response();
    }
    let response = match head.headers.get("e2b-sandbox-id").and_then(|id| id.to_str().ok()) {
        Some(id) => {
            let guest = stand_in
                .world
                .lock()
                .sandboxes
                .get(id)
                .filter(|sandbox| !sandbox.is_paused)
                .map(|sandbox| sandbox.guest.clone());
            match guest {
                Some(guest) => e2b_guest::handle(guest, &head, body).await,
                None => refuse(502, "The sandbox was not found"),
            }
        }
        None if head.headers.get("x-api-key").is_none_or(|key| key != API_KEY) => {
            refuse(401, &format!("Invalid API key {:?}", head.headers.get("x-api-key")))
        }
        None => stand_in.world.lock().control(&head, &json),
    };
    if fault.is_some() { refuse(504, "planted") } else { response }
}

impl World {
    /// What the service does to each running sandbox at its `endAt`.
    pub(crate) fn time_out(&mut self) {
        self.sandboxes.retain(|_, sandbox| {
            match sandbox.pauses_at_timeout {
                _ if sandbox.is_paused => return true,
                true => sandbox.guest.freeze(),
                false => sandbox.guest.end(),
            }
            sandbox.is_paused = true;
            sandbox.pauses_at_timeout
        });
    }

    fn control(&mut self, head: &Parts, body: &Value) -> Response {
        let parts: Vec<_> = head.uri.path().split('/').skip(1).collect();
        let (is_v2, parts) =
            parts.strip_prefix(&["v2"]).map_or((false, &parts[..]), |rest| (true, rest));
        let lifetime = Duration::from_secs(body["timeout"].as_u64().unwrap_or(15));
        let (method, id, action) = match (head.method.as_str(), parts) {
            ("GET", ["sandboxes"]) => {
                return self.list(&query(head.uri.query().unwrap_or_default()));
            }
            _ if is_v2 && self.lacks_v2 => return refuse(404, "no such route"),
            ("POST", ["sandboxes"]) => {
                return self.create(body, lifetime, is_v2 || body["secure"] == true);
            }
            (method, ["sandboxes", id, action @ ..]) => (method, *id, action),
            _ => return refuse(404, "no such route"),
        };
        let Some(sandbox) = self.sandboxes.get_mut(id) else {
            return refuse(404, "no such sandbox");
        };
        let end = (SystemTime::now() + lifetime).min(sandbox.started_at + MAX_AGE);
        match (method, action) {
            ("GET", []) => return reply(200, &sandbox.describe(id, true)),
            ("DELETE", []) => self.sandboxes.remove(id).unwrap().guest.end(),
            ("POST", ["connect"]) => {
                let was_paused = std::mem::take(&mut sandbox.is_paused);
                sandbox.guest.signal_all("CONT");
                if was_paused {
                    sandbox.started_at = SystemTime::now();
                }
                sandbox.end_at = sandbox.end_at.max(end);
                return reply(if was_paused { 201 } else { 200 }, &sandbox.describe(id, true));
            }
            ("POST", _) if sandbox.is_paused => return refuse(409, "the sandbox is paused"),
            ("POST", ["pause"]) => {
                sandbox.is_paused = true;
                sandbox.guest.freeze();
            }
            ("POST", ["timeout"]) => sandbox.end_at = end,
            _ => return refuse(404, "no such route"),
        }
        (StatusCode::NO_CONTENT, Body::empty()).into_response()
    }

    /// It pays no heed to `Idempotency-Key`, which the published API does not have.
    fn create(&mut self, body: &Value, lifetime: Duration, is_secure: bool) -> Response {
        if body["templateID"] != "base" {
            return refuse(400, "no such template");
        }
        assert!(is_secure, "a sandbox would be open to anyone");
        let id = format!("i{}", getrandom::u64().unwrap());
        let now = SystemTime::now();
        if self.creates_one_a_second
            && self.last_create.is_some_and(|last| now < last + Duration::from_secs(1))
        {
            return refuse(429, "too many sandboxes were created");
        }
        self.last_create = Some(now);
        let sandbox = Sandbox {
            metadata: body["metadata"].clone(),
            template: body["templateID"].clone(),
            guest: Arc::new(Guest::new(&id, &body["envVars"])),
            is_paused: false,
            pauses_at_timeout: body["autoPause"] == true,
            started_at: now,
            end_at: now + lifetime.min(MAX_AGE),
        };
        let response = reply(201, &sandbox.describe(&id, true));
        self.sandboxes.insert(id, sandbox);
        response
    }

    /// One to a page, and the first page is empty, so that a reader must follow the cursor.
    fn list(&self, asked: &HashMap<String, String>) -> Response {
        let wanted = query(asked.get("metadata").map_or("", String::as_str));
        let matches = self.sandboxes.iter().filter(|(_, sandbox)| {
            wanted.iter().all(|(key, value)| sandbox.metadata[key] == **value)
        });
        let rows: Vec<_> = matches.map(|(id, sandbox)| sandbox.describe(id, false)).collect();
        let page: usize = asked
            .get("nextToken")
            .map_or(0, |token| token.trim_start_matches("a+b=").parse().unwrap());
        let mut response = reply(
            200,
            &json!(rows.iter().take(page).skip(page.saturating_sub(1)).collect::<Vec<_>>()),
        );
        if page < rows.len() {
            response.headers_mut().insert(
                "x-next-token",
                HeaderValue::try_from(format!("a+b={}", page + 1)).unwrap(),
            );
        }
        response
    }
}

impl Sandbox {
    /// Those that the agent has started, and that still run.
    pub(crate) fn process_count(&self) -> usize {
        self.guest.process_count()
    }

    fn describe(&self, id: &str, with_token: bool) -> Value {
        let time = |time| humantime::format_rfc3339_seconds(time).to_string();
        let mut fields = json!({
            "sandboxID": id, "templateID": self.template, "clientID": "stand-in", "envdVersion": "0.6.13",
            "startedAt": time(self.started_at), "endAt": time(self.end_at), "expiresAt": null, "pausedRetentionSeconds": null,
            "cpuCount": 2, "memoryMB": 512, "diskSizeMB": 1024,
            "state": if self.is_paused { "paused" } else { "running" },
            "metadata": self.metadata.as_object().cloned().unwrap_or_default(),
        });
        if with_token {
            let on_timeout = if self.pauses_at_timeout { "pause" } else { "kill" };
            fields["lifecycle"] = json!({ "autoResume": false, "onTimeout": on_timeout });
            fields["envdAccessToken"] = self.guest.token.clone().into();
        }
        fields
    }
}

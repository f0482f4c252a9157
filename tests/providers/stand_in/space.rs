//! SPACE's API, written from what its published client sends. Commands are real processes on this
//! machine, with no isolation.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use base64::prelude::*;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;
use tokio_util::sync::CancellationToken;

use super::e2b::{refuse, reply};
use crate::rig::{listen, serve};

pub(crate) const SANDBOX: &str = "sbx_stand-in";
/// Any token that starts so is accepted.
pub(crate) const TOKEN: &str = "space-token";

#[derive(Clone)]
pub(crate) struct StandIn {
    pub(crate) url: String,
    pub(crate) world: Arc<Mutex<World>>,
    home: PathBuf,
}

#[derive(Default)]
pub(crate) struct World {
    /// It acts on the next start.
    pub(crate) fault: Option<Fault>,
    /// From now on, every start is refused.
    pub(crate) is_down: bool,
    /// Each refuses one start, with this status.
    pub(crate) refusals: Vec<u16>,
    pub(crate) longest_timeout: Option<Duration>,
    /// The token of each management request.
    pub(crate) tokens: Vec<String>,
    pub(crate) starts: Vec<Value>,
    pub(crate) kills: usize,
    processes: HashMap<String, (Option<mpsc::UnboundedReceiver<Value>>, CancellationToken)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// The command runs, and the start is answered with a gateway's timeout.
    LoseReply,
    OtherSandbox,
    ForeignEvents,
    Gap,
    NoExit,
    LateOutput,
    Resync,
}

impl StandIn {
    pub(crate) async fn start(home: PathBuf) -> Self {
        let (listener, address) = listen().await;
        let stand_in = Self { url: format!("http://{address}"), world: Arc::default(), home };
        serve(listener, axum::Router::new().fallback(handle).with_state(stand_in.clone()));
        stand_in
    }

    pub(crate) fn kill_all(&self) {
        self.world.lock().processes.values().for_each(|(_, killed)| killed.cancel());
    }

    fn start_command(&self, world: &mut World, body: Value) -> Response {
        let argv: Vec<String> = serde_json::from_value(body["command"].clone()).unwrap();
        let variables: HashMap<String, String> =
            serde_json::from_value(body["env"].clone()).unwrap();
        let fits = |sizes: Vec<usize>, each, all| {
            sizes.iter().all(|&size| size <= each)
                && sizes.iter().map(|size| size + 1).sum::<usize>() <= all
        };
        if !fits(argv.iter().map(String::len).collect(), 96 << 10, 256 << 10)
            || !fits(
                variables.iter().map(|(name, value)| name.len() + 1 + value.len()).collect(),
                8192,
                64 << 10,
            )
            || body["stdin"] != false
        {
            return refuse(400, "over a limit");
        }
        let timeout = Duration::from_secs_f64(
            body["timeout"].as_str().unwrap().strip_suffix('s').unwrap().parse().unwrap(),
        );
        if let Some(longest) = world.longest_timeout.filter(|&longest| timeout > longest) {
            return refuse(400, &format!("timeout must be at most {longest:?}"));
        }
        if let Some(status) = world.refusals.pop() {
            return refuse(status, "not now");
        }
        let mut command = tokio::process::Command::new(&argv[0]);
        command
            .args(&argv[1..])
            .envs(variables)
            .env("XDG_CACHE_HOME", &self.home)
            .current_dir(body["cwd"].as_str().unwrap());
        let child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let (id, fault) = (format!("proc_{}", world.starts.len()), world.fault.take());
        let ((events, received), killed) = (mpsc::unbounded_channel(), CancellationToken::new());
        world.starts.push(body);
        world.processes.insert(id.clone(), (Some(received), killed.clone()));
        tokio::spawn(supervise(child, id.clone(), events, killed, timeout, fault));
        let origin = if fault == Some(Fault::ForeignEvents) {
            format!("{}/foreign", self.url)
        } else {
            String::new()
        };
        let started = json!({
            "sandbox_id": if fault == Some(Fault::OtherSandbox) { "sbx_other" } else { SANDBOX },
            "process_id": id,
            "session_id": id,
            "attach": { "events_url": format!("{origin}/v1/sessions/{id}/events"), "token": format!("attach-{id}") },
        });
        if fault == Some(Fault::LoseReply) { refuse(504, "timeout") } else { reply(201, &started) }
    }
}

async fn supervise(
    mut child: tokio::process::Child,
    id: String,
    events: mpsc::UnboundedSender<Value>,
    killed: CancellationToken,
    timeout: Duration,
    fault: Option<Fault>,
) {
    let stdout = ReaderStream::with_capacity(child.stdout.take().unwrap(), 64 << 10)
        .map_ok(|bytes| ("stdout", bytes));
    let mut output = stream::select(
        stdout,
        ReaderStream::new(child.stderr.take().unwrap()).map_ok(|bytes| ("stderr", bytes)),
    );
    let mut sequence = u64::from(fault == Some(Fault::Gap));
    _ = events.send(json!({ "type": if fault == Some(Fault::Resync) { "resync_required" } else { "attached" } }));
    let running = async {
        while let Some(Ok((kind, bytes))) = output.next().await {
            sequence += 1;
            _ = events.send(json!({ "type": kind, "seq": sequence, "data_base64": BASE64_STANDARD.encode(bytes) }));
        }
        child.wait().await.unwrap().code()
    };
    let (status, code) =
        match killed.run_until_cancelled(tokio::time::timeout(timeout, running)).await {
            Some(Ok(Some(code))) => ("exited", code),
            Some(Err(_)) => ("timed_out", 124),
            _ => ("signaled", 137),
        };
    if fault != Some(Fault::NoExit) {
        _ = events.send(json!({ "type": "process_exited", "process_id": id, "exit_code": code, "status": status }));
    }
    if fault == Some(Fault::LateOutput) {
        _ = events.send(json!({ "type": "stdout", "seq": sequence + 1, "data_base64": "eA==" }));
    }
}

async fn handle(State(stand_in): State<StandIn>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, 1 << 20).await.unwrap();
    let token = head.headers["authorization"].to_str().unwrap().trim_start_matches("Bearer ");
    let (mut world, path) =
        (stand_in.world.lock(), head.uri.path().split('/').skip(1).collect::<Vec<_>>());
    if path[1] == "sandboxes" {
        world.tokens.push(token.into());
    }
    match (head.method.as_str(), &path[..]) {
        ("GET", ["v1", "sessions", id, "events"]) if token == format!("attach-{id}") => {
            let mut events = world.processes.get_mut(*id).unwrap().0.take().unwrap();
            let records = stream::poll_fn(move |cx| events.poll_recv(cx))
                .map(|event| Ok::<_, Infallible>(format!(": ping\r\ndata: {event}\r\n\r\n")));
            ([("content-type", "text/event-stream")], Body::from_stream(records)).into_response()
        }
        (_, ["v1", "sessions", ..]) => refuse(401, "not this command's token"),
        _ if !token.starts_with(TOKEN) => refuse(401, "no"),
        ("POST", ["v1", "sandboxes", SANDBOX, "commands"]) if world.is_down => refuse(404, "gone"),
        ("POST", ["v1", "sandboxes", SANDBOX, "commands"])
            if head.headers["idempotency-key"].len() == 32 =>
        {
            stand_in.start_command(&mut world, serde_json::from_slice(&body).unwrap())
        }
        ("POST", ["v1", "sandboxes", SANDBOX, "processes", action]) => {
            world.kills += 1;
            world.processes[action.strip_suffix(":kill").unwrap()].1.cancel();
            reply(200, &json!({}))
        }
        _ => refuse(404, "no such route"),
    }
}

//! A sandbox as a guest, through E2B's own agent in it. That speaks Connect RPC with JSON.

use std::io;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::*;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{Stream, StreamExt, TryStreamExt};
use reqwest::header::HeaderMap;
use reqwest::multipart::{Form, Part};
use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio_util::task::TaskTracker;

use super::api::{Api, Sandbox, complaint, secret, with_json};
use super::config::Config;
use crate::guest::{Guest, Pipes, Printed};
use crate::{Error, Result};

pub(super) const PORT: &str = "49983";
const MAX_FRAME_BYTES: usize = 16 << 20;
/// The agent is asked for a heartbeat every 20 seconds.
const SILENCE: Duration = Duration::from_secs(50);
/// Each write is a round trip, so all that is waiting goes in one.
const MAX_WRITE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Agent {
    client: Client,
    origin: String,
    headers: HeaderMap,
    timeout: Duration,
    user: String,
    home: String,
    /// Each ends by killing its program.
    pub(super) feeders: TaskTracker,
}

enum Event {
    Printed(Printed),
    Started { pid: u64 },
    Ended { is_success: bool },
}

impl Agent {
    pub(super) fn new(
        api: &Api,
        origin: String,
        sandbox: &Sandbox,
        config: &Config,
    ) -> Result<Self> {
        let user = format!("Basic {}", BASE64_STANDARD.encode(format!("{}:", config.user)));
        let mut headers = HeaderMap::new();
        for (name, value) in [
            ("e2b-sandbox-id", Some(&*sandbox.id)),
            ("e2b-sandbox-port", Some(PORT)),
            ("x-access-token", sandbox.envd_access_token.as_deref()),
            ("e2b-traffic-access-token", sandbox.traffic_access_token.as_deref()),
            ("connect-protocol-version", Some("1")),
            ("authorization", Some(&user)),
        ] {
            if let Some(value) = value {
                headers.insert(name, secret(value)?);
            }
        }
        Ok(Self {
            client: api.client.clone(),
            timeout: api.timeout,
            user: config.user.clone(),
            home: format!("/tmp/.eip-{}", sandbox.id),
            feeders: TaskTracker::new(),
            origin,
            headers,
        })
    }

    fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.origin)).headers(self.headers.clone())
    }

    async fn unary(&self, method: &str, body: &Value) -> Result<Response> {
        with_json(self.post(method), body).timeout(self.timeout).send().await.map_err(unreachable)
    }

    /// No `Connect-Timeout-Ms` is sent: to the agent, that is when to kill the program.
    async fn spawn(
        &self,
        argv: &[String],
    ) -> Result<(u64, impl Stream<Item = io::Result<Event>> + Unpin + use<>)> {
        let (program, arguments) =
            argv.split_first().ok_or_else(|| Error::failure("there is no program to start"))?;
        let request =
            json!({ "process": { "cmd": program, "args": arguments, "cwd": "/" }, "stdin": true })
                .to_string();
        let mut body = vec![0];
        body.put_u32(request.len().try_into().map_err(Error::failure)?);
        body.extend(request.as_bytes());
        let request =
            self.post("/process.Process/Start").header("Content-Type", "application/connect+json");
        let starting = async {
            let response = request
                .header("Keepalive-Ping-Interval", "20")
                .body(body)
                .send()
                .await
                .map_err(unreachable)?;
            let mut events = events(succeeded(response).await?).boxed();
            match events.try_next().await.map_err(Error::failure)? {
                Some(Event::Started { pid }) => Ok((pid, events)),
                _ => Err(Error::failure("the sandbox did not start the program")),
            }
        };
        crate::remote::within(self.timeout, "the sandbox started no program", starting).await
    }

    /// The values come as arguments, so that the shell reads none of them.
    async fn script(&self, script: &str, values: &[&str]) -> Result<String> {
        let argv: Vec<_> =
            ["/bin/sh", "-c", script, "sh"].iter().chain(values).map(|&word| word.into()).collect();
        let (_, mut events) = self.spawn(&argv).await?;
        let mut printed = Vec::new();
        loop {
            let text = || String::from_utf8_lossy(&printed).trim().to_owned();
            match events.try_next().await.map_err(Error::unavailable)? {
                Some(Event::Printed(Printed::Out(bytes) | Printed::Err(bytes))) => {
                    printed.extend(bytes.iter().take(2048 - printed.len()))
                }
                Some(Event::Ended { is_success: true }) => return Ok(text()),
                _ => {
                    return Err(Error::failure(format_args!(
                        "cannot set the sandbox up: {}",
                        text()
                    )));
                }
            }
        }
    }

    /// A write whose fate is unknown is never sent again. The program is ended instead, and the
    /// client starts another and asks the ledger.
    async fn feed(self, pid: u64, mut input: DuplexStream) {
        // Not by a tag: the agent's look-up of one stops at the first process that has another.
        let process = json!({ "pid": pid });
        let mut buffer = vec![0; MAX_WRITE_BYTES];
        while let Ok(len @ 1..) = input.read(&mut buffer).await {
            let body = json!({ "process": process, "input": { "stdin": BASE64_STANDARD.encode(&buffer[..len]) } });
            if !self
                .unary("/process.Process/SendInput", &body)
                .await
                .is_ok_and(|sent| sent.status().is_success())
            {
                break;
            }
        }
        drop(input);
        // A relay that is not killed ends when its host falls silent.
        _ = self
            .unary(
                "/process.Process/SendSignal",
                &json!({ "process": process, "signal": "SIGNAL_SIGKILL" }),
            )
            .await;
    }
}

#[async_trait]
impl Guest for Agent {
    fn ends_stdin_with_host(&self) -> bool {
        false
    }

    fn home(&self) -> String {
        self.home.clone()
    }

    async fn has_file(&self, path: &str) -> Result<bool> {
        match self.unary("/filesystem.Filesystem/Stat", &json!({ "path": path })).await? {
            response if response.status() == 404 => Ok(false),
            response => succeeded(response).await.map(|_| true),
        }
    }

    async fn architecture(&self) -> Result<String> {
        self.script("uname -m", &[]).await
    }

    /// An upload is not atomic, and sets no mode.
    async fn put_program(&self, path: &str, content: Bytes) -> Result<()> {
        // Made here, so that it is the user's.
        self.script(r#"mkdir -p -- "$1/bin""#, &[&self.home]).await?;
        let draft = format!("{path}.{}", crate::random_name());
        let query = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("path", &draft), ("username", &self.user)])
            .finish();
        // Agents before 0.5.7 take only a form.
        let form = Form::new().part("file", Part::stream(content).file_name(draft.clone()));
        let upload = self.post(&format!("/files?{query}")).multipart(form);
        succeeded(upload.timeout(self.timeout * 10).send().await.map_err(unreachable)?).await?;
        self.script(r#"chmod 755 "$1" && mv -f "$1" "$2""#, &[&draft, path]).await.map(drop)
    }

    async fn start(&self, argv: &[String]) -> Result<Pipes> {
        let (pid, events) = self.spawn(argv).await?;
        let output = events.try_filter_map(async |event| match event {
            Event::Printed(printed) => Ok(Some(printed)),
            Event::Started { .. } | Event::Ended { .. } => Ok(None),
        });
        let (stdin, input) = tokio::io::duplex(MAX_WRITE_BYTES);
        let feeding = self.feeders.spawn(self.clone().feed(pid, input));
        Ok(Pipes::new(output.take_until(feeding), stdin))
    }
}

fn unreachable(cause: reqwest::Error) -> Error {
    Error::unavailable(format_args!(
        "cannot reach the sandbox: {}",
        eip_tls::explain(&cause.without_url())
    ))
}

async fn succeeded(response: Response) -> Result<Response> {
    let status = response.status().as_u16();
    if response.status().is_success() {
        return Ok(response);
    }
    let why = complaint(response, "").await;
    Err(match status {
        502 if why.contains("was not found") => {
            Error::missing("the sandbox has ended, or is paused")
        }
        401 | 403 => Error::denied(why),
        409 | 429 | 502.. => Error::unavailable(why),
        _ => Error::failure(why),
    })
}

/// Each frame is a flag byte, a length and JSON. The last one has flag 2.
fn events(response: Response) -> impl Stream<Item = io::Result<Event>> {
    futures_util::stream::try_unfold(
        (response, BytesMut::new()),
        async |(mut response, mut buffer)| {
            loop {
                let len = buffer.get(1..5).map(|mut len| len.get_u32() as usize);
                if len.is_some_and(|len| len > MAX_FRAME_BYTES) {
                    return Err(io::Error::other("the sandbox sent a frame of more than 16 MiB"));
                }
                let Some(len) = len.filter(|len| buffer.len() >= 5 + len) else {
                    let piece = tokio::time::timeout(SILENCE, response.chunk()).await?;
                    buffer.extend(
                        piece
                            .map_err(|cause| io::Error::other(cause.without_url()))?
                            .ok_or(io::ErrorKind::UnexpectedEof)?,
                    );
                    continue;
                };
                let frame = buffer.split_to(5 + len);
                let message: Value = serde_json::from_slice(&frame[5..])?;
                if frame[0] & 2 != 0 {
                    return match &message["error"] {
                        Value::Null => Ok(None),
                        error => Err(io::Error::other(format!(
                            "the sandbox said: {:.300}",
                            error["message"].as_str().unwrap_or("no")
                        ))),
                    };
                }
                if let Some(event) = event(&message["event"])? {
                    return Ok(Some((event, (response, buffer))));
                }
            }
        },
    )
}

fn event(event: &Value) -> io::Result<Option<Event>> {
    let decode = |text| BASE64_STANDARD.decode(text).map(Bytes::from).map_err(io::Error::other);
    Ok(if let Some(text) = event["data"]["stdout"].as_str() {
        Some(Event::Printed(Printed::Out(decode(text)?)))
    } else if let Some(text) = event["data"]["stderr"].as_str() {
        Some(Event::Printed(Printed::Err(decode(text)?)))
    } else if let Some(end) = event.get("end") {
        // A zero is left out.
        Some(Event::Ended { is_success: end["exitCode"].as_i64().unwrap_or(0) == 0 })
    } else {
        event["start"]["pid"].as_u64().map(|pid| Event::Started { pid })
    })
}

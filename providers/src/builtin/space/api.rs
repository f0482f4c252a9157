//! SPACE's three routes. A request is sent again only after an answer which says that nothing ran.

use std::collections::BTreeMap;
use std::time::Duration;

use envd_client::{Credential, Token};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::broken;
use super::events::Events;
use crate::backoff::Backoff;
use crate::{Error, Recovery, Result, settings, web};

const MAX_REPLY_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) sandbox_id: String,
    pub(super) management: String,
    pub(super) data_plane: String,
    pub(super) credential: Credential,
    pub(super) user: Option<String>,
    /// After this SPACE ends a relay, and the client starts another.
    pub(super) longest_command: Duration,
    pub(super) timeout: Duration,
}

pub(super) struct Api {
    client: Client,
    pub(super) settings: Settings,
}

pub(super) struct Command {
    pub(super) argv: Vec<String>,
    pub(super) variables: BTreeMap<String, String>,
    pub(super) timeout: Duration,
}

#[derive(Deserialize)]
struct Started {
    sandbox_id: String,
    process_id: String,
    session_id: String,
    attach: Attach,
}

#[derive(Deserialize)]
struct Attach {
    events_url: String,
    token: String,
}

pub(super) fn is_id(prefix: &str, text: &str) -> bool {
    text.strip_prefix(prefix).is_some_and(|rest| {
        (1..=256).contains(&rest.len())
            && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    })
}

/// A bare origin gains `/v1`.
pub(super) fn prefix(field: &str, text: &str) -> Result<String> {
    let refuse = |why| Err(Error::spec(format_args!("`backend.{field}`: {why}")));
    let is_plain =
        |url: &Url| url.as_str() == [&url.origin().ascii_serialization(), url.path()].concat();
    let Some(url) = Url::parse(text).ok().filter(is_plain) else {
        return refuse("must be a URL with no user, query or fragment");
    };
    let origin = settings::origin(field, &url.origin().ascii_serialization(), false)?;
    Ok(origin
        + Some(url.path().trim_end_matches('/')).filter(|path| !path.is_empty()).unwrap_or("/v1"))
}

impl Api {
    pub(super) fn new(settings: Settings) -> Result<Self> {
        Ok(Self { client: web::client(false)?, settings })
    }

    pub(super) async fn start(
        &self,
        Command { argv, variables, timeout }: Command,
    ) -> Result<Events> {
        let timeout = timeout.min(self.settings.longest_command);
        let mut body = json!({ "command": argv, "cwd": "/", "timeout": format!("{:.9}s", timeout.as_secs_f64()), "env": variables, "stdin": false });
        if let Some(user) = &self.settings.user {
            body["user"] = json!(user);
        }
        let key = crate::random_name() + &crate::random_name();
        let Settings { sandbox_id, .. } = &self.settings;
        let response = self.post_command(&body.to_string(), &key).await;
        let mut response =
            response.map_err(|it| it.within(format_args!("{sandbox_id}, request {key}")))?;
        let mut reply = Vec::new();
        while let Some(piece) =
            response.chunk().await.map_err(unreachable)?.filter(|_| reply.len() < MAX_REPLY_BYTES)
        {
            reply.extend(piece);
        }
        let started = serde_json::from_slice(&reply)
            .ok()
            .filter(|started: &Started| is_id("proc_", &started.process_id));
        let started = started.ok_or_else(|| broken("the reply to a start is not one"))?;
        let attached = self.attach(&started).await;
        if attached.is_err() {
            self.kill(&started.process_id).await;
        }
        let attached =
            attached.map_err(|it| it.within(format_args!("{sandbox_id}, {}", started.process_id)));
        Ok(Events::new(attached?, started.process_id))
    }

    async fn post_command(&self, body: &str, key: &str) -> Result<Response> {
        let mut backoff = Backoff::new(self.settings.timeout);
        loop {
            let token = self.settings.credential.token().await?;
            let request = self.manage("commands", &token)?.header(CONTENT_TYPE, "application/json");
            let request = request.header("Idempotency-Key", key).body(body.to_owned());
            let response = request.send().await.map_err(unreachable)?;
            let is_busy =
                [StatusCode::CONFLICT, StatusCode::TOO_MANY_REQUESTS].contains(&response.status());
            if !(is_busy && backoff.pause().await) {
                return succeeded(response, &token).await;
            }
        }
    }

    /// The data plane sees only the token that the start gave, and only at the address that we expect.
    async fn attach(&self, started: &Started) -> Result<Response> {
        if started.sandbox_id != self.settings.sandbox_id || !is_id("proc_", &started.session_id) {
            return Err(broken("the reply to a start is about another sandbox"));
        }
        let url = Url::parse(&format!(
            "{}/sessions/{}/events",
            self.settings.data_plane, started.session_id
        ))
        .map_err(broken)?;
        if ![url.as_str(), url.path()].contains(&&*started.attach.events_url) {
            return Err(broken("its events are at a foreign address"));
        }
        let token = started
            .attach
            .token
            .parse()
            .map_err(|_| broken("its token for the events is not one"))?;
        let request = self
            .client
            .get(url)
            .header(ACCEPT, "text/event-stream")
            .header(AUTHORIZATION, bearer(&token)?);
        let attaching =
            async { succeeded(request.send().await.map_err(unreachable)?, &token).await };
        crate::remote::within(self.settings.timeout, "SPACE sent no events", attaching).await
    }

    /// At best it ends the command's first process.
    pub(super) async fn kill(&self, process_id: &str) {
        if let Ok(token) = self.settings.credential.token().await
            && let Ok(request) = self.manage(&format!("processes/{process_id}:kill"), &token)
        {
            // A command that is not killed ends at its timeout, or when its host falls silent.
            _ = request.send().await;
        }
    }

    fn manage(&self, path: &str, token: &Token) -> Result<RequestBuilder> {
        let Settings { management, sandbox_id, timeout, .. } = &self.settings;
        let request = self
            .client
            .post(format!("{management}/sandboxes/{sandbox_id}/{path}"))
            .timeout(*timeout);
        Ok(request.header(ACCEPT, "application/json").header(AUTHORIZATION, bearer(token)?))
    }
}

fn bearer(token: &Token) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(token.authorization())
        .map_err(|_| Error::spec("the token cannot be sent in a header"))?;
    value.set_sensitive(true);
    Ok(value)
}

async fn succeeded(response: Response, token: &Token) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let why = format!("SPACE answered {}", web::refusal(response, token.expose()).await);
    Err(match status.as_u16() {
        400 | 422 => Error::refused(
            why + "; if it caps a command's timeout, give that as `backend.max_command_seconds`",
        ),
        401 | 403 => Error::denied(why),
        404 => Error::missing(why),
        409 => Error::unavailable(why + "; the sandbox must allow two commands at once"),
        408 | 429 | 500.. => Error::unavailable(why).with_recovery(Recovery::RetrySameOperation),
        _ => Error::failure(why),
    })
}

pub(super) fn unreachable(cause: reqwest::Error) -> Error {
    Error::unavailable(format_args!(
        "cannot reach SPACE: {}",
        eip_tls::explain(&cause.without_url())
    ))
}

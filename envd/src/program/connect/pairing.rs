//! Asking a host to admit this Device, until a person there has approved it.

use std::fmt::Display;
use std::io::Write as _;
use std::path::PathBuf;
use std::time::Duration;

use eip_spec::Token;
use hyper::Request;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::url::HostUrl;
use crate::Error;
use crate::server::carrier::outbound::{Failure, Outbound};

const PATIENCE: Duration = Duration::from_secs(600);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct Registration {
    resource_id: String,
    pub(super) websocket_url: String,
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
enum Answer {
    Pending { challenge: Challenge, approval_url: Option<String>, poll_after_seconds: Option<u64> },
    Approved(Registration),
}

#[derive(Deserialize)]
struct Challenge {
    verification_code: String,
}

pub(super) struct Asking<'a> {
    pub(super) url: &'a HostUrl,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) credential: Token,
    pub(super) device_id: &'a str,
    pub(super) name: &'a str,
}

impl Asking<'_> {
    pub(super) async fn until_approved(self) -> Result<Registration, Error> {
        let late =
            |_| Error("nobody approved this Device within ten minutes; run this again".into());
        let registration = timeout(PATIENCE, self.persist()).await.map_err(late)??;
        self.url.socket(&registration.websocket_url).map(|_| registration)
    }

    async fn persist(&self) -> Result<Registration, Error> {
        let outbound = Outbound::new(self.url.pairing()?, self.ca_file.clone())?;
        let (mut shown, mut pause) = (None, 1);
        loop {
            let answer = timeout(ANSWER_TIMEOUT, self.ask(&outbound)).await;
            match answer.unwrap_or_else(|_| Err(Failure::Passing("no answer within 10 s".into()))) {
                Ok(Answer::Approved(registration)) => return Ok(registration),
                Ok(Answer::Pending { challenge, approval_url, poll_after_seconds }) => {
                    let code = challenge.verification_code;
                    if !(1..=32).contains(&code.len()) || code.contains(char::is_control) {
                        return Err(Error("cannot pair: the host's code cannot be shown".into()));
                    }
                    if shown.as_ref() != Some(&code) {
                        tell(format_args!("Waiting for the host to approve the code {code}"));
                        let link = approval_url.and_then(|link| self.url.resolve(&link));
                        link.inspect(|link| tell(format_args!("Approve it at {link}")));
                    }
                    (shown, pause) = (Some(code), poll_after_seconds.unwrap_or(2).clamp(1, 10));
                }
                // A host that has answered before may be restarting.
                Err(Failure::Passing(cause)) if shown.is_some() => {
                    tracing::warn!(cause, "cannot reach the host; will ask again");
                }
                Err(cause) => return Err(Error(format!("cannot pair: {cause}"))),
            }
            sleep(Duration::from_secs(pause)).await;
        }
    }

    async fn ask(&self, outbound: &Outbound) -> Result<Answer, Failure> {
        let request = Request::post("/")
            .header(AUTHORIZATION, self.credential.authorization())
            .header(CONTENT_TYPE, "application/json");
        let body = json!({ "device_id": self.device_id, "name": self.name }).to_string();
        let response = outbound.send(request, body.into()).await?;
        let status = response.status();
        let body = eip_serving::http::read_body(response.into_body(), MAX_ANSWER_BYTES).await;
        let body = body.unwrap_or_default();
        if status.is_success() {
            let unread =
                |_| Failure::Refused("the answer is not one to pairing; check the URL".into());
            return serde_json::from_slice(&body).map_err(unread);
        }
        let said: Value = serde_json::from_slice(&body).unwrap_or_default();
        let words = ["code", "message"].into_iter().filter_map(|key| said["error"][key].as_str());
        let words: String = words.map(|text| format!(": {text:.512}")).collect();
        let words = words.replace(self.credential.expose(), "…").replace(char::is_control, " ");
        Err(Failure::Refused(format!("the host answered {status}{words}")))
    }
}

/// For the person who has started this.
pub(super) fn tell(line: impl Display) {
    // With stderr gone, there is nowhere to say so.
    _ = writeln!(std::io::stderr(), "{line}");
}

//! E2B's control plane.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use envd_client::Credential;
use reqwest::header::HeaderValue;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::backoff::Backoff;
use crate::site::{STAMP, Stamp};
use crate::{Certainty, Error, Found, Recovery, Result, Site};

/// For a server's fault. A rate limit is waited out for as long as a request may take.
const ATTEMPTS: u32 = 4;

#[derive(Clone)]
pub(super) struct Api {
    pub(super) client: Client,
    pub(super) origin: String,
    pub(super) key: Credential,
    pub(super) timeout: Duration,
}

/// Each reply has some of these fields.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub(super) id: String,
    pub(super) state: String,
    pub(super) metadata: Option<HashMap<String, String>>,
    pub(super) envd_access_token: Option<String>,
    pub(super) traffic_access_token: Option<String>,
    pub(super) domain: Option<String>,
    started_at: String,
    end_at: String,
}

impl Sandbox {
    pub(super) fn entry(&self, key: &str) -> Option<&String> {
        self.metadata.as_ref()?.get(key)
    }

    pub(super) fn is_paused(&self) -> bool {
        self.state == "paused"
    }

    pub(super) fn expiry(&self) -> Result<SystemTime> {
        time(&self.end_at)
    }

    /// When it was created, or last resumed.
    pub(super) fn start(&self) -> Result<SystemTime> {
        time(&self.started_at)
    }
}

fn time(text: &str) -> Result<SystemTime> {
    let time = serde_json::from_value::<eip_spec::Timestamp>(text.into());
    time.map(Into::into).map_err(|_| Error::failure("E2B gave a time of an unknown form"))
}

/// What a second delivery of a request would do.
#[derive(Clone, Copy, PartialEq)]
enum Repeat {
    ChangesNothing,
    SameEffect,
    Unsafe,
}

impl Api {
    pub(super) async fn inspect(&self, id: &str) -> Result<Option<Sandbox>> {
        let response = self
            .send(Repeat::ChangesNothing, Method::GET, &format!("/sandboxes/{id}"), |request| {
                request
            })
            .await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        self.read("inspect the sandbox", response).await.map(Some)
    }

    /// The sandboxes whose metadata has this entry, or all. Both parts must be safe in a URL.
    pub(super) async fn sandboxes(&self, entry: Option<(&str, &str)>) -> Result<Vec<Sandbox>> {
        let mut all = Vec::new();
        let mut cursor = None::<String>;
        for _ in 0..1000 {
            let query = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(entry.map(|(key, value)| ("metadata", format!("{key}={value}"))))
                .append_pair("state", "running,paused")
                .extend_pairs(cursor.map(|cursor| ("nextToken", cursor)))
                .finish();
            let path = format!("/v2/sandboxes?{query}");
            let response = self.send(Repeat::ChangesNothing, Method::GET, &path, |it| it).await?;
            let next = response.headers().get("X-Next-Token").and_then(|next| next.to_str().ok());
            cursor = next.filter(|next| !next.is_empty()).map(String::from);
            let page: Vec<Sandbox> = self.read("list sandboxes", response).await?;
            let is_match = |it: &Sandbox| {
                entry.is_none_or(|(key, value)| it.entry(key).is_some_and(|it| it == value))
            };
            all.extend(page.into_iter().filter(is_match));
            if cursor.is_none() {
                return Ok(all);
            }
        }
        Err(Error::failure("E2B's list of sandboxes does not end"))
    }

    /// It is sent again only after an answer which says that nothing was made.
    pub(super) async fn create(&self, mut body: Value) -> Result<Sandbox> {
        let key = crate::random_name();
        let post = async |path, body: &Value| {
            self.send(Repeat::Unsafe, Method::POST, path, |request| {
                with_json(request, body).header("Idempotency-Key", &key)
            })
            .await
        };
        let mut response = post("/v2/sandboxes", &body).await?;
        if response.status() == StatusCode::NOT_FOUND {
            // A self-hosted server may have only the first version, which is open unless told otherwise.
            body["secure"] = true.into();
            response = post("/sandboxes", &body).await?;
        }
        let was_made = response.status().is_success();
        self.read("create a sandbox", response)
            .await
            .map_err(|error| if was_made { Error::unknown(error) } else { error })
    }

    /// Resumes the sandbox, or extends its life. It never shortens that.
    pub(super) async fn connect(&self, id: &str, seconds: u32) -> Result<Sandbox> {
        let body = json!({ "timeout": seconds });
        let mut response =
            self.change(Method::POST, &format!("/v2/sandboxes/{id}/connect"), &body).await?;
        if response.status() == StatusCode::NOT_FOUND {
            response =
                self.change(Method::POST, &format!("/sandboxes/{id}/connect"), &body).await?;
        }
        self.read("resume the sandbox", response).await
    }

    pub(super) async fn pause(&self, id: &str) -> Result<()> {
        let response = self
            .change(Method::POST, &format!("/sandboxes/{id}/pause"), &json!({ "memory": true }))
            .await?;
        let is_moot = matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::CONFLICT);
        if is_moot && self.inspect(id).await?.is_none_or(|sandbox| sandbox.is_paused()) {
            return Ok(());
        }
        self.succeeded("pause the sandbox", response).await.map(drop)
    }

    /// Sets the sandbox's life, which may shorten it.
    pub(super) async fn set_timeout(&self, id: &str, seconds: u32) -> Result<()> {
        let response = self
            .change(
                Method::POST,
                &format!("/sandboxes/{id}/timeout"),
                &json!({ "timeout": seconds }),
            )
            .await?;
        self.succeeded("keep the sandbox alive", response).await.map(drop)
    }

    pub(super) async fn kill(&self, id: &str) -> Result<()> {
        let response = self
            .send(Repeat::SameEffect, Method::DELETE, &format!("/sandboxes/{id}"), |request| {
                request
            })
            .await?;
        if response.status() != StatusCode::NOT_FOUND {
            self.succeeded("kill the sandbox", response).await?;
        }
        Ok(())
    }

    async fn change(&self, method: Method, path: &str, body: &Value) -> Result<Response> {
        self.send(Repeat::SameEffect, method, path, |request| with_json(request, body)).await
    }

    /// Gives any answer but a rate limit or a server's fault.
    async fn send(
        &self,
        repeat: Repeat,
        method: Method,
        path: &str,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let mut backoff = Backoff::new(self.timeout);
        let mut attempts = 0;
        let mut in_doubt = false;
        loop {
            let request = self.client.request(method.clone(), format!("{}{path}", self.origin));
            let key = self.key.token().await?;
            let request = request.header("X-API-Key", secret(key.expose())?).timeout(self.timeout);
            let mut asked_pause = Duration::ZERO;
            let (why, is_limited) = match complete(request).send().await {
                Ok(response) if response.status() == StatusCode::TOO_MANY_REQUESTS => {
                    let asked = response
                        .headers()
                        .get("Retry-After")
                        .and_then(|wait| wait.to_str().ok()?.parse().ok());
                    asked_pause = asked.map_or(Duration::ZERO, Duration::from_secs);
                    (complaint(response, key.expose()).await, true)
                }
                Ok(response) if response.status().is_server_error() => {
                    in_doubt |= repeat != Repeat::ChangesNothing;
                    (complaint(response, key.expose()).await, false)
                }
                Ok(response) => return Ok(response),
                Err(cause) => {
                    in_doubt |= repeat != Repeat::ChangesNothing && !cause.is_connect();
                    (
                        format!(
                            "no answer from {}: {}",
                            self.origin,
                            eip_tls::explain(&cause.without_url())
                        ),
                        false,
                    )
                }
            };
            attempts += u32::from(!is_limited);
            if attempts == ATTEMPTS
                || in_doubt && repeat == Repeat::Unsafe
                || !backoff.pause_beyond(asked_pause).await
            {
                return Err(match (in_doubt, is_limited) {
                    (true, _) => Error::unknown(why),
                    (false, true) => {
                        Error::unavailable(why).with_recovery(Recovery::RetrySameOperation)
                    }
                    (false, false) => Error::unavailable(why),
                });
            }
        }
    }

    async fn succeeded(&self, task: &str, response: Response) -> Result<Response> {
        let error: fn(String) -> Error = match response.status().as_u16() {
            200..300 => return Ok(response),
            400 => Error::refused,
            401 | 403 => Error::denied,
            404 => Error::missing,
            409 => |why| {
                Error::conflict(why)
                    .with_certainty(Certainty::Known)
                    .with_recovery(Recovery::Reconcile)
            },
            _ => Error::failure,
        };
        let why = complaint(response, self.key.token().await?.expose()).await;
        Err(error(format!("cannot {task}: {why}")))
    }

    async fn read<T: DeserializeOwned>(&self, task: &str, response: Response) -> Result<T> {
        let body = self.succeeded(task, response).await?.bytes().await;
        let body = body.map_err(|cause| {
            Error::unavailable(format_args!(
                "cannot {task}: {}",
                eip_tls::explain(&cause.without_url())
            ))
        })?;
        serde_json::from_slice(&body).map_err(|_| {
            Error::failure(format_args!("cannot {task}: E2B's answer has an unknown form"))
        })
    }
}

#[async_trait]
impl Site for Api {
    fn name(&self) -> String {
        format!("E2B at {}", self.origin)
    }

    async fn list(self: Arc<Self>) -> Result<Vec<Found>> {
        let found = |sandbox: Sandbox| {
            let stamp = Stamp::read(sandbox.entry(STAMP)?)
                .filter(|_| crate::envelope::is_name(&sandbox.id))?;
            Some(stamp.found(
                self.clone(),
                sandbox.id.clone(),
                !sandbox.is_paused(),
                sandbox.start().ok()?,
            ))
        };
        Ok(self.sandboxes(None).await?.into_iter().filter_map(found).collect())
    }

    async fn remove(&self, found: &Found) -> Result<()> {
        self.kill(&found.id).await
    }
}

pub(super) fn with_json(request: RequestBuilder, body: &Value) -> RequestBuilder {
    request.header("Content-Type", "application/json").body(body.to_string())
}

pub(super) fn secret(text: &str) -> Result<HeaderValue> {
    let mut value =
        HeaderValue::try_from(text).map_err(|_| Error::failure("a token cannot go in a header"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// E2B's words may quote the `secret`.
pub(super) async fn complaint(response: Response, secret: &str) -> String {
    format!("E2B answered {}", crate::web::refusal(response, secret).await)
}

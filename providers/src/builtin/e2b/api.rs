//! E2B's control plane.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use envd_client::Credential;
use reqwest::header::HeaderValue;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Certainty, Error, Recovery, Result};

const ATTEMPTS: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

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
    end_at: String,
}

impl Sandbox {
    pub(super) fn is_paused(&self) -> bool {
        self.state == "paused"
    }

    pub(super) fn expiry(&self) -> Result<SystemTime> {
        let expiry: eip_spec::Timestamp = serde_json::from_value(self.end_at.clone().into())
            .map_err(|_| Error::failure("E2B gave no expiry"))?;
        Ok(expiry.into())
    }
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
        read("inspect the sandbox", response).await.map(Some)
    }

    /// The ids of the sandboxes whose metadata has this entry. Both parts must be safe in a URL.
    pub(super) async fn list(&self, key: &str, value: &str) -> Result<Vec<String>> {
        let (mut ids, mut cursor) = (Vec::new(), None::<String>);
        for _ in 0..100 {
            let query = {
                let mut query = url::form_urlencoded::Serializer::new(String::new());
                query
                    .append_pair("metadata", &format!("{key}={value}"))
                    .append_pair("state", "running,paused");
                query.extend_pairs(cursor.map(|cursor| ("nextToken", cursor))).finish()
            };
            let response = self
                .send(
                    Repeat::ChangesNothing,
                    Method::GET,
                    &format!("/v2/sandboxes?{query}"),
                    |request| request,
                )
                .await?;
            cursor = response
                .headers()
                .get("X-Next-Token")
                .and_then(|next| next.to_str().ok())
                .filter(|next| !next.is_empty())
                .map(String::from);
            let page: Vec<Sandbox> = read("list sandboxes", response).await?;
            let is_match = |sandbox: &Sandbox| {
                sandbox
                    .metadata
                    .as_ref()
                    .and_then(|metadata| metadata.get(key))
                    .is_some_and(|found| found == value)
            };
            ids.extend(page.into_iter().filter(is_match).map(|sandbox| sandbox.id));
            if cursor.is_none() {
                return Ok(ids);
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
        read("create a sandbox", response)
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
        read("resume the sandbox", response).await
    }

    pub(super) async fn pause(&self, id: &str) -> Result<()> {
        let response = self
            .change(Method::POST, &format!("/sandboxes/{id}/pause"), &json!({ "memory": true }))
            .await?;
        let is_moot = matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::CONFLICT);
        if is_moot && self.inspect(id).await?.is_none_or(|sandbox| sandbox.is_paused()) {
            return Ok(());
        }
        succeeded("pause the sandbox", response).await.map(drop)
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
        succeeded("keep the sandbox alive", response).await.map(drop)
    }

    pub(super) async fn kill(&self, id: &str) -> Result<()> {
        let response = self
            .send(Repeat::SameEffect, Method::DELETE, &format!("/sandboxes/{id}"), |request| {
                request
            })
            .await?;
        if response.status() != StatusCode::NOT_FOUND {
            succeeded("kill the sandbox", response).await?;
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
        let (mut pause, mut attempts, mut in_doubt) = (Duration::from_millis(100), 0, false);
        loop {
            let request = self.client.request(method.clone(), format!("{}{path}", self.origin));
            let request = request
                .header("X-API-Key", secret(self.key.token().await?.expose())?)
                .timeout(self.timeout);
            let (why, is_limited) = match complete(request).send().await {
                Ok(response) if response.status() == StatusCode::TOO_MANY_REQUESTS => {
                    let asked = response
                        .headers()
                        .get("Retry-After")
                        .and_then(|wait| wait.to_str().ok()?.parse().ok());
                    pause = asked.map_or(pause, Duration::from_secs);
                    (complaint(response).await, true)
                }
                Ok(response) if response.status().is_server_error() => {
                    in_doubt |= repeat != Repeat::ChangesNothing;
                    (complaint(response).await, false)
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
            attempts += 1;
            if attempts == ATTEMPTS || pause > LONGEST_PAUSE || in_doubt && repeat == Repeat::Unsafe
            {
                return Err(match (in_doubt, is_limited) {
                    (true, _) => Error::unknown(why),
                    (false, true) => {
                        Error::unavailable(why).with_recovery(Recovery::RetrySameOperation)
                    }
                    (false, false) => Error::unavailable(why),
                });
            }
            tokio::time::sleep(pause).await;
            pause *= 2;
        }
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

pub(super) async fn complaint(response: Response) -> String {
    let status = response.status();
    let body: Value = response
        .bytes()
        .await
        .ok()
        .and_then(|body| serde_json::from_slice(&body).ok())
        .unwrap_or_default();
    format!("E2B answered {status}: {:.300}", body["message"].as_str().unwrap_or("no reason"))
}

async fn succeeded(task: &str, response: Response) -> Result<Response> {
    let error: fn(String) -> Error = match response.status().as_u16() {
        200..300 => return Ok(response),
        400 => Error::refused,
        // Its text may quote the key.
        401 | 403 => {
            return Err(Error::denied(format_args!("cannot {task}: E2B refused the API key")));
        }
        404 => Error::missing,
        409 => |why| {
            Error::conflict(why).with_certainty(Certainty::Known).with_recovery(Recovery::Reconcile)
        },
        _ => Error::failure,
    };
    Err(error(format!("cannot {task}: {}", complaint(response).await)))
}

async fn read<T: DeserializeOwned>(task: &str, response: Response) -> Result<T> {
    let body = succeeded(task, response).await?.bytes().await;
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

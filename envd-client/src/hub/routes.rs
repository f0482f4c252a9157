//! The hub over HTTP. Any prefix of a proxy may stand before a path.
//!
//! | Request | Token | For |
//! |---|---|---|
//! | `POST /api/envd/pair` | a new one | asking to be admitted |
//! | `POST /eip/hub` | an operator's | an [`Order`] |
//! | `GET /eip/devices/NAME/socket` | an operator's | a WebSocket on which the hub plays that daemon |
//! | `GET /metrics` | an operator's | Prometheus |
//! | any other `GET` | a Device's | a daemon's WebSocket |

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::FromRequestParts;
use axum::extract::ws::{WebSocket, WebSocketUpgrade};
use axum::http::{Method, StatusCode};
use eip_serving::http::{Request, Response, empty, read_body, single_header, whole};
use eip_serving::listener::{Service, Visitor};
use eip_serving::{Caller, prometheus};
use eip_spec::Token;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::daemons::Dialler;
use super::orders::Order;
use super::pairing::{self, Applicant};
use super::roll::{Bearer, digest};
use crate::{Error, tasks};

/// Twice what a daemon sends by default.
const MAX_MESSAGE_BYTES: usize = 32 << 20;
/// Each connection has one of these for good, so it is most of what an idle Device costs.
const READ_BUFFER_BYTES: usize = 16 << 10;
const MAX_BODY_BYTES: u64 = 64 << 10;

pub(super) struct Routes(pub(super) Arc<Shared>);

struct Refusal(StatusCode, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Connection(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl Service for Routes {
    fn respond<'a>(&'a self, request: Request, visitor: &'a Visitor) -> BoxFuture<'a, Response> {
        Box::pin(async move {
            self.route(request, visitor).await.unwrap_or_else(|Refusal(status, message)| {
                let code = status.canonical_reason().unwrap_or_default();
                let code = code.to_lowercase().replace(' ', "_");
                let mut refusal = answer(&json!({ "error": { "code": code, "message": message } }));
                *refusal.status_mut() = status;
                refusal
            })
        })
    }

    fn is_well(&self) -> bool {
        !self.0.stopping.is_cancelled()
    }

    fn stopping(&self) -> &CancellationToken {
        &self.0.stopping
    }

    fn turn_away(&self, caller: &Caller, reason: &str) {
        self.0.turn_away(caller, reason);
    }
}

impl Shared {
    pub(super) fn turn_away(&self, caller: &Caller, reason: &str) {
        tracing::debug!(reason, "refused");
        self.counts.refusals.fetch_add(1, Relaxed);
        self.audit.iter().for_each(|audit| audit.turn_away(caller, reason));
    }
}

impl Routes {
    async fn route(&self, request: Request, visitor: &Visitor) -> Result<Response, Refusal> {
        let hub = &self.0;
        let stranger = visitor.locate(Caller::default(), &request);
        let refuse = |status, reason: &str| {
            hub.turn_away(&stranger, reason);
            Refusal(status, reason.into())
        };
        if let Some((status, reason)) = visitor.lack() {
            return Err(refuse(status, reason));
        }
        let token = token(&request);
        let bearer = token.as_ref().and_then(|token| hub.roll.lock().bearer(&digest(token)));
        if bearer.is_some() {
            visitor.vouch_for();
        }
        let unknown = || refuse(StatusCode::UNAUTHORIZED, "the token is missing, wrong or revoked");
        let operator = || match bearer.clone() {
            _ if visitor.is_local() => Ok((stranger.clone(), hub.stopping.clone())),
            Some(Bearer::Operator(name, withdrawn)) => {
                Ok((Caller { token: Some(name), ..stranger.clone() }, withdrawn))
            }
            Some(Bearer::Device(..)) => Err(refuse(
                StatusCode::FORBIDDEN,
                "a Device's token gives no right to operate; use one from `eip hub token --operator NAME`",
            )),
            None => Err(unknown()),
        };

        let (verb, path) = (request.method().clone(), request.uri().path().to_owned());
        let device = path.strip_suffix("/socket").and_then(|it| it.rsplit_once("/eip/devices/"));
        match (verb, device) {
            (Method::POST, _) if path.ends_with("/api/envd/pair") => {
                self.pair(body(request).await?, token, bearer)
            }
            (Method::POST, _) if path.ends_with("/eip/hub") => {
                let (hub, (caller, _)) = (hub.clone(), operator()?);
                let order: Order = body(request).await?;
                // A caller who leaves must not part the disk from the roll.
                let obeying = tasks::uninterrupted(async move { hub.obey(order, &caller).await });
                Ok(answer(&obeying.await?))
            }
            (Method::GET, Some((_, name))) => {
                let (hub, (caller, withdrawn)) = (hub.clone(), operator()?);
                let member = hub.roll.lock().find(name)?;
                let relay = hub.relay_to(&member).await?;
                upgrade(request, |socket| hub.operate((member, relay), socket, caller, withdrawn))
                    .await
            }
            (Method::GET, None) if path.ends_with("/metrics") => {
                operator().map(|_| whole(hub.metrics(), prometheus::MEDIA_TYPE))
            }
            (Method::GET, None) => {
                let (Some(Bearer::Device(member, withdrawn)), Some(token)) = (bearer, token) else {
                    return Err(unknown());
                };
                let slot = member.connections.clone().try_acquire_owned().map_err(|_| {
                    refuse(StatusCode::TOO_MANY_REQUESTS, "too many daemons have this token")
                })?;
                let dialler =
                    Dialler { hub: hub.clone(), member, token: digest(&token), caller: stranger };
                upgrade(request, |socket| dialler.attend(socket, withdrawn, slot)).await
            }
            _ => Err(Refusal(StatusCode::NOT_FOUND, "this is a hub, and has no such path".into())),
        }
    }

    fn pair(
        &self,
        applicant: Applicant,
        token: Option<Token>,
        bearer: Option<Bearer>,
    ) -> Result<Response, Refusal> {
        let refuse = |status, why: &str| Refusal(status, why.into());
        let is_strong = |token: &Token| {
            token.expose().len() == 64 && token.expose().bytes().all(|it| it.is_ascii_hexdigit())
        };
        let token = token.filter(is_strong).ok_or_else(|| {
            refuse(StatusCode::UNAUTHORIZED, "a credential must be 64 hexadecimal digits")
        })?;
        if !applicant.is_valid() {
            let why = "a Device's id has 1 to 128 letters, digits, `.`, `_` and `-`, and its name is one line";
            return Err(refuse(StatusCode::BAD_REQUEST, why));
        }
        let clash = || refuse(StatusCode::CONFLICT, "this credential or its code is in other use");
        Ok(answer(&match bearer {
            // Whatever a relative URL is resolved against, it leads to the daemons' WebSocket.
            Some(Bearer::Device(member, _)) if member.device_id == applicant.device_id => {
                json!({ "status": "approved", "resource_id": member.name, "websocket_url": "dial" })
            }
            Some(_) => return Err(clash()),
            None => match self.0.pairings.lock().ask(applicant, digest(&token)) {
                Ok(challenge) => {
                    json!({ "status": "pending", "challenge": challenge, "poll_after_seconds": 1 })
                }
                Err(pairing::Refusal::Clash) => return Err(clash()),
                Err(pairing::Refusal::Full) => {
                    let why = "too many daemons wait for approval; try again later";
                    return Err(refuse(StatusCode::TOO_MANY_REQUESTS, why));
                }
            },
        }))
    }
}

fn token(request: &Request) -> Option<Token> {
    let (scheme, token) = single_header(request, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.parse().ok())?
}

async fn body<T: DeserializeOwned>(request: Request) -> Result<T, Refusal> {
    let bytes = read_body(request.into_body(), MAX_BODY_BYTES).await;
    let bytes = bytes.map_err(|status| Refusal(status, "the body cannot be read".into()))?;
    let why = "the hub does not understand the request; it may be of an earlier release";
    serde_json::from_slice(&bytes).map_err(|_| Refusal(StatusCode::BAD_REQUEST, why.into()))
}

fn answer(content: &Value) -> Response {
    whole(content.to_string(), "application/json")
}

async fn upgrade<F: Future<Output = ()> + Send + 'static>(
    request: Request,
    serve: impl FnOnce(WebSocket) -> F + Send + 'static,
) -> Result<Response, Refusal> {
    let upgrade = WebSocketUpgrade::from_request_parts(&mut request.into_parts().0, &()).await;
    let upgrade = upgrade.ok().map(|upgrade| upgrade.protocols(["eip.v1"]));
    let upgrade =
        upgrade.filter(|upgrade| upgrade.selected_protocol().is_some()).ok_or_else(|| {
            let why =
                "expected a WebSocket with the subprotocol eip.v1; a proxy must pass on `Upgrade`";
            Refusal(StatusCode::BAD_REQUEST, why.into())
        })?;
    let accepted = upgrade
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        // Or the answers to the pings of a peer that does not read would pile up.
        .max_write_buffer_size(2 * MAX_MESSAGE_BYTES)
        .on_upgrade(serve);
    Ok(accepted.map(|_| empty(StatusCode::OK).into_body()))
}

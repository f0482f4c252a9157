//! An operator's end of a hub.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eip_serving::Caller;
use eip_spec::Token;
use futures_util::FutureExt;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::orders::{Order, check_name};
use super::records::SocketPath;
use super::{Hub, LOCK_PATIENCE, Labels, Listing, Presence, RETRY, Settings, socket};
use crate::carrier::http::{Http, Options, Site};
use crate::carrier::{Fault, Link};
use crate::{Device, Endpoint, Error, Result};

/// A daemon waits up to 30 seconds before it dials again.
const PATIENCE: Duration = Duration::from_secs(35);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// A wait that is longer than this is mentioned.
const QUIET_WAIT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(200);

/// Manages a hub's Devices, and reaches them. Making one does no I/O.
#[derive(Clone, Debug)]
pub struct Client {
    way: Way,
    patience: Duration,
}

#[derive(Clone, Debug)]
enum Way {
    Folder(PathBuf),
    Remote(Http),
}

impl Client {
    /// The hub that has this folder. While that is not running, its records are changed directly.
    pub fn local(folder: impl Into<PathBuf>) -> Self {
        Self { way: Way::Folder(folder.into()), patience: PATIENCE }
    }

    /// The hub at an [`Endpoint::http`], which has an operator's token.
    pub fn remote(endpoint: Endpoint) -> Result<Self> {
        let http = Http::new(endpoint.into_site()?.into())?;
        Ok(Self { way: Way::Remote(http), patience: PATIENCE })
    }

    /// How long [`Self::connect`] and [`Self::list_when_running`] wait. The default is 35 seconds.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Reaches a Device by its name or its id. It waits for one that is dialling again, and for a hub
    /// that is starting. Later, the Device follows both through their restarts like any other.
    pub async fn connect(&self, name: &str) -> Result<Device> {
        check_name(name)?;
        let (this, name) = (self.clone(), Arc::<str>::from(name));
        let redial = Arc::new(move || this.clone().dial(name.clone()).boxed());
        self.patiently(|| Device::connect(Endpoint::redialling(redial.clone()))).await
    }

    /// Its Devices and operators.
    pub async fn list(&self) -> Result<Listing> {
        self.order(Order::List).await
    }

    /// Like [`Self::list`], and waits for a hub that is starting.
    pub async fn list_when_running(&self) -> Result<Listing> {
        self.patiently(|| async { decode(self.send(&Order::List).await?) }).await
    }

    /// Makes a token that is good for this Device alone. An earlier one admits nobody from now on, and
    /// its connection ends when the new one is first used. Without `labels`, the Device keeps its own.
    pub async fn issue_token(&self, name: &str, labels: Labels) -> Result<Token> {
        let token: String = self.order(Order::Token { name: name.into(), labels }).await?;
        token.parse().map_err(Error::protocol)
    }

    /// Replaces a Device's labels.
    pub async fn set_labels(&self, name: &str, labels: Labels) -> Result<()> {
        self.order(Order::Label { name: name.into(), labels }).await
    }

    /// Cuts a Device off, and forgets it.
    pub async fn revoke(&self, name: &str) -> Result<()> {
        self.order(Order::Revoke { name: name.into() }).await
    }

    /// Admits the daemon that shows `code`, and gives its name: `name`, or its own, or else its id.
    pub async fn approve(
        &self,
        code: &str,
        name: Option<String>,
        labels: Labels,
    ) -> Result<String> {
        self.order(Order::Approve { code: code.into(), name, labels }).await
    }

    /// Makes an operator's token, in place of any that has this name. Only a local client may.
    pub async fn issue_operator_token(&self, name: &str) -> Result<Token> {
        let token: String = self.order(Order::OperatorToken { name: name.into() }).await?;
        token.parse().map_err(Error::protocol)
    }

    /// Cuts an operator off. Only a local client may.
    pub async fn revoke_operator(&self, name: &str) -> Result<()> {
        self.order(Order::RevokeOperator { name: name.into() }).await
    }

    async fn order<T: DeserializeOwned>(&self, order: Order) -> Result<T> {
        let Way::Folder(folder) = &self.way else { return decode(self.send(&order).await?) };
        let began = Instant::now();
        loop {
            if let Some(hub) = Hub::try_open(folder, &Settings::default()).await? {
                return decode(hub.obey_at_rest(order).await?);
            }
            // Whoever has the folder may be starting, or be another client.
            match self.send(&order).await {
                Err(Fault::Unsent(_)) if began.elapsed() < LOCK_PATIENCE * 4 => sleep(RETRY).await,
                answer => return decode(answer?),
            }
        }
    }

    async fn send(&self, order: &Order) -> Result<Value, Fault> {
        let response = self.ask(Method::POST, "hub", |request| {
            request.header(CONTENT_TYPE, "application/json").body(json!(order).to_string())
        });
        content(response.await?).await.map_err(Fault::Unanswered)
    }

    async fn dial(self, name: Arc<str>) -> Result<Link, Fault> {
        match self.ask(Method::GET, &format!("devices/{name}/socket"), socket::ask_for).await {
            Ok(response) => {
                socket::take_up(response).await.map(Link::Framed).map_err(Fault::Unsent)
            }
            // No call has been made yet.
            Err(Fault::Unanswered(error)) => Err(Fault::Unsent(error)),
            Err(fault) => Err(fault),
        }
    }

    /// Of what it fails with, only an [`Error::Connection`] may pass by itself.
    async fn ask(
        &self,
        method: Method,
        path: &str,
        adjust: impl FnOnce(reqwest::RequestBuilder) -> reqwest::RequestBuilder,
    ) -> Result<Response, Fault> {
        let (http, _socket) = self.http().map_err(Fault::Refused)?;
        let asking = http.send_past_proxies(adjust(http.request(method, path)));
        let late = || Error::Connection("the hub did not answer within 20 seconds".into());
        let answer =
            timeout(ANSWER_TIMEOUT, asking).await.map_err(|_| Fault::Unanswered(late()))?;
        let response = answer.map_err(|fault| match (fault, &self.way) {
            (Fault::Unsent(_), Way::Folder(folder)) => Fault::Unsent(Error::Connection(format!(
                "no hub is running in {folder:?}; start one with `eip hub serve`, or give --hub URL"
            ))),
            (Fault::Unsent(Error::Connection(why)), _) if why.contains("certificate") => {
                Fault::Refused(Error::Invalid(why))
            }
            (Fault::Refused(Error::Connection(why)), _) => Fault::Refused(Error::Invalid(why)),
            (fault, _) => fault,
        })?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let said = content(response).await.unwrap_or_default();
        let Some(why) = said["error"]["message"].as_str() else {
            let why = format!("it answered {status}, and is not a hub; check the URL");
            return Err(Fault::Refused(Error::Invalid(why)));
        };
        Err(match status {
            StatusCode::SERVICE_UNAVAILABLE => Fault::Unsent(Error::Connection(why.into())),
            StatusCode::UNAUTHORIZED | StatusCode::UPGRADE_REQUIRED => {
                Fault::Refused(Error::Invalid(format!("the hub refused the request: {why}")))
            }
            _ => Fault::Refused(Error::Invalid(why.into())),
        })
    }

    fn http(&self) -> Result<(Http, Option<SocketPath>)> {
        let folder = match &self.way {
            Way::Remote(http) => return Ok((http.clone(), None)),
            Way::Folder(folder) => folder,
        };
        let socket = SocketPath::in_folder(folder).map_err(|cause| {
            Error::Invalid(format!(
                "there is no hub in {folder:?} ({}); start one with `eip hub serve`, or give --hub URL",
                eip_settings::in_words(cause)
            ))
        })?;
        let options = Options { socket: Some(socket.path.clone()), ..Options::default() };
        // The socket is proof enough.
        let token: Token = "none".parse().map_err(Error::protocol)?;
        Ok((Http::new(Site::new("http://hub", token.into(), options)?.into())?, Some(socket)))
    }

    async fn patiently<T, F>(&self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (began, mut has_said) = (Instant::now(), false);
        loop {
            match attempt().await {
                Err(Error::Connection(cause)) if began.elapsed() < self.patience => {
                    if began.elapsed() > QUIET_WAIT && !std::mem::replace(&mut has_said, true) {
                        tracing::warn!("still waiting: {cause}");
                    }
                    sleep(PAUSE).await;
                }
                outcome => return outcome,
            }
        }
    }
}

impl Hub {
    /// For a hub that was opened only for this.
    async fn obey_at_rest(self, order: Order) -> Result<Value> {
        match order {
            Order::List => {
                let mut listing = self.0.roll.lock().listing();
                listing.is_running = false;
                listing.devices.iter_mut().for_each(|device| device.presence = Presence::Absent);
                Ok(json!(listing))
            }
            Order::Approve { .. } => {
                Err(Error::Invalid("no hub is running, so no daemon waits for approval".into()))
            }
            order => self.0.obey(order, &Caller::default()).await,
        }
    }
}

async fn content(response: Response) -> Result<Value> {
    let body = timeout(ANSWER_TIMEOUT, response.bytes()).await.ok().and_then(Result::ok);
    let body = body.ok_or_else(|| Error::Connection("the hub's answer was cut short".into()))?;
    serde_json::from_slice(&body).map_err(|_| not_a_hub())
}

fn decode<T: DeserializeOwned>(answer: Value) -> Result<T> {
    serde_json::from_value(answer).map_err(|_| not_a_hub())
}

fn not_a_hub() -> Error {
    Error::Invalid("the answer is not a hub's; check the URL".into())
}

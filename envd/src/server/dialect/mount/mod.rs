//! The mount dialect of EIP 0.1, which has no Device and names no Session.
//!
//! Its commands and receipts outlive its Sessions. So all its clients share one lasting Session of
//! the engine's, and what they call a Session is a [`Visit`] to that.

mod descriptor;
mod frames;
mod paths;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use eip_spec::envelope::Request;
use eip_spec::types::{SessionCloseResult, Software};
use eip_spec::{Error, ErrorType, Method};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Conversation, edited, params_of};
use crate::base::answer::{Admission, answer};
use crate::base::fence::Fence;
use crate::base::{Caller, Outcome};
use crate::config::Mounts;
use crate::server::device::Device;
use crate::server::dispatch;
use crate::server::dispatch::Reply;
use crate::session::Session;

const SELECTOR_PREFIX: &str = "v-";
const VERSION: &str = "0.1";

#[derive(Debug, Default)]
pub(crate) struct Mounted {
    session: tokio::sync::Mutex<Weak<Session>>,
    /// There is one at a time. A new one ends the last, whose host may have crashed.
    visit: Mutex<Option<Arc<Visit>>>,
}

#[derive(Debug)]
pub(super) struct Visit {
    pub(super) selector: String,
    mounts: Mounts,
    descriptor: Value,
    session: OnceLock<Weak<Session>>,
    is_ready: AtomicBool,
    ended: CancellationToken,
    transfers: frames::Transfers,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Hello {
    supported_protocol_versions: Vec<String>,
    #[serde(rename = "client")]
    _client: Software,
    expected_environment_id: String,
    #[serde(default)]
    required_methods: Vec<String>,
}

impl Mounted {
    pub(crate) fn may_have_given(&self, selector: &str) -> bool {
        selector.starts_with(SELECTOR_PREFIX) || self.visit.lock().is_some()
    }

    /// The Session that a selector stands for.
    pub(crate) fn session_behind(&self, selector: &str) -> Option<String> {
        Some(self.visit(selector)?.session().ok()?.id.clone())
    }

    pub(super) fn visit(&self, selector: &str) -> Option<Arc<Visit>> {
        self.visit.lock().clone().filter(|visit| visit.selector == selector && !visit.is_over())
    }
}

impl Visit {
    fn new(device: &Device, request: &Request) -> Outcome<(Arc<Self>, Fence)> {
        let hello: Hello = serde_json::from_str(request.params.get())
            .map_err(|cause| Error::new(ErrorType::InvalidParams, cause.to_string()))?;
        let refuse = |field, why: String| {
            Err(Error::new(ErrorType::ProtocolIncompatible, why).with_field(field))
        };
        if !hello.supported_protocol_versions.iter().any(|version| version == VERSION) {
            return refuse(
                "supported_protocol_versions",
                format!("mounts are served in EIP {VERSION} only"),
            );
        }
        if hello.expected_environment_id != device.settings().device_id {
            return refuse(
                "expected_environment_id",
                format!("this environment is `{}`", device.settings().device_id),
            );
        }
        let (mounts, fence) =
            Mounts::of(device.settings(), &device.settings().real_private_files()).map_err(
                |_| {
                    Error::new(
                        ErrorType::ProviderUnavailable,
                        "the daemon's working directory cannot be mounted",
                    )
                },
            )?;
        let descriptor = descriptor::describe(device, &mounts);
        let is_offered = |name: &str| {
            descriptor["available_methods"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|offered| offered == name)
        };
        if let Some(name) = hello.required_methods.iter().find(|name| !is_offered(name)) {
            return refuse(
                "required_methods",
                format!("this environment does not offer `{name:.64}`"),
            );
        }
        let visit = Self {
            selector: format!("{SELECTOR_PREFIX}{}", crate::sys::random_name()),
            mounts,
            descriptor,
            session: OnceLock::new(),
            is_ready: false.into(),
            ended: device.sessions.stopping.child_token(),
            transfers: frames::Transfers::default(),
        };
        Ok((visit.into(), fence))
    }

    async fn begin(self: Arc<Self>, device: Arc<Device>, fence: Fence) -> Outcome<Value> {
        let mounted = &device.mounted;
        let mut lasting = mounted.session.lock().await;
        if lasting.upgrade().is_none_or(|session| session.closing.is_cancelled()) {
            let opened = device
                .sessions
                .clone()
                .open(None, Caller::default(), None, fence, Default::default())
                .await
                .inspect_err(|_| self.end())?;
            *lasting = Arc::downgrade(&opened);
        }
        mounted.visit.lock().replace(self.clone()).inspect(|earlier| earlier.end());
        // A visit begins once.
        _ = self.session.set(lasting.clone());
        let server = Software::new("a13n-envd".into(), env!("CARGO_PKG_VERSION").into());
        Ok(json!({ "protocol_version": VERSION, "server": server, "descriptor": self.descriptor }))
    }

    pub(super) fn session(&self) -> Outcome<Arc<Session>> {
        let session = self
            .session
            .get()
            .and_then(Weak::upgrade)
            .filter(|session| !self.ended.is_cancelled() && !session.closing.is_cancelled());
        session.ok_or_else(|| {
            Error::new(ErrorType::NotInitialized, "the Session has ended; call `initialize`")
        })
    }

    /// It is also over when a killed worker has taken the engine's Session along.
    fn is_over(&self) -> bool {
        self.ended.is_cancelled() || self.session.get().is_some() && self.session().is_err()
    }

    pub(super) fn end(&self) {
        let session = self.session();
        self.ended.cancel();
        session.iter().for_each(|session| session.abort_transfers());
    }
}

impl Conversation {
    pub(super) fn receive_mounted(
        &mut self,
        method: Option<Method>,
        request: &Request,
        respond: impl FnOnce(Reply) + Send + 'static,
    ) {
        let admission = self.admit_mounted(method, request);
        let visit = self.visit.clone();
        let respond = edited(respond, move |reply| {
            paths::to_client(reply, visit.as_ref().map(|visit| &visit.mounts));
            if let (Some(Method::EnvironmentDescribe), Some(result), Some(visit)) =
                (method, reply.get_mut("result"), visit)
            {
                result["descriptor"] = visit.descriptor.clone();
            }
        });
        dispatch::conclude(&self.device, request, admission, respond);
    }

    fn admit_mounted(&mut self, method: Option<Method>, request: &Request) -> Outcome<Admission> {
        if self.caller.is_read_only {
            let why =
                "this token is read-only, and the mount dialect has no Sessions to keep it apart";
            self.device.turn_away(&self.caller, None, why);
            return Err(Error::new(ErrorType::Denied, why));
        }
        if request.session.is_some() {
            return Err(Error::new(ErrorType::InvalidRequest, "this dialect has no `eip_session`"));
        }
        let method = method
            .filter(|&method| descriptor::has(method))
            .ok_or_else(|| dispatch::unknown_method(&request.method))?;
        let visit = match self.visit.as_ref().filter(|visit| !visit.is_over()) {
            Some(_) if method == Method::Initialize => {
                return Err(Error::new(
                    ErrorType::AlreadyInitialized,
                    "this Session is open already",
                ));
            }
            Some(visit) => visit,
            None if method == Method::Initialize => {
                let (visit, fence) = Visit::new(&self.device, request)?;
                self.visit = Some(visit.clone());
                let beginning = visit.begin(self.device.clone(), fence);
                return Ok(Admission::of(&self.device.sessions.tasks, beginning));
            }
            None => {
                return Err(Error::new(
                    ErrorType::NotInitialized,
                    "the Session has ended; call `initialize`",
                ));
            }
        };
        let session = visit.session()?;
        match method {
            Method::SessionClose => {
                visit.end();
                return Ok(Admission::Answered(answer(SessionCloseResult::new(true))));
            }
            Method::EnvironmentReadiness => visit.is_ready.store(true, Relaxed),
            _ if visit.is_ready.load(Relaxed) => {}
            _ => {
                return Err(Error::new(
                    ErrorType::NotInitialized,
                    "the Session is not ready; call `environment.readiness` first",
                ));
            }
        }
        let mut params = params_of(request);
        paths::to_engine(method, &mut params, &visit.mounts)?;
        descriptor::settle_network(&self.device, &mut params)?;
        self.admit_as(request, &session.id, &params)
    }
}

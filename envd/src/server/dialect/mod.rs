//! Which dialect a peer speaks. The [`mount`] dialect is translated here, so the engine knows only EIP 0.3.

mod mount;

use std::sync::Arc;

use eip_spec::envelope::{self, Malformed, Request};
use eip_spec::frame::{Frame, Kind, Reset};
use eip_spec::{Error, ErrorType, Method};
use serde_json::Value;

pub(crate) use self::mount::Mounted;
use self::mount::Visit;
use crate::base::answer::Admission;
use crate::base::outbox::Outbox;
use crate::base::{Caller, Origin, Outcome};
use crate::server::device::Device;
use crate::server::dispatch;
use crate::server::dispatch::{Handshake, Reply};

/// One framed connection, or one HTTP request.
pub(crate) struct Conversation {
    device: Arc<Device>,
    origin: Origin,
    caller: Caller,
    handshake: Handshake,
    /// In the mount dialect. It stays after its close, until the next `initialize`.
    visit: Option<Arc<Visit>>,
}

impl Conversation {
    pub(crate) fn framed(device: Arc<Device>, origin: Origin, caller: Caller) -> Self {
        Self { device, origin, caller, handshake: Handshake::Awaited, visit: None }
    }

    pub(crate) fn stateless(device: Arc<Device>, caller: Caller) -> Self {
        Self {
            device,
            origin: Origin::STATELESS,
            caller,
            handshake: Handshake::Optional,
            visit: None,
        }
    }

    /// Tells whether the selector is that of an open Session.
    pub(crate) fn resume(&mut self, selector: &str) -> bool {
        self.visit = self.device.mounted.visit(selector);
        self.visit.is_some()
    }

    pub(crate) fn selector(&self) -> Option<&str> {
        self.visit.as_ref().filter(|visit| visit.session().is_ok()).map(|visit| &*visit.selector)
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.handshake == Handshake::Done || self.visit.is_some()
    }

    pub(crate) fn is_sessionless(&self) -> bool {
        self.visit.is_some()
    }

    /// Calls `respond` exactly once, now or later.
    pub(crate) fn receive(&mut self, text: &str, respond: impl FnOnce(Reply) + Send + 'static) {
        let request = match Request::parse(text) {
            Ok(request) => request,
            Err(Malformed { id, error, .. }) => {
                tracing::debug!(outcome = %error.kind(), reason = "the envelope is not valid", "refused");
                return respond(Reply {
                    text: envelope::reply(id.as_ref(), None, Err(&error)),
                    is_overloaded: false,
                });
            }
        };
        let method = Method::from_name(&request.method);
        let begins_visit = method == Some(Method::Initialize)
            && self.handshake != Handshake::Done
            && params_of(&request).get("expected_environment_id").is_some();
        if begins_visit || self.visit.is_some() {
            return self.receive_mounted(method, &request, respond);
        }
        let admission = if self.device.settings().mounts.is_some() {
            let why =
                "this daemon is configured with `mounts`, and serves only that dialect of EIP 0.1";
            Err(Error::new(ErrorType::ProtocolIncompatible, why))
        } else {
            dispatch::admit(&self.device, &self.origin, &self.caller, &mut self.handshake, &request)
        };
        dispatch::conclude(&self.device, &request, admission, respond);
    }

    pub(crate) async fn receive_frame(&mut self, frame: Frame, outbox: &Outbox) {
        if let Some(visit) = &self.visit {
            return visit.receive_frame(frame, outbox).await;
        }
        match self.device.sessions.get(frame.address.session()) {
            Some(session) if session.is_attached_to(&self.origin) => {
                session.receive_frame(frame, outbox)
            }
            _ => outbox.send_frame(frame.address.frame(0, Kind::Reset(Reset::Protocol))),
        }
    }

    /// Admits `request` as if it had been sent with these.
    fn admit_as(&self, request: &Request, session: &str, params: &Value) -> Outcome<Admission> {
        let params =
            serde_json::value::to_raw_value(params).map_err(|_| crate::base::answer::panicked())?;
        let text = envelope::request(&request.id, &request.method, Some(session), &params);
        let request = Request::parse(&text).map_err(|malformed| malformed.error)?;
        dispatch::admit(
            &self.device,
            &self.origin,
            &self.caller,
            &mut Handshake::Optional,
            &request,
        )
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        self.visit
            .iter()
            .filter(|_| self.handshake != Handshake::Optional)
            .for_each(|visit| visit.end());
    }
}

fn params_of(request: &Request) -> Value {
    serde_json::from_str(request.params.get()).unwrap_or_default()
}

/// Lets `edit` change the reply on its way out.
fn edited(
    respond: impl FnOnce(Reply) + Send + 'static,
    edit: impl FnOnce(&mut Value) + Send + 'static,
) -> impl FnOnce(Reply) + Send + 'static {
    move |reply| {
        let mut message = serde_json::from_str(&reply.text).unwrap_or_default();
        edit(&mut message);
        respond(Reply { text: message.to_string(), ..reply });
    }
}

fn remove(object: Option<&mut Value>, keys: &[&str]) {
    if let Some(Value::Object(fields)) = object {
        fields.retain(|key, _| !keys.contains(&&**key));
    }
}

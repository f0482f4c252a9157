//! The Device dialects. An older client refuses any field or method that it does not know.

use eip_spec::envelope::Request;
use eip_spec::{Error, ErrorType, Method, PROTOCOL_VERSION};
use parking_lot::Mutex;
use serde_json::Value;

use super::{Conversation, edited, params_of, remove};
use crate::dispatch::{self, Admission, Handshake, Reply};

/// Each is named for what it added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Revision {
    Plain,
    Boundary,
    Metrics,
    Current,
}

/// What the `initialize` calls on a connection, or on all of them, have chosen.
#[derive(Debug, Default)]
pub(crate) struct Hint(Mutex<Vec<Revision>>);

impl Hint {
    fn note(&self, revision: Revision) {
        let mut chosen = self.0.lock();
        chosen.retain(|&earlier| earlier != revision);
        chosen.push(revision);
    }

    fn latest(&self, fits: impl Fn(Revision) -> bool) -> Option<Revision> {
        self.0.lock().iter().copied().rfind(|&revision| fits(revision))
    }
}

impl Revision {
    const NEWEST_FIRST: [Self; 4] = [Self::Current, Self::Metrics, Self::Boundary, Self::Plain];

    fn version(self) -> &'static str {
        match self {
            Self::Plain | Self::Boundary => "0.1",
            Self::Metrics => "0.2",
            Self::Current => PROTOCOL_VERSION,
        }
    }

    fn chosen_by(hello: &Value) -> Option<Self> {
        let offered = hello["supported_protocol_versions"].as_array()?;
        let newest = Self::NEWEST_FIRST
            .into_iter()
            .find(|revision| offered.iter().any(|version| version == revision.version()))?;
        // Nothing else tells the two of 0.1 apart.
        Some(if newest == Self::Boundary && hello["client"]["version"] == "0.0.33" {
            Self::Plain
        } else {
            newest
        })
    }

    /// The desktop's methods are never advertised here, so they need no finer steps.
    fn knows(self, method: &str) -> bool {
        match method {
            "device.metrics" => self >= Self::Metrics,
            "egress.update" => self >= Self::Boundary,
            "computer.read_clipboard" | "computer.write_clipboard" => self == Self::Current,
            _ => self >= Self::Boundary || !method.starts_with("computer."),
        }
    }

    fn withhold(self, result: &mut Value) {
        if let Some(version) = result.get_mut("protocol_version") {
            *version = self.version().into();
        }
        if let Some(Value::Array(methods)) = result.pointer_mut("/descriptor/available_methods") {
            methods.retain(|method| method.as_str().is_some_and(|method| self.knows(method)));
        }
        let added: [(_, _, &[_]); 5] = [
            (Self::Boundary, "/descriptor", &["boundary", "egress"]),
            (Self::Metrics, "/descriptor", &["system_info"]),
            (
                Self::Current,
                "/sample",
                &["connections", "daemon", "disks", "local_filesystems", "network"],
            ),
            (
                Self::Current,
                "/sample/cgroup_v2",
                &["io", "pids_current", "pids_limit", "pids_unlimited"],
            ),
            (Self::Current, "/sample/system", &["swap_total_bytes", "swap_used_bytes"]),
        ];
        for (_, place, fields) in added.into_iter().filter(|&(since, ..)| self < since) {
            remove(result.pointer_mut(place), fields);
        }
    }
}

impl Conversation {
    pub(super) fn receive_revised(
        &mut self,
        method: Option<Method>,
        request: &Request,
        respond: impl FnOnce(Reply) + Send + 'static,
    ) {
        let (revision, mut handshake) = (self.revision_of(method, request), self.handshake);
        let admission = match method {
            _ if revision == Revision::Current => {
                dispatch::admit(&self.device, &self.origin, &mut handshake, request)
            }
            _ if !revision.knows(&request.method) => {
                let why = format!(
                    "`{}` is not in this client's revision of EIP {}",
                    request.method,
                    revision.version()
                );
                Err(Error::new(ErrorType::MethodNotFound, why))
            }
            Some(Method::Initialize | Method::SessionOpen) => {
                let mut params = params_of(request);
                match method {
                    Some(Method::Initialize) => {
                        params["supported_protocol_versions"] = [PROTOCOL_VERSION].into()
                    }
                    _ => params["protocol_version"] = PROTOCOL_VERSION.into(),
                }
                self.admit_as(&mut handshake, request, request.session.as_deref(), &params)
            }
            _ => dispatch::admit(&self.device, &self.origin, &mut handshake, request),
        };
        self.handshake = handshake;
        if method == Some(Method::Initialize) && matches!(admission, Ok(Admission::Answered(Ok(_))))
        {
            self.hint.note(revision);
            if handshake == Handshake::Optional {
                self.device.dialects.listener.note(revision);
            }
        }
        use Method::*;
        let differs = matches!(
            method,
            Some(
                Initialize
                    | DeviceDescribe
                    | DeviceMetrics
                    | SessionOpen
                    | SessionAttach
                    | EnvironmentDescribe
            )
        );
        if revision == Revision::Current || !differs {
            return dispatch::conclude(&self.device, request, admission, respond);
        }
        let device = self.device.clone();
        let respond = edited(respond, move |reply| {
            let Some(result) = reply.get_mut("result") else { return };
            revision.withhold(result);
            if let (Some(SessionOpen), Some(id)) =
                (method, result["descriptor"]["session_id"].as_str())
            {
                let mut sessions = device.dialects.sessions.lock();
                sessions.retain(|id, _| device.session(id).is_some());
                sessions.insert(id.into(), revision);
            }
        });
        dispatch::conclude(&self.device, request, admission, respond);
    }

    fn revision_of(&self, method: Option<Method>, request: &Request) -> Revision {
        let dialects = &self.device.dialects;
        // An HTTP request need not come by the connection that `initialize` did.
        let guess = |fits: &dyn Fn(Revision) -> bool| match (self.hint.latest(fits), self.handshake)
        {
            (None, Handshake::Optional) => dialects
                .listener
                .latest(fits)
                .or_else(|| Revision::NEWEST_FIRST.into_iter().find(|&one| fits(one))),
            (chosen, _) => chosen,
        };
        let revision = match (method, &request.session) {
            (_, Some(id)) => dialects.sessions.lock().get(&**id).copied(),
            (Some(Method::Initialize), _) => Revision::chosen_by(&params_of(request)),
            (Some(Method::SessionOpen), _) => {
                let params = params_of(request);
                guess(&|revision| params["protocol_version"] == revision.version())
            }
            (Some(Method::DeviceMetrics), _) if self.handshake == Handshake::Optional => {
                guess(&|revision| revision >= Revision::Metrics)
            }
            _ => guess(&|_| true),
        };
        revision.unwrap_or(Revision::Current)
    }
}

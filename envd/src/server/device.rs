//! What the carriers serve, and the opening of a Session.

use std::sync::Arc;

use eip_serving::audit::Audit;
use eip_spec::types::{SessionOpen, SessionResult, XSessionOpen};
use eip_spec::{Error, ErrorType, PROTOCOL_VERSION};

use super::dialect::Mounted;
use super::metrics::Metrics;
use crate::base::threads::blocking;
use crate::base::{Caller, Origin, Outcome};
use crate::config::{Gateway, Settings};
use crate::methods::{Common, other_version};
use crate::session::{Own, Sessions};

#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) common: Arc<Common>,
    pub(crate) sessions: Arc<Sessions>,
    pub(super) audit: Option<Arc<Audit>>,
    pub(super) metrics: Metrics,
    pub(super) mounted: Mounted,
}

impl Device {
    pub(super) fn start(settings: Settings) -> Result<Arc<Self>, crate::Error> {
        let audit = (settings.keys.audit_log.as_ref())
            .map(|path| Audit::open(path, settings.keys.audit_failure))
            .transpose()?;
        let sessions = Sessions::start(settings)?;
        let device = Arc::new(Self {
            common: sessions.common.clone(),
            sessions,
            audit,
            metrics: Metrics::default(),
            mounted: Mounted::default(),
        });
        Metrics::start(&device).map_err(crate::Error::during("cannot start sampling"))?;
        Ok(device)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.common.settings
    }

    /// Records a refusal of someone who has got as far as no method.
    pub(super) fn turn_away(&self, caller: &Caller, status: Option<u16>, reason: &str) {
        tracing::debug!(status, reason, "refused");
        self.audit.iter().for_each(|audit| audit.turn_away(caller, reason));
    }

    pub(super) async fn open_session(
        self: Arc<Self>,
        origin: Origin,
        caller: Caller,
        params: SessionOpen,
    ) -> Outcome<SessionResult> {
        self.common.expect(&params.expected_device_id, params.expected_generation)?;
        if params.protocol_version != PROTOCOL_VERSION {
            return Err(other_version("protocol_version"));
        }
        let refuse = |why| Err(Error::new(ErrorType::InvalidParams, why).with_field("egress"));
        let gate = self.settings().confined.as_ref().and_then(|confined| confined.gate.clone());
        let gateway = match (gate, params.egress) {
            (Some(gate), Some(policy)) => Some(Gateway::open(gate, policy)?),
            (Some(_), None) => {
                return refuse("this Device controls egress, so a Session needs a policy");
            }
            (None, Some(_)) => return refuse("this Device does not control egress"),
            (None, None) => None,
        };
        let is_offered = |name: &str| self.common.session_methods().any(|offered| offered == name);
        if let Some(name) = params.required_methods.iter().find(|name| !is_offered(name)) {
            let why = format!("a Session here does not offer `{name:.64}`");
            return Err(Error::new(ErrorType::Unsupported, why).with_field("required_methods"));
        }
        let mut fence = self.settings().fence.clone();
        if caller.is_read_only {
            // The daemon's keys, or its memory, would give the reader a better token.
            let device = self.clone();
            let private = blocking(move || Ok(device.settings().real_private_files())).await?;
            fence = fence.hiding(private.into_iter().chain(["/proc".into()]));
        }
        Ok(self
            .sessions
            .clone()
            .open(
                Some(origin),
                caller,
                params.working_directory,
                fence,
                Own { user: None, gateway },
            )
            .await?
            .describe())
    }

    pub(super) async fn open_session_as(
        self: Arc<Self>,
        origin: Origin,
        caller: Caller,
        params: XSessionOpen,
    ) -> Outcome<SessionResult> {
        self.common.expect(
            params.expected_device_id.as_ref().unwrap_or(&self.settings().device_id),
            params.expected_generation.unwrap_or(self.common.generation),
        )?;
        let device = self.clone();
        let user = blocking(move || device.settings().as_user(&params.user)).await?;
        let (sessions, fence) = (self.sessions.clone(), self.settings().fence.clone());
        let own = Own { user, gateway: None };
        let session = sessions.open(Some(origin), caller, params.working_directory, fence, own);
        Ok(session.await?.describe())
    }
}

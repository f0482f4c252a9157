//! Opening Sessions, and finding room for them.

use std::collections::HashMap;
use std::sync::Arc;

use eip_spec::types::*;
use eip_spec::{DevicePath, Error, ErrorType, PROTOCOL_VERSION};

use super::Device;
use super::describe::other_version;
use crate::Outcome;
use crate::carrier::Origin;
use crate::files::{self, Fence};
use crate::quota::Resource;
use crate::session::{self, Session};
use crate::worker::Worker;

impl Device {
    pub(crate) fn session(&self, id: &str) -> Option<Arc<Session>> {
        self.sessions.lock().get(id).filter(|session| !session.closing.is_cancelled()).cloned()
    }

    pub(crate) fn has_unparked_sessions(&self) -> bool {
        self.sessions.lock().values().any(|session| !session.is_parked())
    }

    pub(crate) async fn open_session(
        self: Arc<Self>,
        origin: Origin,
        params: SessionOpen,
    ) -> Outcome<SessionResult> {
        self.expect(&params.expected_device_id, params.expected_generation)?;
        if params.protocol_version != PROTOCOL_VERSION {
            return Err(other_version("protocol_version"));
        }
        if params.egress.is_some() {
            let why = "this Device does not control egress";
            return Err(Error::new(ErrorType::InvalidParams, why).with_field("egress"));
        }
        let is_offered = |name: &str| self.session_methods().any(|offered| offered == name);
        if let Some(name) = params.required_methods.iter().find(|name| !is_offered(name)) {
            let why = format!("a Session here does not offer `{name:.64}`");
            return Err(Error::new(ErrorType::Unsupported, why).with_field("required_methods"));
        }
        let fence = self.settings.fence.clone();
        Ok(self.open(Some(origin), params.working_directory, fence).await?.describe())
    }

    /// Without an `origin`, the Session is any connection's, and lasts as long as the Device.
    pub(crate) async fn open(
        self: Arc<Self>,
        origin: Option<Origin>,
        asked: Option<DevicePath>,
        fence: Fence,
    ) -> Outcome<Arc<Session>> {
        let asked = asked.unwrap_or_else(|| self.settings.working_directory.clone());
        self.check_room(&self.sessions.lock())?;
        let (id, directory, worker) = if self.settings.confined.is_some() {
            let worker = Worker::start(&self, fence.clone()).await?;
            let mut open = SessionOpen::new(
                self.settings.device_id.clone(),
                self.generation,
                PROTOCOL_VERSION.into(),
            );
            open.working_directory = Some(asked);
            let is_restricted =
                matches!(self.settings.boundary.sandbox, Sandbox::Restricted { .. });
            let opened = worker.call(None, open).await.map_err(|mut error| {
                if is_restricted && error.kind() == ErrorType::NotFoundOrDenied {
                    error.message.push_str("; the sandbox shows only its grants");
                }
                error
            });
            let opened = opened?.descriptor;
            (opened.session_id, opened.working_directory, Some(worker))
        } else {
            let fence = fence.clone();
            let directory =
                session::blocking(move || files::working_directory(&fence, &asked)).await?;
            (format!("s-{}", crate::random_name()), directory, None)
        };
        let mut sessions = self.sessions.lock();
        self.check_room(&sessions)?;
        let session = Session::open(self.clone(), id, origin, (directory, fence), worker);
        sessions.insert(session.id.clone(), session.clone());
        Ok(session)
    }

    fn check_room(&self, sessions: &HashMap<String, Arc<Session>>) -> Outcome<()> {
        let limit = self.settings.limits.max_sessions;
        if sessions.len() as u64 >= limit
            && sessions.values().filter(|session| !session.is_parked()).count() as u64 >= limit
        {
            let why = format!("the Device is at its limit of {limit} Sessions (max_sessions)");
            return Err(Error::new(ErrorType::Busy, why));
        }
        Ok(())
    }

    /// Parked Sessions have a count of their own, so that they can always be reached and ended.
    pub(crate) fn make_room_to_park(&self) -> Outcome<()> {
        let (sessions, limit) = (self.sessions.lock(), self.settings.limits.max_sessions);
        let parked = || sessions.values().filter(|session| stays_parked(session));
        if (parked().count() as u64) < limit {
            return Ok(());
        }
        let oldest = longest_finished(parked()).ok_or_else(|| {
            Error::new(
                ErrorType::Busy,
                format!("{limit} parked Sessions are running commands already (max_sessions)"),
            )
        });
        oldest.map(|session| session.closing.cancel())
    }

    /// A worker can drop only its own finished work. So before the spool is full, a parked Session
    /// that has nothing else goes.
    pub(crate) fn relieve_spool(&self) {
        if self.account.used(Resource::SpoolBytes)
            <= self.settings.limits.max_device_spool_bytes / 2
        {
            return;
        }
        let sessions = self.sessions.lock();
        let holders =
            sessions.values().filter(|session| session.account.used(Resource::SpoolBytes) > 0);
        if let Some(oldest) = longest_finished(holders) {
            oldest.closing.cancel();
        }
    }

    pub(crate) fn parked_sessions(&self) -> XSessionListResult {
        let sessions = self.sessions.lock();
        let parked = sessions.values().filter(|session| stays_parked(session));
        XSessionListResult::new(parked.map(|session| session.id.clone()).collect())
    }
}

fn stays_parked(session: &Session) -> bool {
    session.is_parked() && !session.closing.is_cancelled()
}

fn longest_finished<'a>(
    sessions: impl Iterator<Item = &'a Arc<Session>>,
) -> Option<&'a Arc<Session>> {
    let finished = sessions.filter_map(|session| Some((session.finished_since()?, session)));
    finished.min_by_key(|&(since, _)| since).map(|(_, session)| session)
}

//! Which connection has which Session. The daemon sees one connection, and so cannot tell.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::types::{SessionClose, XSessionList};
use eip_spec::{ErrorType, Method};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Device, Result, Session};

/// A daemon takes up to five seconds to end a Session's commands.
const CLOSE_PATIENCE: Duration = Duration::from_secs(6);

/// Stands for one downstream connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Holder(u64);

impl Holder {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

pub(super) struct Sessions {
    device: Device,
    held: Mutex<HashMap<String, Held>>,
}

struct Held {
    session: Session,
    /// Nobody has a parked Session, and everybody may use it.
    holder: Option<Holder>,
    last_used: Instant,
}

impl Held {
    fn is_open_to(&self, holder: Holder) -> bool {
        self.holder.is_none_or(|it| it == holder)
    }
}

impl Sessions {
    pub(super) fn new(device: Device) -> Self {
        Self { device, held: Mutex::default() }
    }

    /// Also forgets those that the daemon has let expire by now.
    pub(super) fn insert(&self, session: Session, holder: Option<Holder>) {
        let idle = Duration::from_millis(self.device.descriptor().lifecycle.idle_timeout_ms);
        let mut held = self.held.lock();
        held.retain(|_, held| held.last_used.elapsed() / 2 < idle);
        held.insert(session.id().into(), Held { session, holder, last_used: Instant::now() });
    }

    pub(super) fn forget(&self, id: &str) {
        self.held.lock().remove(id);
    }

    /// Like [`Self::get`] for a data frame, which keeps no Session alive.
    pub(super) fn peek(&self, id: &str, holder: Holder) -> Option<Session> {
        let held = self.held.lock();
        held.get(id).filter(|held| held.is_open_to(holder)).map(|held| held.session.clone())
    }

    /// The Session, if `holder` may use it without asking.
    fn get(&self, id: &str, holder: Holder) -> Option<Session> {
        let mut held = self.held.lock();
        let held = held.get_mut(id).filter(|held| held.is_open_to(holder))?;
        held.last_used = Instant::now();
        Some(held.session.clone())
    }

    /// Like [`Self::get`], and also finds one that was parked by another way.
    pub(super) async fn find(&self, id: &str, holder: Holder) -> Result<Session> {
        if let Some(session) = self.get(id, holder) {
            return Ok(session);
        }
        if !self.parked().await?.iter().any(|parked| parked == id) {
            let why =
                "no such Session on this connection: it has expired, or needs `session.attach`";
            return Err(eip_spec::Error::new(ErrorType::NotInitialized, why).into());
        }
        let session = Session::attach_unattended(self.device.clone(), id.into()).await?;
        self.insert(session.clone(), None);
        Ok(session)
    }

    pub(super) fn of(&self, holder: Holder) -> Vec<Session> {
        let held = self.held.lock();
        let own = held.values().filter(|held| held.holder == Some(holder));
        own.map(|held| held.session.clone()).collect()
    }

    /// Closes those of the chosen holders. One that cannot be closed expires.
    pub(super) async fn close(&self, is_chosen: impl Fn(Holder) -> bool) {
        let is_chosen = |held: &Held| held.holder.is_some_and(&is_chosen);
        if !self.held.lock().values().any(is_chosen) {
            return;
        }
        let closing = async {
            // A host may have attached one that was parked, and only the daemon knows.
            let parked = self.parked().await;
            let taken: Vec<_> = self.held.lock().extract_if(|_, held| is_chosen(held)).collect();
            let parked = parked?;
            let open = taken.iter().filter(|(id, _)| !parked.contains(id));
            join_all(open.map(|(_, held)| held.session.call(SessionClose {})))
                .await
                .into_iter()
                .filter_map(Result::err)
                .find(|error| !error.is_session_over())
                .map_or(Ok(()), Err)
        };
        match tokio::time::timeout(CLOSE_PATIENCE, closing).await {
            Ok(Ok(())) => {}
            Ok(Err(error @ crate::Error::Remote(_))) => tracing::warn!("{error}"),
            _ => tracing::debug!("the daemon did not answer the close, so Sessions will expire"),
        }
    }

    async fn parked(&self) -> Result<Vec<String>> {
        match self.device.offers(Method::XSessionList).await? {
            true => Ok(self.device.call(XSessionList::new()).await?.session_ids),
            false => Ok(Vec::new()),
        }
    }
}

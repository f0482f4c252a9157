//! A hub: many daemons dial it, and many operators reach each of them through it.
//!
//! ```text
//! daemon ─┐                          ┌─ operator
//! daemon ─┼─ WebSocket ─▶ Hub ◀──────┼─ operator      each by a Relay
//! daemon ─┘                └ folder  └─ operator
//! ```
//!
//! It keeps nothing of a Session that a host or a daemon does not have too, so it can restart under a job.
//!
//! ```
//! use envd_client::hub::{Client, Hub, Labels, Settings};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let hub = Hub::open(folder.path(), Settings::default()).await?;
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
//! # let url = format!("ws://{}", listener.local_addr()?);
//! tokio::spawn(async move { hub.serve(listener, None).await });
//!
//! let client = Client::local(folder.path());
//! let token = client.issue_token("build-7", Labels::new()).await?;
//! # let engine = eip_envd::Engine::start(eip_envd::Config::default().device_id("build-7"))?;
//! # tokio::spawn(engine.dial(eip_envd::Dial::new(&url, token)?));
//! let session = client.connect("build-7").await?.open_session().await?;
//! # Ok(()) }
//! ```
//!
//! `routes` answers HTTP. It hands a daemon to `daemons`, and an operator to `operators` or `orders`. They
//! share the `roll`, which `records` keeps on disk. [`Client`] is the operator's end.

mod client;
mod daemons;
mod metrics;
mod operators;
mod orders;
mod pairing;
mod records;
mod roll;
mod routes;
mod socket;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use eip_serving::ServerTls;
pub use eip_serving::audit::OnFailure as AuditFailure;
use eip_serving::audit::{Audit, Entry};
use eip_serving::listener;
pub use eip_serving::listener::bind;
use parking_lot::Mutex;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use self::client::Client;
use self::metrics::Counts;
use self::pairing::Pairings;
use self::records::Records;
use self::roll::Roll;
pub use self::roll::{Listed, Listing, Presence};
use self::routes::Routes;
use crate::{Admit, Error, Host, Result, tasks};

/// What an operator has written on a Device, to choose it by.
pub type Labels = BTreeMap<String, String>;

/// How long a command may hold the folder of a hub that is not running.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(50);
/// How stale a time of last sight may be after a kill.
const SIGHTING_INTERVAL: Duration = Duration::from_secs(60);
/// A burst of arrivals shares one write.
const SIGHTING_DELAY: Duration = Duration::from_millis(500);

/// What may be chosen of a hub.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// A file that gets a JSON line for each command, change, arrival, token and refusal.
    pub audit_log: Option<PathBuf>,
    /// What becomes of a command or a change while that file cannot be written.
    pub audit_failure: AuditFailure,
}

/// One hub, which has its folder to itself. Clones share it.
#[derive(Clone)]
pub struct Hub(Arc<Shared>);

struct Shared {
    records: Arc<Records>,
    roll: Mutex<Roll>,
    /// Held from a change's check until it is on disk and in the roll.
    turn: tokio::sync::Mutex<()>,
    pairings: Mutex<Pairings>,
    host: Host,
    audit: Option<Arc<Audit>>,
    counts: Counts,
    sighted: Notify,
    stopping: CancellationToken,
}

impl Hub {
    /// Reads the records in `folder`, which is made if need be. It fails if another hub has that.
    pub async fn open(folder: impl AsRef<Path>, settings: Settings) -> Result<Self> {
        let (folder, began) = (folder.as_ref(), Instant::now());
        loop {
            if let Some(hub) = Self::try_open(folder, &settings).await? {
                return Ok(hub);
            }
            if began.elapsed() > LOCK_PATIENCE {
                return Err(Error::Local(format!("another hub is running in {folder:?}"), None));
            }
            sleep(RETRY).await;
        }
    }

    async fn try_open(folder: &Path, settings: &Settings) -> Result<Option<Self>> {
        let folder = folder.to_owned();
        let Some((records, stored)) = tasks::blocking(move || Records::open(folder)).await? else {
            return Ok(None);
        };
        let audit = settings.audit_log.as_ref().map(|it| Audit::open(it, settings.audit_failure));
        let stopping = CancellationToken::new();
        Ok(Some(Self(Arc::new(Shared {
            records: records.into(),
            roll: Roll::new(stored, stopping.clone()).into(),
            turn: Default::default(),
            pairings: Mutex::default(),
            // The hub admits daemons itself.
            host: Host::with_authenticator(|_| std::future::ready(Admit::Never)),
            audit: audit.transpose().map_err(|error| Error::Local(error.to_string(), None))?,
            counts: Counts::default(),
            sighted: Notify::new(),
            stopping,
        }))))
    }

    /// Serves daemons and operators on `listener`, and this user on a socket in its folder, until
    /// [`Self::stop`].
    pub async fn serve(&self, listener: TcpListener, tls: Option<ServerTls>) -> Result<()> {
        let hub = &self.0;
        let (routes, local) = (Arc::new(Routes(hub.clone())), hub.records.listen()?);
        let _stops = hub.stopping.drop_guard_ref();
        tokio::select! {
            _ = listener::serve(routes.clone(), listener, tls) => {}
            () = serve_local(routes, local) => {}
            () = hub.keep_sightings() => {}
        }
        let saved = hub.save_sightings().await;
        let audited = hub.audit.as_ref().map_or(Ok(()), |audit| audit.finish());
        saved.and(audited.map_err(|error| Error::Local(error.to_string(), None)))
    }

    /// Ends every connection, and no Session. Those wait out their grace for the next hub.
    pub fn stop(&self) {
        self.0.stopping.cancel();
    }
}

async fn serve_local(routes: Arc<Routes>, listener: UnixListener) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Descriptors may be short for a while.
            sleep(RETRY).await;
            continue;
        };
        tasks::spawn(listener::serve_local(routes.clone(), socket));
    }
}

impl Shared {
    async fn keep_sightings(&self) {
        loop {
            // Either is a reason to write.
            _ = timeout(SIGHTING_INTERVAL, self.sighted.notified()).await;
            sleep(SIGHTING_DELAY).await;
            if let Err(error) = self.save_sightings().await {
                tracing::warn!(%error, "the times of last sight are not kept");
            }
        }
    }

    async fn save_sightings(&self) -> Result<()> {
        let (records, sightings) = (self.records.clone(), self.roll.lock().sightings());
        tasks::blocking(move || records.save_sightings(sightings)).await
    }

    fn record(&self, entry: Entry, outcome: &str) {
        if let Some(audit) = &self.audit {
            audit.record(entry, outcome);
        }
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Hub")
    }
}

//! What all Sessions share, and the methods that need no Session.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::types::*;
use eip_spec::{DevicePath, Error, ErrorType, Method, PROTOCOL_VERSION, Scope};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::carrier::Origin;
use crate::command::Keepers;
use crate::config::Settings;
use crate::dialect::Dialects;
use crate::files::Fence;
use crate::metrics::Metrics;
use crate::quota::{Account, Resource};
use crate::runtime_dir::RuntimeDir;
use crate::session::{self, Session};
use crate::sys::Shared;
use crate::worker::{self, Worker};
use crate::{Outcome, files, sys};

#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) settings: Settings,
    pub(crate) generation: u64,
    pub(crate) account: Arc<Account>,
    pub(crate) runtime: Arc<RuntimeDir>,
    pub(crate) keepers: Keepers,
    pub(crate) write_locks: files::WriteLocks,
    pub(crate) sessions: Mutex<HashMap<String, Arc<Session>>>,
    pub(crate) session_closed: watch::Sender<()>,
    pub(crate) stopping: CancellationToken,
    /// Every Session, and every call that belongs to none.
    pub(crate) tasks: TaskTracker,
    /// Set when something outlived the Session that owned it.
    pub(crate) cleanup_failed: AtomicBool,
    /// The real paths of the daemon's own files.
    pub(crate) private_files: Vec<PathBuf>,
    pub(crate) metrics: Metrics,
    pub(crate) dialects: Dialects,
    /// In a worker: the account of its one Session.
    pub(crate) assigned: Option<Arc<Account>>,
    serial: AtomicU64,
}

/// What makes a worker's Device a part of the daemon's.
pub(crate) struct Share {
    pub(crate) generation: u64,
    pub(crate) first_serial: u64,
    pub(crate) device_counters: Shared,
    pub(crate) session_counters: Shared,
}

impl Device {
    pub(crate) fn start(settings: Settings) -> Result<Arc<Self>, crate::Error> {
        let counters = settings.confined.as_ref().map(|_| Shared::new()).transpose();
        let mut device =
            Self::new(settings, counters.map_err(crate::Error::during("cannot share memory"))?)?;
        let private = device
            .settings
            .private_files
            .iter()
            .map(PathBuf::as_path)
            .chain([device.runtime.path()]);
        device.private_files = private.filter_map(real_path).collect();
        if let Some(confined) = &mut device.settings.confined {
            confined.hide(&device.private_files)?;
            worker::probe(&device)?;
        }
        let device = Arc::new(device);
        Metrics::start(&device).map_err(crate::Error::during("cannot start sampling"))?;
        Ok(device)
    }

    pub(crate) fn for_worker(settings: Settings, share: Share) -> Result<Self, crate::Error> {
        let device = Self::new(settings, Some(share.device_counters))?;
        Ok(Self {
            generation: share.generation,
            serial: share.first_serial.into(),
            assigned: Some(Account::for_session(&device.account, Some(share.session_counters))),
            ..device
        })
    }

    fn new(settings: Settings, counters: Option<Shared>) -> Result<Self, crate::Error> {
        Ok(Self {
            generation: u64::from_ne_bytes(crate::random()).max(1),
            account: Account::for_device(settings.limits.clone(), counters),
            runtime: RuntimeDir::open(settings.runtime_dir.as_deref())?.into(),
            keepers: Keepers::default(),
            write_locks: files::WriteLocks::default(),
            sessions: Mutex::default(),
            session_closed: watch::Sender::new(()),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
            cleanup_failed: AtomicBool::new(false),
            private_files: Vec::new(),
            metrics: Metrics::default(),
            dialects: Dialects::default(),
            assigned: None,
            serial: AtomicU64::new(1),
            settings,
        })
    }

    /// It takes a user namespace for each such command, which a worker may not make.
    pub(crate) fn limits_processes(&self) -> bool {
        self.settings.confined.is_none()
            && self.assigned.is_none()
            && sys::keeper::can_limit_processes()
    }

    /// A number for a handle. No two Sessions share one, so a sibling's handle is unknown.
    pub(crate) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    pub(crate) fn session(&self, id: &str) -> Option<Arc<Session>> {
        self.sessions.lock().get(id).filter(|session| !session.closing.is_cancelled()).cloned()
    }

    pub(crate) fn offers(&self, method: Method) -> bool {
        match method.name().trim_start_matches("x.").split('.').next() {
            Some("shell" | "process" | "output" | "terminal") => self.settings.execution.is_some(),
            Some("directory") => self.settings.directory_discovery,
            Some("computer" | "egress") => false,
            _ if matches!(method, Method::XSessionPark | Method::XSessionList) => {
                !self.settings.ends_with_connection
            }
            _ => method != Method::DeviceMetrics || self.settings.monitoring.is_some(),
        }
    }

    fn advertised(&self) -> impl Iterator<Item = Method> {
        Method::ALL.iter().copied().filter(|&method| self.offers(method) && !method.is_extension())
    }

    fn session_methods(&self) -> impl Iterator<Item = &'static str> {
        self.advertised().filter(|method| method.scope() == Scope::Session).map(Method::name)
    }

    pub(crate) fn descriptor(&self) -> DeviceDescriptor {
        let settings = &self.settings;
        DeviceDescriptor {
            device_id: settings.device_id.clone(),
            generation: self.generation,
            path_style: PathStyle::Posix,
            default_working_directory: settings.working_directory.clone(),
            directory_discovery: settings.directory_discovery,
            limits: settings.limits.advertised(),
            lifecycle: settings.lifecycle.clone(),
            boundary: settings.boundary.clone(),
            display_name: settings.name.clone(),
            description: settings.description.clone(),
            available_methods: self.advertised().map(|method| method.name().into()).collect(),
            system_info: Some(sys::system_info().clone()),
        }
    }

    pub(crate) fn session_descriptor(&self, id: &str, directory: &DevicePath) -> SessionDescriptor {
        let settings = &self.settings;
        let runs = settings.execution.is_some();
        let profiles = settings.execution.iter().flat_map(|execution| &execution.profiles);
        SessionDescriptor {
            device_id: settings.device_id.clone(),
            generation: self.generation,
            session_id: id.into(),
            working_directory: directory.clone(),
            limits: settings.limits.advertised(),
            execution_features: ExecutionFeatures {
                process_count_limit: runs && self.limits_processes(),
                memory_bytes_limit: runs,
                cpu_time_limit: runs,
                signal_interrupt: runs,
                signal_terminate: runs,
            },
            lifecycle: settings.lifecycle.clone(),
            boundary: settings.boundary.clone(),
            available_methods: self.session_methods().map(String::from).collect(),
            shell_profiles: (profiles.map(|profile| ShellProfile {
                profile_id: profile.profile_id.clone(),
                display_name: profile.display_name.clone(),
                supports_login_mode: profile.allow_login_mode,
                max_script_bytes: profile.max_script_bytes,
            }))
            .collect(),
            egress: None,
        }
    }

    pub(crate) fn initialize(&self, params: &Initialize) -> Outcome<InitializeResult> {
        if !params.supported_protocol_versions.iter().any(|version| version == PROTOCOL_VERSION) {
            return Err(other_version("supported_protocol_versions"));
        }
        if let Some(id) = &params.expected_device_id {
            self.expect(id, self.generation)?;
        }
        Ok(InitializeResult {
            protocol_version: PROTOCOL_VERSION.into(),
            server: Software::new("a13n-envd".into(), env!("CARGO_PKG_VERSION").into()),
            descriptor: self.descriptor(),
        })
    }

    pub(crate) fn describe_extensions(&self) -> XDescribeResult {
        let extensions =
            Method::ALL.iter().filter(|&&method| method.is_extension() && self.offers(method));
        XDescribeResult::new(
            env!("CARGO_PKG_NAME").into(),
            env!("CARGO_PKG_VERSION").into(),
            extensions.map(|method| method.name().into()).collect(),
            session::REMEMBERED_IDS as u64,
        )
    }

    /// Parked Sessions have a count of their own, so that they can always be reached and ended.
    pub(crate) fn make_room_to_park(&self) -> Outcome<()> {
        let (sessions, limit) = (self.sessions.lock(), self.settings.limits.max_sessions);
        let parked = || {
            sessions
                .values()
                .filter(|session| session.is_parked() && !session.closing.is_cancelled())
        };
        if (parked().count() as u64) < limit {
            return Ok(());
        }
        let finished = parked().filter_map(|session| Some((session.finished_since()?, session)));
        let oldest = finished.min_by_key(|&(since, _)| since).ok_or_else(|| {
            Error::new(
                ErrorType::Busy,
                format!("{limit} parked Sessions are running commands already (max_sessions)"),
            )
        });
        oldest.map(|(_, session)| session.closing.cancel())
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
        let finished = holders.filter_map(|session| Some((session.finished_since()?, session)));
        finished.min_by_key(|&(since, _)| since).inspect(|(_, session)| session.closing.cancel());
    }

    pub(crate) fn parked_sessions(&self) -> XSessionListResult {
        let sessions = self.sessions.lock();
        let parked = sessions
            .values()
            .filter(|session| session.is_parked() && !session.closing.is_cancelled());
        XSessionListResult::new(parked.map(|session| session.id.clone()).collect())
    }

    /// Refuses a caller who means another Device, or an earlier start of this one.
    pub(crate) fn expect(&self, device_id: &str, generation: u64) -> Outcome<()> {
        let refuse = |field, why: &str| {
            Err(Error::new(ErrorType::ProtocolIncompatible, why).with_field(field))
        };
        if device_id != self.settings.device_id {
            return refuse(
                "expected_device_id",
                &format!(
                    "this Device is `{}`, and not `{device_id:.256}`",
                    self.settings.device_id
                ),
            );
        }
        if generation != self.generation {
            return refuse("expected_generation", "the daemon has restarted since that generation");
        }
        Ok(())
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

    pub(crate) async fn list_directories(
        self: Arc<Self>,
        params: DirectoryList,
    ) -> Outcome<DirectoryListResult> {
        if self.settings.confined.is_none() {
            return files::list_directories(self, params).await;
        }
        Worker::start(&self, self.settings.fence.clone()).await?.call(None, params).await
    }

    /// Closes every Session, and waits for that and for the answers to calls in flight.
    pub(crate) async fn drain(&self) {
        self.stopping.cancel();
        self.tasks.close();
        let patience = session::CLOSE_PATIENCE + Duration::from_millis(250);
        if tokio::time::timeout(patience, self.tasks.wait()).await.is_err() {
            self.cleanup_failed.store(true, Relaxed);
        }
    }

    pub(crate) async fn shutdown(&self) -> Result<(), crate::Error> {
        self.drain().await;
        self.keepers.dismiss().await;
        self.runtime.clear().map_err(crate::Error::during("cannot clear the runtime directory"))?;
        if self.cleanup_failed.load(Relaxed) {
            return Err(crate::Error("a command or a call could not be ended".into()));
        }
        Ok(())
    }
}

/// Also of what has yet to be made.
fn real_path(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let (there, mut real) =
        path.ancestors().find_map(|there| Some((there, there.canonicalize().ok()?)))?;
    real.extend(path.strip_prefix(there).ok()?);
    Some(real)
}

fn other_version(field: &str) -> Error {
    let why = format!("this daemon speaks EIP {PROTOCOL_VERSION}");
    Error::new(ErrorType::ProtocolIncompatible, why).with_field(field)
}

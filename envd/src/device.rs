//! What all Sessions share, and the methods that need no Session.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::types::*;
use eip_spec::{DevicePath, Error, ErrorType, Method, PROTOCOL_VERSION, Scope, Sha256Digest};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::carrier::Origin;
use crate::command::Keepers;
use crate::config::Settings;
use crate::quota::Account;
use crate::runtime_dir::RuntimeDir;
use crate::session::{self, Session};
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
    boundary: Boundary,
    serial: AtomicU64,
}

impl Device {
    pub(crate) fn new(settings: Settings) -> Result<Self, crate::Error> {
        let (sandbox, digest) = (Sandbox::Disabled {}, Sha256Digest([0; 32]));
        let boundary = Boundary::new(sandbox, EgressMode::Inherit, false, Backend::Native, digest);
        Ok(Self {
            generation: u64::from_ne_bytes(crate::random()).max(1),
            account: Account::for_device(settings.limits.clone()),
            runtime: RuntimeDir::open(settings.runtime_dir.as_deref())?.into(),
            keepers: Keepers::default(),
            write_locks: files::WriteLocks::default(),
            sessions: Mutex::default(),
            session_closed: watch::Sender::new(()),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
            cleanup_failed: AtomicBool::new(false),
            boundary: Boundary { identity: Some(sys::identity()), ..boundary }.sealed(),
            serial: AtomicU64::new(1),
            settings,
        })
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
            _ => method != Method::DeviceMetrics,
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
            boundary: self.boundary.clone(),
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
                process_count_limit: false,
                memory_bytes_limit: runs,
                cpu_time_limit: runs,
                signal_interrupt: runs,
                signal_terminate: runs,
            },
            lifecycle: settings.lifecycle.clone(),
            boundary: self.boundary.clone(),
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
        let asked =
            params.working_directory.unwrap_or_else(|| self.settings.working_directory.clone());
        let fence = self.settings.fence.clone();
        let directory = session::blocking(move || files::working_directory(&fence, &asked)).await?;

        let mut sessions = self.sessions.lock();
        let limit = self.settings.limits.max_sessions;
        if sessions.len() as u64 >= limit
            && sessions.values().filter(|session| !session.is_parked()).count() as u64 >= limit
        {
            let why = format!("the Device is at its limit of {limit} Sessions (max_sessions)");
            return Err(Error::new(ErrorType::Busy, why));
        }
        let session = Session::open(self.clone(), origin, directory);
        sessions.insert(session.id.clone(), session.clone());
        Ok(session.describe())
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

fn other_version(field: &str) -> Error {
    let why = format!("this daemon speaks EIP {PROTOCOL_VERSION}");
    Error::new(ErrorType::ProtocolIncompatible, why).with_field(field)
}

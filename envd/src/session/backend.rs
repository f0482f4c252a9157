//! Where a Session's methods run: in this process, or in a worker, which is behind the execution boundary
//! or is another user.
//!
//! Nothing else asks which. Every operation here takes and gives only what a socket can carry.

use std::sync::Arc;

use eip_spec::frame::{Address, Frame, Kind, Reset};
use eip_spec::types::{Boundary, DirectoryList, DirectoryListResult, EgressStatus, ProcessSummary};
use eip_spec::{DevicePath, Method};
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use super::worker::{self, Worker};
use crate::Error;
use crate::base::Outcome;
use crate::base::answer::Admission;
use crate::base::fence::Fence;
use crate::base::outbox::Outbox;
use crate::base::quota::Account;
use crate::base::tasks::Tasks;
use crate::base::threads::blocking;
use crate::config::{Confined, Gateway, Settings};
use crate::methods::{self, Common, Resources};
use crate::sys::{self, Shared};

#[derive(Debug)]
pub(super) enum Backend {
    Local(Arc<Resources>),
    Worker(Worker, DevicePath),
}

/// How a Session differs from the Device's usual one.
#[derive(Default)]
pub(crate) struct Own {
    /// It gets a worker that is this user.
    pub(crate) user: Option<Confined>,
    pub(crate) gateway: Option<Arc<Gateway>>,
}

/// What a backend tells of itself, unasked.
pub(super) enum News {
    CommandEnded,
    /// The Session cannot go on.
    Failed,
}

/// Claims the runtime directory, and tries the boundary if there is one.
pub(super) fn prepare(settings: Settings) -> Result<Common, Error> {
    let counters = match settings.confined {
        Some(_) => Some(Shared::new().map_err(Error::during("cannot share memory"))?),
        // Without them, only a Session as another user fails.
        None if settings.offers_users() && sys::identity().uid == 0 => Shared::new().ok(),
        None => None,
    };
    let mut common = Common::new(settings, counters)?;
    common.settings.private_files.push(common.runtime.path().into());
    let private = common.settings.real_private_files();
    if let Some(confined) = &mut common.settings.confined {
        confined.hide(&private, &common.settings.private_files)?;
    }
    common.settings.confined.iter().try_for_each(|confined| worker::probe(&common, confined))?;
    #[cfg(feature = "desktop")]
    common.start_desktop()?;
    Ok(common)
}

/// It needs no Session, but must see what one would.
pub(super) async fn list_directories(
    common: Arc<Common>,
    tasks: &Tasks,
    params: DirectoryList,
) -> Outcome<DirectoryListResult> {
    match common.settings.confined {
        None => methods::list_directories(common, params).await,
        Some(_) => Worker::list_directories(common, tasks, params).await,
    }
}

impl Backend {
    /// `tasks` is for what must finish before the Device stops.
    pub(super) async fn open(
        common: Arc<Common>,
        tasks: &Tasks,
        session_id: String,
        directory: DevicePath,
        fence: Fence,
        Own { user, gateway }: Own,
        closing: CancellationToken,
    ) -> Outcome<Self> {
        if common.settings.confined.is_some() {
            let (worker, directory) =
                Worker::open(common, tasks, session_id, directory, fence, gateway).await?;
            return Ok(Self::Worker(worker, directory));
        }
        let within = fence.clone();
        let directory = blocking(move || methods::working_directory(&within, &directory)).await?;
        if let Some(user) = user {
            let worker = Worker::open_as(user, common, tasks, session_id, directory.clone(), fence);
            return Ok(Self::Worker(worker.await?, directory));
        }
        let account = Account::for_session(&common.account, None);
        Ok(Self::Local(Resources::new(common, session_id, directory, fence, account, closing)))
    }

    pub(super) fn working_directory(&self) -> &DevicePath {
        match self {
            Self::Local(resources) => &resources.working_directory,
            Self::Worker(_, directory) => directory,
        }
    }

    /// `None` stands for the Device's.
    pub(super) fn boundary(&self) -> Option<&Boundary> {
        match self {
            Self::Local(_) => None,
            Self::Worker(worker, _) => Some(&worker.boundary),
        }
    }

    pub(super) fn egress(&self) -> Option<EgressStatus> {
        match self {
            Self::Local(_) => None,
            Self::Worker(worker, _) => worker.egress(),
        }
    }

    pub(super) fn account(&self) -> &Account {
        match self {
            Self::Local(resources) => &resources.account,
            Self::Worker(worker, _) => &worker.account,
        }
    }

    /// It calls `make_room` before a command, if it cannot itself drop other Sessions' finished work.
    pub(super) fn admit(
        &self,
        method: Method,
        params: &RawValue,
        make_room: impl FnOnce(),
    ) -> Outcome<Admission> {
        match self {
            Self::Local(resources) => methods::admit(resources, method, params),
            Self::Worker(worker, _) => {
                if matches!(
                    method,
                    Method::ShellExec | Method::ProcessStart | Method::XProcessStart
                ) {
                    make_room();
                }
                worker.admit(method, params)
            }
        }
    }

    pub(super) fn receive_frame(&self, frame: Frame, from: &Outbox) {
        match self {
            Self::Local(resources) => resources.receive_frame(frame, from),
            Self::Worker(worker, _) => worker.pass_frame(frame, from),
        }
    }

    pub(super) async fn attach_transfer(&self, address: &Address, to: &Outbox) -> bool {
        match self {
            Self::Local(resources) => resources.attach_transfer(address, to),
            Self::Worker(worker, _) => {
                worker.open_with(address.frame(0, Kind::Attach), to).await == Some(Kind::Attached)
            }
        }
    }

    pub(super) async fn reset_transfer(&self, address: &Address, from: &Outbox) -> bool {
        let reset = address.frame(0, Kind::Reset(Reset::Cancelled));
        let is_known = match self {
            Self::Local(resources) => resources.has_transfer(address),
            Self::Worker(worker, _) => match worker.open_with(reset.clone(), from).await {
                Some(answer) => return answer != Kind::Reset(Reset::Denied),
                None => true,
            },
        };
        self.receive_frame(reset, from);
        is_known
    }

    pub(super) fn abort_transfers(&self) {
        match self {
            Self::Local(resources) => resources.abort_transfers(),
            Self::Worker(worker, _) => worker.abort_transfers(),
        }
    }

    /// `None` if it does not answer.
    pub(super) async fn running(&self) -> Option<Vec<ProcessSummary>> {
        match self {
            Self::Local(resources) => Some(resources.running()),
            Self::Worker(worker, _) => worker.running().await,
        }
    }

    /// Sends SIGTERM to its commands, and starts no more.
    pub(super) fn terminate(&self) {
        match self {
            Self::Local(resources) => resources.terminating.cancel(),
            Self::Worker(worker, _) => worker.terminate(),
        }
    }

    /// It must be polled for as long as the Session is open. Dropping the future loses nothing.
    pub(super) async fn news(&self) -> News {
        match self {
            Self::Local(resources) => {
                resources.until_a_command_ends().await;
                News::CommandEnded
            }
            Self::Worker(worker, _) => worker.news().await,
        }
    }

    /// Tells whether all that the Session ran has ended.
    pub(super) async fn close(&self) -> bool {
        match self {
            Self::Local(resources) => resources.close().await,
            Self::Worker(worker, _) => worker.close().await,
        }
    }
}

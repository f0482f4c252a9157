//! The Device's supply of keepers.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use eip_settings::in_words;
use eip_spec::{Cause, Error, ErrorType};
use parking_lot::Mutex;

use super::process::Ending;
use crate::base::Outcome;
use crate::base::environment;
use crate::base::tasks::{self, Tasks};
use crate::sys;
use crate::sys::keeper::{Keeper, Launch, Order, Parent, Report};

const MAX_IDLE: usize = 15;
/// How long a command that was killed as it started may take to go.
const ABORT_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Started {
    pub(super) keeper: Keeper,
    pub(super) pid: i32,
    /// Why it is being killed already, if it is.
    pub(super) forced: Option<Ending>,
}

/// Nothing is started before the first command, so a Device that runs none pays for none.
#[derive(Debug)]
pub(crate) struct Keepers {
    helper: Option<PathBuf>,
    parent: Mutex<Option<Arc<Parent>>>,
    idle: Mutex<Vec<Keeper>>,
    /// One task for each parent, which reaps it.
    parents: Tasks,
}

impl Keepers {
    pub(crate) fn new(helper: Option<PathBuf>) -> Self {
        Self { helper, parent: Mutex::default(), idle: Mutex::default(), parents: Tasks::default() }
    }

    pub(crate) fn adopt(&self, parent: Parent) {
        *self.parent.lock() = Some(parent.into());
    }

    /// Starts a command. If it is `cut_short` meanwhile, it is killed wherever it has got to.
    pub(super) async fn launch(
        &self,
        launch: &Launch,
        stdio: [OwnedFd; 3],
        cut_short: impl Future<Output = Ending>,
    ) -> Outcome<Started> {
        let mut cut_short = pin!(cut_short);
        // A keeper may have been killed while idle, and so may the parent. The next try has new ones.
        let mut tries_left = MAX_IDLE + 3;
        loop {
            let idle = self.idle.lock().pop();
            let mut forced = None;
            let attempt = async {
                let mut keeper = match idle {
                    Some(keeper) => keeper,
                    None => self.fork().await?,
                };
                let lifeline = keeper.launch(launch, &stdio).await?;
                let report = tokio::select! {
                    biased;
                    report = keeper.report() => report,
                    ending = &mut cut_short => {
                        forced = Some(ending);
                        drop(lifeline);
                        keeper.order(Order::End).await;
                        tokio::time::timeout(ABORT_PATIENCE, keeper.report()).await?
                    }
                };
                Ok::<_, io::Error>((report?, keeper))
            };
            tries_left -= 1;
            use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
            return match attempt.await {
                Ok((Report::Started { pid }, keeper)) => Ok(Started { keeper, pid, forced }),
                Ok((Report::NotStarted { errno }, keeper)) => {
                    self.put_back(keeper);
                    Err(not_started(launch, &io::Error::from_raw_os_error(errno)))
                }
                // It is stuck in the kernel, and dies as it comes out.
                Err(error)
                    if error.kind() != UnexpectedEof
                        && let Some(ending) = forced =>
                {
                    Err(never_started(ending))
                }
                Err(error)
                    if matches!(error.kind(), BrokenPipe | ConnectionReset) && tries_left > 0 =>
                {
                    continue;
                }
                Err(error) if error.kind() != UnexpectedEof => Err(not_started(launch, &error)),
                _ => Err(Error::new(
                    ErrorType::UnknownOutcome,
                    "the command's keeper was killed as it started",
                )),
            };
        }
    }

    /// A keeper that removes `folder` when it is dropped, or when the daemon dies.
    pub(super) async fn sweeper_of(&self, folder: &Path) -> io::Result<Keeper> {
        let mut keeper = self.fork().await?;
        keeper.sweep_at_end(folder).await.map(|()| keeper)
    }

    pub(super) fn put_back(&self, keeper: Keeper) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE && !self.parents.is_closed() {
            idle.push(keeper);
        }
    }

    async fn fork(&self) -> io::Result<Keeper> {
        let parent = self.parent()?;
        parent.fork().await.inspect_err(|error| {
            if error.kind() == io::ErrorKind::BrokenPipe {
                self.parent.lock().take_if(|current| Arc::ptr_eq(current, &parent));
            }
        })
    }

    fn parent(&self) -> io::Result<Arc<Parent>> {
        let mut current = self.parent.lock();
        if let Some(parent) = &*current {
            return Ok(parent.clone());
        }
        let (parent, mut child) = Parent::start(self.helper.as_deref(), environment::is_reserved)?;
        let parent = current.insert(Arc::new(parent)).clone();
        let watched = parent.clone();
        self.parents.spawn(async move {
            watched.ended().await;
            // This only reaps it.
            _ = tasks::spawn_blocking(move || _ = child.wait()).await;
        });
        Ok(parent)
    }

    /// Ends the idle keepers and their parent, and waits for that.
    pub(crate) async fn dismiss(&self) {
        self.let_go();
        // A parent that is slow to go ends without us.
        _ = tokio::time::timeout(Duration::from_millis(250), self.parents.wait()).await;
    }

    fn let_go(&self) {
        self.parents.close();
        self.idle.lock().clear();
        if let Some(parent) = self.parent.lock().take() {
            parent.dismiss();
        }
    }
}

impl Drop for Keepers {
    fn drop(&mut self) {
        self.let_go();
    }
}

pub(super) fn not_started(launch: &Launch, cause: &io::Error) -> Error {
    let is_shortage =
        sys::is_out_of_descriptors(cause) || cause.kind() == io::ErrorKind::WouldBlock;
    let kind = if is_shortage { ErrorType::Busy } else { ErrorType::CommandStartFailed };
    let program = launch.arguments.first().map(|path| path.to_string_lossy()).unwrap_or_default();
    let why = match cause.kind() {
        // The program was there a moment ago.
        io::ErrorKind::NotFound => {
            "its interpreter is missing: see its `#!` line, or the system that it was built for"
                .into()
        }
        io::ErrorKind::ArgumentListTooLong => {
            "its arguments and variables are too long for the kernel; pass fewer at a time".into()
        }
        io::ErrorKind::WouldBlock => "the environment is at its limit of processes".into(),
        _ => in_words(cause),
    };
    Error::new(kind, format!("cannot start {program}: {why}")).with_cause(Cause::of(cause))
}

pub(super) fn never_started(ending: Ending) -> Error {
    match ending {
        Ending::TimedOut => Error::new(
            ErrorType::Timeout,
            "the command did not start in time, and never will; is its filesystem answering?",
        ),
        _ => Error::new(ErrorType::Cancelled, "the command was cancelled before it started"),
    }
}

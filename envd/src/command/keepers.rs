//! The Device's supply of keepers.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::{Error, ErrorType};
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::environment;
use crate::sys::keeper::{Keeper, Launch, Parent, Report};
use crate::{Outcome, sys};

const MAX_IDLE: usize = 15;

/// Nothing is started before the first command, so a Device that runs none pays for none.
#[derive(Debug, Default)]
pub(crate) struct Keepers {
    parent: Mutex<Option<Arc<Parent>>>,
    idle: Mutex<Vec<Keeper>>,
    /// One task for each parent, which reaps it.
    parents: TaskTracker,
}

impl Keepers {
    pub(crate) fn adopt(&self, parent: Parent) {
        *self.parent.lock() = Some(parent.into());
    }

    /// Starts a command, and gives its keeper and its pid.
    pub(super) async fn launch(
        &self,
        launch: &Launch,
        stdio: [OwnedFd; 3],
    ) -> Outcome<(Keeper, i32)> {
        // A keeper may have been killed while idle, and so may the parent. The next try has new ones.
        let mut tries_left = MAX_IDLE + 3;
        loop {
            let idle = self.idle.lock().pop();
            let attempt = async {
                let mut keeper = match idle {
                    Some(keeper) => keeper,
                    None => self.fork().await?,
                };
                keeper.launch(launch, &stdio).await?;
                Ok::<_, io::Error>((keeper.report().await?, keeper))
            };
            tries_left -= 1;
            use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
            return match attempt.await {
                Ok((Report::Started { pid }, keeper)) => Ok((keeper, pid)),
                Ok((Report::NotStarted { errno }, keeper)) => {
                    self.put_back(keeper);
                    Err(not_started(launch, &io::Error::from_raw_os_error(errno)))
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
        let (parent, mut child) = Parent::start(environment::is_reserved)?;
        let parent = current.insert(Arc::new(parent)).clone();
        let watched = parent.clone();
        self.parents.spawn(async move {
            watched.ended().await;
            _ = tokio::task::spawn_blocking(move || child.wait()).await;
        });
        Ok(parent)
    }

    /// Ends the idle keepers and their parent, and waits for that.
    pub(crate) async fn dismiss(&self) {
        self.let_go();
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
    // The program was there a moment ago.
    let likely =
        if cause.kind() == io::ErrorKind::NotFound { "; is its interpreter missing?" } else { "" };
    Error::new(kind, format!("cannot start {program}: {cause}{likely}"))
}

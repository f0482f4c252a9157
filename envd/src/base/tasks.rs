//! Starting tasks.
//!
//! Tokio's machinery is compiled again for each type of task, so all of them are boxed first.

use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    tokio::spawn(work.boxed())
}

/// For a wait that no Session pays for. See [`threads`](super::threads) for those that one does.
pub(crate) fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    tokio::task::spawn_blocking(Box::new(work) as Box<dyn FnOnce() -> T + Send>)
}

/// Tasks that their owner waits for before it ends. Clones share them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tasks(TaskTracker);

impl Tasks {
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(work.boxed());
    }

    /// Lets [`Self::wait`] end. Tasks can still be started.
    pub(crate) fn close(&self) {
        self.0.close();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Waits until it is closed, and no task is left.
    pub(crate) async fn wait(&self) {
        self.0.wait().await;
    }
}

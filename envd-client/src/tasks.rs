//! Starting tasks.
//!
//! Tokio's machinery is compiled again for each type of task, so all of them are boxed first.

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::task::{JoinError, JoinHandle};

use crate::{Error, Result};

pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    tokio::spawn(work.boxed())
}

/// Starts clean-up from a `Drop`. With no runtime left, the daemon's own timeouts do it.
pub(crate) fn in_background(work: impl Future + Send + 'static) {
    if tokio::runtime::Handle::try_current().is_ok() {
        spawn(work.map(drop));
    }
}

/// Runs `work` to its end even if the caller leaves, so that what it makes is dropped, not leaked.
pub(crate) fn uninterrupted<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (sender, result) = oneshot::channel();
    // The caller may have left.
    outcome(spawn(work.map(|made| drop(sender.send(made)))), result)
}

/// For work that may wait on a filesystem. It too goes on if the caller leaves.
pub(crate) fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (sender, result) = oneshot::channel();
    // The caller may have left.
    let work: Box<dyn FnOnce() + Send> = Box::new(|| drop(sender.send(work())));
    outcome(tokio::task::spawn_blocking(work), result)
}

async fn outcome<T>(task: JoinHandle<()>, mut result: oneshot::Receiver<Result<T>>) -> Result<T> {
    joined(task.await.map(Ok))?;
    result.try_recv().unwrap_or_else(|_| Err(shutting_down()))
}

/// Passes a task's panic on.
pub(crate) fn joined<T>(task: Result<Result<T>, JoinError>) -> Result<T> {
    task.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(shutting_down()),
    })
}

fn shutting_down() -> Error {
    Error::Connection("the runtime is shutting down".into())
}

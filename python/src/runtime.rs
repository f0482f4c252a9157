//! The thread that does the work, through forks and up to the interpreter's exit.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::call::Call;
use crate::failure::{Failure, Result};

const MAX_WARNINGS: usize = 100;
/// A fork goes ahead after this long, even if the thread has not come to rest.
const PAUSE_PATIENCE: Duration = Duration::from_secs(5);

static LATEST: Mutex<Option<&Runtime>> = Mutex::new(None);
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(crate) struct Runtime {
    pid: u32,
    pub(crate) handle: Handle,
    /// The tasks that close places, which the interpreter waits for as it exits.
    pub(crate) closings: TaskTracker,
    exiting: Mutex<CancellationToken>,
    /// Dropping it ends a pause.
    paused: Mutex<Option<mpsc::Sender<()>>>,
}

impl Runtime {
    /// A fork has no thread but the one that made it, and so starts another.
    pub(crate) fn get() -> Result<&'static Self> {
        let mut latest = LATEST.lock();
        if let Some(runtime) = latest.filter(|runtime| runtime.is_here()) {
            return Ok(runtime);
        }
        let runtime = Self::start()
            .map_err(|cause| Failure::other(format_args!("cannot start a thread: {cause}")))?;
        Ok(latest.insert(Box::leak(Box::new(runtime))))
    }

    fn running() -> Option<&'static Self> {
        LATEST.lock().filter(|runtime| runtime.is_here())
    }

    fn start() -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().thread_name("eip").build()?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("eip".into()).stack_size(8 << 20);
        thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(Self {
            pid: std::process::id(),
            handle,
            closings: TaskTracker::new(),
            exiting: Mutex::default(),
            paused: Mutex::default(),
        })
    }

    fn is_here(&self) -> bool {
        self.pid == std::process::id()
    }

    /// A token that the interpreter's exit cancels.
    pub(crate) fn until_exit(&self) -> CancellationToken {
        self.exiting.lock().child_token()
    }
}

/// A value that belongs to the process which made it, and is dropped on that one's runtime.
pub(crate) struct Owned<T: Send + Sync + 'static> {
    value: Option<Arc<T>>,
    runtime: &'static Runtime,
}

impl<T: Send + Sync + 'static> Owned<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        Ok(Self { value: Some(Arc::new(value)), runtime: Runtime::get()? })
    }

    /// The value, for a task.
    pub(crate) fn share(&self) -> Result<Arc<T>> {
        self.value.clone().filter(|_| self.runtime.is_here()).ok_or_else(|| {
            Failure::other("this belongs to the process that entered; after a fork, enter again")
        })
    }

    /// The same value, with one more owner.
    pub(crate) fn another(&self) -> Self {
        Self { value: self.value.clone(), runtime: self.runtime }
    }
}

impl<T: Send + Sync + 'static> Drop for Owned<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        match self.runtime.is_here() {
            true => drop(self.runtime.handle.spawn(async { drop(value) })),
            // Its sockets are the parent's too.
            false => std::mem::forget(value),
        }
    }
}

#[pyfunction]
pub(crate) fn set_up(envd: PathBuf) {
    eip_providers::guest::use_daemon(envd);
    eip_log::pass_warnings_to(|line| {
        let mut warnings = WARNINGS.lock();
        if warnings.len() < MAX_WARNINGS {
            warnings.push(line.into());
        }
    });
}

#[pyfunction]
pub(crate) fn take_warnings() -> Vec<String> {
    std::mem::take(&mut WARNINGS.lock())
}

/// Brings the thread to rest, so that a fork inherits no lock that is held.
#[pyfunction]
pub(crate) fn pause() {
    let Some(runtime) = Runtime::running() else { return };
    let ((resting, at_rest), (pause, resumed)) = (mpsc::channel::<()>(), mpsc::channel());
    *runtime.paused.lock() = Some(pause);
    runtime.handle.spawn(async move {
        // The daemon is read only once, and a fork must not inherit half of that.
        _ = eip_providers::guest::check_daemon().await;
        drop(resting);
        // Both senders are only ever dropped.
        _ = resumed.recv();
    });
    _ = at_rest.recv_timeout(PAUSE_PATIENCE);
}

#[pyfunction]
pub(crate) fn resume() {
    Runtime::running().map(|runtime| runtime.paused.lock().take());
}

/// Closes every place that is still open.
#[pyfunction]
pub(crate) fn finish() -> Option<Call> {
    let runtime = Runtime::running()?;
    std::mem::take(&mut *runtime.exiting.lock()).cancel();
    runtime.closings.close();
    Some(Call::new(async {
        runtime.closings.wait().await;
        Ok(())
    }))
}

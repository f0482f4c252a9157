//! Changing the host's own files.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use eip_files::{Caller, in_words};
use parking_lot::Mutex;

use crate::{Cause, Error, tasks};

#[derive(Default)]
pub(super) struct Here {
    /// The future that waited for the work has been dropped.
    is_abandoned: AtomicBool,
    working: Mutex<()>,
}

impl Caller for Here {
    fn proceed(&self) -> io::Result<()> {
        match self.is_abandoned.load(Relaxed) {
            true => Err(io::Error::other("the copy was cancelled")),
            false => Ok(()),
        }
    }

    fn spare_file(&self) -> io::Result<File> {
        tempfile::tempfile()
    }
}

/// Runs `work` on a thread. Dropping the future stops it, and waits until it has cleared up, so a program
/// that exits on a signal leaves no part of a file. So `work` must never wait for the runtime.
pub(super) async fn changing<T: Send + 'static>(
    work: impl FnOnce(&Here) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    struct Waiter(Arc<Here>);
    impl Drop for Waiter {
        fn drop(&mut self) {
            self.0.is_abandoned.store(true, Relaxed);
            drop(self.0.working.lock());
        }
    }
    let here = Arc::<Here>::default();
    let _waiter = Waiter(here.clone());
    tasks::blocking(move || {
        let _working = here.working.lock();
        Ok(here.proceed().and_then(|()| work(&here)))
    })
    .await?
}

/// Words a failure at a local path. An error of the connection stays as it is.
pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let local =
            |cause| Error::Local(format!("{path:?}: {}", in_words(&cause)), Cause::of(&cause));
        cause.downcast().unwrap_or_else(local)
    }
}

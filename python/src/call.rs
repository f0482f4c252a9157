//! Work that Python starts, and waits for by a descriptor.

use std::io::{PipeReader, PipeWriter, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::task::AbortHandle;

use crate::failure::{Failure, Result};
use crate::runtime::Runtime;

/// A result that becomes a Python object once Python asks for it.
type Answer = Box<dyn FnOnce(Python) -> PyResult<Py<PyAny>> + Send>;

#[pyclass(frozen, module = "eip._native")]
pub(crate) struct Call(Arc<Mutex<Stage>>);

enum Stage {
    New(BoxFuture<'static, Result<Answer>>),
    Running(AbortHandle),
    Done(Result<Answer>),
    Over,
}

impl Call {
    pub(crate) fn new<T>(work: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let answer = |value: T| Box::new(|py: Python| value.into_py_any(py)) as Answer;
        Self(Arc::new(Stage::New(work.map(move |result| result.map(answer)).boxed()).into()))
    }
}

#[pymethods]
impl Call {
    /// Has `bell` rung with `key` when it is done.
    fn start(&self, bell: &Bell, key: u64) -> Result<()> {
        let (runtime, mut stage) = (Runtime::get()?, self.0.lock());
        let Stage::New(work) = std::mem::replace(&mut *stage, Stage::Over) else {
            return Err(Failure::other("the call has been started already"));
        };
        let (shared, bell) = (self.0.clone(), bell.0.clone());
        let task = runtime.handle.spawn(async move {
            let outcome = AssertUnwindSafe(work).catch_unwind().await;
            let panicked = |_| Err(Failure::other("eip has a fault, which it told on stderr"));
            *shared.lock() = Stage::Done(outcome.unwrap_or_else(panicked));
            bell.ring(key);
        });
        *stage = Stage::Running(task.abort_handle());
        Ok(())
    }

    fn cancel(&self) {
        let stage = std::mem::replace(&mut *self.0.lock(), Stage::Over);
        if let Stage::Running(task) = stage {
            task.abort();
        }
    }

    fn result(&self, py: Python) -> PyResult<Py<PyAny>> {
        let stage = std::mem::replace(&mut *self.0.lock(), Stage::Over);
        match stage {
            Stage::Done(outcome) => outcome?(py),
            _ => Err(Failure::other("the call has no result").into()),
        }
    }
}

/// A descriptor that has one byte to read when some calls are done.
#[pyclass(frozen, module = "eip._native")]
pub(crate) struct Bell(Arc<Pipe>);

struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
    keys: Mutex<Vec<u64>>,
}

impl Pipe {
    fn ring(&self, key: u64) {
        let mut keys = self.keys.lock();
        keys.push(key);
        let is_first = keys.len() == 1;
        drop(keys);
        if is_first {
            // The pipe is empty, and its other end is held here.
            _ = (&self.writer).write_all(&[0]);
        }
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        Ok(Self(Arc::new(Pipe { reader, writer, keys: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// The keys of those calls. Read the byte first.
    fn take(&self) -> Vec<u64> {
        std::mem::take(&mut self.0.keys.lock())
    }
}

//! The daemon's end of a Session behind the execution boundary, or as another user.
//!
//! A worker is a process that confines itself, and then runs the Session's methods. Calls and frames pass
//! through to it. It charges the Device's limits itself, through shared counters.

pub(crate) mod channel;
mod egress;
mod process;
mod transfers;

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::frame::Message;
use eip_spec::stdio::Decoder;
use eip_spec::types::{Boundary, DirectoryList, DirectoryListResult, ProcessSummary, Sandbox};
use eip_spec::{Cause, Class, DevicePath, Error, ErrorType, Method};
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use self::channel::{Beginning, Event, Order, Task, message};
use self::egress::Egress;
use self::process::Process;
pub(super) use self::process::probe;
use self::transfers::Routes;
use super::backend::News;
use crate::base::answer::{Admission, Answer, Work, panicked};
use crate::base::fence::Fence;
use crate::base::framing::{self, Reader};
use crate::base::outbox::{Outbox, Outgoing, outbox};
use crate::base::quota::Account;
use crate::base::tasks::{self, Tasks};
use crate::base::threads::blocking;
use crate::base::{Outcome, size};
use crate::config::{Confined, Gateway};
use crate::methods::{CLOSE_PATIENCE, Common};

/// A worker that has this much unread has been stopped by a command.
const MAX_BACKLOG_BYTES: usize = 256 << 20;
/// By how much an answer may pass the limit on replies, and still be refused for that alone.
const ANSWER_SLACK_BYTES: usize = 16 << 20;

/// A command may have stopped the worker, and that is when an operator most needs an answer.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it ends the worker.
#[derive(Debug)]
pub(super) struct Worker {
    link: Arc<Link>,
    /// The Session's, which only the worker charges.
    pub(super) account: Arc<Account>,
    pub(super) boundary: Box<Boundary>,
    egress: Option<Egress>,
    tasks: Tasks,
}

#[derive(Debug)]
struct Link {
    common: Arc<Common>,
    outbox: Outbox,
    began: Mutex<Option<oneshot::Sender<Outcome<Beginning>>>>,
    /// `None` once the worker has gone.
    calls: Mutex<Option<Calls>>,
    routes: Mutex<Routes>,
    command_ended: Notify,
    cleanup_failed: AtomicBool,
    /// It did not answer the order to close.
    is_stuck: AtomicBool,
    /// Nothing more is wanted of the worker.
    dismissed: CancellationToken,
    /// The worker has exited, and its files are removed.
    ended: CancellationToken,
}

#[derive(Debug, Default)]
struct Calls {
    waiting: HashMap<u64, oneshot::Sender<Answer>>,
    last_id: u64,
}

impl Worker {
    /// Also gives the real working directory.
    pub(super) async fn open(
        common: Arc<Common>,
        tasks: &Tasks,
        session_id: String,
        directory: DevicePath,
        fence: Fence,
        gateway: Option<Arc<Gateway>>,
    ) -> Outcome<(Self, DevicePath)> {
        let is_restricted = matches!(common.settings.boundary.sandbox, Sandbox::Restricted { .. });
        let task = Task::Serve { session_id, directory, is_resolved: false };
        match Self::start(common, None, gateway, tasks, fence, task).await {
            Ok((worker, Beginning::Serving(directory))) => Ok((worker, directory)),
            Ok(_) => Err(panicked()),
            Err(mut error) => {
                if is_restricted && error.kind() == ErrorType::NotFoundOrDenied {
                    error.message.push_str("; the sandbox shows only its grants");
                }
                Err(error)
            }
        }
    }

    /// The `directory` is a real one.
    pub(super) async fn open_as(
        user: Confined,
        common: Arc<Common>,
        tasks: &Tasks,
        session_id: String,
        directory: DevicePath,
        fence: Fence,
    ) -> Outcome<Self> {
        let task = Task::Serve { session_id, directory, is_resolved: true };
        Self::start(common, Some(user), None, tasks, fence, task).await.map(|(worker, _)| worker)
    }

    pub(super) async fn list_directories(
        common: Arc<Common>,
        tasks: &Tasks,
        params: DirectoryList,
    ) -> Outcome<DirectoryListResult> {
        let fence = common.settings.fence.clone();
        match Self::start(common, None, None, tasks, fence, Task::ListDirectories(params)).await? {
            (_, Beginning::Listed(page)) => Ok(page),
            _ => Err(panicked()),
        }
    }

    /// Without a `user`, it is behind the Device's boundary.
    async fn start(
        common: Arc<Common>,
        user: Option<Confined>,
        gateway: Option<Arc<Gateway>>,
        tasks: &Tasks,
        fence: Fence,
        task: Task,
    ) -> Outcome<(Self, Beginning)> {
        let (limits, starting) = (common.settings.limits.clone(), common.clone());
        let boundary =
            user.as_ref().map_or(&common.settings.boundary, |it| &it.boundary).clone().into();
        let start = move || {
            let confined =
                user.as_ref().or(starting.settings.confined.as_ref()).ok_or_else(panicked)?;
            let started = Process::start(&starting, confined, &fence, gateway.as_deref(), task);
            let (process, socket) = started.map_err(|cause| not_started(&cause))?;
            let egress = gateway.map(|gateway| Egress { gateway, trust: process.trust.clone() });
            Ok(((process, socket), egress))
        };
        let ((mut process, socket), egress) = blocking(start).await?;
        let (outbox, outgoing) = outbox();
        let (began, beginning) = oneshot::channel();
        let link = Arc::new(Link {
            common,
            outbox,
            began: Some(began).into(),
            calls: Some(Calls::default()).into(),
            routes: Routes::new(limits.max_file_transfer_records).into(),
            command_ended: Notify::new(),
            cleanup_failed: AtomicBool::new(false),
            is_stuck: AtomicBool::new(false),
            dismissed: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        let worker = Self {
            link: link.clone(),
            account: process.account.clone(),
            boundary,
            egress,
            tasks: tasks.clone(),
        };
        let most = size(limits.max_response_bytes).saturating_add(ANSWER_SLACK_BYTES);
        let served = worker.serve_network(process.sockets.take());
        tasks.spawn(link.serve(process, socket, outgoing, most));
        let beginning = beginning.await.map_err(|_| panicked())??;
        served.map_err(|cause| not_started(&cause))?;
        Ok((worker, beginning))
    }

    /// The call is on its way when this returns.
    pub(super) fn admit(&self, method: Method, params: &RawValue) -> Outcome<Admission> {
        if let Some(answer) = self.answer_for_gateway(method, params)? {
            return Ok(Admission::Answered(answer));
        }
        if self.link.outbox.backlog() > MAX_BACKLOG_BYTES {
            return Err(Error::new(ErrorType::Busy, "the Session's worker is not reading"));
        }
        let answered = self.ask(|id| Order::Call { id, method: method.name(), params });
        let future = answered.map(move |answer| answer.unwrap_or_else(|_| Err(lost(method))));
        Ok(Admission::Accepted(Work { future: future.boxed(), tracker: self.tasks.clone() }))
    }

    /// The answer fails if the worker has gone.
    fn ask<'a>(&self, order: impl FnOnce(u64) -> Order<'a>) -> oneshot::Receiver<Answer> {
        let (answer, answered) = oneshot::channel();
        if let Some(calls) = &mut *self.link.calls.lock() {
            calls.last_id += 1;
            self.link.outbox.send(message(&order(calls.last_id)));
            calls.waiting.insert(calls.last_id, answer);
        }
        answered
    }

    pub(super) async fn running(&self) -> Option<Vec<ProcessSummary>> {
        let answered = tokio::time::timeout(SURVEY_PATIENCE, self.ask(|id| Order::Survey { id }));
        serde_json::from_str(answered.await.ok()?.ok()?.ok()?.get()).ok()
    }

    pub(super) fn terminate(&self) {
        self.link.outbox.send(message(&Order::Terminate));
    }

    pub(super) fn abort_transfers(&self) {
        self.link.routes.lock().suspend_resumable();
        self.link.outbox.send(message(&Order::AbortTransfers));
    }

    pub(super) async fn news(&self) -> News {
        tokio::select! {
            () = self.link.command_ended.notified() => News::CommandEnded,
            () = self.link.ended.cancelled() => News::Failed,
        }
    }

    /// A worker that does not answer is killed, and all that it ran goes with it.
    pub(super) async fn close(&self) -> bool {
        self.link.outbox.send(message(&Order::Close));
        let patience = CLOSE_PATIENCE + Duration::from_millis(100);
        if tokio::time::timeout(patience, self.link.dismissed.cancelled()).await.is_err() {
            self.link.is_stuck.store(true, Relaxed);
            self.link.dismissed.cancel();
        }
        self.link.ended.cancelled().await;
        !self.link.cleanup_failed.load(Relaxed)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.link.dismissed.cancel();
    }
}

impl Link {
    async fn serve(
        self: Arc<Self>,
        mut process: Process,
        socket: UnixStream,
        outgoing: Outgoing,
        most: usize,
    ) {
        if let Ok(mut socket) =
            socket.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(socket))
        {
            let (input, output) = socket.split();
            let mut reader = Reader::new(input, Decoder::new(most, most));
            let reading = async {
                while let Ok(Some(message)) = reader.read().await {
                    self.receive(message);
                }
            };
            // Its last replies may still be unread when a write fails.
            let writing = framing::write(outgoing, output).then(|_| std::future::pending());
            tokio::select! {
                () = reading => {}
                () = writing => {}
                () = self.dismissed.cancelled() => {}
            }
        }
        self.dismissed.cancel();
        self.routes.lock().reset_all();
        let calls = self.calls.lock().take();
        if self.is_stuck.load(Relaxed) {
            process.kill();
        }
        let said = tasks::spawn_blocking(|| process.finish()).await.unwrap_or_default();
        said.lines().for_each(|line| tracing::warn!("{line}"));
        let why = format!("the boundary cannot be enforced: {said}");
        self.begin(Err(Error::new(ErrorType::ExecutionIsolationFailed, why)));
        // Only now can nothing more come of them.
        drop(calls);
        self.ended.cancel();
    }

    /// Only the first counts.
    fn begin(&self, beginning: Outcome<Beginning>) {
        if let Some(began) = self.began.lock().take() {
            // Whoever started the worker may have left, and then it is dismissed.
            _ = began.send(beginning);
        }
    }

    fn receive(&self, message: Message) {
        let text = match message {
            Message::Data(frame) => return self.routes.lock().deliver(frame),
            Message::Control(text) => text,
        };
        match serde_json::from_str(&text) {
            Ok(Event::Began(beginning)) => self.begin(beginning),
            Ok(Event::Answer { id, answer }) => {
                let waiting =
                    self.calls.lock().as_mut().and_then(|calls| calls.waiting.remove(&id));
                if let Some(waiting) = waiting {
                    // Its task is dropped only as the runtime shuts down.
                    _ = waiting.send(answer.map(|result| Arc::new(result.to_owned())));
                }
            }
            Ok(Event::CommandEnded) => self.command_ended.notify_one(),
            Ok(Event::Ended(ended)) => self.common.endings.tell(ended),
            Ok(Event::Closed { is_clean }) => {
                self.cleanup_failed.store(!is_clean, Relaxed);
                self.dismissed.cancel();
            }
            Ok(Event::Log(line)) => tracing::warn!("{line:.2000}"),
            Err(_) => {
                tracing::error!("a worker's message cannot be read, so its Session ends");
                self.dismissed.cancel();
            }
        }
    }
}

fn not_started(cause: &io::Error) -> Error {
    let why = format!("cannot start a worker: {}", eip_settings::in_words(cause));
    match cause.kind() {
        // An id that this user namespace lacks is invalid.
        io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput => {
            Error::new(ErrorType::Denied, why).with_cause(Cause::PermissionDenied)
        }
        io::ErrorKind::Unsupported => Error::new(ErrorType::Unsupported, why),
        _ => Error::new(ErrorType::Busy, why),
    }
}

fn lost(method: Method) -> Error {
    let kind = match method.class() {
        Class::Replayed => ErrorType::UnknownOutcome,
        Class::Exempt | Class::Active => ErrorType::ProviderUnavailable,
    };
    Error::new(kind, "the Session's worker was killed, and the Session has ended")
}

//! A Session behind the execution boundary.
//!
//! Each has a process that runs this same engine, and that the daemon is a client of. The daemon keeps
//! the Session's life: attaching, parking and expiry. Requests and frames pass through. The worker charges
//! the Device's limits itself, through shared counters.

mod inside;
mod process;
mod transfers;

use std::collections::HashMap;
use std::sync::Arc;

use eip_spec::envelope::{self, Id, Reply, Request};
use eip_spec::frame::Message;
use eip_spec::stdio::Decoder;
use eip_spec::types::*;
use eip_spec::{Call, Class, DispatchStage, Error, ErrorType, Method, PROTOCOL_VERSION};
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

pub(crate) use self::inside::main;
use self::process::Process;
pub(crate) use self::process::probe;
use self::transfers::Routes;
use crate::carrier::pipe::{self, Reader};
use crate::carrier::{Incoming, Outbox, Outgoing, outbox};
use crate::device::Device;
use crate::dispatch::{Admission, Answer, Work};
use crate::files::Fence;
use crate::quota::Account;
use crate::session::blocking;
use crate::{Outcome, size};

/// A worker that has this much unread has been stopped by a command.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

/// The daemon's end. Dropping it ends the worker.
#[derive(Debug)]
pub(crate) struct Worker {
    link: Arc<Link>,
    /// The Session's, which only the worker charges.
    pub(crate) account: Arc<Account>,
}

#[derive(Debug)]
struct Link {
    outbox: Outbox,
    /// `None` once the worker has gone.
    calls: Mutex<Option<Calls>>,
    routes: Mutex<Routes>,
    complaint: Mutex<String>,
    dismissed: CancellationToken,
    /// The worker has exited, and its files are removed.
    ended: CancellationToken,
}

#[derive(Debug, Default)]
struct Calls {
    waiting: HashMap<Id, oneshot::Sender<Answer>>,
    last_id: i64,
}

impl Worker {
    pub(crate) async fn start(device: &Arc<Device>, fence: Fence) -> Outcome<Self> {
        let starting = device.clone();
        let start = move || {
            Process::start(&starting, &fence, false)
                .map_err(|cause| Error::new(ErrorType::Busy, cause.to_string()))
        };
        let (process, socket) = blocking(start).await?;
        let ((outbox, outgoing), account) = (outbox(), process.account.clone());
        let link = Arc::new(Link {
            outbox,
            calls: Some(Calls::default()).into(),
            routes: Routes::new(device.settings.limits.max_file_transfer_records).into(),
            complaint: Mutex::default(),
            dismissed: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        let most = size(device.settings.limits.max_response_bytes).saturating_add(1 << 20);
        device.tasks.spawn(link.clone().serve(process, socket, outgoing, most));
        let worker = Self { link, account };
        let hello = Initialize::new(
            vec![PROTOCOL_VERSION.into()],
            Software::new("envd".into(), "0".into()),
        );
        if worker.call(None, hello).await.is_err() {
            worker.dismiss().await;
            let why = format!("the boundary cannot be enforced: {}", worker.link.complaint.lock());
            return Err(Error::new(ErrorType::ExecutionIsolationFailed, why));
        }
        Ok(worker)
    }

    /// The request is on its way when this returns.
    pub(crate) fn call<P: Call>(
        &self,
        session: Option<&str>,
        params: P,
    ) -> impl Future<Output = Outcome<P::Result>> + use<P> {
        let answer = self.send(P::METHOD, session, &envelope::params(None, &params));
        async {
            serde_json::from_str(answer.await?.get())
                .map_err(|cause| Error::new(ErrorType::InternalError, cause.to_string()))
        }
    }

    pub(crate) fn forward(
        &self,
        method: Method,
        request: &Request,
        tracker: &tokio_util::task::TaskTracker,
    ) -> Outcome<Admission> {
        if self.link.outbox.backlog() > MAX_BACKLOG_BYTES {
            return Err(Error::new(ErrorType::Busy, "the Session's worker is not reading"));
        }
        let future = self.send(method, request.session.as_deref(), request.params).boxed();
        Ok(Admission::Accepted(Work { future, tracker: tracker.clone() }))
    }

    fn send(
        &self,
        method: Method,
        session: Option<&str>,
        params: &RawValue,
    ) -> impl Future<Output = Answer> + use<> {
        let (answer, answered) = oneshot::channel();
        if let Some(calls) = &mut *self.link.calls.lock() {
            calls.last_id += 1;
            let id = Id::Number(calls.last_id);
            self.link.outbox.send(Message::Control(envelope::request(
                &id,
                method.name(),
                session,
                params,
            )));
            calls.waiting.insert(id, answer);
        }
        async move { answered.await.unwrap_or_else(|_| Err(lost(method))) }
    }

    pub(crate) async fn ended(&self) {
        self.link.ended.cancelled().await;
    }

    pub(crate) async fn dismiss(&self) {
        self.link.dismissed.cancel();
        self.ended().await;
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
        process: Process,
        socket: std::os::unix::net::UnixStream,
        outgoing: Outgoing,
        most: usize,
    ) {
        if let Ok(mut socket) =
            socket.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(socket))
        {
            let (input, output) = socket.split();
            let mut reader = Reader::new(input, Decoder::new(most, most));
            let reading = async {
                while let Ok(Some(message)) = reader.next(false).await {
                    self.receive(message);
                }
            };
            // Its last replies may still be unread when a write fails.
            let writing = pipe::write(outgoing, output).then(|_| std::future::pending());
            tokio::select! {
                () = reading => {}
                () = writing => {}
                () = self.dismissed.cancelled() => {}
            }
        }
        self.routes.lock().reset_all();
        let calls = self.calls.lock().take();
        let said = tokio::task::spawn_blocking(|| process.finish()).await.unwrap_or_default();
        said.lines().for_each(|line| tracing::warn!("{line}"));
        *self.complaint.lock() = said;
        // Only now can nothing more come of them.
        drop(calls);
        self.ended.cancel();
    }

    fn receive(&self, message: Message) {
        match message {
            Message::Data(frame) => self.routes.lock().deliver(frame),
            Message::Control(text) => {
                if let Ok(Reply { id: Some(id), outcome, .. }) = Reply::parse(&text)
                    && let Some(answer) =
                        self.calls.lock().as_mut().and_then(|calls| calls.waiting.remove(&id))
                {
                    _ = answer.send(outcome.map(|result| Arc::new(result.to_owned())));
                }
            }
        }
    }
}

fn lost(method: Method) -> Error {
    const WHY: &str = "the Session's worker was killed, and the Session has ended";
    if method.class() != Class::Replayed {
        return Error::new(ErrorType::ProviderUnavailable, WHY);
    }
    let mut error = Error::new(ErrorType::UnknownOutcome, WHY);
    error.data.dispatch_stage = DispatchStage::Unknown;
    error
}

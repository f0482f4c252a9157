//! A carrier with one ordered stream of messages each way: a pipe, or a WebSocket.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use eip_spec::credit::WINDOW;
use eip_spec::envelope::Id;
use eip_spec::frame::{Address, Frame, Kind, Message, Reset};
use futures_util::{Sink, SinkExt, Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::pulse::Pulse;
use super::{Chunks, Fault, OwnedReply, Upload, weight};
use crate::{Error, Result, tasks};

/// Dropping it closes the connection.
#[derive(Debug)]
pub(crate) struct Framed(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    outgoing: mpsc::UnboundedSender<Message>,
    /// The content of transfers, which waits for all else.
    content: mpsc::UnboundedSender<Message>,
    pulse: Pulse,
    /// The bytes that wait in those two, and how many may.
    backlog: AtomicUsize,
    max_backlog: AtomicUsize,
    routes: Mutex<Routes>,
    lost: CancellationToken,
    finished: CancellationToken,
}

/// Who waits for what.
#[derive(Debug, Default)]
struct Routes {
    replies: HashMap<Id, oneshot::Sender<OwnedReply>>,
    /// Requests whose callers have left.
    forsaken: HashSet<Id>,
    transfers: HashMap<Address, mpsc::Sender<Frame>>,
    loss: Option<Error>,
}

impl Framed {
    /// Starts the task that moves messages. When the connection is over and both halves are dropped,
    /// that task runs `wind_up`. The two halves tell `pulse` of the bytes that they move.
    pub(crate) fn start(
        incoming: impl Stream<Item = Result<Message>> + Send + 'static,
        sink: impl Sink<Message, Error: Display + Send> + Send + 'static,
        pulse: Pulse,
        wind_up: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let (outgoing, mut first) = mpsc::unbounded_channel();
        let (content, mut second) = mpsc::unbounded_channel();
        let queue = futures_util::stream::poll_fn(move |cx| match first.poll_recv(cx) {
            Poll::Pending => second.poll_recv(cx),
            ready => ready,
        });
        let (lost, finished) = Default::default();
        let (backlog, max_backlog, routes) = (0.into(), usize::MAX.into(), Mutex::default());
        let shared =
            Shared { outgoing, content, pulse, backlog, max_backlog, routes, lost, finished };
        let shared = Arc::new(shared);
        let framed = Self(shared.clone());
        tasks::spawn(async move {
            let _finished = shared.finished.drop_guard_ref();
            shared.drive(incoming, sink, queue).await;
            wind_up.await;
        });
        framed
    }

    /// For a WebSocket, which shows only whole messages.
    pub(crate) fn over_messages(
        incoming: impl Stream<Item = Result<Message>> + Send + 'static,
        sink: impl Sink<Message, Error: Display + Send> + Send + 'static,
    ) -> Self {
        let pulse = Pulse::default();
        let counting = pulse.clone();
        let incoming = incoming.inspect_ok(move |message| counting.note_bytes(weight(message)));
        Self::start(incoming, sink, pulse, async {})
    }

    /// Ends the connection if the daemon ever leaves more than this unread.
    #[cfg(feature = "hub")]
    pub(crate) fn limit_backlog(self, bytes: usize) -> Self {
        self.0.max_backlog.store(bytes, Relaxed);
        self
    }

    /// Sends a frame that is not this client's own.
    pub(crate) fn pass(&self, frame: Frame) {
        self.0.send(Message::Data(frame));
    }

    /// The daemon's frames for `address`, from now on.
    pub(crate) fn listen(&self, address: Address) -> Result<Attachment> {
        // A whole window, and the frames that frame it.
        let (sender, frames) = mpsc::channel(WINDOW + 3);
        self.0.route(|routes| routes.transfers.insert(address.clone(), sender))?;
        Ok(Attachment { shared: self.0.clone(), address, frames })
    }

    pub(super) async fn exchange(&self, id: Id, text: String) -> Result<OwnedReply, Fault> {
        struct Awaited<'a>(&'a Shared, Id);

        impl Drop for Awaited<'_> {
            fn drop(&mut self) {
                let mut routes = self.0.routes.lock();
                if let Some((id, _)) = routes.replies.remove_entry(&self.1) {
                    routes.forsaken.insert(id);
                }
            }
        }

        let (sender, reply) = oneshot::channel();
        self.0.route(|routes| routes.replies.insert(id.clone(), sender)).map_err(Fault::Unsent)?;
        let _awaited = Awaited(&self.0, id);
        self.0.send(Message::Control(text));
        reply.await.map_err(|_| Fault::Unanswered(self.0.loss_or("a reply went missing")))
    }

    pub(super) fn pulse(&self) -> &Pulse {
        &self.0.pulse
    }

    pub(super) async fn download(
        &self,
        address: Address,
        resume_at: Option<u64>,
    ) -> Result<Chunks> {
        let mut attachment = self.listen(address)?;
        attachment.attach(resume_at).await?;
        let start = (attachment, resume_at.unwrap_or(0));
        let chunks = futures_util::stream::try_unfold(start, async |(mut attachment, received)| {
            match attachment.receive().await? {
                Frame { kind: Kind::Chunk(chunk), offset, .. } if offset == received => {
                    let received = received + chunk.len() as u64;
                    attachment.send(received, Kind::Credit);
                    Ok(Some((chunk, (attachment, received))))
                }
                Frame { kind: Kind::End, offset, .. } if offset == received => Ok(None),
                _ => Err(out_of_turn()),
            }
        });
        Ok(chunks.boxed())
    }

    pub(super) async fn upload(
        &self,
        address: Address,
        upload: &mut Upload,
        is_resumable: bool,
    ) -> Result<()> {
        let mut attachment = self.listen(address)?;
        // A new transfer has nothing to learn from the answer, so its chunks follow at once.
        if is_resumable && upload.end() == 0 {
            attachment.send(0, Kind::Resume);
        } else {
            upload.confirm(attachment.attach(is_resumable.then_some(0)).await?)?;
        }
        let mut sent = upload.confirmed();
        for chunk in &upload.unconfirmed {
            attachment.send(sent, Kind::Chunk(chunk.clone()));
            sent += chunk.len() as u64;
        }
        let mut has_ended = false;
        loop {
            if !has_ended && !upload.has_more() && (is_resumable || upload.unconfirmed.is_empty()) {
                attachment.send(sent, Kind::End);
                has_ended = true;
            }
            let may_send = upload.has_more() && upload.unconfirmed.len() < WINDOW;
            tokio::select! {
                frame = attachment.receive() => match frame? {
                    Frame { kind: Kind::Credit | Kind::Resumed, offset, .. } => upload.confirm(offset)?,
                    Frame { kind: Kind::EndAck, offset, .. } if has_ended && offset == sent => return Ok(()),
                    _ => return Err(out_of_turn()),
                },
                chunk = upload.advance(), if may_send => {
                    let chunk = chunk?;
                    if !chunk.is_empty() {
                        attachment.send(sent, Kind::Chunk(chunk));
                        sent = upload.end();
                    }
                }
            }
        }
    }

    pub(super) fn reset(&self, address: &Address) {
        self.0.send(Message::Data(address.frame(0, Kind::Reset(Reset::Cancelled))));
    }

    pub(super) fn loss(&self) -> Option<Error> {
        self.0.routes.lock().loss.clone()
    }

    pub(super) async fn lost(&self) {
        self.0.lost.cancelled().await;
    }

    pub(super) fn abandon(&self, cause: &str) {
        self.0.lose(Error::Connection(cause.into()));
    }

    pub(super) async fn finished(&self) {
        self.0.finished.cancelled().await;
    }
}

impl Drop for Framed {
    fn drop(&mut self) {
        self.abandon("the connection was closed");
    }
}

impl Shared {
    fn send(&self, message: Message) {
        if self.backlog.fetch_add(weight(&message), Relaxed) > self.max_backlog.load(Relaxed) {
            return self.lose(Error::Connection("the daemon does not read what it is sent".into()));
        }
        let queue = match message {
            Message::Data(Frame { kind: Kind::Chunk(_) | Kind::End, .. }) => &self.content,
            _ => &self.outgoing,
        };
        // A connection that has ended has failed its calls and transfers already.
        _ = queue.send(message);
    }

    async fn drive(
        &self,
        incoming: impl Stream<Item = Result<Message>>,
        sink: impl Sink<Message, Error: Display>,
        queue: impl Stream<Item = Message> + Unpin,
    ) {
        let (mut incoming, mut sink) = (pin!(incoming), pin!(sink));
        let reading = async {
            while let Some(message) = incoming.try_next().await? {
                self.deliver(message)?;
            }
            Ok(())
        };
        let writing = async {
            let mut queue = queue
                .inspect(|message| _ = self.backlog.fetch_sub(weight(message), Relaxed))
                .map(Ok);
            let failed = sink.send_all(&mut queue).await;
            // What the daemon said, or how it exited, tells more than a broken pipe does.
            tokio::time::sleep(Duration::from_millis(250)).await;
            failed.map_err(|cause| Error::Connection(format!("the connection broke: {cause}")))
        };
        let ended = tokio::select! {
            ended = reading => ended,
            ended = writing => ended,
            () = self.lost.cancelled() => Ok(()),
        };
        self.lose(
            ended
                .err()
                .unwrap_or_else(|| Error::Connection("the daemon closed the connection".into())),
        );
        // The connection ends whether or not the peer hears of it.
        _ = tokio::time::timeout(Duration::from_secs(1), sink.close()).await;
    }

    /// A message that nobody waits for is dropped: its caller has left.
    fn deliver(&self, message: Message) -> Result<()> {
        match message {
            Message::Control(text) => {
                let reply = OwnedReply::parse(&text)?;
                let id = reply.id.as_ref().ok_or_else(|| Error::protocol("a reply has no id"))?;
                self.pulse.note_reply(id);
                let mut routes = self.routes.lock();
                match routes.replies.remove(id) {
                    // The caller may have left.
                    Some(caller) => _ = caller.send(reply),
                    None if routes.forsaken.remove(id) => {}
                    None => return Err(Error::protocol("a reply has an id that no request had")),
                }
            }
            Message::Data(frame) => {
                let (transfers, address) =
                    (&mut self.routes.lock().transfers, frame.address.clone());
                if transfers.get(&address).is_some_and(|transfer| transfer.try_send(frame).is_err())
                {
                    transfers.remove(&address);
                }
            }
        }
        Ok(())
    }

    fn route<T>(&self, add: impl FnOnce(&mut Routes) -> T) -> Result<()> {
        let mut routes = self.routes.lock();
        if let Some(loss) = &routes.loss {
            return Err(loss.clone());
        }
        add(&mut routes);
        Ok(())
    }

    /// The first cause stands.
    fn lose(&self, cause: Error) {
        let mut routes = self.routes.lock();
        *routes = Routes { loss: routes.loss.take().or(Some(cause)), ..Routes::default() };
        self.lost.cancel();
    }

    fn loss_or(&self, violation: &str) -> Error {
        self.routes.lock().loss.clone().unwrap_or_else(|| Error::protocol(violation))
    }
}

/// One transfer's share of the connection.
pub(crate) struct Attachment {
    shared: Arc<Shared>,
    address: Address,
    frames: mpsc::Receiver<Frame>,
}

impl Attachment {
    fn send(&self, offset: u64, kind: Kind) {
        self.shared.send(Message::Data(self.address.frame(offset, kind)));
    }

    /// Gives the offset in the daemon's answer.
    async fn attach(&mut self, resume_at: Option<u64>) -> Result<u64> {
        let (offset, question, answer) = match resume_at {
            Some(offset) => (offset, Kind::Resume, Kind::Resumed),
            None => (0, Kind::Attach, Kind::Attached),
        };
        self.send(offset, question);
        match self.receive().await? {
            Frame { kind, offset, .. } if kind == answer => Ok(offset),
            _ => Err(out_of_turn()),
        }
    }

    /// Gives nothing once the connection is lost.
    pub(crate) async fn next(&mut self) -> Option<Frame> {
        self.frames.recv().await
    }

    async fn receive(&mut self) -> Result<Frame> {
        match self.next().await {
            Some(Frame { kind: Kind::Reset(reset), .. }) => Err(Error::Reset(reset)),
            Some(frame) => Ok(frame),
            None => Err(self.shared.loss_or("it sent more chunks than it had credit for")),
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.frames.close();
        let transfers = &mut self.shared.routes.lock().transfers;
        // A later attachment may have taken its place.
        if transfers.get(&self.address).is_some_and(mpsc::Sender::is_closed) {
            transfers.remove(&self.address);
        }
    }
}

fn out_of_turn() -> Error {
    Error::protocol("a data frame has the wrong kind or offset")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_whose_every_write_fails_is_still_wound_up() {
        let (near, _) = tokio::io::duplex(1);
        let (sender, wound_up) = oneshot::channel();
        // The test may have stopped waiting.
        let wind_up = async { _ = sender.send(()) };
        let sink = crate::carrier::pipe::write(near);
        let framed =
            Framed::start(futures_util::stream::pending(), sink, Pulse::default(), wind_up);
        assert!(framed.exchange(Id::Number(1), "{}".into()).await.is_err());
        wound_up.await.unwrap();
    }
}

//! One stream of a command's output: taking it from the pipe, and giving it to readers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use eip_spec::types::{OutputInfo, OutputSlice, Overflow};
use eip_spec::{Data, Error, ErrorType};
use parking_lot::Mutex;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::store::Store;
use super::terminal::Terminal;
use crate::quota::{Charge, Resource};
use crate::session::Session;
use crate::{Outcome, size, sys};

const READ_BYTES: usize = 16 << 10;
const BUSY_PIPE_BYTES: i32 = 512 << 10;
/// A paced command waits when half of this is unread. The rest takes what its pipe holds when it ends.
const PACED_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub(super) struct Output {
    reference: String,
    preview_bytes: u64,
    overflow: Overflow,
    /// The most that is stored.
    capacity: u64,
    state: Mutex<State>,
    moved: Notify,
}

/// `first <= end <= produced <= taken`
#[derive(Debug)]
struct State {
    store: Store,
    spool_bytes: Option<Charge>,
    /// Until the stream has ended.
    pipe: Option<Arc<Receiver>>,
    /// The offsets of what is stored.
    first: u64,
    end: u64,
    /// Bytes that have been stored or passed over.
    produced: u64,
    /// Bytes that have left the pipe.
    taken: u64,
    /// The furthest offset from which a read has started.
    read_from: u64,
}

impl Output {
    pub(super) fn new(
        session: &Session,
        reference: String,
        overflow: Overflow,
        pipe: Receiver,
    ) -> Self {
        let (limits, path) = (session.limits(), session.device.runtime.spool_path(&reference));
        let store = Store::new(path, session.account.overdraw(Resource::OutputMemory, 0));
        let state = State {
            store,
            spool_bytes: None,
            pipe: Some(pipe.into()),
            first: 0,
            end: 0,
            produced: 0,
            taken: 0,
            read_from: 0,
        };
        let most = if overflow == Overflow::Pace { PACED_BYTES } else { u64::MAX };
        Self {
            preview_bytes: limits.max_output_preview_bytes,
            capacity: limits.max_output_bytes_per_stream.min(most),
            state: state.into(),
            moved: Notify::new(),
            overflow,
            reference,
        }
    }

    pub(super) fn info(&self) -> Outcome<OutputInfo> {
        let state = self.state.lock();
        let len = if state.first == 0 { state.end.min(self.preview_bytes) } else { 0 };
        // A command's status must stay known when its stored output has been lost.
        let preview = match self.read_stored(&state, 0, len) {
            Err(error) if error.kind() == ErrorType::ProviderUnavailable => Bytes::new(),
            preview => preview?,
        };
        Ok(OutputInfo {
            reference: self.reference.clone(),
            producer_complete: state.pipe.is_none(),
            content_complete: state.pipe.is_none()
                && state.produced == state.end
                && state.first == 0,
            produced_bytes: state.produced,
            retained_bytes: state.end,
            preview: Data(preview),
        })
    }

    /// Some of the bytes from `offset` to `until`, and where they start: later, if the oldest are gone.
    pub(super) fn read(&self, offset: u64, until: u64, most: u64) -> Outcome<(u64, Bytes)> {
        let state = self.state.lock();
        let start = offset.max(state.first).min(until);
        Ok((start, self.read_stored(&state, start, (until - start).min(most))?))
    }

    fn read_stored(&self, state: &State, offset: u64, len: u64) -> Outcome<Bytes> {
        if state.store.is_released() {
            return Err(super::table::unknown_reference());
        }
        let position = offset % self.capacity;
        let bytes = state.store.read(position, len.min(self.capacity - position));
        bytes.map(Bytes::from).map_err(|cause| {
            Error::new(
                ErrorType::ProviderUnavailable,
                format!("cannot read the stored output: {cause}"),
            )
        })
    }

    /// All from `offset` to the present end.
    pub(super) fn slice_from(&self, offset: u64) -> Outcome<OutputSlice> {
        let end = self.state.lock().end;
        let (start, preview) = self.read(offset, end, self.preview_bytes)?;
        Ok(OutputSlice::new(self.reference.clone(), start, end, start - offset, Data(preview)))
    }

    /// Lets a paced command go on.
    pub(super) fn note_read_from(&self, offset: u64) {
        let mut state = self.state.lock();
        if self.overflow == Overflow::Pace && (state.read_from..=state.end).contains(&offset) {
            state.read_from = offset;
            self.moved.notify_waiters();
        }
    }

    async fn wait(&self, is_due: impl Fn(&State) -> bool) {
        loop {
            let moved = self.moved.notified();
            if is_due(&self.state.lock()) {
                return;
            }
            moved.await;
        }
    }

    /// Waits while `offset` is the end of an open stream.
    pub(super) async fn moves_from(&self, offset: u64) {
        self.wait(|state| state.end != offset || state.pipe.is_none()).await;
    }

    /// Waits until all that has been written so far is stored.
    pub(super) fn caught_up(&self) -> impl Future<Output = ()> {
        let state = self.state.lock();
        let written = state.taken + state.pipe.as_deref().map_or(0, sys::waiting);
        self.wait(move |state| state.produced >= written || state.pipe.is_none())
    }

    pub(super) fn end(&self) -> u64 {
        self.state.lock().end
    }

    pub(super) fn holds_bytes(&self) -> bool {
        self.state.lock().spool_bytes.is_some()
    }

    /// Deletes the bytes of a finished stream.
    pub(super) fn release(&self) {
        let mut state = self.state.lock();
        state.spool_bytes = None;
        state.store.release();
    }

    /// Stores what comes through the pipe, until it closes. Once the `writers_gone`, it takes only what
    /// the pipe holds: a stranger may have been handed the other end.
    pub(super) async fn capture(
        &self,
        terminal: Option<&Terminal>,
        session: &Session,
        writers_gone: &CancellationToken,
        fail: impl Fn(Error),
    ) {
        let Some(pipe) = self.state.lock().pipe.clone() else { return };
        let (mut last_bytes, may_splice) = (None, terminal.is_none());
        while last_bytes != Some(0) {
            let ready = async {
                self.wait(|state| self.overflow != Overflow::Pace || self.room(state, true) > 0)
                    .await;
                pipe.readable().await
            };
            let taken = match writers_gone.run_until_cancelled(ready).await {
                Some(ready) => {
                    ready.and_then(|()| pipe.try_io(|| self.take(&pipe, may_splice, true)))
                }
                None => {
                    last_bytes.get_or_insert_with(|| sys::capacity(&pipe) + 1);
                    self.take(&pipe, may_splice, false)
                }
            };
            let Taken { len, kept, unwritten } = match taken {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && last_bytes.is_none() => {
                    continue;
                }
                Ok(Taken { len: 0, .. }) | Err(_) => break,
                Ok(taken) => taken,
            };
            last_bytes = last_bytes.map(|left| left.saturating_sub(len as u64));
            terminal.inspect(|terminal| terminal.draw(&unwritten));
            let stored = match kept {
                0 => None,
                _ => self.store(&unwritten, kept, &pipe, session).await.map_err(&fail).ok(),
            };
            self.count(len, stored.map(|charge| (kept, charge)));
            if kept < len {
                let why = format!(
                    "the command wrote more than {} bytes to one stream (max_output_bytes_per_stream)",
                    self.capacity
                );
                fail(Error::new(ErrorType::OutputLimitExceeded, why));
            }
            // A flood must not keep the thread from other work.
            tokio::task::yield_now().await;
        }
        let mut state = self.state.lock();
        state.pipe = None;
        state.store.finish();
        self.moved.notify_waiters();
    }

    /// How many more bytes may be stored in one piece.
    fn room(&self, state: &State, may_wait: bool) -> usize {
        let to_ring_end = self.capacity - state.end % self.capacity;
        size(match self.overflow {
            Overflow::Kill => self.capacity - state.end,
            Overflow::Pace if may_wait => to_ring_end
                .min(self.capacity.div_ceil(2).saturating_sub(state.end - state.read_from)),
            _ => to_ring_end,
        })
    }

    fn take(&self, pipe: &Receiver, may_splice: bool, may_wait: bool) -> io::Result<Taken> {
        let mut state = self.state.lock();
        // Bytes after a gap are only counted.
        let room = if state.produced == state.end { self.room(&state, may_wait) } else { 0 };
        let file = state.store.file().filter(|_| may_splice && room > 0);
        let taken = match file
            .map(|file| sys::splice_into(pipe, file, state.end % self.capacity, room.min(1 << 20)))
        {
            Some(Ok(len)) => Taken { len, kept: len, unwritten: Vec::new() },
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
            // After any other error, a plain read and write will tell whose fault it is.
            _ => {
                let mut buffer = [0; READ_BYTES];
                let len = sys::read(
                    pipe,
                    &mut buffer[..if room == 0 { READ_BYTES } else { room.min(READ_BYTES) }],
                )?;
                Taken { len, kept: len.min(room), unwritten: buffer[..len.min(room)].to_vec() }
            }
        };
        state.taken += taken.len as u64;
        state.first = (state.end + taken.kept as u64).saturating_sub(self.capacity);
        Ok(taken)
    }

    fn count(&self, produced: usize, stored: Option<(usize, Charge)>) {
        let mut state = self.state.lock();
        state.produced += produced as u64;
        if let Some((len, charge)) = stored {
            state.end += len as u64;
            match &mut state.spool_bytes {
                Some(held) => held.absorb(charge),
                none => *none = Some(charge),
            }
        }
        self.moved.notify_waiters();
    }

    /// Pays for `len` more bytes, and writes `unwritten`: those of them that were not spliced.
    async fn store(
        &self,
        unwritten: &[u8],
        len: usize,
        pipe: &Receiver,
        session: &Session,
    ) -> Outcome<Charge> {
        let end = self.end();
        let growth = if end < self.capacity { len as u64 } else { 0 };
        let charge = (session.reserve(Resource::SpoolBytes, growth))
            .map_err(|limit| limit.into_error(ErrorType::OutputLimitExceeded))?;
        let write = || {
            let store = &mut self.state.lock().store;
            let was_in_memory = store.file().is_none();
            store.write(end % self.capacity, unwritten)?;
            if was_in_memory && store.file().is_some() {
                sys::enlarge(
                    pipe,
                    i32::try_from(self.capacity / 2)
                        .unwrap_or(i32::MAX)
                        .clamp(64 << 10, BUSY_PIPE_BYTES),
                );
            }
            io::Result::Ok(())
        };
        // While descriptors are short, the command waits on its pipe, and loses nothing.
        for tries_left in (0..200).rev() {
            match write() {
                Ok(()) => break,
                Err(cause)
                    if sys::is_out_of_descriptors(&cause)
                        && tries_left > 0
                        && !session.closing.is_cancelled() =>
                {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                Err(cause) => {
                    let why = format!(
                        "the command was ended, because its output could not be stored: {cause}"
                    );
                    return Err(Error::new(ErrorType::UnknownOutcome, why));
                }
            }
        }
        Ok(charge)
    }
}

/// Bytes that have left the pipe.
struct Taken {
    len: usize,
    /// How many of them there is room for.
    kept: usize,
    /// Those, unless they were spliced straight to the spool.
    unwritten: Vec<u8>,
}

//! One stream of a command's output: taking it from the pipe, and giving it to readers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use eip_settings::in_words;
use eip_spec::types::{OutputInfo, OutputSlice, Overflow};
use eip_spec::{Data, Error, ErrorType};
use parking_lot::Mutex;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::store::{MAX_IN_MEMORY, Store};
use super::terminal::Terminal;
use crate::base::quota::{Charge, Resource};
use crate::base::{Outcome, size};
use crate::methods::Resources;
use crate::sys;

const READ_BYTES: usize = 16 << 10;
const BUSY_PIPE_BYTES: i32 = 512 << 10;
/// A paced command waits when half of this is unread. The rest takes what its pipe holds when it ends.
const PACED_BYTES: u64 = 4 << 20;
/// How long a stream that has found no room stays in memory, before it tries the spool again.
const CRAMPED_FOR: Duration = Duration::from_secs(3);
/// Any stream may have this much in memory when the disk cannot take it.
const SHORT_BYTES: u64 = 4 << 10;
/// Streams that can do without the spool leave this part of it to those that cannot.
const SPARED_PART: u64 = 16;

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

/// `store.end() <= produced <= taken`
#[derive(Debug)]
struct State {
    store: Store,
    spool_bytes: Option<Charge>,
    /// Until the stream has ended.
    pipe: Option<Arc<Receiver>>,
    /// Bytes that have been stored or passed over.
    produced: u64,
    /// Bytes that have left the pipe.
    taken: u64,
    /// The furthest offset from which a read has started.
    read_from: u64,
    /// Until then, only a little is kept, and in memory.
    cramped_until: Option<Instant>,
}

impl State {
    fn is_cramped(&self) -> bool {
        self.cramped_until.is_some_and(|until| Instant::now() < until)
    }

    fn pay(&mut self, charge: Charge) {
        match &mut self.spool_bytes {
            Some(held) => held.absorb(charge),
            none => *none = Some(charge),
        }
    }
}

impl Output {
    pub(super) fn new(
        resources: &Resources,
        reference: String,
        overflow: Overflow,
        pipe: Receiver,
    ) -> Self {
        let limits = resources.limits();
        let most = if overflow == Overflow::Pace { PACED_BYTES } else { u64::MAX };
        let capacity = limits.max_output_bytes_per_stream.min(most);
        let path = resources.common.runtime.spool_path(&reference);
        let state = State {
            store: Store::new(
                path,
                capacity,
                resources.account.overdraw(Resource::OutputMemory, 0),
            ),
            spool_bytes: None,
            pipe: Some(pipe.into()),
            produced: 0,
            taken: 0,
            read_from: 0,
            cramped_until: None,
        };
        Self {
            preview_bytes: limits.max_output_preview_bytes,
            capacity,
            state: state.into(),
            moved: Notify::new(),
            overflow,
            reference,
        }
    }

    pub(super) fn info(&self) -> Outcome<OutputInfo> {
        let state = self.state.lock();
        let end = state.store.end();
        let has_start = state.store.first() == 0;
        let len = if has_start { end.min(self.preview_bytes) } else { 0 };
        // A command's status must stay known when its stored output has been lost.
        let preview = match read_stored(&state.store, 0, len) {
            Err(error) if error.kind() == ErrorType::ProviderUnavailable => Bytes::new(),
            preview => preview?,
        };
        Ok(OutputInfo {
            reference: self.reference.clone(),
            producer_complete: state.pipe.is_none(),
            content_complete: state.pipe.is_none() && state.produced == end && has_start,
            produced_bytes: state.produced,
            retained_bytes: end,
            preview: Data(preview),
        })
    }

    /// Some of the bytes from `offset` to `until`, and where they start: later, if the oldest are gone.
    pub(super) fn read(&self, offset: u64, until: u64, most: u64) -> Outcome<(u64, Bytes)> {
        let state = self.state.lock();
        let start = offset.max(state.store.first()).min(until);
        Ok((start, read_stored(&state.store, start, (until - start).min(most))?))
    }

    /// All from `offset` to the present end.
    pub(super) fn slice_from(&self, offset: u64) -> OutputSlice {
        let end = self.end();
        // The script has run, and its result must say so even if its output has been lost.
        let (start, preview) =
            self.read(offset, end, self.preview_bytes).unwrap_or((offset, Bytes::new()));
        OutputSlice::new(self.reference.clone(), start, end, start - offset, Data(preview))
    }

    /// Lets a paced command go on.
    pub(super) fn note_read_from(&self, offset: u64) {
        let mut state = self.state.lock();
        let unread = state.read_from..=state.store.end();
        if self.overflow == Overflow::Pace && unread.contains(&offset) {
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
        self.wait(|state| state.store.end() != offset || state.pipe.is_none()).await;
    }

    /// Waits until all that has been written so far is stored.
    pub(super) fn caught_up(&self) -> impl Future<Output = ()> {
        let state = self.state.lock();
        let written = state.taken + state.pipe.as_deref().map_or(0, sys::waiting);
        self.wait(move |state| state.produced >= written || state.pipe.is_none())
    }

    pub(super) fn end(&self) -> u64 {
        self.state.lock().store.end()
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
        resources: &Resources,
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
            let taken = match taken {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && last_bytes.is_none() => {
                    continue;
                }
                Ok(Taken { len: 0, .. }) | Err(_) => break,
                Ok(taken) => taken,
            };
            last_bytes = last_bytes.map(|left| left.saturating_sub(taken.len as u64));
            if let Some(terminal) = terminal {
                terminal.draw(taken.unwritten.clone(), &resources.closing).await;
            }
            if taken.kept > 0 {
                self.keep(&taken, &pipe, resources).await.unwrap_or_else(&fail);
            }
            self.state.lock().produced += taken.len as u64;
            self.moved.notify_waiters();
            if taken.kept < taken.len {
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

    /// How many more bytes may be stored at once.
    fn room(&self, state: &State, may_wait: bool) -> usize {
        let end = state.store.end();
        size(match self.overflow {
            Overflow::Kill => self.capacity - end,
            Overflow::Pace if may_wait => {
                let most = if state.is_cramped() { MAX_IN_MEMORY } else { u64::MAX };
                self.capacity.div_ceil(2).min(most).saturating_sub(end - state.read_from)
            }
            _ => self.capacity,
        })
    }

    fn take(&self, pipe: &Receiver, may_splice: bool, may_wait: bool) -> io::Result<Taken> {
        let mut state = self.state.lock();
        // Bytes after a gap are only counted.
        let has_gap = state.produced != state.store.end();
        let room = if has_gap { 0 } else { self.room(&state, may_wait) };
        let held = state.store.end() - state.store.first();
        let spliced = (may_splice && room > 0).then(|| state.store.splice(pipe, room.min(1 << 20)));
        let (len, kept, unwritten) = match spliced.flatten() {
            Some(Ok(len @ 1..)) => (len, len, Vec::new()),
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
            // After any other error, a plain read and write will tell whose fault it is. A read also
            // tells an empty pipe from a closed one, which gVisor's `splice` does not.
            _ => {
                let mut buffer = [0; READ_BYTES];
                let most = if room == 0 { READ_BYTES } else { room.min(READ_BYTES) };
                let len = sys::read(pipe, &mut buffer[..most])?;
                (len, len.min(room), buffer[..len.min(room)].to_vec())
            }
        };
        state.taken += len as u64;
        Ok(Taken { len, kept, unwritten, growth: (self.capacity - held).min(kept as u64) })
    }

    /// Stores what has been taken. A lack of room fails only a stream that must be kept whole.
    async fn keep(&self, taken: &Taken, pipe: &Receiver, resources: &Resources) -> Outcome<()> {
        if !self.state.lock().is_cramped() {
            match self.spool(taken, pipe, resources).await {
                Err(cause) if self.overflow != Overflow::Kill => {
                    tracing::debug!(%cause, "a stream of output goes on in memory");
                    self.state.lock().cramped_until = Some(Instant::now() + CRAMPED_FOR);
                }
                // On a full disk, the short output of `df` or `rm` still gets through.
                Err(cause)
                    if cause.kind() == ErrorType::UnknownOutcome && self.is_short_with(taken) => {}
                stored => return stored,
            }
        }
        let mut state = self.state.lock();
        let keep_from = match self.overflow {
            Overflow::Pace => state.read_from,
            _ => (state.store.end() + taken.kept as u64).saturating_sub(MAX_IN_MEMORY),
        };
        let memory = resources.account.overdraw(Resource::OutputMemory, 0);
        state.store.accept(taken.spliced());
        state.store.append_without_disk(&taken.unwritten, keep_from, memory);
        let held = state.store.end() - state.store.first();
        state.spool_bytes = Some(resources.account.overdraw(Resource::SpoolBytes, held));
        Ok(())
    }

    fn is_short_with(&self, taken: &Taken) -> bool {
        self.end() + taken.kept as u64 <= SHORT_BYTES
    }

    /// Pays for what has been taken, and writes it unless it was spliced.
    async fn spool(&self, taken: &Taken, pipe: &Receiver, resources: &Resources) -> Outcome<()> {
        let reserve = |bytes| {
            (resources.reserve(Resource::SpoolBytes, bytes))
                .map_err(|limit| limit.into_error(ErrorType::OutputLimitExceeded))
        };
        if self.overflow != Overflow::Kill && taken.growth > 0 {
            drop(reserve(taken.growth + resources.limits().max_spool_bytes / SPARED_PART)?);
        }
        let charge = match taken.growth {
            0 => resources.account.overdraw(Resource::SpoolBytes, 0),
            growth => reserve(growth)?,
        };
        // While descriptors are short, the command waits on its pipe, and loses nothing.
        let mut tries_left = 200;
        while let Err(cause) = self.write(taken, pipe) {
            tries_left -= 1;
            if !sys::is_out_of_descriptors(&cause)
                || tries_left == 0
                || resources.closing.is_cancelled()
            {
                return Err(not_stored(&self.state.lock().store, &cause));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        self.state.lock().pay(charge);
        Ok(())
    }

    fn write(&self, taken: &Taken, pipe: &Receiver) -> io::Result<()> {
        let store = &mut self.state.lock().store;
        let was_on_disk = store.is_on_disk();
        store.append(&taken.unwritten)?;
        store.accept(taken.spliced());
        if store.is_on_disk() && !was_on_disk {
            let half = i32::try_from(self.capacity / 2).unwrap_or(i32::MAX);
            sys::enlarge(pipe, half.clamp(64 << 10, BUSY_PIPE_BYTES));
        }
        Ok(())
    }
}

fn read_stored(store: &Store, offset: u64, len: u64) -> Outcome<Bytes> {
    if store.is_released() {
        return Err(super::table::unknown_reference());
    }
    store.read(offset, len).map(Bytes::from).map_err(|cause| {
        let why = format!("cannot read the stored output: {}", in_words(cause));
        Error::new(ErrorType::ProviderUnavailable, why)
    })
}

fn not_stored(store: &Store, cause: &io::Error) -> Error {
    let why = format!(
        "the output could not be stored on the disk that holds {} ({}), so the command was killed",
        store.path().parent().unwrap_or(store.path()).display(),
        in_words(cause)
    );
    Error::new(ErrorType::UnknownOutcome, why)
}

/// Bytes that have left the pipe.
struct Taken {
    len: usize,
    /// How many of them there is room for.
    kept: usize,
    /// Those, unless they were spliced straight to the spool.
    unwritten: Vec<u8>,
    /// How much more the store holds with them. A full ring does not grow.
    growth: u64,
}

impl Taken {
    fn spliced(&self) -> usize {
        self.kept - self.unwritten.len()
    }
}

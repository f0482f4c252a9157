//! One transfer's state, and what each frame does to it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use eip_spec::allowance::Allowance;
use eip_spec::credit::{WINDOW, Window};
use eip_spec::frame::{Address, Frame, Kind, Reset};
use eip_spec::types::ReadCompletion;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::writer::Upload;
use crate::base::outbox::Outbox;
use crate::base::quota::Charge;
use crate::base::size;
use crate::methods::TAKE_UP_TIME;

/// The largest chunk of a download.
const CHUNK_BYTES: usize = 256 << 10;
/// A peer that does not read holds back its downloads at this backlog.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl Direction {
    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Read => "reader",
            Self::Write => "writer",
        }
    }
}

/// ```text
///                  ┌▶ Sent ─────────────── close_reader ─────────────┐
/// Open ▶ Streaming ┤                                                 ├▶ Over
///                  └▶ Ending ▶ Sealed ── commit_writer ▶ Committing ─┘
/// ```
/// A RESET, an abort, expiry or carrier loss leads to `Over` from anywhere before `Committing`,
/// except that `Sent` outlasts its carrier, as does every phase after a RESUME.
#[derive(Debug)]
pub(super) enum Phase {
    Open,
    Streaming,
    Sent(ReadCompletion),
    /// A resumable tunnel has sent its last frame, and can repeat that until the host ends it.
    Drained,
    /// END has come, and the last chunks are being written.
    Ending,
    Sealed(Box<Upload>),
    Committing,
    Over(Result<(), Reset>),
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) phase: Phase,
    pub(super) window: Window,
    allowance: Allowance,
    /// Chunks of an upload that have yet to be written.
    pub(super) received: Vec<Bytes>,
    /// Chunks of a resumable download that have no credit yet.
    sent: VecDeque<Bytes>,
    pub(super) is_resumable: bool,
    /// Whoever attached, until it is sent RESET.
    pub(super) peer: Option<Outbox>,
    /// The operation that closed a reader, and its answer, in case that was lost.
    pub(super) closed_by: Option<(String, ReadCompletion)>,
    /// The published client gives up its Session if any frame follows a RESET.
    is_reset: bool,
    last_activity: Instant,
    slot: Option<Arc<Charge>>,
}

#[derive(Debug)]
pub(super) struct Transfer {
    pub(super) address: Address,
    pub(super) direction: Direction,
    /// A tunnel expires only while nobody has attached it, and leaves no record.
    pub(super) is_tunnel: bool,
    state: Mutex<State>,
    changed: Notify,
}

impl State {
    pub(super) fn end(&mut self, outcome: Result<(), Reset>) {
        (self.phase, self.slot, self.received) = (Phase::Over(outcome), None, Vec::new());
        self.sent = VecDeque::new();
        if outcome.is_ok() {
            self.peer = None;
        }
    }

    /// Whether a download that has no more to send may say so.
    pub(super) fn may_end(&self) -> bool {
        self.is_resumable || self.window.is_settled()
    }

    /// Tells whether it names the end of a chunk that was without credit.
    fn take_credit(&mut self, offset: u64) -> bool {
        self.allowance.credited(offset, Instant::now().into());
        self.window.credit(offset).is_ok()
    }

    /// Takes credit for a resumable download. Tells whether it is old, or names the end of a chunk.
    fn confirm(&mut self, offset: u64) -> bool {
        let mut start = self.window.credited();
        if offset > start && !self.take_credit(offset) {
            return false;
        }
        while start < offset
            && let Some(chunk) = self.sent.pop_front()
        {
            start += chunk.len() as u64;
        }
        true
    }

    fn may_abort(&self) -> bool {
        !matches!(self.phase, Phase::Committing | Phase::Over(_))
    }
}

impl Transfer {
    pub(super) fn new(
        address: Address,
        direction: Direction,
        is_tunnel: bool,
        slot: Arc<Charge>,
    ) -> Self {
        let state = State {
            phase: Phase::Open,
            window: Window::default(),
            allowance: Allowance::default(),
            received: Vec::new(),
            sent: VecDeque::new(),
            is_resumable: false,
            peer: None,
            closed_by: None,
            is_reset: false,
            last_activity: Instant::now(),
            slot: Some(slot),
        };
        Self { address, direction, is_tunnel, state: Mutex::new(state), changed: Notify::new() }
    }

    /// Changes the state, and wakes whoever waits on it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.last_activity = Instant::now();
        let result = change(&mut state);
        self.changed.notify_waiters();
        result
    }

    /// Waits until `ready` gives a value.
    pub(super) async fn wait<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = ready(&mut self.state.lock()) {
                return value;
            }
            changed.await;
        }
    }

    /// Waits for the `deadline`, or until nothing has happened for `idle`.
    pub(super) async fn expired(&self, deadline: Instant, idle: Duration) {
        loop {
            let (is_unattached, last_activity) = {
                let state = self.state.lock();
                (matches!(state.phase, Phase::Open), state.last_activity)
            };
            if self.is_tunnel && !is_unattached {
                return std::future::pending().await;
            }
            let idle = if is_unattached { idle.min(TAKE_UP_TIME) } else { idle };
            let due = deadline.min(last_activity + idle);
            if due <= Instant::now() {
                return;
            }
            tokio::time::sleep_until(due).await;
        }
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.state.lock().phase, Phase::Over(_))
    }

    pub(super) fn send(&self, state: &State, offset: u64, kind: Kind) {
        if let Some(peer) = &state.peer {
            peer.send_frame(self.address.frame(offset, kind));
        }
    }

    /// Waits until a download may send a chunk, and gives the most that this may hold.
    pub(super) async fn room(&self, frame_bytes: u64) -> u64 {
        let peer = self.wait(|state| state.peer.clone().filter(|_| state.window.has_room())).await;
        peer.backlog_below(MAX_BACKLOG_BYTES).await;
        self.chunk_bytes(&self.state.lock(), frame_bytes)
    }

    /// Likewise, if that takes no wait.
    pub(super) fn room_now(&self, frame_bytes: u64) -> Option<u64> {
        let state = self.state.lock();
        let has_room =
            state.window.has_room() && state.peer.as_ref()?.backlog() < MAX_BACKLOG_BYTES;
        has_room.then(|| self.chunk_bytes(&state, frame_bytes))
    }

    fn chunk_bytes(&self, state: &State, frame_bytes: u64) -> u64 {
        let share = state.allowance.share(WINDOW);
        (size(frame_bytes) - self.address.overhead()).min(share).min(CHUNK_BYTES) as u64
    }

    pub(super) fn send_chunk(&self, chunk: Bytes) -> Result<(), Reset> {
        self.update(|state| {
            // A thread may have been reading it while the transfer was reset.
            if let Phase::Over(Err(reset)) = state.phase {
                return Err(reset);
            }
            let offset = state.window.offset();
            state.window.chunk(offset, chunk.len()).map_err(|_| Reset::Internal)?;
            state.allowance.sent(state.window.offset(), Instant::now().into());
            if state.is_resumable {
                state.sent.push_back(chunk.clone());
            }
            self.send(state, offset, Kind::Chunk(chunk));
            Ok(())
        })
    }

    /// A tunnel's next chunk, or `None` after END.
    pub(super) async fn next_received(&self) -> Option<Bytes> {
        self.wait(|state| match state.received.is_empty() {
            true => matches!(state.phase, Phase::Ending).then_some(None),
            false => Some(Some(state.received.remove(0))),
        })
        .await
    }

    /// For the oldest chunk that has none, which holds `len` bytes.
    pub(super) fn give_credit(&self, len: usize) {
        self.update(|state| {
            let end = state.window.credited() + len as u64;
            // These are our own offsets, which are in order.
            _ = state.window.credit(end);
            self.send(state, end, Kind::Credit);
        });
    }

    /// Sends a tunnel's `last` frame. One that can be resumed then stays, as `Drained`, if `lingers`.
    pub(super) fn finish(&self, last: Kind, lingers: bool) {
        self.update(|state| {
            if let Phase::Streaming | Phase::Ending = state.phase {
                self.send(state, state.window.offset(), last);
                match lingers && state.is_resumable {
                    true => state.phase = Phase::Drained,
                    false => state.end(Ok(())),
                }
            }
        });
    }

    /// Makes `from` the peer, and sends it again what the last one may have missed.
    fn try_resume(&self, state: &mut State, offset: u64, from: &Outbox) -> bool {
        // Each RESUME gets an answer, because an earlier RESET may have been lost.
        state.is_reset = false;
        if matches!(state.phase, Phase::Open) {
            (state.phase, state.is_resumable) = (Phase::Streaming, true);
        }
        let is_download = self.direction == Direction::Read;
        if !state.is_resumable || !state.may_abort() || is_download && !state.confirm(offset) {
            return false;
        }
        state.peer = Some(from.clone());
        let mut offset = state.window.credited();
        self.send(state, if is_download { state.window.offset() } else { offset }, Kind::Resumed);
        for chunk in &state.sent {
            self.send(state, offset, Kind::Chunk(chunk.clone()));
            offset += chunk.len() as u64;
        }
        if is_download && matches!(state.phase, Phase::Sent(_) | Phase::Drained) {
            self.send(state, offset, Kind::End);
        }
        true
    }

    pub(super) fn attach(&self, outbox: &Outbox) -> bool {
        self.update(|state| self.try_attach(state, outbox))
    }

    fn try_attach(&self, state: &mut State, outbox: &Outbox) -> bool {
        let is_open = matches!(state.phase, Phase::Open);
        if is_open {
            (state.phase, state.peer) = (Phase::Streaming, Some(outbox.clone()));
            self.send(state, 0, Kind::Attached);
        }
        is_open
    }

    /// Ends the transfer, unless it is too late for that. Tells a peer that is still moving bytes.
    pub(super) fn abort(&self, reason: Reset) {
        self.update(|state| self.abort_in(state, reason));
    }

    pub(super) fn lose_connection(&self) {
        self.update(|state| match state.phase {
            Phase::Sent(_) => (state.peer, state.slot) = (None, None),
            _ if state.is_resumable => state.peer = None,
            Phase::Open if self.is_tunnel => {}
            _ => self.abort_in(state, Reset::Cancelled),
        });
    }

    pub(super) fn abort_in(&self, state: &mut State, reason: Reset) {
        if !matches!(state.phase, Phase::Over(_)) {
            tracing::debug!(handle = self.address.handle(), %reason, "a transfer is reset");
        }
        let is_moving = matches!(state.phase, Phase::Streaming | Phase::Ending);
        if state.may_abort() {
            state.end(Err(reason));
        }
        if let Some(peer) = state.peer.take().filter(|_| is_moving) {
            self.reset(state, reason, &peer);
        }
    }

    fn reset(&self, state: &mut State, reason: Reset, peer: &Outbox) {
        if !std::mem::replace(&mut state.is_reset, true) {
            peer.send_frame(self.address.frame(state.window.offset(), Kind::Reset(reason)));
        }
    }

    pub(super) fn receive(&self, Frame { offset, kind, .. }: Frame, from: &Outbox) {
        self.update(|state| {
            let is_streaming = matches!(state.phase, Phase::Streaming);
            let fits = match (&kind, self.direction) {
                (Kind::Attach, _) => self.try_attach(state, from),
                (Kind::Resume, _) => self.try_resume(state, offset, from),
                (Kind::Credit, Direction::Read) if state.is_resumable => state.confirm(offset),
                // It has been sent again.
                (Kind::Chunk(_), Direction::Write)
                    if state.is_resumable && offset < state.window.offset() =>
                {
                    true
                }
                (Kind::End, Direction::Write) if state.is_resumable && !is_streaming => {
                    if let Phase::Sealed(_) | Phase::Drained = state.phase {
                        self.send(state, offset, Kind::EndAck);
                    }
                    state.may_abort() && offset == state.window.offset()
                }
                (Kind::Credit, Direction::Read) if is_streaming => state.take_credit(offset),
                (Kind::Chunk(bytes), Direction::Write) if is_streaming => {
                    state.received.push(bytes.clone());
                    state.window.chunk(offset, bytes.len()).is_ok()
                }
                (Kind::End, Direction::Write)
                    if is_streaming && offset == state.window.offset() =>
                {
                    state.phase = Phase::Ending;
                    true
                }
                _ => false,
            };
            if !fits {
                let reason = match (kind, &state.phase) {
                    (Kind::Reset(_), _) => Reset::Cancelled,
                    (_, Phase::Over(Err(earlier))) => *earlier,
                    _ => Reset::Protocol,
                };
                self.abort_in(state, reason);
                self.reset(state, reason, from);
            }
        });
    }
}

//! A command's standard input.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use eip_spec::{Error, ErrorType};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::base::Outcome;
use crate::methods::Op;
use crate::sys::Pty;

/// A terminal that collects lines drops, in silence, what comes after the first 4,095 bytes of one.
const LONG_LINE_BYTES: usize = 4000;

/// What the request says about input.
pub(super) struct Feed {
    pub(super) initial: Bytes,
    pub(super) keep_open: bool,
    pub(super) limit: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Stdin {
    /// Writers take turns, in order of arrival.
    turn: Arc<Mutex<Pipe>>,
    is_open: AtomicBool,
    ended: CancellationToken,
}

#[derive(Debug)]
struct Pipe {
    sender: Option<pipe::Sender>,
    allowance: u64,
    /// For a terminal.
    line: Option<Line>,
}

/// The line that is being typed.
#[derive(Clone, Copy, Debug, Default)]
struct Line {
    /// It may be less: an erased key still counts.
    len: usize,
    /// It is long, and cannot be empty. Handing over an empty line would mean the end of input.
    is_due: bool,
}

impl Line {
    /// Tells whether the line is now due to be handed over.
    fn add(&mut self, key: u8) -> bool {
        self.len = if matches!(key, b'\n' | b'\r') { 0 } else { self.len + 1 };
        self.is_due = self.len >= LONG_LINE_BYTES && (key == b'\t' || !key.is_ascii_control());
        self.is_due
    }

    /// How many of `keys` to type at once.
    fn takes(mut self, keys: &[u8]) -> usize {
        let keys = &keys[..keys.len().min(LONG_LINE_BYTES)];
        keys.iter().position(|&key| self.add(key)).map_or(keys.len(), |last| last + 1)
    }
}

impl Pipe {
    /// Cancel-safe: `rest` is always what has not been sent.
    async fn send(&mut self, rest: &mut &[u8]) -> io::Result<()> {
        let sender = self.sender.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        while !rest.is_empty() {
            // The program gets a long line in pieces, as it would from a pipe.
            if let Some(line) = self.line.as_mut().filter(|line| line.is_due) {
                if let Some(key) = Pty::hand_over_key(&*sender) {
                    sender.write_u8(key).await?;
                }
                *line = Line::default();
            }
            let len = self.line.map_or(rest.len(), |line| line.takes(rest));
            let sent;
            (sent, *rest) = rest.split_at(sender.write(&rest[..len]).await?);
            self.allowance -= sent.len() as u64;
            if let Some(line) = &mut self.line {
                // Only the length of the last line matters here.
                sent.iter().for_each(|&key| _ = line.add(key));
            }
        }
        Ok(())
    }
}

impl Stdin {
    pub(super) fn new(feed: &Feed, is_terminal: bool) -> Self {
        let allowance = feed.limit.unwrap_or(u64::MAX);
        let line = is_terminal.then(Line::default);
        Self {
            turn: Arc::new(Mutex::new(Pipe { sender: None, allowance, line })),
            is_open: AtomicBool::new(feed.keep_open),
            ended: CancellationToken::new(),
        }
    }

    /// Takes the first turn at once. The future delivers the initial input, drops what the command
    /// does not read, and closes the pipe when the command ends.
    pub(super) fn feed(
        &self,
        sender: Option<pipe::Sender>,
        feed: Feed,
    ) -> impl Future<Output = ()> + use<> {
        let (turn, ended) = (self.turn.clone(), self.ended.clone());
        let first = turn.clone().try_lock_owned();
        async move {
            let (Ok(mut first), Some(sender)) = (first, sender) else { return };
            first.sender = Some(sender);
            ended.run_until_cancelled(first.send(&mut &feed.initial[..])).await;
            first.sender.take_if(|_| !feed.keep_open);
            drop((first, feed));
            ended.cancelled().await;
            turn.lock().await.sender = None;
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// The command has ended.
    pub(super) fn end(&self) {
        self.is_open.store(false, Relaxed);
        self.ended.cancel();
    }

    pub(super) async fn close(&self) {
        if self.is_open() {
            self.shut(&mut *self.turn.lock().await);
        }
    }

    fn shut(&self, pipe: &mut Pipe) {
        pipe.sender = None;
        self.is_open.store(false, Relaxed);
    }

    pub(super) fn check_open(&self) -> Outcome<()> {
        self.is_open().then_some(()).ok_or_else(closed)
    }

    /// For a transfer, which has no deadline and tells no count.
    pub(super) async fn write_all(&self, mut data: &[u8]) -> io::Result<()> {
        let writing = async {
            let mut turn = self.turn.lock().await;
            if data.len() as u64 > turn.allowance {
                return Err(io::ErrorKind::QuotaExceeded.into());
            }
            turn.send(&mut data).await.inspect_err(|_| self.shut(&mut turn))
        };
        let written = self.ended.run_until_cancelled(writing).await;
        written.unwrap_or_else(|| Err(io::ErrorKind::BrokenPipe.into()))
    }

    /// Gives the exact count that the pipe took, whatever cut the write short.
    pub(super) async fn write(&self, op: &Op, data: &[u8], then_close: bool) -> Outcome<u64> {
        self.check_open()?;
        let mut rest = data;
        let writing = async {
            let mut turn = self.turn.lock().await;
            turn.sender.as_ref().ok_or_else(closed)?;
            if data.len() as u64 > turn.allowance {
                let why = format!("the command takes {} more bytes (stdin_bytes)", turn.allowance);
                return Err(Error::new(ErrorType::OutputLimitExceeded, why));
            }
            if turn.send(&mut rest).await.is_err() || then_close {
                self.shut(&mut turn);
            }
            Ok(())
        };
        if let Ok(Some(Err(refusal))) =
            op.unless_interrupted(self.ended.run_until_cancelled(writing)).await
        {
            return Err(refusal);
        }
        Ok((data.len() - rest.len()) as u64)
    }
}

fn closed() -> Error {
    Error::new(ErrorType::Conflict, "the command's standard input is closed")
}

//! A command's standard input.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use eip_spec::{Error, ErrorType};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::Outcome;
use crate::session::Op;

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
}

impl Stdin {
    pub(super) fn new(feed: &Feed) -> Self {
        let allowance = feed.limit.map_or(u64::MAX, |limit| limit - feed.initial.len() as u64);
        Self {
            turn: Arc::new(Mutex::new(Pipe { sender: None, allowance })),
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
            let (Ok(mut first), Some(mut sender)) = (first, sender) else { return };
            ended.run_until_cancelled(sender.write_all(&feed.initial)).await;
            first.sender = feed.keep_open.then_some(sender);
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

    /// Gives the exact count that the pipe took, whatever cut the write short.
    pub(super) async fn write(&self, op: &Op, data: &[u8], then_close: bool) -> Outcome<u64> {
        let closed = || Error::new(ErrorType::Conflict, "the command's standard input is closed");
        if !self.is_open() {
            return Err(closed());
        }
        let mut rest = data;
        let writing = async {
            let mut turn = self.turn.lock().await;
            let Pipe { sender, allowance } = &mut *turn;
            let sender = sender.as_mut().ok_or_else(closed)?;
            if data.len() as u64 > *allowance {
                let why = format!("the command takes {allowance} more bytes (stdin_bytes)");
                return Err(Error::new(ErrorType::OutputLimitExceeded, why));
            }
            while !rest.is_empty() {
                let Ok(written) = sender.write_buf(&mut rest).await else { break };
                *allowance -= written as u64;
            }
            if then_close || !rest.is_empty() {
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

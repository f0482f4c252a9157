//! Cursors, and the walks that wait behind them.
//!
//! A cursor spells a position, so it is good for ever and can be used twice. The walk that reached it
//! is kept for a short while only to save time: without it, the next page seeks to the position.

use std::any::Any;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use eip_spec::{Error, ErrorType, Sha256Digest};
use tokio_util::sync::DropGuard;

use crate::base::{Outcome, tasks};
use crate::methods::Op;

const KEPT_WALKS: usize = 4;
const KEPT_FOR: Duration = Duration::from_secs(30);

/// Where a result is in the order of a walk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    relative: Arc<[u8]>,
    line: u64,
}

impl Position {
    /// The entry as a whole, which comes after each of its lines.
    pub(super) fn of(relative: &Path) -> Self {
        Self { relative: relative.as_os_str().as_bytes().into(), line: u64::MAX }
    }

    pub(super) fn at_line(&self, line: u64) -> Self {
        Self { relative: self.relative.clone(), line }
    }

    pub(super) fn relative(&self) -> &Path {
        OsStr::from_bytes(&self.relative).as_ref()
    }

    /// The relative path, for a reply.
    pub(super) fn name(&self) -> String {
        String::from_utf8_lossy(&self.relative).into()
    }

    pub(super) fn to_cursor(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode([&self.line.to_be_bytes()[..], &self.relative].concat())
    }

    pub(super) fn from_cursor(cursor: &str) -> Outcome<Self> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor).unwrap_or_default();
        let (line, relative) = bytes.split_first_chunk().ok_or_else(|| {
            Error::new(ErrorType::InvalidParams, "cursor: no page gave it; start again without one")
                .with_field("cursor")
        })?;
        Ok(Self { relative: relative.into(), line: u64::from_be_bytes(*line) })
    }
}

/// A digest of what is asked, and where the last page ended.
pub(super) type Key = (Sha256Digest, Position);

/// The walks that a Session keeps, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Cursors(VecDeque<Kept>);

#[derive(Debug)]
struct Kept {
    key: Key,
    serial: u64,
    walk: Box<dyn Any + Send>,
    _timer: DropGuard,
}

impl Cursors {
    fn remove(&mut self, is_meant: impl Fn(&Kept) -> bool) -> Option<Kept> {
        self.0.remove(self.0.iter().position(is_meant)?)
    }
}

pub(super) fn take<T: Any>(op: &Op, key: &Key) -> Option<T> {
    let kept = op.resources.cursors.lock().remove(|kept| kept.key == *key)?;
    kept.walk.downcast().ok().map(|walk| *walk)
}

/// Keeps `walk` until it is taken, newer ones push it out, its time is up or the Session ends.
pub(super) fn keep(op: &Op, key: Key, walk: impl Any + Send) {
    let resources = op.resources.clone();
    let serial = resources.common.next_serial();
    let timer = resources.closing.child_token();
    let kept = Kept { key, serial, walk: Box::new(walk), _timer: timer.clone().drop_guard() };
    let oldest = {
        let mut cursors = resources.cursors.lock();
        cursors.0.push_back(kept);
        (cursors.0.len() > KEPT_WALKS).then(|| cursors.0.pop_front())
    };
    // Closing a file can wait for the filesystem, so never under the lock or on the message thread.
    drop(oldest);
    op.resources.tasks.spawn(async move {
        timer.run_until_cancelled(tokio::time::sleep(KEPT_FOR)).await;
        if let Some(abandoned) = resources.cursors.lock().remove(|kept| kept.serial == serial) {
            tasks::spawn_blocking(move || drop(abandoned));
        }
    });
}

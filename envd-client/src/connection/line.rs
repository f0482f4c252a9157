//! Where commands wait, when their Session runs as many as it may.
//!
//! The daemon keeps its refusal of a start under that operation id, so each attempt is a new call.

use std::sync::Arc;

use super::retry::{FIRST_PAUSE, LONGEST_PAUSE};
use crate::{ErrorType, Result};

#[derive(Default)]
pub(crate) struct Line {
    /// Only the first in line asks the daemon again.
    front: tokio::sync::Mutex<()>,
    turns: Arc<()>,
}

/// Held from the start of a command that someone waits for, to its end.
pub(crate) struct Turn {
    _counted: Arc<()>,
}

impl Line {
    /// Calls `start` until the daemon has room. It gives up when no other [`Turn`] is left to end, since
    /// commands in the background may keep their places for ever.
    pub(crate) async fn wait_to<T, F>(&self, start: impl Fn() -> F) -> Result<(T, Turn)>
    where
        F: Future<Output = Result<T>>,
    {
        let (mut front, mut pause) = (None, FIRST_PAUSE);
        loop {
            let others_may_end = Arc::strong_count(&self.turns) > 1;
            let turn = Turn { _counted: self.turns.clone() };
            match start().await {
                Err(error) if error.is(ErrorType::Busy) && (others_may_end || front.is_none()) => {}
                started => return Ok((started?, turn)),
            }
            drop(turn);
            if front.is_none() {
                front = Some(self.front.lock().await);
            } else {
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }
}

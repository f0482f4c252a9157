//! `x.terminal.*`: a command's terminal, and what it shows.

use std::fmt;
use std::sync::Arc;

use eip_settings::in_words;
use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Process;
use super::emulator::Emulator;
use crate::base::quota::Charge;
use crate::base::{Outcome, millis, tasks};
use crate::methods::Op;
use crate::sys::Pty;

/// The terminal that a request asks for.
pub(super) struct TerminalOptions {
    pub(super) size: TerminalSize,
    pub(super) answers_queries: bool,
}

pub(super) struct Terminal {
    /// Until the command's tree is gone.
    pty: Mutex<Option<Pty>>,
    emulator: Arc<tokio::sync::Mutex<Emulator>>,
    answers_queries: bool,
    _slot: Charge,
}

impl Terminal {
    pub(super) fn new(pty: Pty, options: &TerminalOptions, slot: Charge) -> Self {
        Self {
            pty: Some(pty).into(),
            emulator: Arc::new(Emulator::new(&options.size).into()),
            answers_queries: options.answers_queries,
            _slot: slot,
        }
    }

    /// Draws on another thread, so that only this command waits for what it has asked for.
    pub(super) async fn draw(&self, bytes: Vec<u8>, abandoned: &CancellationToken) {
        let mut emulator = self.emulator.clone().lock_owned().await;
        let abandoned = abandoned.clone();
        let drawn = tasks::spawn_blocking(move || emulator.draw(&bytes, &abandoned));
        let answers = drawn.await.unwrap_or_default();
        if self.answers_queries && !answers.is_empty() {
            self.pty.lock().iter().for_each(|pty| pty.answer(answers.as_bytes()));
        }
    }

    pub(super) fn hang_up(&self) {
        *self.pty.lock() = None;
    }
}

impl fmt::Debug for Terminal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Terminal")
    }
}

fn terminal_of(process: &Process) -> Outcome<&Terminal> {
    (process.terminal.as_ref()).ok_or_else(|| {
        Error::new(ErrorType::Conflict, "the command has no terminal").with_field("handle")
    })
}

pub(crate) async fn resize(op: Op, params: XTerminalResize) -> Outcome<XDone> {
    let process = super::by_handle(&op, &params.handle)?;
    let terminal = terminal_of(&process)?;
    terminal.emulator.lock().await.resize(&params.size);
    let resized = terminal.pty.lock().iter().try_for_each(|pty| pty.resize(&params.size));
    resized
        .map(|()| XDone::new())
        .map_err(|cause| Error::new(ErrorType::ProviderUnavailable, in_words(cause)))
}

pub(crate) async fn screen(op: Op, params: XTerminalScreen) -> Outcome<Screen> {
    let process = super::by_handle(&op, &params.handle)?;
    let (terminal, output, quiet) =
        (terminal_of(&process)?, &process.streams[0], millis(params.quiet_ms));
    let give_up = op.deadline.min(Instant::now() + quiet * 10);
    while Instant::now() < give_up {
        let seen = output.end();
        // Silence is what we wait for.
        _ = timeout_at(give_up.min(Instant::now() + quiet), output.moves_from(seen)).await;
        if output.end() == seen {
            break;
        }
    }
    let mut screen = terminal.emulator.lock().await.screen();
    screen.status = Some(process.status());
    Ok(screen)
}

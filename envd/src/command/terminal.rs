//! `x.terminal.*`: a command's terminal, and what it shows.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::Process;
use crate::quota::Charge;
use crate::session::Op;
use crate::sys::Pty;
use crate::{Outcome, millis};

pub(super) struct Terminal {
    /// Until the command's tree is gone.
    pty: Mutex<Option<Pty>>,
    screen: Mutex<vt100::Parser>,
    _slot: Charge,
}

impl Terminal {
    pub(super) fn new(pty: Pty, size: &TerminalSize, slot: Charge) -> Self {
        Self {
            pty: Some(pty).into(),
            screen: vt100::Parser::new(size.rows, size.columns, 0).into(),
            _slot: slot,
        }
    }

    pub(super) fn draw(&self, bytes: &[u8]) {
        let mut parser = self.screen.lock();
        // Any program's bytes come here. One that trips the emulator costs the picture, and no more.
        if catch_unwind(AssertUnwindSafe(|| parser.process(bytes))).is_err() {
            let (rows, columns) = parser.screen().size();
            *parser = vt100::Parser::new(rows, columns, 0);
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
    terminal.screen.lock().screen_mut().set_size(params.size.rows, params.size.columns);
    let resized = terminal.pty.lock().iter().try_for_each(|pty| pty.resize(&params.size));
    resized
        .map(|()| XDone::new())
        .map_err(|cause| Error::new(ErrorType::ProviderUnavailable, cause.to_string()))
}

pub(crate) async fn screen(op: Op, params: XTerminalScreen) -> Outcome<Screen> {
    let process = super::by_handle(&op, &params.handle)?;
    let (terminal, output, quiet) =
        (terminal_of(&process)?, &process.streams[0], millis(params.quiet_ms));
    let give_up = op.deadline.min(Instant::now() + quiet * 10);
    while Instant::now() < give_up {
        let seen = output.end();
        _ = timeout_at(give_up.min(Instant::now() + quiet), output.moves_from(seen)).await;
        if output.end() == seen {
            break;
        }
    }
    let parser = terminal.screen.lock();
    let ((rows, columns), (row, column)) =
        (parser.screen().size(), parser.screen().cursor_position());
    let lines =
        parser.screen().rows(0, columns).map(|line| line.trim_end_matches(' ').into()).collect();
    Ok(Screen::new(lines, row, column, TerminalSize::new(columns, rows)))
}

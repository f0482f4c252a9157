//! `eip shell`: this terminal, joined to one in the environment.

use std::io;

use anyhow::{Context, Result};
use envd_client::spec::types::Overflow;
use envd_client::{Child, ChildStdin, Session};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use crate::output::raw;
use crate::run;

/// The user's shell if the environment names one, else bash, else sh.
const USUAL_SHELL: &str = r#"case ${SHELL-} in */nologin | */false) false;; *) [ -x "${SHELL-}" ];; esac || SHELL=$(command -v bash || command -v sh); export SHELL; exec "$SHELL" -i"#;
/// As from ssh, when it is left with `~.`.
pub(crate) const LEFT: u8 = 255;
const END_OF_INPUT: u8 = 4;

pub(crate) async fn shell(session: &Session, program: Vec<String>) -> Result<u8> {
    let mut command = program
        .first()
        .map_or_else(|| session.shell(USUAL_SHELL), |program| session.command(program));
    let (columns, rows) = size();
    command.args(program.iter().skip(1)).terminal(columns, rows).overflow(Overflow::Pace);
    let mut resizes = signal(SignalKind::window_change())?;
    let mut child = match command.spawn().await {
        Ok(child) => child,
        Err(error) => {
            return run::not_started(
                session,
                error,
                program.first().map_or("the shell", String::as_str),
                None,
            )
            .await;
        }
    };
    let (typed, raw_mode) = (child.stdin.take(), RawMode::enter());
    let finished = async {
        run::relay(child.stdout(), raw(io::stdout())?, |_| ()).await?;
        Ok(child.wait().await?)
    };
    let following = async {
        while resizes.recv().await.is_some() {
            follow_size(&child).await;
        }
    };
    let status: Result<_> = tokio::select! {
        status = finished => status,
        true = type_into(typed, raw_mode.is_some()) => return Ok(LEFT),
        () = following => return Ok(LEFT),
    };
    drop(raw_mode);
    run::exit_code(&status.with_context(|| run::what_is_known(None))?)
}

fn size() -> (u16, u16) {
    let size =
        termios::tcgetwinsize(io::stdin()).or_else(|_| termios::tcgetwinsize(io::stdout())).ok();
    size.filter(|size| size.ws_col > 0)
        .map_or((80, 24), |size| (size.ws_col.clamp(2, 1000), size.ws_row.clamp(2, 250)))
}

/// A lost daemon is reported by whatever reads the output.
async fn follow_size(child: &Child) {
    let (columns, rows) = size();
    // It fails only when the program has ended, and the wait says that.
    _ = child.resize(columns, rows).await;
}

/// Tells whether the user asked to leave, with `~.` at the start of a line.
async fn type_into(mut terminal: Option<ChildStdin>, is_typed: bool) -> bool {
    let (keys, mut queued) = tokio::sync::mpsc::channel::<Vec<u8>>(256);
    // Apart from the reading, so that `~.` works while the daemon does not answer.
    let sending = async {
        while let (Some(bytes), Some(terminal)) = (queued.recv().await, &mut terminal) {
            // Typing at a program that has ended is lost, as on any terminal.
            _ = terminal.write_all(&bytes).await;
        }
        if let Some(terminal) = &mut terminal {
            // Likewise.
            _ = terminal.flush().await;
        }
    };
    let reading = async move {
        let (mut stdin, mut buffer, mut last) = (tokio::io::stdin(), vec![0; 16 << 10], [b'\r'; 2]);
        while let Ok(len @ 1..) = stdin.read(&mut buffer).await {
            for &byte in &buffer[..len] {
                if is_typed && (last, byte) == (*b"\r~", b'.') {
                    return true;
                }
                last = [last[1], byte];
            }
            // Nobody takes keys once the shell is over.
            _ = keys.send(buffer[..len].into()).await;
        }
        // The first only ends an unfinished line.
        _ = keys.send(vec![END_OF_INPUT; 1 + usize::from(!matches!(last[1], b'\n' | b'\r'))]).await;
        false
    };
    tokio::select! {
        true = reading => true,
        () = sending => false,
    }
}

/// Restores the terminal when it is dropped, which a signal and a panic do too.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let before = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // A program that was cut off has not undone these: the other screen, a hidden cursor, colours,
        // mouse reports, bracketed paste and the keypad's mode.
        const RESET: &[u8] =
            b"\x1b[?1047l\x1b[?25h\x1b[m\x1b[?1000l\x1b[?1002l\x1b[?1006l\x1b[?2004l\x1b[?1l\x1b>";
        if termios::isatty(io::stdout()) {
            // A terminal that has gone needs no restoring.
            _ = rustix::io::write(io::stdout(), RESET);
        }
        // Likewise.
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

//! What a terminal would show of a command's output, and what it would answer.

use std::panic::{AssertUnwindSafe, catch_unwind};

use eip_spec::types::{Screen, TerminalSize};
use tokio_util::sync::CancellationToken;

use super::sieve::Sieve;

/// How much is drawn between two looks at whether anybody still wants the picture.
const STEP_BYTES: usize = 256;

pub(super) struct Emulator {
    sieve: Sieve,
    parser: vt100::Parser<Answers>,
}

/// What a terminal would type in reply to the queries so far.
#[derive(Default)]
struct Answers(String);

impl Emulator {
    pub(super) fn new(size: &TerminalSize) -> Self {
        let parser =
            vt100::Parser::new_with_callbacks(size.rows, size.columns, 0, Answers::default());
        Self { sieve: Sieve::default(), parser }
    }

    /// Gives the answers to the queries in `bytes`. Clearing a large screen many times takes long.
    pub(super) fn draw(&mut self, bytes: &[u8], abandoned: &CancellationToken) -> String {
        let mut passed = Vec::with_capacity(bytes.len());
        self.sieve.sift(bytes, self.parser.screen().size(), &mut passed);
        for step in passed.chunks(STEP_BYTES).take_while(|_| !abandoned.is_cancelled()) {
            // Any program's bytes come here. One that trips the emulator costs the picture, and no more.
            if catch_unwind(AssertUnwindSafe(|| self.parser.process(step))).is_err() {
                self.parser = Self::new(&self.size()).parser;
            }
        }
        std::mem::take(&mut self.parser.callbacks_mut().0)
    }

    pub(super) fn resize(&mut self, size: &TerminalSize) {
        self.parser.screen_mut().set_size(size.rows, size.columns);
    }

    fn size(&self) -> TerminalSize {
        let (rows, columns) = self.parser.screen().size();
        TerminalSize::new(columns, rows)
    }

    pub(super) fn screen(&self) -> Screen {
        let size = self.size();
        let (row, column) = self.parser.screen().cursor_position();
        let lines = self.parser.screen().rows(0, size.columns);
        Screen::new(
            lines.map(|line| line.trim_end_matches(' ').into()).collect(),
            row,
            column,
            size,
            None,
        )
    }
}

impl vt100::Callbacks for Answers {
    fn unhandled_csi(
        &mut self,
        screen: &mut vt100::Screen,
        prefix: Option<u8>,
        _: Option<u8>,
        params: &[&[u16]],
        action: char,
    ) {
        let (rows, columns) = screen.size();
        let (row, column) = screen.cursor_position();
        // After a full line, the cursor rests on its last cell.
        let cursor = || format!("{};{}R", row + 1, columns.min(column + 1));
        let number = params.first().and_then(|param| param.first()).copied().unwrap_or(0);
        let answer = match (prefix, number, action) {
            (None, 5, 'n') => "0n".into(),
            (None, 6, 'n') => cursor(),
            (Some(b'?'), 6, 'n') => format!("?{}", cursor()),
            // It is a VT100 with advanced video.
            (None, 0, 'c') => "?1;2c".into(),
            (Some(b'>'), 0, 'c') => ">0;0;0c".into(),
            (None, 18, 't') => format!("8;{rows};{columns}t"),
            _ => return,
        };
        self.0.extend(["\x1b[", &answer]);
    }
}

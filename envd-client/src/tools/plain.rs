//! Output as a person would read it on a terminal: with no colour codes, and each redrawn line once.
//!
//! This is a terminal of any width that forgets nothing: clearing the screen only starts a new line.

use std::collections::VecDeque;

/// How far up the cursor can go. Lines above that are final.
const LIVE_LINES: usize = 100;
/// How far the cursor can go into empty space.
const WIDTH: usize = 500;

/// Gives all of the text, or an end of it that has at least `wanted` bytes.
pub(super) fn plain(printed: &[u8], wanted: usize) -> String {
    let mut page = Page { wanted, lines: [Vec::new()].into(), ..Page::default() };
    for line in String::from_utf8_lossy(printed).split('\n') {
        // Each line has its own parser, so that a stray escape cannot swallow all that follows.
        vte::Parser::new().advance(&mut page, line.as_bytes());
        page.next_line();
    }
    page.finish_all_but(0);
    page.text.truncate(page.text.trim_end_matches('\n').len());
    page.text
}

#[derive(Default)]
struct Page {
    wanted: usize,
    /// The lines that are final.
    text: String,
    /// Empty lines after those, which count only if more text follows.
    blank_lines: usize,
    lines: VecDeque<Vec<char>>,
    row: usize,
    column: usize,
}

impl Page {
    fn next_line(&mut self) {
        self.column = 0;
        self.row += 1;
        if self.row == self.lines.len() {
            self.lines.push_back(Vec::new());
            self.finish_all_but(LIVE_LINES);
        }
    }

    fn finish_all_but(&mut self, live: usize) {
        for line in self.lines.drain(..self.lines.len().saturating_sub(live)) {
            self.row = self.row.saturating_sub(1);
            if line.is_empty() {
                self.blank_lines += 1;
                continue;
            }
            self.text.extend(std::iter::repeat_n('\n', std::mem::take(&mut self.blank_lines)));
            self.text.extend(line);
            self.blank_lines = 1;
            if self.text.len() / 4 > self.wanted {
                self.text.drain(..self.text.floor_char_boundary(self.text.len() - self.wanted));
            }
        }
    }

    fn go_to_column(&mut self, column: usize) {
        self.column = column.min(self.lines[self.row].len().max(WIDTH));
    }

    /// Editing within a line takes as long as the line is, so it is done only near an end of it.
    fn edit_line(&mut self, action: char, number: usize) {
        let line = &mut self.lines[self.row];
        let at = self.column.min(line.len());
        let is_near_end = line.len() - at <= WIDTH;
        match (action, number) {
            ('K' | 'J', 0) => line.truncate(at),
            ('K', 1) if at + 1 < line.len() && at <= WIDTH => line[..=at].fill(' '),
            ('K', 1) if at + 1 < line.len() => {}
            ('K', _) => line.clear(),
            ('P', _) if is_near_end => drop(line.drain(at..line.len().min(at + number.max(1)))),
            ('@', _) if is_near_end && at < line.len() => {
                line.splice(at..at, std::iter::repeat_n(' ', number.clamp(1, WIDTH)));
            }
            _ => {}
        }
    }
}

impl vte::Perform for Page {
    fn print(&mut self, next: char) {
        let line = &mut self.lines[self.row];
        if line.len() <= self.column {
            line.resize(self.column + 1, ' ');
        }
        line[self.column] = next;
        self.column += 1;
    }

    fn execute(&mut self, control: u8) {
        match control {
            b'\r' => self.column = 0,
            0x08 => self.column = self.column.saturating_sub(1),
            // The bell, and the shifts between character sets.
            0x07 | 0x0e | 0x0f => {}
            // A tab or a NUL may be what separates two names.
            _ => self.print(control.into()),
        }
    }

    fn csi_dispatch(&mut self, params: &vte::Params, prefix: &[u8], _: bool, action: char) {
        let number = params.iter().flatten().next().map_or(0, |&number| usize::from(number));
        let count = number.max(1);
        let last_row = self.lines.len() - 1;
        match action {
            _ if !prefix.is_empty() => return,
            'A' | 'F' => self.row = self.row.saturating_sub(count),
            'B' | 'E' => self.row = last_row.min(self.row + count),
            'C' => self.go_to_column(self.column + count),
            'D' => self.column = self.column.saturating_sub(count),
            'G' => self.go_to_column(count - 1),
            // It is unknown where on the page the top of the screen is.
            'H' | 'f' => {
                self.row = last_row;
                if !self.lines[last_row].is_empty() {
                    self.next_line();
                }
            }
            'J' if number == 0 => self.lines.truncate(self.row + 1),
            _ => {}
        }
        if matches!(action, 'E' | 'F' | 'H' | 'f') {
            self.column = 0;
        }
        self.edit_line(action, number);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn text_is_what_a_terminal_would_leave() {
        for (printed, shown) in [
            ("\x1b[1;31mred\x1b(B\x1b[m\r\n\n\tnext\n\n", "red\n\n\tnext"),
            ("warning\n 10%\r 55%\r100%\ndone", "warning\n100%\ndone"),
            ("fetching a long name\r\x1b[Kok", "ok"),
            ("a: 1%\nb: 1%\n\x1b[2A\x1b[2Ka: done\n\x1b[2Kb: done\n", "a: done\nb: done"),
            ("\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\ |\x08/\x07", "link /"),
            (">>> pint\x1b[3D\x1b[@r", ">>> print"),
            ("before\x1b[H\x1b[2Jafter", "before\nafter"),
            ("a\x1b]never ended\nb\0c", "a\nb\0c"),
        ] {
            assert_eq!(plain(printed.as_bytes(), 1000), shown);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn ordinary_text_keeps_its_end(text in "([a-zé \t]{0,6}\n){0,300}", wanted in 1..2000_usize) {
            let shown = plain(text.as_bytes(), wanted);
            let text = text.trim_end_matches('\n');
            prop_assert!(text.ends_with(&shown) && shown.len() >= wanted.min(text.len()));
        }

        #[test]
        fn no_escape_gets_through(text in r"([a-z\r\n\x08\x1b]|\x1b\[[0-9]{0,5}[@A-KPfm]){0,200}") {
            prop_assert!(!plain(text.as_bytes(), 100).contains(['\x1b', '\r']));
        }
    }
}

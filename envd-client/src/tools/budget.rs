//! How much one result may hold.

pub(super) const MAX_LINES: usize = 2000;
/// Unless the toolbox has other terms.
pub(super) const MAX_BYTES: usize = 51_200;

/// The first rows of a result.
#[derive(Default)]
pub(super) struct Head {
    pub(super) max_bytes: usize,
    pub(super) text: String,
    pub(super) rows: usize,
    lines: usize,
    /// A row has been refused.
    pub(super) is_full: bool,
}

impl Head {
    pub(super) fn within(max_bytes: usize) -> Self {
        Self { max_bytes, ..Self::default() }
    }

    /// Adds a whole row, or tells that it does not fit.
    pub(super) fn push(&mut self, row: &str) -> bool {
        let (separator, lines) = (if self.rows == 0 { "" } else { "\n" }, row.split('\n').count());
        self.is_full |= self.lines + lines > MAX_LINES
            || self.text.len() + separator.len() + row.len() > self.max_bytes;
        if !self.is_full {
            self.text.extend([separator, row]);
            (self.rows, self.lines) = (self.rows + 1, self.lines + lines);
        }
        !self.is_full
    }
}

/// The last lines of `text` that fit. Only a line that cannot fit alone is split.
pub(super) fn tail(text: &str, max_bytes: usize) -> &str {
    let mut start = text.ceil_char_boundary(text.len().saturating_sub(max_bytes));
    if start > 0 && text.as_bytes()[start - 1] != b'\n' {
        start += text[start..].find('\n').map_or(0, |at| at + 1);
    }
    let text = &text[start..];
    text.rmatch_indices('\n').nth(MAX_LINES - 1).map_or(text, |(at, _)| &text[at + 1..])
}

/// Notes follow a blank line, each in brackets.
pub(super) fn with_notes(mut text: String, notes: impl IntoIterator<Item = String>) -> String {
    for (at, note) in notes.into_iter().enumerate() {
        text.extend([if at == 0 { "\n\n[" } else { "\n[" }, &note, "]"]);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_is_whole_lines_within_both_limits() {
        fn tail(text: &str) -> &str {
            super::tail(text, MAX_BYTES)
        }
        let numbers: Vec<_> = (1..=2001).map(|number| number.to_string()).collect();
        assert_eq!(tail(&numbers.join("\n")), numbers[1..].join("\n"));
        let fitting = "x".repeat(MAX_BYTES);
        assert_eq!(tail(&format!("a\n{fitting}")), fitting);
        assert_eq!(tail(&format!("{fitting}\nb")), "b");
        assert_eq!(tail(&"€".repeat(MAX_BYTES)).len(), MAX_BYTES / 3 * 3);
    }
}

//! JSON that a person wrote, or pasted from a chat.

use std::fmt;

use serde_json::Value;

/// Why a text is not JSON.
#[derive(Debug)]
pub struct NotJson {
    line: usize,
    why: String,
}

impl NotJson {
    /// The line of the fault, from 1.
    pub fn line(&self) -> usize {
        self.line
    }
}

impl fmt::Display for NotJson {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "it is not JSON: {}", self.why)
    }
}

impl std::error::Error for NotJson {}

/// Parses strict JSON. The error names the habit of another format, if that is the cause.
pub fn parse_json(text: &str) -> Result<Value, NotJson> {
    let text = text.trim_start_matches('\u{feff}');
    serde_json::from_str(text).map_err(|fault| {
        let line = fault.line().max(1);
        let why = match habit_at(text, &fault) {
            _ if text.trim().is_empty() => "it is empty".into(),
            Some(habit) => format!("line {line} has {habit}"),
            None => fault.to_string(),
        };
        NotJson { line, why }
    })
}

/// What comes along with text from a chat or a web page.
const PASTED: [(&[&str], &str); 3] = [
    (&["```", "~~~"], "a Markdown fence; keep only what is between the fences"),
    (&["\u{201c}", "\u{201d}"], "a curly quote; use \" instead"),
    (&["\u{a0}"], "a no-break space; use a plain one instead"),
];
const OTHER_FORMATS: [(&[&str], &str); 2] = [
    (&["//", "/*", "#"], "a comment, which JSON does not allow; remove it"),
    (&["'"], "a single quote; use \" instead"),
];

/// For a line that another parser has refused: what pasting has left in it, and what to do.
pub fn pasted_into(line: &str) -> Option<&'static str> {
    let found = PASTED.into_iter().find(|(signs, _)| signs.iter().any(|sign| line.contains(sign)));
    found.map(|(_, habit)| habit)
}

fn habit_at(text: &str, fault: &serde_json::Error) -> Option<&'static str> {
    let line = text.split('\n').nth(fault.line().checked_sub(1)?)?;
    let rest = line.get(line.floor_char_boundary(fault.column().checked_sub(1)?)..)?;
    let is_shown = |signs: &[&str]| signs.iter().any(|sign| rest.starts_with(sign));
    let mut habits = PASTED.into_iter().chain(OTHER_FORMATS);
    habits.find(|(signs, _)| !fault.is_eof() && is_shown(signs)).map(|(_, habit)| habit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_habit_of_another_format_is_named_with_its_line() {
        for (text, expected) in [
            ("// mine\n{}", "line 1 has a comment"),
            ("{\r\n  \"é\": \"//\", # why\r\n  \"b\": 2}", "line 2 has a comment"),
            ("{\"a\": 1 /* one */}", "line 1 has a comment"),
            ("{}\n\n// the end", "line 3 has a comment"),
            ("\u{feff}```json\n{}\n```\n", "line 1 has a Markdown fence"),
            ("{'a': 1}", "line 1 has a single quote"),
            ("{\u{201c}a\u{201d}: 1}", "line 1 has a curly quote"),
            (" \n", "it is empty"),
            ("{\"a\": 1,}", "trailing comma at line 1"),
            ("{\"a\": \"#", "EOF while parsing"),
        ] {
            let error = parse_json(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{text:?}: {error}");
        }
    }
}

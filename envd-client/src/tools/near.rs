//! What a search that matches nothing may have meant.

use std::ops::Range;

use super::folded::Folded;
use super::text::shown;

const MAX_SHOWN_LINES: usize = 20;

/// A passage to show to a model, if one is near enough.
pub(super) fn describe(text: &str, search: &str) -> Option<String> {
    let squeezed = Folded::without_spaces(text);
    let find = |needle: &str| {
        let needle = Folded::without_spaces(needle).text;
        if needle.trim().is_empty() { Vec::new() } else { squeezed.find(needle.trim()) }
    };
    if let Some(span) = find(search).first() {
        let (first, lines) = lines_around(text, span, 0, 0);
        let advice = match (lines.contains('\t'), search.contains('\t')) {
            (true, false) => ": the file has tabs",
            (false, true) => ": the file has no tabs there",
            _ => "",
        };
        return Some(format!(
            "It differs only in white space from line {first} on{advice}.\n{lines}"
        ));
    }
    // The longest lines are the likeliest to come only once.
    let mut lines: Vec<_> = search.lines().enumerate().collect();
    let count = lines.len();
    lines.sort_by_key(|(_, line)| std::cmp::Reverse(line.trim().len()));
    lines.into_iter().take(8).find_map(|(at, line)| {
        let [span] = &find(line)[..] else { return None };
        let (first, lines) = lines_around(text, span, at, count - at - 1);
        Some(format!("The nearest passage is from line {first} on.\n{lines}"))
    })
}

/// The number of the first line, and the lines as a model sees them.
fn lines_around(text: &str, span: &Range<usize>, before: usize, after: usize) -> (usize, String) {
    let own = text[..span.start].matches('\n').count();
    let last = own + text[span.clone()].matches('\n').count() + after;
    let first = own.saturating_sub(before.min(MAX_SHOWN_LINES / 2));
    let lines = text.lines().take(last + 1).skip(first).take(MAX_SHOWN_LINES);
    let lines: Vec<_> = lines.map(|line| format!("{:.300}", shown(line))).collect();
    (first + 1, lines.join("\n"))
}

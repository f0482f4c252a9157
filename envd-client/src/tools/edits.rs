//! SEARCH/REPLACE blocks.

use std::cell::LazyCell;
use std::ops::Range;

use super::folded::Folded;

#[derive(Debug, Default)]
pub(super) struct Edit {
    search: String,
    replace: String,
}

pub(super) fn parse(text: &str) -> Result<Vec<Edit>, String> {
    let (mut edits, mut lines) = (Vec::new(), text.lines());
    while lines.any(|line| line.trim_end() == "<<<<<<< SEARCH") {
        let number = edits.len() + 1;
        let mut half = |end: &str| {
            let mut half = Vec::new();
            loop {
                match lines.next() {
                    Some(line) if line.trim_end() == end => return Ok(half.join("\n")),
                    Some(line) if line.trim_end() != "<<<<<<< SEARCH" => half.push(line),
                    _ => {
                        return Err(format!(
                            "edit {number} is not terminated: it lacks the line `{end}`"
                        ));
                    }
                }
            }
        };
        let edit = Edit { search: half("=======")?, replace: half(">>>>>>> REPLACE")? };
        if edit.search.is_empty() {
            return Err(format!("edit {number} has an empty search; to make a file, use write"));
        }
        edits.push(edit);
    }
    if edits.is_empty() {
        return Err("edits has no block. Each is the line `<<<<<<< SEARCH`, the old text, the line `=======`, \
                    the new text, and the line `>>>>>>> REPLACE`.".into());
    }
    Ok(edits)
}

/// Every byte outside the matches stays as it is.
pub(super) fn apply(text: &str, edits: &[Edit]) -> Result<String, String> {
    let (exact, loose) = (Folded::line_endings(text), LazyCell::new(|| Folded::loosely(text)));
    let mut spans = Vec::new();
    for (edit, number) in edits.iter().zip(1..) {
        let mut found = exact.find(&edit.search);
        if found.is_empty() {
            found = loose.find(&Folded::loosely(&edit.search).text);
        }
        match &found[..] {
            [span] => spans.push((span.clone(), number, &edit.replace)),
            [] => {
                return Err(format!(
                    "The search of edit {number} was not found. Read the file, and copy its text exactly."
                ));
            }
            all => {
                let count = if all.len() == Folded::MAX_FOUND {
                    format!("at least {}", all.len())
                } else {
                    all.len().to_string()
                };
                return Err(format!(
                    "The search of edit {number} matches {count} times. Add the lines around it."
                ));
            }
        }
    }
    spans.sort_by_key(|(span, ..)| span.start);
    if let Some([(_, one, _), (_, other, _)]) =
        spans.windows(2).find(|pair| pair[0].0.end > pair[1].0.start)
    {
        return Err(format!("Edit {one} and edit {other} overlap. Make them one."));
    }
    let (mut new, mut kept) = (String::with_capacity(text.len()), 0);
    for (span, _, replacement) in spans {
        new.extend([&text[kept..span.start], &replacement.replace('\n', line_ending(text, &span))]);
        kept = span.end;
    }
    new.push_str(&text[kept..]);
    if new == text { Err("The edits change nothing.".into()) } else { Ok(new) }
}

/// That of the line where the span starts, or else of the line before.
fn line_ending(text: &str, span: &Range<usize>) -> &'static str {
    let end = text[span.start..].find('\n').map(|at| span.start + at).or_else(|| text.rfind('\n'));
    if end.is_some_and(|end| text[..end].ends_with('\r')) { "\r\n" } else { "\n" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patched(text: &str, edits: &[(&str, &str)]) -> Result<String, String> {
        let block = |(old, new): &(_, _)| {
            format!("note\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n")
        };
        apply(text, &parse(&edits.iter().map(block).collect::<String>())?)
    }

    #[test]
    fn only_the_matched_span_changes() {
        for (text, old, new, expected) in [
            ("\u{feff}a\r\nb\r\nc\nd", "a\nb", "x\ny\nz", "\u{feff}x\r\ny\r\nz\r\nc\nd"),
            ("a\r\nb\nc", "c", "c\nd", "a\r\nb\nc\nd"),
            ("one — two  \nsay “hi”  \r\nﬁn\n", "say \"hi\"\nfin", "ok", "one — two  \nok\n"),
            ("it’s  \nnext", "it's", "it is", "it is  \nnext"),
            ("cafe\u{301} x", "café", "tea", "tea x"),
            ("a b", "a ", "", "b"),
        ] {
            assert_eq!(patched(text, &[(old, new)]).unwrap(), expected);
        }
        assert_eq!(patched("a b", &[("b", "a"), ("a", "b")]).unwrap(), "b a");
    }

    #[test]
    fn a_refusal_says_which_edit_and_why() {
        for (text, edits, expected) in [
            ("aaa", &[("aa", "b")][..], "edit 1 matches 2 times"),
            ("abc", &[("a", "x"), ("q", "y")], "edit 2 was not found"),
            ("é", &[("e", "x")], "not found"),
            ("abc", &[("bc", "x"), ("ab", "y")], "Edit 2 and edit 1 overlap"),
            ("abc", &[("b", "b")], "change nothing"),
            ("abc", &[("", "b")], "empty search"),
            ("abc", &[], "no block"),
        ] {
            assert!(patched(text, edits).unwrap_err().contains(expected), "{expected}");
        }
        assert!(parse("<<<<<<< SEARCH\na\n=======\nb").unwrap_err().contains("not terminated"));
    }
}

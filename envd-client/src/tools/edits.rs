//! Changes to a text: SEARCH/REPLACE blocks, the hunks of a diff, or one plain replacement.

use std::cell::LazyCell;
use std::ops::Range;

use super::folded::Folded;
use super::{near, text, unified};

const START: &str = "<<<<<<< SEARCH";
const DIVIDER: &str = "=======";
const END: &str = ">>>>>>> REPLACE";

/// The lines between a block's first and last marker.
#[derive(Debug)]
pub(super) struct Edit {
    body: String,
    /// Where each line `=======` is. A merge conflict or an underlined heading has some of its own.
    dividers: Vec<Range<usize>>,
    shape: Shape,
}

#[derive(Clone, Copy, Debug)]
enum Shape {
    Block,
    /// It matches whole lines only. Of several matches, the one on this line is meant.
    Hunk(Option<usize>),
}

impl From<unified::Hunk> for Edit {
    fn from(unified::Hunk { line, old, new }: unified::Hunk) -> Self {
        let parting = old.len() + 1;
        let dividers = std::iter::once(parting..parting).collect();
        Self { body: format!("{old}\n{new}\n"), dividers, shape: Shape::Hunk(line) }
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<Edit>, String> {
    let mut edits = Vec::new();
    let mut lines = text.trim_start_matches('\u{feff}').lines();
    while let Some(line) = lines.next() {
        match line.trim_end() {
            START => edits.push(Edit::parse(&mut lines, edits.len() + 1)?),
            // A block whose first line is misspelt must not pass for a remark.
            END => return Err(format!("edit {} lacks its first line, `{START}`", edits.len() + 1)),
            _ => {}
        }
    }
    if edits.is_empty() {
        edits.extend(
            unified::parse(text.trim_start_matches('\u{feff}'))?.into_iter().map(Edit::from),
        );
    }
    if edits.is_empty() {
        return Err(format!(
            "edits has no block. Each is the line `{START}`, the old text, the line `{DIVIDER}`, the new \
             text, and the line `{END}`."
        ));
    }
    Ok(edits)
}

impl Edit {
    fn parse(lines: &mut std::str::Lines, number: usize) -> Result<Self, String> {
        let mut edit = Self { body: String::new(), dividers: Vec::new(), shape: Shape::Block };
        let is_ended = loop {
            let Some(line) = lines.next() else { break false };
            let start = edit.body.len();
            match line.trim_end() {
                START => break false,
                END => break true,
                DIVIDER => edit.dividers.push(start..start + line.len() + 1),
                _ => {}
            }
            edit.body.extend([line, "\n"]);
        };
        if !is_ended || edit.dividers.is_empty() {
            let marker = if edit.dividers.is_empty() { DIVIDER } else { END };
            return Err(format!("edit {number} is not terminated: it lacks the line `{marker}`"));
        }
        if edit.readings().next().is_none() {
            return Err(format!("edit {number} has an empty search; to make a file, use write"));
        }
        Ok(edit)
    }

    /// Each way to part it into a search and its replacement, shortest search first.
    fn readings(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        fn half(lines: &str) -> &str {
            lines.strip_suffix('\n').unwrap_or(lines)
        }
        let parted = |at: &Range<usize>| (half(&self.body[..at.start]), half(&self.body[at.end..]));
        self.dividers.iter().map(parted).filter(|(search, _)| !search.is_empty())
    }
}

/// A text, and the forms of it that a search is tried on.
struct Haystack<'a, F> {
    text: &'a str,
    exact: Folded,
    loose: LazyCell<Folded, F>,
}

impl<F: FnOnce() -> Folded> Haystack<'_, F> {
    fn find(&self, search: &str) -> Vec<Range<usize>> {
        let found = self.exact.find(search);
        if found.is_empty() { self.loose.find(&Folded::loosely(search).text) } else { found }
    }

    /// The span that an edit replaces, and its replacement.
    fn locate<'e>(&self, edit: &'e Edit, number: usize) -> Result<(Range<usize>, &'e str), String> {
        // A search begins with each shorter one, so those that match come first. All but the longest of
        // them end just before a line `=======` that the file has too, and so stop short of what was meant.
        let readings: Vec<_> = edit.readings().collect();
        let matching = readings[1..].partition_point(|(search, _)| !self.find(search).is_empty());
        let (search, replacement) = readings[matching];
        let mut found = self.find(search);
        if let Shape::Hunk(line) = edit.shape {
            let starts_line = |at: usize| at == 0 || self.text[..at].ends_with('\n');
            let ends_line = |at: usize| at == self.text.len() || starts_line(at);
            found.retain(|span| starts_line(span.start) && ends_line(span.end));
            let is_meant = |span: &Range<usize>| {
                Some(self.text[..span.start].matches('\n').count() + 1) == line
            };
            if found.len() > 1 && found.iter().any(is_meant) {
                found.retain(is_meant);
            }
        }
        let span = match &found[..] {
            [span] => span.clone(),
            [] => return Err(self.not_found(search, number)),
            all => {
                let at_least = if all.len() == Folded::MAX_FOUND { "at least " } else { "" };
                let count = all.len();
                return Err(format!(
                    "The search of edit {number} matches {at_least}{count} times. Add the lines around it."
                ));
            }
        };
        // A longer search was meant, and has a mistake, if the file goes on with a divider, or if this
        // one would leave the second half of a merge conflict as the new text.
        let next_line = self.text[span.end..].lines().nth(1).map(str::trim_end);
        let has = |marker| replacement.lines().any(|line| line.starts_with(marker));
        let stops_short = next_line == Some(DIVIDER) || has(">>>>>>>") && !has("<<<<<<<");
        if let Some((longer, _)) = readings.get(matching + 1).filter(|_| stops_short) {
            return Err(self.not_found(longer, number));
        }
        Ok((span, replacement))
    }

    fn not_found(&self, search: &str, number: usize) -> String {
        let advice = near::describe(self.text, search);
        let advice = advice.as_deref().unwrap_or("Read the file, and copy its text exactly.");
        format!("The search of edit {number} was not found. {advice}")
    }
}

/// Whether an edit has put in a divider, which may be one that the model wrote once too often.
pub(super) fn adds_divider(old: &str, new: &str) -> bool {
    let count = |text: &str| text.lines().filter(|line| line.trim_end() == DIVIDER).count();
    count(new) > count(old)
}

/// Every byte outside the matches stays as it is.
pub(super) fn apply(text: &str, edits: &[Edit]) -> Result<String, String> {
    let loose = LazyCell::new(|| Folded::loosely(text));
    let haystack = Haystack { text, exact: Folded::line_endings(text), loose };
    let mut spans = Vec::new();
    for (edit, number) in edits.iter().zip(1..) {
        let (span, replacement) = haystack.locate(edit, number)?;
        spans.push((span, number, replacement));
    }
    spans.sort_by_key(|(span, ..)| span.start);
    if let Some([(_, one, _), (_, other, _)]) =
        spans.windows(2).find(|pair| pair[0].0.end > pair[1].0.start)
    {
        return Err(format!("Edit {one} and edit {other} overlap. Make them one."));
    }
    splice(text, spans.into_iter().map(|(span, _, replacement)| (span, replacement)))
}

/// Replaces the one occurrence of `old`, or `all` of them. Also gives how many there were.
pub(super) fn replace(
    text: &str,
    old: &str,
    new: &str,
    all: bool,
) -> Result<(String, usize), String> {
    let (exact, old) = (Folded::line_endings(text), Folded::line_endings(old).text);
    if old.is_empty() {
        return Err("`old` is empty; to make a file, use write.".into());
    }
    let spans = if all { exact.find_all(&old) } else { exact.find(&old) };
    match spans.len() {
        0 => {
            let advice = near::describe(text, &old);
            let advice = advice.as_deref().unwrap_or("Read the file, and copy its text exactly.");
            Err(format!("`old` was not found. {advice}"))
        }
        count if count == 1 || all => {
            Ok((splice(text, spans.into_iter().map(|span| (span, new)))?, count))
        }
        count => {
            let at_least = if count == Folded::MAX_FOUND { "at least " } else { "" };
            Err(format!(
                "`old` occurs {at_least}{count} times. Add the lines around it, or set `all`."
            ))
        }
    }
}

/// The spans are in order, and apart.
fn splice<'a>(
    text: &str,
    spans: impl Iterator<Item = (Range<usize>, &'a str)>,
) -> Result<String, String> {
    let (mut new, mut kept) = (String::with_capacity(text.len()), 0);
    // Where the line of the last span ends, and how. A long line may hold very many.
    let mut line = (0, "");
    for (span, replacement) in spans {
        let old = &text[span.clone()];
        let replacement = text::restore(replacement, old)?;
        if span.start >= line.0 {
            let end = text[span.start..].find('\n').map_or(text.len(), |at| span.start + at + 1);
            line = (end, line_ending(text, &span));
        }
        let endings = if old.contains('\n') { old } else { line.1 };
        new.extend([&text[kept..span.start], &text::with_endings_of(&replacement, endings)]);
        kept = span.end;
    }
    new.push_str(&text[kept..]);
    if new == text { Err("The edits change nothing.".into()) } else { Ok(new) }
}

/// That of the line where the span starts, or else of the line before.
fn line_ending<'a>(text: &'a str, span: &Range<usize>) -> &'a str {
    let end = text[span.start..].find('\n').map(|at| span.start + at).or_else(|| text.rfind('\n'));
    end.map_or("\n", |end| text::split_ending(&text[..=end]).1)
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
    fn a_diff_goes_by_its_lines_and_not_by_its_counts() {
        let diffed = |text, diff| apply(text, &parse(diff)?);
        let wrong_counts = "--- a/f\n+++ b/f\n@@ -9,9 +9,9 @@\n a\n\n-b\n+B\n+C\n```\n";
        assert_eq!(
            diffed("a\r\n\r\nb\r\nz\r\n", wrong_counts).unwrap(),
            "a\r\n\r\nB\r\nC\r\nz\r\n"
        );
        assert_eq!(diffed("ax\nx\nx\n", "@@ -3 +2,0 @@\n-x\n@@\n-ax\n+y\n").unwrap(), "y\nx\n");
        assert_eq!(
            diffed("ab\na", "@@\n-a\n\\ No newline at end of file\n+c\n").unwrap(),
            "ab\nc\n"
        );
        for (diff, expected) in [
            ("@@ -7 +7 @@\n-x\n+y\n", "matches 2 times"),
            ("@@ -0,0 +1 @@\n+y\n", "hunk 1 has no line of the file"),
            ("@@\n-x\n--- b\n+++ b\n@@\n-x\n", "several files"),
            ("@@\n-x\nstray\n", "starts with none"),
        ] {
            let error = diffed("x\nx\n", diff).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_replacement_is_exact_and_single_unless_all_are_asked_for() {
        assert_eq!(replace("a\r\nb\r\n", "a\nb", "c\nd", false).unwrap().0, "c\r\nd\r\n");
        assert_eq!(replace(&"aa ".repeat(200), "a", "b", true).unwrap(), ("bb ".repeat(200), 400));
        assert!(replace("aaa", "aa", "b", false).unwrap_err().contains("occurs 2 times"));
        assert!(
            replace("\tif a:\n", "  if a:", "b", false).unwrap_err().contains("the file has tabs")
        );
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
            ("a\r\nb\nc\r\r\nd\n", "a\nb\nc\nd", "a\nb\nc\ne", "a\r\nb\nc\r\r\ne\n"),
        ] {
            assert_eq!(patched(text, &[(old, new)]).unwrap(), expected);
        }
        assert_eq!(patched("a b", &[("b", "a"), ("a", "b")]).unwrap(), "b a");
    }

    #[test]
    fn a_block_is_parted_at_the_divider_that_the_file_does_not_have() {
        let conflict = "<<<<<<< HEAD\na\n=======\nb\n>>>>>>> topic";
        for (text, old, new, expected) in [
            (conflict, conflict, "c", "c"),
            (conflict, conflict, "", ""),
            ("Heading\n=======\nx", "Heading\n=======", "Preface\n=======", "Preface\n=======\nx"),
            ("Heading\n=======\nx", "Heading\n=======\nx", "y", "y"),
            ("intro\nx", "intro", "Heading\n=======\nintro", "Heading\n=======\nintro\nx"),
            ("a\n=======\nb", "=======\nb", "c", "a\nc"),
        ] {
            assert_eq!(patched(text, &[(old, new)]).unwrap(), expected);
        }
        for text in [conflict.replace("topic", "other"), conflict.replace("a\n", "a\nmore\n")] {
            assert!(patched(&text, &[(conflict, "c")]).unwrap_err().contains("not found"));
        }
    }

    #[test]
    fn a_search_that_just_misses_is_shown_the_lines() {
        let text = "top\nif a:\n\tgo(1)\n\tstop()\nend\n";
        assert_eq!(
            patched(text, &[("if a:\n    go(1)", "")]).unwrap_err(),
            "The search of edit 1 was not found. It differs only in white space from line 2 on: the file has tabs.\nif a:\n\tgo(1)"
        );
        let refusal = patched(text, &[("\tgo(2)\n\tstop()", "")]).unwrap_err();
        assert!(refusal.ends_with("from line 3 on.\n\tgo(1)\n\tstop()"), "{refusal}");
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
        let misspelt = "<<<<<< SEARCH\na\n=======\nb\n>>>>>>> REPLACE";
        assert!(parse(misspelt).unwrap_err().contains("edit 1 lacks its first line"));
    }
}

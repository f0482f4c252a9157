//! Unified diffs, applied exactly: no fuzz, no search for an offset, no folding of white space.

use std::io::{self, BufRead, Read, Write};
use std::iter::Peekable;

use eip_spec::{Error, ErrorType, RetryHint};

use super::text;
use crate::base::Outcome;

/// What `diff` and `git diff` write before the first hunk. None of it changes anything.
const PREAMBLE: &[&str] = &[
    "--- ",
    "+++ ",
    "diff ",
    "index ",
    "old mode ",
    "new mode ",
    "new file mode ",
    "deleted file mode ",
];

pub(super) struct Diff<'a> {
    hunks: Vec<Hunk<'a>>,
}

struct Hunk<'a> {
    /// How many lines of the old file come before it.
    position: u64,
    lines: Vec<Line<'a>>,
}

struct Line<'a> {
    tag: Tag,
    text: &'a str,
    ending: Ending,
}

#[derive(Clone, Copy, PartialEq)]
enum Tag {
    Context,
    Removed,
    Added,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Newline,
    /// A `\ No newline at end of file` follows.
    Bare,
    /// The patch itself ends here, without a newline.
    Unstated,
}

fn invalid(line: usize, cause: &str) -> Error {
    Error::new(ErrorType::InvalidParams, format!("patch: line {line}: {cause}")).with_field("patch")
}

fn conflict(hunk: usize, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorType::Conflict, format!("patch: hunk {hunk}: {cause}"))
        .with_field("patch")
        .with_hint(RetryHint::ReconcileFirst)
}

impl<'a> Diff<'a> {
    pub(super) fn parse(patch: &'a str) -> Outcome<Self> {
        if let Some((before, _)) = patch.split_once('\0') {
            return Err(invalid(before.split('\n').count(), "it has NUL"));
        }
        let mut lines = (1..).zip(patch.split_inclusive('\n')).peekable();
        while lines
            .next_if(|(_, line)| PREAMBLE.iter().any(|start| line.starts_with(start)))
            .is_some()
        {}
        let mut hunks = Vec::new();
        // Where the last hunk ended, in the old file and in the new.
        let (mut old_end, mut new_end) = (0_u64, 0_u64);
        while let Some((number, header)) = lines.find(|&(_, line)| line != "\n") {
            let [old, new] = parse_header(header).ok_or_else(|| {
                invalid(
                    number,
                    "expected `@@ -a,b +c,d @@`; do the counts of the hunk above fit its lines?",
                )
            })?;
            let body = parse_body(&mut lines, number, [old.count, new.count])?;
            let gap = (old.position.checked_sub(old_end)).ok_or_else(|| {
                conflict(hunks.len() + 1, "it overlaps or precedes the hunk before it")
            })?;
            if new_end.checked_add(gap) != Some(new.position) {
                return Err(invalid(
                    number,
                    "the start after `+` does not follow from the hunks before it",
                ));
            }
            (old_end, new_end) =
                (old.position.saturating_add(old.count), new.position.saturating_add(new.count));
            hunks.push(Hunk { position: old.position, lines: body });
        }
        if hunks.is_empty() {
            return Err(invalid(1, "there is no hunk"));
        }
        Ok(Self { hunks })
    }

    pub(super) fn hunk_count(&self) -> u64 {
        self.hunks.len() as u64
    }

    /// Holds one line of the patch at a time, whatever the size of the file.
    pub(super) fn apply(&self, mut old: impl BufRead, new: impl Write) -> io::Result<()> {
        let mut new = Patched { out: new, hunk: 0, is_mid_line: false };
        let (mut consumed, mut found) = (0, Vec::new());
        for hunk in &self.hunks {
            new.hunk += 1;
            consumed += new.copy_lines(&mut old, hunk.position - consumed)?;
            if consumed < hunk.position {
                return Err(new.conflict(format_args!(
                    "it starts past the end of the file, which has {consumed} lines"
                )));
            }
            for line in &hunk.lines {
                let has_newline = match line.ending {
                    Ending::Unstated if line.tag == Tag::Added => !old.fill_buf()?.is_empty(),
                    ending => ending != Ending::Bare,
                };
                let expected =
                    [line.text.as_bytes(), if has_newline { b"\n" } else { b"" }].concat();
                if line.tag != Tag::Added {
                    consumed += 1;
                    found.clear();
                    (&mut old).take(line.text.len() as u64 + 1).read_until(b'\n', &mut found)?;
                    if found != expected || found.is_empty() {
                        return Err(new.conflict(format_args!(
                            "line {consumed} of the file is not as the patch says"
                        )));
                    }
                }
                if line.tag != Tag::Removed {
                    new.start_line()?;
                    new.out.write_all(&expected)?;
                    new.is_mid_line = !has_newline;
                }
            }
        }
        new.copy_lines(&mut old, u64::MAX).map(drop)
    }
}

struct Range {
    position: u64,
    count: u64,
}

fn parse_header(line: &str) -> Option<[Range; 2]> {
    let number = |digits: &str| digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'));
    let range = |text: &str| {
        let (start, count) = text.split_once(',').unwrap_or((text, "1"));
        let (start, count) = (number(start)?, number(count)?);
        // An empty range names the line before it.
        Some(Range { position: start.checked_sub(count.min(1))?, count })
    };
    let (ranges, _) = line.strip_prefix("@@ -")?.split_once(" @@")?;
    let (old, new) = ranges.split_once(" +")?;
    Some([range(old)?, range(new)?])
}

fn parse_body<'a>(
    lines: &mut Peekable<impl Iterator<Item = (usize, &'a str)>>,
    header: usize,
    [mut old, mut new]: [u64; 2],
) -> Outcome<Vec<Line<'a>>> {
    let miscounted = || invalid(header, "the counts do not fit the lines of this hunk");
    let mut body = Vec::new();
    while old > 0 || new > 0 {
        let (number, raw) = lines.next().ok_or_else(miscounted)?;
        let (line, mut ending) =
            raw.strip_suffix('\n').map_or((raw, Ending::Unstated), |line| (line, Ending::Newline));
        let (tag, text) = match line.split_at_checked(1) {
            Some((" ", text)) => (Tag::Context, text),
            Some(("-", text)) => (Tag::Removed, text),
            Some(("+", text)) => (Tag::Added, text),
            // Editors strip the space of an empty context line.
            _ if line.is_empty() => (Tag::Context, line),
            _ if line.starts_with("@@ ") => return Err(miscounted()),
            _ => {
                return Err(invalid(
                    number,
                    "a line of a hunk must start with a space, `-` or `+`",
                ));
            }
        };
        old = old.checked_sub((tag != Tag::Added).into()).ok_or_else(miscounted)?;
        new = new.checked_sub((tag != Tag::Removed).into()).ok_or_else(miscounted)?;
        if lines.next_if(|(_, line)| line.starts_with("\\ ")).is_some() {
            ending = Ending::Bare;
        }
        body.push(Line { tag, text, ending });
    }
    Ok(body)
}

/// The new file, as far as it has been written.
struct Patched<W> {
    out: W,
    hunk: usize,
    /// The last line has no LF, so nothing may follow it.
    is_mid_line: bool,
}

impl<W: Write> Patched<W> {
    fn conflict(&self, cause: impl std::fmt::Display) -> io::Error {
        io::Error::other(conflict(self.hunk, cause))
    }

    fn start_line(&self) -> io::Result<()> {
        match self.is_mid_line {
            true => Err(self.conflict("it would join two lines: only the last may lack a newline")),
            false => Ok(()),
        }
    }

    /// Copies up to `most` lines, and gives their count.
    fn copy_lines(&mut self, old: &mut impl BufRead, most: u64) -> io::Result<u64> {
        if most == 0 || old.fill_buf()?.is_empty() {
            return Ok(0);
        }
        self.start_line()?;
        let mut copied = 0;
        while copied < most {
            let buffer = old.fill_buf()?;
            let (ended, len) = text::take_lines(buffer, most - copied);
            let Some(&last) = buffer[..len].last() else { break };
            self.out.write_all(&buffer[..len])?;
            old.consume(len);
            (copied, self.is_mid_line) = (copied + ended, last != b'\n');
        }
        Ok(copied + u64::from(self.is_mid_line))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn patched(old: &str, patch: &str) -> Result<String, ErrorType> {
        let diff = Diff::parse(patch).map_err(|error| error.kind())?;
        let mut new = Vec::new();
        // A tiny buffer, so that lines straddle it.
        (diff.apply(io::BufReader::with_capacity(3, old.as_bytes()), &mut new))
            .map_err(|error| error.downcast::<Error>().unwrap().kind())?;
        Ok(String::from_utf8(new).unwrap())
    }

    #[test]
    fn patches_apply_exactly() {
        const BARE: &str = "\\ No newline at end of file\n";
        for (old, patch, new) in [
            (
                "red\nblue\n",
                "diff --git a/f b/f\nindex 1..2\n--- a/f\n+++ b/f\n@@ -2 +2 @@ fn\n-blue\n+teal\n\n",
                "red\nteal\n",
            ),
            ("red\n", "@@ -0,0 +1 @@\n+top\n@@ -1,0 +3 @@\n+end\n", "top\nred\nend\n"),
            ("red\n\nblue\n", "@@ -1,3 +1,2 @@\n red\n\n-blue\n", "red\n\n"),
            ("-- x\n", "@@ -1 +0,0 @@\n--- x\n", ""),
            ("red\r\n", &format!("@@ -1 +1 @@\n-red\r\n+tan\r\n{BARE}"), "tan\r"),
            ("red", &format!("@@ -1 +1 @@\n-red\n{BARE}+red\n"), "red\n"),
            ("red\nblue\n", "@@ -1 +1 @@\n-red\n+tan", "tan\nblue\n"),
            ("red\n", "@@ -1 +1 @@\n-red\n+tan", "tan"),
        ] {
            assert_eq!(patched(old, patch).as_deref(), Ok(new), "{patch}");
        }
    }

    #[test]
    fn a_mismatch_is_a_conflict_and_a_malformed_patch_is_invalid() {
        use ErrorType::{Conflict, InvalidParams};
        for (patch, kind) in [
            ("@@ -1 +1 @@\n-re\n+x\n", Conflict),
            ("@@ -3,0 +4 @@\n+x\n", Conflict),
            ("@@ -2,0 +3 @@\n+glued\n", Conflict),
            ("@@ -1 +1 @@\n-red\n+x\n\\ No newline at end of file\n", Conflict),
            ("@@ -1 +1 @@\n red\n@@ -1 +1 @@\n red\n", Conflict),
            ("--- a\n+++ b\n", InvalidParams),
            ("@@ @@\n red\n", InvalidParams),
            ("@@ -1,2 +1,2 @@\n red\n", InvalidParams),
            ("@@ -1 +1 @@\n red\n+more\n", InvalidParams),
            ("@@ -1 +2 @@\n red\n", InvalidParams),
            ("@@ -1 +1 @@\nüber\n", InvalidParams),
        ] {
            assert_eq!(patched("red\nblue", patch), Err(kind), "{patch}");
        }
    }

    proptest! {
        #[test]
        fn no_patch_panics(old in "[aé\n]{0,6}", patch in "(@@ -(0|1|2|18446744073709551615)(,[0-2])? \\+[0-3](,[0-2])? @@\n([-+ \\\\]?[aé ]?\n?){0,4}){1,2}") {
            if let Ok(new) = patched(&old, &patch) {
                prop_assert!(new.len() <= old.len() + patch.len());
            }
        }
    }
}

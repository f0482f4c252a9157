//! A unified diff as models write it. Their counts are often wrong, so a hunk is found by its lines.

/// Whole lines, each with its newline unless the diff says that it has none.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Hunk {
    /// Where its header says that it starts, from 1.
    pub(super) line: Option<usize>,
    pub(super) old: String,
    pub(super) new: String,
}

/// Gives none if the text has no hunk.
pub(super) fn parse(text: &str) -> Result<Vec<Hunk>, String> {
    let mut lines: Vec<_> = text.lines().skip_while(|line| !line.starts_with("@@")).collect();
    while lines.last().is_some_and(|line| ["", "```", "*** End Patch"].contains(line)) {
        lines.pop();
    }
    let is_header = |three: &[&str]| matches!(three, [old, new, next] if old.starts_with("--- ") && new.starts_with("+++ ") && next.starts_with("@@"));
    if lines.windows(3).any(is_header) {
        return Err("the diff is of several files. Call patch once for each.".into());
    }
    let hunks = lines.chunk_by(|_, next| !next.starts_with("@@"));
    hunks
        .zip(1..)
        .map(|(lines, number)| hunk(lines).map_err(|why| format!("hunk {number} {why}")))
        .collect()
}

fn hunk(lines: &[&str]) -> Result<Hunk, &'static str> {
    let start = lines[0].strip_prefix("@@ -").and_then(|rest| rest.split([',', ' ']).next());
    let mut hunk = Hunk { line: start.and_then(|it| it.parse().ok()), ..Hunk::default() };
    let mut last = ' ';
    for line in &lines[1..] {
        let mut chars = line.chars();
        // An editor may have taken the space off an empty line.
        let mark = chars.next().unwrap_or(' ');
        if !" -+\\".contains(mark) {
            return Err("has a line that starts with none of ` `, `-` and `+`.");
        }
        for (side, others) in [(&mut hunk.old, '+'), (&mut hunk.new, '-')] {
            match mark {
                '\\' if last != others && side.ends_with('\n') => _ = side.pop(),
                '\\' => {}
                _ if mark != others => side.extend([chars.as_str(), "\n"]),
                _ => {}
            }
        }
        last = mark;
    }
    if hunk.old.is_empty() {
        return Err(
            "has no line of the file. Add some around the change; to make a file, use write.",
        );
    }
    Ok(hunk)
}

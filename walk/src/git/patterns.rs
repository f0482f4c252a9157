//! The patterns of an ignore file, as gitignore(5) defines them.
//!
//! They match bytes, a brace is a plain character, and a malformed pattern matches nothing.

use std::ops::Range;

/// One or more ignore files. The last pattern that matches decides.
#[derive(Debug, Default)]
pub(super) struct Patterns {
    globs: Vec<u8>,
    patterns: Vec<Pattern>,
}

#[derive(Debug)]
struct Pattern {
    glob: Range<usize>,
    is_negated: bool,
    is_for_folders: bool,
    /// It matches the whole path, and not the last name alone.
    is_anchored: bool,
}

/// What a path is matched as.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub(super) path: &'a [u8],
    pub(super) is_folder: bool,
    pub(super) ignores_case: bool,
}

impl Patterns {
    pub(super) fn add(&mut self, file: &[u8]) {
        let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
        for line in file.split(|&byte| byte == b'\n').filter(|line| !line.starts_with(b"#")) {
            let line = without_trailing_spaces(line.strip_suffix(b"\r").unwrap_or(line));
            let negated = line.strip_prefix(b"!");
            let line = negated.unwrap_or(line);
            let for_folders = line.strip_suffix(b"/");
            let line = for_folders.unwrap_or(line);
            if line.is_empty() {
                continue;
            }
            let start = self.globs.len();
            self.globs.extend(line.strip_prefix(b"/").unwrap_or(line));
            self.patterns.push(Pattern {
                glob: start..self.globs.len(),
                is_negated: negated.is_some(),
                is_for_folders: for_folders.is_some(),
                is_anchored: line.contains(&b'/'),
            });
        }
    }

    /// Whether the subject is ignored, or `None` if no pattern speaks of it.
    pub(super) fn verdict(&self, subject: Subject) -> Option<bool> {
        let name = last_name(subject.path);
        let mut patterns = self.patterns.iter();
        let deciding = patterns.rfind(|pattern| pattern.matches(&self.globs, subject, name))?;
        Some(!deciding.is_negated)
    }

    /// Drops each pattern that would ignore the subject.
    pub(super) fn spare(&mut self, subject: Subject) {
        let name = last_name(subject.path);
        self.patterns
            .retain(|pattern| pattern.is_negated || !pattern.matches(&self.globs, subject, name));
    }
}

impl Pattern {
    fn matches(&self, globs: &[u8], subject: Subject, name: &[u8]) -> bool {
        let text = if self.is_anchored { subject.path } else { name };
        (subject.is_folder || !self.is_for_folders)
            && matches(&globs[self.glob.clone()], text, subject.ignores_case)
    }
}

fn last_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// A backslash keeps the space after it.
fn without_trailing_spaces(line: &[u8]) -> &[u8] {
    let mut end = 0;
    let mut is_escaped = false;
    for (at, &byte) in line.iter().enumerate() {
        if byte != b' ' || is_escaped {
            end = at + 1;
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    &line[..end]
}

/// Git's `wildmatch`. Only the latest `*` and the latest `**/` are ever tried again, so no glob takes
/// exponential time.
pub(super) fn matches(mut glob: &[u8], mut text: &[u8], ignores_case: bool) -> bool {
    let mut after_star = None;
    let mut after_folders = None;
    let mut starts_name = true;
    loop {
        let stars = glob.iter().take_while(|&&byte| byte == b'*').count();
        if stars > 0 {
            glob = &glob[stars..];
            match glob {
                [] if stars > 1 && starts_name => return true,
                [b'/', rest @ ..] if stars > 1 && starts_name => {
                    glob = rest;
                    after_folders = Some((glob, text));
                    after_star = None;
                }
                _ => after_star = Some((glob, text)),
            }
        } else if let [byte, rest_of_text @ ..] = text
            && let Some(rest_of_glob) = step(glob, *byte, ignores_case)
        {
            starts_name = *byte == b'/';
            glob = rest_of_glob;
            text = rest_of_text;
        } else if glob.is_empty() && text.is_empty() {
            return true;
        } else if let Some((rest, [swallowed, from @ ..])) = after_star
            && *swallowed != b'/'
        {
            glob = rest;
            text = from;
            after_star = Some((glob, text));
        } else if let Some((rest, from)) = after_folders
            && let Some(slash) = from.iter().position(|&byte| byte == b'/')
        {
            glob = rest;
            text = &from[slash + 1..];
            after_folders = Some((glob, text));
            after_star = None;
            starts_name = true;
        } else {
            return false;
        }
    }
}

/// The rest of `glob`, if its first element matches `byte`.
fn step(glob: &[u8], byte: u8, ignores_case: bool) -> Option<&[u8]> {
    let (is_match, rest) = match glob {
        [] | [b'\\'] => return None,
        [b'?' | b'[', ..] if byte == b'/' => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', members @ ..] => {
            let negated = members.strip_prefix(b"!").or_else(|| members.strip_prefix(b"^"));
            let spellings = match ignores_case {
                true => [byte.to_ascii_lowercase(), byte.to_ascii_uppercase()],
                false => [byte; 2],
            };
            let (is_member, rest) = class(negated.unwrap_or(members), spellings)?;
            (is_member != negated.is_some(), rest)
        }
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => {
            (*literal == byte || ignores_case && literal.eq_ignore_ascii_case(&byte), rest)
        }
    };
    is_match.then_some(rest)
}

/// Whether a class holds either spelling, and what follows its `]`. A `]` that comes first is a member.
fn class(mut members: &[u8], spellings: [u8; 2]) -> Option<(bool, &[u8])> {
    fn one(members: &[u8]) -> Option<(u8, &[u8])> {
        members.strip_prefix(b"\\").unwrap_or(members).split_first().map(|(&one, rest)| (one, rest))
    }
    let mut is_member = false;
    loop {
        if let Some(named) = members.strip_prefix(b"[:")
            && let Some(end) = named.iter().position(|&byte| byte == b']')
            && let Some(name) = named[..end].strip_suffix(b":")
        {
            is_member |= spellings.iter().any(named_class(name)?);
            members = &named[end + 1..];
        } else {
            let (first, rest) = one(members)?;
            let (last, rest) = match rest {
                [b'-', end @ ..] if !end.starts_with(b"]") => one(end)?,
                _ => (first, rest),
            };
            is_member |= spellings.iter().any(|byte| (first..=last.max(first)).contains(byte));
            members = rest;
        }
        if let Some(rest) = members.strip_prefix(b"]") {
            return Some((is_member, rest));
        }
    }
}

fn named_class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| b" \t".contains(byte),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| byte.is_ascii_graphic() || *byte == b' ',
        b"punct" => u8::is_ascii_punctuation,
        b"space" => |byte| b" \t\n\r".contains(byte),
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_stars_do_not_backtrack_without_end() {
        let glob = "**/".repeat(50) + &"*a".repeat(50) + "b";
        let path = vec!["a".repeat(200); 20].join("/");
        assert!(!matches(glob.as_bytes(), path.as_bytes(), false));
        assert!(matches(glob.as_bytes(), (path + "b").as_bytes(), false));
    }
}

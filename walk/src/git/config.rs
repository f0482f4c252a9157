//! The syntax of Git's configuration files, as git-config(1) defines it.

/// One assignment. Names are in lower case, and a name that stands alone has the value `true`.
#[derive(Debug, PartialEq)]
pub struct Assignment {
    /// The first word of the header above it.
    pub section: Vec<u8>,
    /// The quoted part of that header, if it has one.
    pub subsection: Vec<u8>,
    /// What stands before the `=`.
    pub name: Vec<u8>,
    /// What stands after it, without quotes and escapes.
    pub value: Vec<u8>,
}

/// The assignments of a file, up to its first mistake.
pub fn assignments(file: &[u8]) -> impl Iterator<Item = Assignment> {
    let mut rest = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    let mut section = Vec::new();
    let mut subsection = Vec::new();
    std::iter::from_fn(move || {
        loop {
            rest = rest.trim_ascii_start();
            match rest.first()? {
                b'#' | b';' => skip_line(&mut rest),
                b'[' => {
                    rest = &rest[1..];
                    section = word(&mut rest)?;
                    subsection = header_end(&mut rest)?;
                }
                _ => break,
            }
        }
        let name = word(&mut rest)?;
        take_while(&mut rest, |byte| b" \t".contains(&byte));
        let value = match rest.strip_prefix(b"=") {
            Some(after) => {
                rest = after;
                value(&mut rest)
            }
            None => b"true".into(),
        };
        Some(Assignment { section: section.clone(), subsection: subsection.clone(), name, value })
    })
}

fn take_while<'a>(rest: &mut &'a [u8], accepts: impl Fn(u8) -> bool) -> &'a [u8] {
    let len = rest.iter().take_while(|&&byte| accepts(byte)).count();
    rest.split_off(..len).unwrap_or_default()
}

fn skip_line(rest: &mut &[u8]) {
    take_while(rest, |byte| byte != b'\n');
}

fn word(rest: &mut &[u8]) -> Option<Vec<u8>> {
    let word = take_while(rest, |byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
    (!word.is_empty()).then(|| word.to_ascii_lowercase())
}

/// Reads `]` or ` "subsection"]`.
fn header_end(rest: &mut &[u8]) -> Option<Vec<u8>> {
    let mut subsection = Vec::new();
    if let Some(quoted) = rest.trim_ascii_start().strip_prefix(b"\"") {
        *rest = quoted;
        loop {
            match *rest.split_off_first()? {
                b'"' => break,
                b'\\' => subsection.push(*rest.split_off_first()?),
                byte => subsection.push(byte),
            }
        }
    }
    *rest = rest.strip_prefix(b"]")?;
    Some(subsection)
}

fn value(rest: &mut &[u8]) -> Vec<u8> {
    let mut value = Vec::new();
    // White space counts only between other things, or in quotes.
    let mut len = 0;
    let mut is_quoted = false;
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'\n' => break,
            b'#' | b';' if !is_quoted => {
                skip_line(rest);
                break;
            }
            b' ' | b'\t' | b'\r' if !is_quoted => {
                value.extend((len > 0).then_some(byte));
                continue;
            }
            b'"' => is_quoted = !is_quoted,
            b'\\' => {
                *rest = rest.strip_prefix(b"\r").unwrap_or(rest);
                match rest.split_off_first() {
                    None | Some(b'\n') => {}
                    Some(b'n') => value.push(b'\n'),
                    Some(b't') => value.push(b'\t'),
                    Some(&escaped) => value.push(escaped),
                }
            }
            _ => value.push(byte),
        }
        len = value.len();
    }
    value.truncate(len);
    value
}

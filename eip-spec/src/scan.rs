//! The checks on a JSON text that a parser does not make: depth, width and repeated keys.

use std::borrow::Cow;

pub(crate) const MAX_DEPTH: usize = 128;
/// Far more than any method takes. It keeps a parsed request to a small multiple of its size.
pub(crate) const MAX_VALUES: usize = 100_000;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    TooDeep,
    TooWide,
    RepeatedKey,
}

/// Finds a flaw in `json`, whose syntax must be valid. Strings are skipped, not decoded.
pub(crate) fn scan(json: &str) -> Result<(), Flaw> {
    let bytes = json.as_bytes();
    let mut keys: Vec<Cow<str>> = Vec::new();
    // For each open container, where its keys start in `keys`.
    let mut open = Vec::new();
    let (mut at, mut values, mut last_string) = (0, 0, "");
    while let Some(&byte) = bytes.get(at) {
        match byte {
            b'"' => {
                let end = closing_quote(bytes, at);
                last_string = json.get(at..=end).unwrap_or_default();
                at = end;
            }
            b':' => keys.push(unquote(last_string)),
            b',' if values == MAX_VALUES => return Err(Flaw::TooWide),
            b',' => values += 1,
            b'{' | b'[' if open.len() == MAX_DEPTH => return Err(Flaw::TooDeep),
            b'{' | b'[' => open.push(keys.len()),
            b'}' | b']' => {
                let first = open.pop().unwrap_or_default();
                keys[first..].sort_unstable();
                if keys[first..].windows(2).any(|pair| pair[0] == pair[1]) {
                    return Err(Flaw::RepeatedKey);
                }
                keys.truncate(first);
            }
            _ => {}
        }
        at += 1;
    }
    Ok(())
}

fn closing_quote(bytes: &[u8], opening: usize) -> usize {
    let is_escaped = |quote: usize| {
        bytes[..quote].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1
    };
    memchr::memchr_iter(b'"', &bytes[opening + 1..])
        .map(|offset| opening + 1 + offset)
        .find(|&quote| !is_escaped(quote))
        .unwrap_or(bytes.len())
}

fn unquote(quoted: &str) -> Cow<'_, str> {
    if quoted.contains('\\') {
        serde_json::from_str(quoted).map_or(Cow::Borrowed(quoted), Cow::Owned)
    } else {
        Cow::Borrowed(quoted.trim_matches('"'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_repeat_only_within_one_object() {
        assert_eq!(scan(r#"{"a":{"a":1},"b":[{"a":"a"},{"a":"\\\"a\":{"}]}"#), Ok(()));
        assert_eq!(scan(r#"{"x":[{"a":1,"b":{},"a":2}]}"#), Err(Flaw::RepeatedKey));
        assert_eq!(scan(r#"{"a":"\\","\u0061":2}"#), Err(Flaw::RepeatedKey));
    }

    #[test]
    fn depth_and_width_are_bounded() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert_eq!(scan(&nested(MAX_DEPTH)), Ok(()));
        assert_eq!(scan(&nested(MAX_DEPTH + 1)), Err(Flaw::TooDeep));
        assert_eq!(scan(&format!("[{}0]", "0,".repeat(MAX_VALUES + 1))), Err(Flaw::TooWide));
    }
}

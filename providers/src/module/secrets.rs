//! Recognizing a module's secrets, also after it has encoded them for a header, a URL or JSON.

use std::cmp::Reverse;

use base64::prelude::*;
use regex::{Regex, RegexBuilder};

const BASE64_LETTER: &str = "[A-Za-z0-9+/_-]";
/// Fewer letters of base64 than this would be found by chance.
const LEAST_LETTERS: usize = 6;
/// Base64 may be wrapped, and a log is read by lines. Any run of twice this many letters is recognized.
const PIECE_LETTERS: usize = 12;

/// Both are absent where there is no secret.
#[derive(Clone)]
pub(super) struct Secrets {
    whole: Option<Regex>,
    /// Each line of a secret, and each piece of its base64.
    parts: Option<Regex>,
}

impl Secrets {
    pub(super) fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Result<Self, regex::Error> {
        let mut whole = Vec::new();
        let mut parts = Vec::new();
        let mut lines = Vec::new();
        for secret in secrets.filter(|secret| !secret.is_empty()) {
            whole.push(escaped_or_not(secret));
            lines.extend(secret.lines().map(str::trim).filter(|line| !line.is_empty()));
            for letters in base64_forms(secret) {
                whole.push(base64_run(&letters));
                let last = letters.len().saturating_sub(PIECE_LETTERS);
                let starts = (0..last).step_by(PIECE_LETTERS).chain([last]);
                parts.extend(
                    starts
                        .map(|at| base64_run(&letters[at..letters.len().min(at + PIECE_LETTERS)])),
                );
            }
        }
        // The first alternative that matches wins, and one secret may start with another.
        lines.sort_by_key(|line| Reverse(line.len()));
        let mut parts = Vec::from_iter(
            any_of(&parts)
                .map(|run| format!("{BASE64_LETTER}*{run}{BASE64_LETTER}*(?:=|%3[Dd]){{0,2}}")),
        );
        parts.extend(lines.into_iter().map(escaped_or_not));
        let compile = |alternatives: &[String]| {
            any_of(alternatives)
                .map(|any| RegexBuilder::new(&any).size_limit(256 << 20).build())
                .transpose()
        };
        Ok(Self { whole: compile(&whole)?, parts: compile(&parts)? })
    }

    pub(super) fn are_in(&self, text: &str) -> bool {
        self.whole.as_ref().is_some_and(|whole| whole.is_match(text))
    }

    pub(super) fn mask(&self, text: &str, mask: &str) -> String {
        self.parts.as_ref().map_or(text.into(), |parts| parts.replace_all(text, mask)).into()
    }
}

fn any_of(alternatives: &[String]) -> Option<String> {
    (!alternatives.is_empty()).then(|| format!("(?:{})", alternatives.join("|")))
}

/// Encoders differ in which characters they escape, so each one may be in any form.
fn escaped_or_not(text: &str) -> String {
    text.chars().map(forms_of).collect()
}

fn forms_of(letter: char) -> String {
    if letter.is_ascii_alphanumeric() {
        return letter.into();
    }
    let text = letter.to_string();
    let in_url: String = text.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let in_json: String = text.encode_utf16().map(|unit| format!(r"\\u{unit:04x}")).collect();
    let short = match letter {
        ' ' => r"|\+",
        '"' => r#"|\\""#,
        '\\' => r"|\\\\",
        '/' => r"|\\/",
        '\n' => r"|\\n",
        '\r' => r"|\\r",
        '\t' => r"|\\t",
        _ => "",
    };
    format!("(?:(?i-u:{in_url}|{in_json}){short}|{})", regex::escape(&text))
}

/// The letters that depend on the secret alone, at each of the three offsets that it can have in a
/// longer text, such as `user:secret`.
fn base64_forms(secret: &str) -> impl Iterator<Item = String> {
    let at_offset = |offset: usize| {
        let letters = BASE64_STANDARD.encode([&[0; 2][..offset], secret.as_bytes()].concat());
        letters.get((offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6).map(String::from)
    };
    let inner = (0..3).filter_map(at_offset).filter(|letters| letters.len() >= LEAST_LETTERS);
    let alone = BASE64_STANDARD.encode(secret);
    // A short secret is known only where it was encoded by itself.
    inner.chain((secret.len() * 8 / 6 < LEAST_LETTERS).then_some(alone))
}

/// In either alphabet, and perhaps escaped in turn.
fn base64_run(letters: &str) -> String {
    let forms = |letter| match letter {
        '+' => format!("(?:-|{})", forms_of('+')),
        '/' => format!("(?:_|{})", forms_of('/')),
        _ => forms_of(letter),
    };
    letters.chars().map(forms).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The encoded forms are those of Python's `base64`, `urllib.parse` and `json`.
    #[test]
    fn a_secret_is_known_in_its_encoded_forms() {
        let secrets = Secrets::new(["pä ss/\"wo?rd>>🌿"].into_iter()).unwrap();
        for form in [
            r#"pä ss/"wo?rd>>🌿"#,
            r#"cMOkIHNzLyJ3bz9yZD4+8J+Mvw=="#,
            r#"cMOkIHNzLyJ3bz9yZD4-8J-Mvw"#,
            r#"Ym9iOnDDpCBzcy8id28/cmQ+PvCfjL8="#,
            r#"YW5uYTpww6Qgc3MvIndvP3JkPj7wn4y/Cg=="#,
            r#"cMOkIHNzLyJ3bz9yZD4%2B8J%2BMvw%3D%3D"#,
            r#"p%C3%A4%20ss/%22wo%3Frd%3E%3E%F0%9F%8C%BF"#,
            r#"p%C3%A4+ss%2F%22wo%3Frd%3E%3E%F0%9F%8C%BF"#,
            r#"p\u00e4 ss/\"wo?rd>>\ud83c\udf3f"#,
            r#"pä ss/\"wo?rd>>🌿"#,
        ] {
            assert!(secrets.are_in(form), "{form}");
            assert_eq!(
                secrets.mask(&format!("sent {form}, twice"), "#"),
                "sent #, twice",
                "{form}"
            );
        }
        let harmless = "pä ss, cMOk and aGVsbG8gd29ybGQ=";
        assert!(!secrets.are_in(harmless) && secrets.mask(harmless, "#") == harmless);
    }

    #[test]
    fn wrapped_base64_is_masked_line_by_line() {
        let key: String = (0..400).map(|number| format!("{number:x}.")).collect();
        let secrets = Secrets::new([&*key].into_iter()).unwrap();
        for line in BASE64_STANDARD.encode(&key).as_bytes().chunks(76) {
            assert_eq!(secrets.mask(str::from_utf8(line).unwrap(), "#"), "#");
        }
    }
}

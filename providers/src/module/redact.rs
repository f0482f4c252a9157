//! Taking secrets out of a log record: by the path of a field, and by the look of a text.

use std::sync::LazyLock;

use regex::{Regex, RegexSet, RegexSetBuilder};
use serde_json::Value;

use super::secrets::Secrets;

pub(super) const MASK: &str = "***REDACTED***";
const BASELINE: [&str; 10] = [
    "**.authorization",
    "**.cookie",
    "**.set-cookie",
    "**.*secret*",
    "**.*token*",
    "**.*password*",
    "**.*passwd*",
    "**.*apikey*",
    "**.*api_key*",
    "**.*api-key*",
];

/// Matches paths whose segments each end in NUL.
pub(super) struct Redactor(RegexSet);

impl Redactor {
    pub(super) fn new(patterns: &[String]) -> Result<Self, String> {
        let own = patterns.iter().map(String::as_str).filter(|pattern| !pattern.is_empty());
        let expressions: Vec<_> =
            BASELINE.into_iter().chain(own).map(expression).collect::<Result<_, _>>()?;
        RegexSetBuilder::new(expressions)
            .case_insensitive(true)
            .build()
            .map(Self)
            .map_err(|why| why.to_string())
    }

    pub(super) fn redact(&self, value: &mut Value, scrub: &dyn Fn(&str) -> String) {
        self.redact_at("", value, scrub);
    }

    fn redact_at(&self, path: &str, value: &mut Value, scrub: &dyn Fn(&str) -> String) {
        match value {
            _ if !path.is_empty() && self.0.is_match(path) => *value = MASK.into(),
            Value::String(text) => *text = scrub(text),
            Value::Number(number) if scrub(&number.to_string()).contains(MASK) => {
                *value = MASK.into()
            }
            Value::Array(items) => {
                for (at, item) in items.iter_mut().enumerate() {
                    self.redact_at(&format!("{path}{at}\0"), item, scrub);
                }
            }
            Value::Object(keys) => {
                for (key, mut item) in std::mem::take(keys) {
                    self.redact_at(&format!("{path}{}\0", key.replace('\0', "")), &mut item, scrub);
                    keys.insert(scrub(&key), item);
                }
            }
            _ => {}
        }
    }
}

/// From `a.b`, `a[0]` and `a["x.y"]`, with `*` within a segment and `**` for any number of them.
fn expression(pattern: &str) -> Result<String, String> {
    static SEGMENT: LazyLock<Regex> = LazyLock::new(|| {
        compile(r#"^\.?(?:\["([^"]*)"\]|\['([^']*)'\]|\[([^\]]+)\]|([^.\[\]]+))"#)
    });
    let (mut rest, mut expression) = (pattern, String::from("^"));
    while !rest.is_empty() {
        let (whole, [segment]) = SEGMENT
            .captures(rest)
            .ok_or_else(|| format!("{pattern:?} is not a path such as a.*.b[0]"))?
            .extract();
        rest = &rest[whole.len()..];
        expression += &match segment {
            "**" => r"(?:[^\x00]*\x00)*".into(),
            _ => regex::escape(segment).replace(r"\*", r"[^\x00]*") + r"\x00",
        };
    }
    Ok(expression + "$")
}

/// Masks these secrets, and whatever looks like another.
pub(super) fn scrub(text: &str, secrets: &Secrets) -> String {
    static LIKELY: LazyLock<Regex> = LazyLock::new(|| {
        compile(
            r#"(?ix-u)
            (?<label> \b(?:bearer|basic)\s+ | (?:secret|token|passw(?:or)?d|api[_-]?key)[\w-]*["']?\s*[=:]\s*(?:bearer\s+)? )
                (?u: "[^"]*" | '[^']*' | [^\s,;&]+ )
            | \bsk-[\w-]{8,} | [a-z0-9+/]{43}= | [\w-]{40,}"#,
        )
    });
    let masked = secrets.mask(text, MASK);
    LIKELY.replace_all(&masked, format!("${{label}}{MASK}")).into()
}

fn compile(expression: &str) -> Regex {
    Regex::new(expression).expect("the expression is valid")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_baseline_and_a_modules_patterns_mask_whole_values() {
        let mut record = json!({
            "oauth_token": 1, "a": [{ "GitHub_Token": { "b": 2 } }], "openai_api_key": "x", "req": { "headers": { "Set-Cookie": "c" } },
            "plan": { "x.y": 3, "seats": [4, 5], "name": "kept" }, "seats": [6],
        });
        let own = [r#"plan["x.y"]"#, "p*.seats[1]", ""].map(String::from);
        Redactor::new(&own).unwrap().redact(&mut record, &str::to_owned);
        let expected = json!({
            "oauth_token": MASK, "a": [{ "GitHub_Token": MASK }], "openai_api_key": MASK, "req": { "headers": { "Set-Cookie": MASK } },
            "plan": { "x.y": MASK, "seats": [4, MASK], "name": "kept" }, "seats": [6],
        });
        assert_eq!(record, expected);
        assert!(Redactor::new(&["a[".into()]).is_err());
    }

    #[test]
    fn text_loses_what_looks_like_a_secret() {
        for (text, expected) in [
            ("sent Bearer abc.def to it", "sent Bearer # to it"),
            ("password=hunter2&user=me", "password=#&user=me"),
            (r#"{'api_key': 'a b', 'n': 1}"#, "{'api_key': #, 'n': 1}"),
            ("key sk-abcdefgh12, task-management", "key #, task-management"),
            (&format!("{}= and {}", "a+".repeat(21) + "b", "z".repeat(40)), "# and #"),
            (r#"second "row" and second \"row\""#, "# and #"),
        ] {
            assert_eq!(
                scrub(text, &Secrets::new(["first\nsecond \"row\""].into_iter()).unwrap()),
                expected.replace('#', MASK)
            );
        }
    }
}

//! The globs of `file.find` and `file.search`.
//!
//! The usual libraries match `?` and classes against bytes, and accept forms that EIP refuses.

use std::ops::RangeInclusive;
use std::str::Chars;

use eip_spec::{Error, ErrorType};

use crate::base::Outcome;

const MAX_PATTERN_BYTES: usize = 16 << 10;
const MAX_EXPANSIONS: usize = 256;

/// One alternative for each expansion of the pattern's braces.
#[derive(Debug)]
pub(super) struct Glob(Vec<Alternative>);

#[derive(Debug)]
enum Alternative {
    BaseName(Vec<Token>),
    WholePath(Vec<Segment>),
}

#[derive(Debug, PartialEq)]
enum Segment {
    /// `**`
    AnyDepth,
    Name(Vec<Token>),
}

#[derive(Clone, Debug, PartialEq)]
enum Token {
    Literal(char),
    AnyOne,
    AnyRun,
    Class { is_negated: bool, ranges: Box<[RangeInclusive<char>]> },
}

const SLASH: Token = Token::Literal('/');

impl Glob {
    pub(super) fn new(field: &str, pattern: &str) -> Outcome<Self> {
        Self::parse(pattern).map_err(|cause| {
            Error::new(ErrorType::InvalidParams, format!("{field}: invalid glob: {cause}"))
                .with_field(field)
                .with_detail("invalid_glob")
        })
    }

    fn parse(pattern: &str) -> Result<Self, &'static str> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err("it is longer than 16 KiB");
        }
        if pattern.contains(['\\', '\0']) {
            return Err("it has a backslash or NUL; quote a character as `[*]`");
        }
        expand(pattern)?
            .iter()
            .map(|tokens| Alternative::new(tokens))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub(super) fn matches(&self, relative: &str) -> bool {
        self.0.iter().any(|alternative| match alternative {
            Alternative::BaseName(tokens) => name_matches(tokens, relative.rsplit('/').next().unwrap_or(relative)),
            Alternative::WholePath(segments) => {
                let accepts = |segment: &Segment, name| matches!(segment, Segment::Name(tokens) if name_matches(tokens, name));
                wildcard_match(segments, relative.split('/'), &Segment::AnyDepth, accepts)
            }
        })
    }
}

impl Alternative {
    fn new(tokens: &[Token]) -> Result<Self, &'static str> {
        let unanchored = tokens.strip_prefix(&[SLASH]).unwrap_or(tokens);
        if unanchored.is_empty() {
            return Err("it is empty");
        }
        let mut segments = Vec::new();
        for name in unanchored.split(|token| *token == SLASH) {
            const DOUBLE_STAR: [Token; 2] = [Token::AnyRun, Token::AnyRun];
            segments.push(match name {
                _ if name == DOUBLE_STAR => Segment::AnyDepth,
                _ if name.windows(2).any(|pair| pair == DOUBLE_STAR) => {
                    return Err("`**` must be a whole segment");
                }
                _ => Segment::Name(name.to_vec()),
            });
        }
        if !tokens.contains(&SLASH) {
            return Ok(Self::BaseName(tokens.to_vec()));
        }
        // `a/**` is what is below `a`, and not `a` itself.
        if segments.last() == Some(&Segment::AnyDepth) {
            segments.push(Segment::Name(vec![Token::AnyRun]));
        }
        Ok(match &segments[..] {
            [Segment::AnyDepth, Segment::Name(tokens)] => Self::BaseName(tokens.clone()),
            _ => Self::WholePath(segments),
        })
    }
}

/// The tokens of each expansion of `pattern`.
fn expand(pattern: &str) -> Result<Vec<Vec<Token>>, &'static str> {
    let mut expansions = vec![Vec::new()];
    // The choices of the open brace.
    let mut choices: Option<Vec<Vec<Token>>> = None;
    let mut chars = pattern.chars();
    while let Some(next) = chars.next() {
        match (next, &mut choices) {
            ('{', None) => choices = Some(vec![Vec::new()]),
            ('{', Some(_)) => return Err("braces do not nest"),
            (',', Some(choices)) => choices.push(Vec::new()),
            ('}', _) => {
                let choices = choices.take().ok_or("a `}` has no `{`")?;
                if choices.len() < 2 || choices.iter().any(Vec::is_empty) {
                    return Err("braces need two or more choices, none of them empty");
                }
                if expansions.len() * choices.len() > MAX_EXPANSIONS {
                    return Err("its braces have more than 256 expansions");
                }
                expansions = (expansions.iter())
                    .flat_map(|start| choices.iter().map(|choice| [&start[..], choice].concat()))
                    .collect();
            }
            _ => {
                let token = match next {
                    '*' => Token::AnyRun,
                    '?' => Token::AnyOne,
                    '[' => class(&mut chars)?,
                    literal => Token::Literal(literal),
                };
                match choices.as_mut().and_then(|choices| choices.last_mut()) {
                    Some(choice) => choice.push(token),
                    None => expansions.iter_mut().for_each(|tokens| tokens.push(token.clone())),
                }
            }
        }
    }
    choices.map_or(Ok(expansions), |_| Err("a `{` is not closed"))
}

/// Reads what follows a `[`.
fn class(chars: &mut Chars) -> Result<Token, &'static str> {
    let negated = chars.as_str().strip_prefix(['!', '^']);
    let text = negated.unwrap_or(chars.as_str());
    // A `]` that comes first is a member.
    let (end, _) =
        text.char_indices().skip(1).find(|&(_, next)| next == ']').ok_or("a `[` is not closed")?;
    *chars = text[end + 1..].chars();
    let members: Vec<char> = text[..end].chars().collect();
    let (mut ranges, mut rest) = (Vec::new(), &members[..]);
    loop {
        let range;
        (range, rest) = match rest {
            [first, '-', last, ..] if first > last => return Err("a range runs backwards"),
            [first, '-', last, rest @ ..] => (*first..=*last, rest),
            [only, rest @ ..] => (*only..=*only, rest),
            [] => return Ok(Token::Class { is_negated: negated.is_some(), ranges: ranges.into() }),
        };
        ranges.push(range);
    }
}

fn name_matches(tokens: &[Token], name: &str) -> bool {
    wildcard_match(tokens, name.chars(), &Token::AnyRun, |token, found| match token {
        Token::Literal(literal) => *literal == found,
        Token::AnyOne | Token::AnyRun => true,
        Token::Class { is_negated, ranges } => {
            ranges.iter().any(|range| range.contains(&found)) != *is_negated
        }
    })
}

/// Matches `items` against `pattern`, in which `star` stands for any run of them. Only the latest
/// star is ever retried, so the time is at most the product of the two lengths.
fn wildcard_match<P: PartialEq, I: Iterator + Clone>(
    mut pattern: &[P],
    mut items: I,
    star: &P,
    accepts: impl Fn(&P, I::Item) -> bool,
) -> bool {
    let mut retry: Option<(&[P], I)> = None;
    loop {
        match pattern.split_first() {
            Some((last, [])) if last == star => return true,
            Some((first, rest)) if first == star => {
                (pattern, retry) = (rest, Some((rest, items.clone())))
            }
            Some((first, rest)) if items.next().is_some_and(|item| accepts(first, item)) => {
                pattern = rest
            }
            None if items.next().is_none() => return true,
            _ => {
                let Some((after_star, from)) = &mut retry else { return false };
                if from.next().is_none() {
                    return false;
                }
                (pattern, items) = (after_star, from.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_select_what_the_specification_says() {
        let paths = ["lib", "lib/ö.rs", "lib/net/tcp.rs", "[x].md", "top.rs"];
        for (pattern, expected) in [
            ("*.rs", "lib/ö.rs lib/net/tcp.rs top.rs"),
            ("/*.rs", "top.rs"),
            ("?.rs", "lib/ö.rs"),
            ("lib/**", "lib/ö.rs lib/net/tcp.rs"),
            ("**/lib/**/t*p.rs", "lib/net/tcp.rs"),
            ("{lib/*.rs,tcp.*}", "lib/ö.rs lib/net/tcp.rs"),
            ("[[]x[]].[k-n]d", "[x].md"),
            ("lib[!x]ö.rs", ""),
            ("./top.rs", ""),
            ("lib/", ""),
            ("**", "lib lib/ö.rs lib/net/tcp.rs [x].md top.rs"),
        ] {
            let glob = Glob::parse(pattern).unwrap();
            let found: Vec<_> = paths.into_iter().filter(|path| glob.matches(path)).collect();
            assert_eq!(found.join(" "), expected, "{pattern}");
        }
    }

    #[test]
    fn malformed_patterns_are_refused() {
        let too_many = "{a,b}".repeat(9);
        for pattern in [
            "",
            "/",
            "a\\*",
            "a**",
            "[a",
            "[]",
            "{a,b",
            "a}",
            "[9-0]",
            "{a}",
            "{a,}",
            "{a,{b,c}}",
            &too_many,
        ] {
            assert!(Glob::parse(pattern).is_err(), "{pattern}");
        }
    }

    proptest::proptest! {
        #[test]
        fn a_name_matches_as_the_same_regular_expression_does(pattern in r"(a|é|\?|\*a|\[!a\]|\{a,éé\}){1,5}\*?", name in "[aéb]{1,6}") {
            let spelled = [("?", "."), ("*", ".*"), ("!", "^"), ("{", "("), (",", "|"), ("}", ")")];
            let expression = spelled.iter().fold(pattern.clone(), |text, (glob, regex)| text.replace(glob, regex));
            let matcher = grep_regex::RegexMatcher::new(&format!("^{expression}$")).unwrap();
            let is_match = grep_matcher::Matcher::is_match(&matcher, name.as_bytes()).unwrap();
            proptest::prop_assert_eq!(Glob::parse(&pattern).unwrap().matches(&format!("any/{name}")), is_match);
        }
    }

    #[test]
    fn many_stars_do_not_backtrack_without_end() {
        let glob = Glob::parse(&("**/".repeat(50) + &"*a".repeat(50) + "b")).unwrap();
        assert!(!glob.matches(&vec!["a".repeat(200); 20].join("/")));
    }
}

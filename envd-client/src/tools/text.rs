//! A file's bytes as text, and back.
//!
//! A BOM decides the encoding. Without one, the bytes are taken as UTF-8, and each byte that is not gets a
//! *stand-in*, a private character that turns into that byte again. A model sees U+FFFD in its place.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};

use encoding_rs::{Encoding, UTF_8, UTF_16BE};

pub(super) const UNKNOWN: char = char::REPLACEMENT_CHARACTER;
/// The stand-in for a byte is the character this far on.
const STAND_INS: u32 = 0x10_ff00;

pub(super) struct Text {
    /// Without the BOM.
    pub(super) content: String,
    /// The encoding that a BOM has named.
    pub(super) marked: Option<&'static Encoding>,
    /// Whether encoding the content gives the same bytes again. Only broken UTF-16 does not.
    pub(super) is_exact: bool,
}

impl Text {
    pub(super) fn decode(bytes: &[u8]) -> Self {
        let bom = Encoding::for_bom(bytes);
        let marked = bom.map(|(encoding, _)| encoding);
        let body = &bytes[bom.map_or(0, |(_, len)| len)..];
        match marked.filter(|&encoding| encoding != UTF_8) {
            Some(encoding) => {
                let (content, is_broken) = encoding.decode_without_bom_handling(body);
                Self { content: content.into(), marked, is_exact: !is_broken }
            }
            None => Self { content: with_stand_ins(body), marked, is_exact: true },
        }
    }

    /// The bytes of a file like this one that holds `content`.
    pub(super) fn encode(&self, content: &str) -> Vec<u8> {
        let bom = self.marked.map(|_| '\u{feff}');
        let characters = bom.into_iter().chain(content.chars());
        let mut bytes = Vec::with_capacity(content.len() + 3);
        for next in characters {
            match (self.marked.filter(|&encoding| encoding != UTF_8), stands_for(next)) {
                (None, Some(byte)) => bytes.push(byte),
                (None, None) => bytes.extend(next.encode_utf8(&mut [0; 4]).as_bytes()),
                (Some(encoding), _) => {
                    let order =
                        if encoding == UTF_16BE { u16::to_be_bytes } else { u16::to_le_bytes };
                    bytes.extend(next.encode_utf16(&mut [0; 2]).iter().copied().flat_map(order));
                }
            }
        }
        bytes
    }

    /// Whether the file is in some encoding that is not known, and not just UTF-8 with a stray byte.
    pub(super) fn is_foreign(&self) -> bool {
        let stand_ins = self.content.chars().filter(|&next| is_stand_in(next)).count();
        let beyond_ascii = self.content.chars().filter(|next| !next.is_ascii()).count();
        self.marked.is_none() && stand_ins > beyond_ascii - stand_ins
    }

    /// Refuses `new` content that would put UTF-8 into a file of another encoding.
    pub(super) fn admit(&self, new: &str) -> Result<(), String> {
        if !self.is_foreign() {
            return Ok(());
        }
        let known: HashSet<_> = self.content.chars().filter(|next| !next.is_ascii()).collect();
        match new.chars().find(|next| !next.is_ascii() && !known.contains(next)) {
            Some(next) => Err(format!(
                "The file is not UTF-8, and its encoding is unknown, so `{next}` cannot be put in it. Keep \
                 to ASCII, and leave each {UNKNOWN} as it is, or convert the file with iconv first."
            )),
            None => Ok(()),
        }
    }
}

pub(super) fn with_stand_ins(bytes: &[u8]) -> String {
    let stand_in = |&byte: &u8| char::from_u32(STAND_INS + u32::from(byte)).unwrap_or(UNKNOWN);
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for next in chunk.valid().chars() {
            match is_stand_in(next) {
                // The file has such a character of its own, which must not turn into one byte.
                true => text.extend(next.encode_utf8(&mut [0; 4]).as_bytes().iter().map(stand_in)),
                false => text.push(next),
            }
        }
        text.extend(chunk.invalid().iter().map(stand_in));
    }
    text
}

fn stands_for(next: char) -> Option<u8> {
    u8::try_from(u32::from(next).checked_sub(STAND_INS)?).ok().filter(|byte| !byte.is_ascii())
}

pub(super) fn is_stand_in(next: char) -> bool {
    stands_for(next).is_some()
}

/// The text as a model sees it.
pub(super) fn shown(text: &str) -> Cow<'_, str> {
    match text.contains(is_stand_in) {
        true => text.replace(is_stand_in, "\u{fffd}").into(),
        false => text.into(),
    }
}

/// Gives each U+FFFD of `new` the byte that it stood for in `old`, going by its line, or else its word.
pub(super) fn restore<'a>(new: &'a str, old: &str) -> Result<Cow<'a, str>, String> {
    if !new.contains(UNKNOWN) || !old.contains(is_stand_in) {
        return Ok(new.into());
    }
    let is_odd = |next: char| next == UNKNOWN || is_stand_in(next);
    let is_gap = |next: char| !next.is_alphanumeric() && !is_odd(next);
    // What each piece was, by how it is shown. `None` marks one that was several things.
    let mut originals = HashMap::new();
    for piece in old.lines().chain(old.split(is_gap)).filter(|piece| piece.contains(is_odd)) {
        let original = originals.entry(shown(piece)).or_insert(Some(piece));
        original.take_if(|original| *original != piece);
    }
    let original = |piece: &'a str| match piece.contains(UNKNOWN) {
        true => originals.get(piece).copied().flatten(),
        false => Some(piece),
    };
    let mut restored = String::with_capacity(new.len());
    for line in new.split_inclusive('\n') {
        let (body, ending) = split_ending(line);
        if let Some(body) = original(body) {
            restored.extend([body, ending]);
            continue;
        }
        for piece in line.split_inclusive(is_gap) {
            let word = piece.trim_end_matches(is_gap);
            let known = original(word).ok_or_else(|| {
                format!(
                    "Each {UNKNOWN} stands for a byte that is not UTF-8, and it is unknown which ones \
                     `{word:.80}` means. Leave such words as they are, or convert the file with iconv first."
                )
            })?;
            restored.extend([known, &piece[word.len()..]]);
        }
    }
    Ok(restored.into())
}

/// Gives `new`, whose lines end in LF, the endings of `old`. A line that `old` has keeps its own, and any
/// other gets the usual one.
pub(super) fn with_endings_of<'a>(new: &'a str, old: &str) -> Cow<'a, str> {
    if !old.contains("\r\n") || new.contains("\r\n") {
        return new.into();
    }
    let mut counts = BTreeMap::<_, usize>::new();
    for (_, ending) in old.split_inclusive('\n').map(split_ending) {
        *counts.entry(ending).or_default() += 1;
    }
    counts.remove("");
    let usual = counts.iter().max_by_key(|&(_, count)| count).map_or("\n", |(ending, _)| ending);
    if counts.len() == 1 {
        return new.replace('\n', usual).into();
    }
    // A line that comes several times takes its endings in their order.
    let mut endings = HashMap::<_, Vec<_>>::new();
    for (body, ending) in old.split_inclusive('\n').rev().map(split_ending) {
        endings.entry(body).or_default().extend(Some(ending).filter(|ending| !ending.is_empty()));
    }
    let lines = new.split_inclusive('\n').map(split_ending);
    let ended = lines.flat_map(|(body, ending)| match ending {
        "" => [body, ""],
        _ => [body, endings.get_mut(body).and_then(Vec::pop).unwrap_or(usual)],
    });
    ended.collect::<String>().into()
}

/// A line and its ending. A file that was converted twice has two CRs there.
pub(super) fn split_ending(line: &str) -> (&str, &str) {
    let body = line.strip_suffix('\n').map_or(line, |body| body.trim_end_matches('\r'));
    line.split_at(body.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_bytes_come_back(
            start in prop::sample::select(vec![&b""[..], b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff", "\u{10ffe9}".as_bytes()]),
            rest: Vec<u8>,
        ) {
            let bytes = [start, &rest].concat();
            let text = Text::decode(&bytes);
            prop_assert!(!text.is_exact || text.encode(&text.content) == bytes);
        }
    }

    #[test]
    fn an_unknown_character_gets_its_byte_back_or_is_refused() {
        let old = with_stand_ins(b"caf\xe9 = 1\nd\xe9 a\nd\xe8 b\n");
        let bytes = |new| restore(new, &old).map(|new| Text::decode(b"").encode(&new));
        assert_eq!(bytes("d\u{fffd} b\ncaf\u{fffd} = 2").unwrap(), b"d\xe8 b\ncaf\xe9 = 2");
        assert!(bytes("d\u{fffd} c").unwrap_err().contains("`d\u{fffd}`"));
        assert!(bytes("th\u{fffd}").is_err());
    }

    #[test]
    fn each_line_keeps_its_ending() {
        assert_eq!(with_endings_of("a\nx\nb\na\nc", "a\r\nb\na\nc\r\nd\r\n"), "a\r\nx\r\nb\na\nc");
        assert_eq!(with_endings_of("a\r\nb\n", "a\r\n"), "a\r\nb\n");
    }
}

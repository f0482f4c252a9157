//! Keeps from a terminal emulator what would cost it time or memory without bound.
//!
//! The emulator repeats an insertion as often as it is told to, and keeps a title until it ends.
//! So counts are lowered to what a screen can show, and strings, which draw nothing, are left out.

const BELL: u8 = 0x07;
const CANCEL: u8 = 0x18;
const SUBSTITUTE: u8 = 0x1a;
const ESCAPE: u8 = 0x1b;
const MAX_SEQUENCE_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Sieve {
    state: State,
    /// What has come of a control sequence, after its `ESC [`.
    sequence: Vec<u8>,
}

/// The states of a DEC terminal's parser, as far as they tell where a sequence ends.
#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Text,
    Escape,
    /// Such as the choice of a character set, which the emulator ignores.
    LongEscape,
    Sequence,
    String,
}

impl Sieve {
    /// Adds to `passed` what the emulator may have. It never gets a part of a sequence.
    pub(super) fn sift(&mut self, bytes: &[u8], (rows, columns): (u16, u16), passed: &mut Vec<u8>) {
        for &byte in bytes {
            self.state = match (self.state, byte) {
                (_, ESCAPE) => State::Escape,
                (_, CANCEL | SUBSTITUTE) | (State::String, BELL) => State::Text,
                (State::String, _) => State::String,
                (State::Text, _) | (_, ..b' ') => {
                    passed.push(byte);
                    self.state
                }
                (state, 0x7f..) => state,
                (State::Escape, b'[') => {
                    self.sequence.clear();
                    State::Sequence
                }
                (State::Escape, b']' | b'P' | b'X' | b'^' | b'_') => State::String,
                (State::Escape | State::LongEscape, ..b'0') => State::LongEscape,
                (State::LongEscape, _) => State::Text,
                (State::Escape, _) => {
                    passed.extend([ESCAPE, byte]);
                    State::Text
                }
                (State::Sequence, ..b'@') => {
                    if self.sequence.len() < MAX_SEQUENCE_BYTES {
                        self.sequence.push(byte);
                    }
                    State::Sequence
                }
                (State::Sequence, action) => {
                    match action {
                        b'@' => self.lower_count(columns),
                        b'L' | b'T' => self.lower_count(rows),
                        _ => {}
                    }
                    if self.sequence.len() < MAX_SEQUENCE_BYTES {
                        passed.extend([ESCAPE, b'['].iter().chain(&self.sequence).chain([&action]));
                    }
                    State::Text
                }
            };
        }
    }

    fn lower_count(&mut self, most: u16) {
        let digits = self.sequence.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let count = self.sequence[..digits].iter().fold(0_u16, |count, digit| {
            count.saturating_mul(10).saturating_add((digit - b'0').into())
        });
        if count > most {
            self.sequence.splice(..digits, most.to_string().into_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: (u16, u16) = (5, 20);

    fn sifted(text: &str) -> String {
        let mut passed = Vec::new();
        Sieve::default().sift(text.as_bytes(), SIZE, &mut passed);
        String::from_utf8(passed).unwrap()
    }

    #[test]
    fn counts_are_lowered_and_strings_left_out() {
        assert_eq!(
            sifted("\x1b[65535@\x1b[999999L\x1b[77T\x1b[3@"),
            "\x1b[20@\x1b[5L\x1b[5T\x1b[3@"
        );
        assert_eq!(sifted("a\x1b]0;title\x07b\x1b\n]unended"), "ab\n");
        assert_eq!(sifted(&format!("\x1b[{}mx", "1;".repeat(5000))), "x");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_picture_is_the_same_however_the_output_is_split(
            text in r"([a-zé\r\n]{1,9}|\x1b\[\??[0-9]{0,2}(;[0-9])?[@A-HJ-MPSTXm]|\x1b[78M]|\x1b\(B|\x1b\]0;t(\x07|\x1b\\)){0,30}",
            piece in 1..9_usize,
        ) {
            let mut sieve = Sieve::default();
            let mut passed = Vec::new();
            text.as_bytes().chunks(piece).for_each(|bytes| sieve.sift(bytes, SIZE, &mut passed));
            let [direct, indirect] = [text.as_bytes(), &passed].map(|bytes| {
                let mut parser = vt100::Parser::new(SIZE.0, SIZE.1, 0);
                parser.process(bytes);
                (parser.screen().contents(), parser.screen().cursor_position())
            });
            prop_assert_eq!(direct, indirect);
        }
    }
}

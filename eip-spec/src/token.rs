//! The bearer token of the HTTP and WebSocket carriers.

use std::str::FromStr;

use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};

use crate::Sha256Digest;

/// A secret of 1 to 8192 visible ASCII characters. `Debug` does not show it.
#[derive(Clone, Debug)]
pub struct Token(SecretString);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a token must be 1 to 8192 visible ASCII characters, without spaces")]
#[non_exhaustive]
pub struct InvalidToken;

impl Token {
    /// Reads a token as an editor may have saved it: a BOM and the space around it are not part of it.
    pub fn from_bytes(saved: &[u8]) -> Result<Self, InvalidToken> {
        let text = str::from_utf8(saved).map_err(|_| InvalidToken)?;
        let text = text.trim_start_matches('\u{feff}').trim();
        if !(1..=8192).contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(InvalidToken);
        }
        Ok(Self(text.into()))
    }

    /// The value of an `Authorization` header. It holds the secret.
    pub fn authorization(&self) -> String {
        format!("Bearer {}", self.0.expose_secret())
    }

    /// The secret itself, for a header of another form.
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }

    /// Whether an `Authorization` header presents this token.
    pub fn authorizes(&self, header: &[u8]) -> bool {
        // Comparing hashes keeps the time taken from telling how much of a guess was right.
        presented(header)
            .is_some_and(|guess| Sha256::digest(guess) == Sha256::digest(self.expose()))
    }
}

impl FromStr for Token {
    type Err = InvalidToken;

    fn from_str(text: &str) -> Result<Self, InvalidToken> {
        Self::from_bytes(text.as_bytes())
    }
}

/// The SHA-256 of a token. It can check the token, and cannot take its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenHash(Sha256Digest);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidTokenHash {
    #[error("a token's hash must be 64 hexadecimal digits, as `sha256sum` prints them")]
    Malformed,
    #[error("this is the hash of an empty token; check what you gave to `sha256sum`")]
    OfNothing,
}

impl TokenHash {
    /// What may stand before and after a token in the file that was hashed.
    const SAVED_AS: [(&str, &str); 6] = [
        ("", ""),
        ("", "\n"),
        ("", "\r\n"),
        ("\u{feff}", ""),
        ("\u{feff}", "\n"),
        ("\u{feff}", "\r\n"),
    ];

    /// Whether an `Authorization` header presents the token that has this hash.
    pub fn authorizes(&self, header: &[u8]) -> bool {
        presented(header).is_some_and(|guess| self.is_of(guess))
    }

    fn is_of(&self, token: &[u8]) -> bool {
        Self::SAVED_AS.into_iter().any(|(before, after)| {
            let hash = Sha256::new_with_prefix(before).chain_update(token).chain_update(after);
            self.0 == Sha256Digest(hash.finalize().into())
        })
    }
}

impl From<&Token> for TokenHash {
    fn from(token: &Token) -> Self {
        Self(Sha256Digest(Sha256::digest(token.expose()).into()))
    }
}

/// Takes a whole line of `sha256sum` too.
impl FromStr for TokenHash {
    type Err = InvalidTokenHash;

    fn from_str(line: &str) -> Result<Self, InvalidTokenHash> {
        let digits = line.split_whitespace().next().unwrap_or_default().to_ascii_lowercase();
        let hash = Self(Sha256Digest::from_hex(&digits).ok_or(InvalidTokenHash::Malformed)?);
        if hash.is_of(b"") { Err(InvalidTokenHash::OfNothing) } else { Ok(hash) }
    }
}

/// The token in an `Authorization` header.
fn presented(header: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = header.split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_token_is_the_text_between_bom_and_line_ending() {
        let token: Token = "\u{feff}tulip \r\n".parse().unwrap();
        assert!(token.authorizes(b"bearer tulip"));
        assert!(!token.authorizes(b"Bearer tulips") && !token.authorizes(b"tulip"));
        assert!(!format!("{token:?}").contains("tulip"));
        for text in ["", "\n", "two words", "two\nlines"] {
            assert!(text.parse::<Token>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_hash_checks_its_token_however_that_was_saved() {
        let line = |saved: &str| format!("{:X}  token", Sha256::digest(saved));
        for saved in ["tulip", "tulip\n", "\u{feff}tulip\r\n"] {
            let hash: TokenHash = line(saved).parse().unwrap();
            assert!(hash.authorizes(b"Bearer tulip") && !hash.authorizes(b"Bearer tulips"));
            assert!(!hash.authorizes(format!("Bearer {}", hash.0).as_bytes()));
        }
        assert_eq!(line("\n").parse::<TokenHash>(), Err(InvalidTokenHash::OfNothing));
        assert_eq!("tulip".parse::<TokenHash>(), Err(InvalidTokenHash::Malformed));
    }
}

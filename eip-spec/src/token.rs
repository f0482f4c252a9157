//! The bearer token of the HTTP and WebSocket carriers.

use std::str::FromStr;

use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};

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
        header.split_at_checked("Bearer ".len()).is_some_and(|(scheme, guess)| {
            scheme.eq_ignore_ascii_case(b"Bearer ")
                && Sha256::digest(guess) == Sha256::digest(self.0.expose_secret())
        })
    }
}

impl FromStr for Token {
    type Err = InvalidToken;

    fn from_str(text: &str) -> Result<Self, InvalidToken> {
        Self::from_bytes(text.as_bytes())
    }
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
}

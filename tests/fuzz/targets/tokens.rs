//! No token, hash or header panics, and a token passes the check of its own hash.

#![no_main]

use eip_spec::{Token, TokenHash};

libfuzzer_sys::fuzz_target!(|input: (&str, &[u8])| {
    let (line, header) = input;
    if let Ok(hash) = line.parse::<TokenHash>() {
        assert!(!hash.authorizes(b"Bearer "));
        hash.authorizes(header);
    }
    if let Ok(token) = line.parse::<Token>() {
        assert!(TokenHash::from(&token).authorizes(token.authorization().as_bytes()));
    }
});

//! Whatever a command prints, its terminal's emulator gets no string and no more than was printed.

#![no_main]

#[path = "../../../envd/src/methods/command/sieve.rs"]
mod sieve;

libfuzzer_sys::fuzz_target!(|printed: &[u8]| {
    let mut passed = Vec::new();
    sieve::Sieve::default().sift(printed, (24, 80), &mut passed);
    assert!(passed.len() <= printed.len() && !passed.windows(2).any(|pair| pair == b"\x1b]"));
});

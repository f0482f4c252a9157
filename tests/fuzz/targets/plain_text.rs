//! No output panics the page that a model is shown, or gets an escape onto it.

#![no_main]

#[path = "../../../envd-client/src/tools/plain.rs"]
mod plain;

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (wanted, printed) = input;
    assert!(!plain::plain(printed, wanted.into()).contains(['\x1b', '\r']));
});

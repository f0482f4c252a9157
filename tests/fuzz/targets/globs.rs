//! No pattern panics or runs away, and a plain name matches itself.

#![no_main]

#[path = "../../../envd/src/methods/files/glob.rs"]
mod glob;

mod base {
    pub(crate) type Outcome<T> = Result<T, eip_spec::Error>;
}

libfuzzer_sys::fuzz_target!(|input: (&str, &str)| {
    let (pattern, path) = input;
    if let Ok(glob) = glob::Glob::new("pattern", pattern) {
        glob.matches(path);
        assert!(!pattern.chars().all(char::is_alphanumeric) || glob.matches(pattern));
    }
});

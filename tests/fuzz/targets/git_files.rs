//! No ignore file, configuration or index of Git's panics or runs away.

#![no_main]
#![expect(dead_code, reason = "it needs only a part of the walker")]

#[path = "../../../walk/src/git/config.rs"]
mod config;
#[path = "../../../walk/src/git/index.rs"]
mod index;
#[path = "../../../walk/src/git/patterns.rs"]
mod patterns;

libfuzzer_sys::fuzz_target!(|input: (&[u8], &[u8], bool)| {
    let (file, path, ignores_case) = input;
    let mut list = patterns::Patterns::default();
    list.add(file);
    let subject = patterns::Subject { path, is_folder: true, ignores_case };
    list.spare(subject);
    assert_ne!(list.verdict(subject), Some(true));

    assert!(config::assignments(file).all(|assignment| assignment.value.len() <= file.len() + 4));

    if let Ok(Some(shared)) = index::read_paths(file, 20, |path| assert!(!path.contains(&0))) {
        shared.deletions().take(1000).for_each(drop);
    }
});

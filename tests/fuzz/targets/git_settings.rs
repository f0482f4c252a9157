//! However a Git configuration is spelled, no setting that names a program survives a sandbox.

#![no_main]
#![expect(dead_code, reason = "it needs only a part of the walker")]

#[path = "../../../walk/src/git/config.rs"]
mod config;
#[path = "../../../envd/src/sys/confine/harmless.rs"]
mod harmless;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let safe = harmless::without_programs(file);
    assert_eq!(harmless::without_programs(&safe), safe);
    for assignment in config::assignments(&safe) {
        assert!(assignment.section != b"alias" && assignment.name != b"fsmonitor");
    }
});
